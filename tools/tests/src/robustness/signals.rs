// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry run` takes signals as any command does, whatever it is doing and however its streams
//! block.
//!
//! A *run* is one `ferry run`, which boots QEMU guests and runs a command in each. The *launcher*
//! is that `ferry` process.

use super::STEPS;
use crate::support::{
    Run, exit, ferry_run,
    process::{ProcessId, runs_dir, wait_until},
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::Signal,
};
use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::{
        fd::OwnedFd,
        unix::{net::UnixStream, process::ExitStatusExt},
    },
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const SECOND: Duration = Duration::from_secs(1);
/// A shell reports a program that a signal has ended with this value plus the signal's number.
const SIGNAL_STATUS_BASE: i32 = 128;

/// Waits for a child, and returns its status as a shell would. A child that takes longer than
/// `limit` is killed, and fails the test with a message that starts with `context`.
#[track_caller]
fn status_within(child: &mut Child, limit: Duration, context: &str) -> i32 {
    let has_ended = wait_until(limit, || child.try_wait().expect("cannot wait").is_some());
    if !has_ended {
        let _ = child.kill();
    }
    let status = child.wait().expect("cannot wait");
    assert!(
        has_ended,
        "{context}: the run has not ended within {limit:?}"
    );
    match status.signal() {
        Some(signal) => SIGNAL_STATUS_BASE + signal,
        None => status.code().expect("a status has a code or a signal"),
    }
}

/// `command` behind a program such as `nohup`, which changes how signals are handled and then
/// executes `command`.
fn wrapped(wrapper: &[&str], command: &Command) -> Command {
    let mut wrapped = Command::new(wrapper[0]);
    wrapped.args(&wrapper[1..]);
    wrapped.arg(command.get_program()).args(command.get_args());
    wrapped
}

/// Describes what is left of the run of `launcher`: its directory, any process that names that
/// directory, and those of its former `descendants` that are alive.
fn leftovers(launcher: ProcessId, descendants: &[ProcessId]) -> Vec<String> {
    let run_dir = format!("{}/{}-", runs_dir().display(), launcher.0);
    let mut leftovers = Vec::new();
    for entry in fs::read_dir(runs_dir()).into_iter().flatten().flatten() {
        leftovers.push(entry.path().display().to_string());
    }
    for process in procfs::process::all_processes()
        .expect("cannot list the processes")
        .flatten()
    {
        leftovers.push(ProcessId(process.pid).argv().join(" "));
    }
    leftovers.retain(|text| text.contains(&run_dir));

    for process in descendants.iter().filter(|process| process.is_alive()) {
        leftovers.push(format!("{process:?}"));
    }
    leftovers
}

/// Sends SIGINT or SIGTERM to `runs` runs, each at a random time: half of them within the first
/// second, and the others up to `latest_signal`. Each must be gone without a trace within `limit`.
pub(super) fn interrupt_runs(runs: u64, latest_signal: Duration, limit: Duration) {
    let mut slowest = Duration::ZERO;
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed);
        let span = if seed % 2 == 0 { SECOND } else { latest_signal };
        let delay = span.mul_f64(random.f64());
        let signal = if seed % 4 < 2 {
            Signal::INT
        } else {
            Signal::TERM
        };
        let device = ["efa", "roce", "rxe"][random.usize(..3)];
        let guests = random.usize(1..3);
        let context = format!("seed {seed}, at {delay:?}");

        // The many repetitions keep the run going until its signal comes.
        let run = ferry_run(&format!(
            "--device {device} --guests {guests} --repeat 10000"
        ));
        // A shell has its background jobs ignore SIGINT, and the tests may be such a job. So `env`
        // resets all signals to their defaults.
        let mut child = wrapped(&["env", "--default-signal"], &run)
            .args(["seq", "10000"])
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .start();
        // The minimum gives `env` the time to reset the signals and to execute `ferry`.
        thread::sleep(delay.max(Duration::from_millis(20)));
        let launcher = ProcessId::of(&child);
        let descendants = launcher.descendants();
        let signalled_at = Instant::now();
        launcher.signal(signal);

        let status = status_within(&mut child, limit, &context);
        assert_eq!(status, SIGNAL_STATUS_BASE + signal.as_raw(), "{context}");
        slowest = slowest.max(signalled_at.elapsed());
        // A script that the launcher was running, to build what its guests need, may take a moment
        // to end by itself.
        let time_left = limit.saturating_sub(signalled_at.elapsed());
        let is_gone = wait_until(time_left, || leftovers(launcher, &descendants).is_empty());
        assert!(
            is_gone,
            "{context}: {:?}",
            leftovers(launcher, &descendants)
        );
    }
    println!("the slowest of {runs} interrupted runs took {slowest:?} to end");
}

/// Starts a run that writes without end to two pipes, which no one reads.
fn start_unread_run(options: &str) -> Child {
    ferry_run(options)
        .args(["sh", "-c", "yes >&2 & yes"])
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .start()
}

/// Waits until either stream has output. The stream that fills first holds up the other, which may
/// then never get a byte.
fn wait_for_output_on_either_stream(child: &Child) {
    let stdout = child.stdout.as_ref().expect("standard output is piped");
    let stderr = child.stderr.as_ref().expect("standard error is piped");
    let mut streams = [
        PollFd::new(stdout, PollFlags::IN),
        PollFd::new(stderr, PollFlags::IN),
    ];
    poll(&mut streams, None).expect("cannot wait for output");
}

/// A run whose output no one reads buffers little of it, and still ends by a signal or a timeout.
pub(super) fn unread_output() {
    // 64 MiB is an arbitrary limit, which a launcher that buffered all output would soon pass.
    const MAX_RESIDENT_KIB: u64 = 64 << 10;

    let mut timed_run = start_unread_run("--timeout 20");
    let mut signalled_run = start_unread_run("");
    wait_for_output_on_either_stream(&signalled_run);
    // A launcher that buffered without a limit would grow in this time.
    thread::sleep(3 * SECOND);
    let launcher = ProcessId::of(&signalled_run);
    let peak_kib = launcher
        .status()
        .and_then(|status| status.vmhwm)
        .expect("the run has ended");
    launcher.signal(Signal::TERM);

    assert_eq!(
        status_within(&mut signalled_run, 20 * SECOND, "SIGTERM"),
        SIGNAL_STATUS_BASE + Signal::TERM.as_raw()
    );
    assert_eq!(
        status_within(&mut timed_run, 60 * SECOND, "--timeout"),
        exit::TIMED_OUT
    );
    assert!(
        peak_kib < MAX_RESIDENT_KIB,
        "the launcher took {peak_kib} KiB"
    );
}

/// Stops a run as Ctrl-Z does, which must stop all of its processes, and continues it after
/// `pause`.
fn suspend(launcher: ProcessId, pause: Duration) {
    launcher.signal(Signal::TSTP);
    let all_are_stopped = || {
        launcher.is_stopped()
            && launcher
                .descendants()
                .iter()
                .all(|process| process.is_stopped())
    };
    assert!(
        wait_until(30 * SECOND, all_are_stopped),
        "Ctrl-Z has not stopped all of the run"
    );
    thread::sleep(pause);
    launcher.signal(Signal::CONT);
}

/// A run under `nohup` ignores SIGHUP, and Ctrl-Z stops the guest's clock too. No line is lost,
/// although the run's input and output are a non-blocking socket that also gets `--trace`.
pub(super) fn nohup_and_job_control() {
    const PAUSE: Duration = Duration::from_secs(6);

    let (mut terminal, runs_end) = UnixStream::pair().expect("cannot make a socket");
    runs_end.set_nonblocking(true).expect("cannot set a flag");
    let run = STEPS.in_guests("--trace /dev/stdout", "guest_times_its_wait_for_input");
    let mut child = wrapped(&["nohup"], &run)
        .stdin(OwnedFd::from(
            runs_end.try_clone().expect("cannot share a socket"),
        ))
        .stdout(OwnedFd::from(runs_end))
        .start();
    let output = BufReader::new(terminal.try_clone().expect("cannot share a socket"));
    let mut lines = output.lines().map_while(Result::ok);

    let mut early_lines = Vec::new();
    for line in lines.by_ref().take_while(|line| line != "waiting") {
        // `1` is the guest's first line. The sleep lets the socket fill up, so that the launcher's
        // writes fail with EAGAIN.
        if line == "1" {
            thread::sleep(SECOND);
        }
        early_lines.push(line);
    }

    let waiting_since = Instant::now();
    ProcessId::of(&child).signal(Signal::HUP);
    suspend(ProcessId::of(&child), PAUSE);
    terminal.write_all(b"typed\n").expect("cannot write");
    let answer = lines
        .find(|line| line.starts_with("typed "))
        .unwrap_or_default();
    let wait_on_host = waiting_since.elapsed().as_secs_f64();
    // The run cannot end until all of its trace is read.
    let _ = lines.count();
    assert_eq!(status_within(&mut child, 60 * SECOND, "after SIGCONT"), 0);

    // The answer is `typed BEFORE AFTER`, with the guest's uptime before and after its read.
    let uptimes: Vec<f64> = answer
        .split(' ')
        .filter_map(|word| word.parse().ok())
        .collect();
    let wait_in_guest = uptimes[1] - uptimes[0];
    assert!(
        // The guest must have missed the pause. Half of the pause is allowed as a margin.
        wait_in_guest < wait_on_host - PAUSE.as_secs_f64() / 2.0,
        "the guest has waited for {wait_in_guest} of the host's {wait_on_host} seconds"
    );
    let numbers = early_lines
        .iter()
        .filter_map(|line| line.parse::<u32>().ok());
    // The guest has run `seq 200000`.
    assert!(numbers.eq(1..=200_000), "lines are lost or out of order");
    assert!(
        early_lines.iter().any(|line| line.contains("guest0 admin")),
        "there is no trace"
    );
}
