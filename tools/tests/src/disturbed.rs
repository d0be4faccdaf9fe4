// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Runs that are disturbed: by signals, by their streams, by lack of memory, by their host.

use crate::{
    ferry::{self, descendants, ferry, is_running, outcome, scratch, script, shell},
    plan::Plan,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Pid, Signal, kill_process},
};
use std::{
    fs,
    io::{BufRead, BufReader, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
        unix::process::ExitStatusExt,
    },
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const SECOND: Duration = Duration::from_secs(1);

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).expect("cannot signal ferry");
}

/// Its status as a shell gives it. One that takes longer than `limit` is killed, and fails the test.
#[track_caller]
fn status_within(child: &mut Child, limit: Duration, what: &str) -> i32 {
    let start = Instant::now();
    while start.elapsed() < limit {
        match child.try_wait().expect("cannot wait") {
            Some(status) => return status.code().unwrap_or(128 + status.signal().unwrap_or(0)),
            None => thread::sleep(Duration::from_millis(10)),
        }
    }
    let _ = (child.kill(), child.wait());
    panic!("{what}: it has not ended within {limit:?}");
}

/// What still has to do with the run of process `pid`, whose descendants `family` were.
fn remains(pid: u32, family: &[u32]) -> Vec<String> {
    let dir = format!("/tmp/ferry-{}", rustix::process::geteuid().as_raw());
    let start = format!("{dir}/{pid}-");
    let entries = ["/proc", &dir]
        .into_iter()
        .flat_map(fs::read_dir)
        .flatten()
        .flatten();
    let texts = entries.map(|entry| {
        let line = fs::read(entry.path().join("cmdline")).unwrap_or_default();
        format!(
            "{} {}",
            entry.path().display(),
            String::from_utf8_lossy(&line)
        )
    });
    let alive = family
        .iter()
        .filter(|&&pid| is_running(pid))
        .map(u32::to_string);
    texts
        .filter(|text| text.contains(&start))
        .chain(alive)
        .collect()
}

/// Half of the moments are within the first second, and the others within `span`.
fn interrupts(runs: u64, span: Duration, limit: Duration) {
    let mut slowest = Duration::ZERO;
    for seed in 0..runs {
        let mut random = fastrand::Rng::with_seed(seed);
        let moment = if seed % 2 == 0 { SECOND } else { span }.mul_f64(random.f64());
        let sent = [Signal::INT, Signal::TERM][usize::from(seed % 4 >= 2)];
        let device = ["efa", "roce", "rxe"][random.usize(..3)];
        let options = format!(
            "--device {device} --guests {} --repeat 10000",
            random.usize(1..3)
        );
        // A shell has its background jobs ignore SIGINT, and the tests may be one.
        let run = ferry::run(&options);
        let mut command = Command::new("env");
        command
            .arg("--default-signal")
            .arg(run.get_program())
            .args(run.get_args());
        command
            .args(["seq", "10000"])
            .stdin(Stdio::null())
            .stdout(Stdio::null());
        let mut child = command.spawn().expect("cannot run ferry");
        thread::sleep(moment.max(Duration::from_millis(20)));
        let (family, what) = (
            descendants(child.id()),
            format!("seed {seed}, at {moment:?}"),
        );
        let start = Instant::now();
        signal(&child, sent);
        assert_eq!(
            status_within(&mut child, limit, &what),
            128 + sent.as_raw(),
            "{what}"
        );
        slowest = slowest.max(start.elapsed());
        // A script that it was asking for a path ends by itself.
        while !remains(child.id(), &family).is_empty() {
            assert!(
                start.elapsed() < limit,
                "{what}: {:?}",
                remains(child.id(), &family)
            );
            thread::sleep(Duration::from_millis(20));
        }
    }
    println!("the slowest of {runs} interrupted runs took {slowest:?} to end");
}

fn peak_memory_kib(child: &Child) -> Option<u64> {
    let status = fs::read_to_string(format!("/proc/{}/status", child.id())).ok()?;
    let line = status
        .lines()
        .find_map(|line| line.strip_prefix("VmHWM:"))?;
    line.split_whitespace().next()?.parse().ok()
}

/// No one reads either stream. One run has a timeout, and the other gets a signal once it is stuck.
fn unread_output() {
    let start = |options| {
        let mut command = ferry::run(options);
        command
            .args(["sh", "-c", "yes >&2 & yes"])
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        command.spawn().expect("cannot run ferry")
    };
    let (mut timed, mut signalled) = (start("--timeout 20"), start(""));
    // Whichever stream fills first holds up the other, which may so never get a byte.
    let (out, err) = (signalled.stdout.as_ref(), signalled.stderr.as_ref());
    let streams = [
        out.expect("it is piped").as_fd(),
        err.expect("it is piped").as_fd(),
    ];
    poll(
        &mut streams.each_ref().map(|it| PollFd::new(it, PollFlags::IN)),
        None,
    )
    .expect("cannot wait for output");
    thread::sleep(3 * SECOND);
    let peak = peak_memory_kib(&signalled).expect("it has ended");
    signal(&signalled, Signal::TERM);
    assert_eq!(status_within(&mut signalled, 20 * SECOND, "SIGTERM"), 143);
    assert_eq!(status_within(&mut timed, 60 * SECOND, "--timeout"), 124);
    assert!(peak < 64 << 10, "it took {peak} KiB");
}

fn is_stopped(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| stat.contains(") T "))
}

/// A non-blocking input and output, `nohup`, Ctrl-Z, and a trace among the output.
fn like_any_command() {
    const PAUSE: u32 = 6;
    let steps = r#"seq 200000; read -r before _ </proc/uptime; echo waiting; read -r word
        read -r after _ </proc/uptime; ibv_devinfo >/dev/null; echo "$word $before $after""#;
    let (mut near, far) = UnixStream::pair().expect("cannot make a socket");
    far.set_nonblocking(true).expect("cannot set a flag");
    let (run, input) = (
        ferry::run("--trace /dev/stdout"),
        far.try_clone().expect("cannot share"),
    );
    let mut command = Command::new("nohup");
    command
        .arg(run.get_program())
        .args(run.get_args())
        .args(["sh", "-c", steps]);
    let mut child = command
        .stdin(OwnedFd::from(input))
        .stdout(OwnedFd::from(far))
        .spawn();
    let child = child.as_mut().expect("cannot run ferry");
    drop(command);

    let mut lines = BufReader::new(near.try_clone().expect("cannot share"))
        .lines()
        .map_while(Result::ok);
    let pause_once = |line: &String| thread::sleep(SECOND * (line == "1").into());
    let first = Vec::from_iter(
        lines
            .by_ref()
            .inspect(pause_once)
            .take_while(|it| it != "waiting"),
    );
    let start = Instant::now();
    signal(child, Signal::HUP);
    signal(child, Signal::TSTP);
    while !descendants(child.id())
        .into_iter()
        .chain([child.id()])
        .all(is_stopped)
    {
        assert!(
            start.elapsed() < 30 * SECOND,
            "Ctrl-Z has not stopped all of the run"
        );
        thread::sleep(Duration::from_millis(10));
    }
    thread::sleep(PAUSE * SECOND);
    signal(child, Signal::CONT);
    near.write_all(b"typed\n").expect("cannot write");
    let last = lines.find_map(|line| Some(line.strip_prefix("typed ")?.to_owned()));
    let outside = start.elapsed().as_secs_f64();
    lines.for_each(drop);
    assert_eq!(status_within(child, 60 * SECOND, "the run"), 0);
    let times = Vec::from_iter(
        last.iter()
            .flat_map(|it| it.split(' '))
            .flat_map(str::parse::<f64>),
    );
    assert!(
        times[1] - times[0] < outside - f64::from(PAUSE) / 2.0,
        "{times:?} in {outside}"
    );
    let numbers = first.iter().filter_map(|line| line.parse::<u32>().ok());
    assert!(numbers.eq(1..=200_000) && first.iter().any(|line| line.contains("guest0 admin")));
}

/// With input that never ends, which a daemon holds and does not read.
fn out_of_memory() {
    let steps = r#"exec 3<&0; setsid sleep 900 <&3 & echo '<3>mine: DEBUG: all is well' >/dev/kmsg
        tail /dev/zero"#;
    let mut command = ferry::run("--memory 0.25G --timeout 10m --device RoCE");
    command
        .args(["sh", "-c", steps])
        .stdin(fs::File::open("/dev/zero").expect("cannot open"));
    let result = outcome(&mut command)
        .expect_status(137)
        .expect_err("(tail)); --memory gives");
    assert!(!result.err.contains("kernel log"), "{result}");
}

/// The kernel's reserve is raised over what is free, and then no program allocates. To the OOM
/// killer that is the same as one that retries under `GFP_NOFS`, which cannot be had at will.
fn out_of_memory_while_quiet() {
    // No memory is to spare in the DMA zone, in the CPUs' own lists or in the caches.
    let steps = r#"cd /proc/sys/vm; echo 1 >lowmem_reserve_ratio
        echo 10000 >percpu_pagelist_high_fraction; echo 3 >drop_caches
        most=$(awk '/^MemFree/ { print $2 - 30000 }' /proc/meminfo)
        mkfifo /tmp/pipe; dd if=/dev/zero of=/tmp/pipe bs="$most"K count=1 & exec 3</tmp/pipe
        head -c 1 <&3 >/dev/null; echo 32000 >min_free_kbytes; wait $!"#;
    let result = script("--memory 0.25G --timeout 3m", steps).expect_status(137);
    result.expect_err("guest0 ran out of memory");
}

/// The CPU is made to claim KVM, and `/dev/kvm` to be a device that opens and can do nothing.
const FALSE_KVM: &str = r#"
    echo 'flags: vmx' >"$dir/cpuinfo"
    mkdir "$dir/proc" "$dir/dev"
    cat >"$dir/inside" <<'END'
    mount --rbind /proc "$dir/proc"
    mount --bind "$dir/cpuinfo" /proc/cpuinfo
    mount -t tmpfs tmpfs "$dir/dev"
    for name in null zero full random urandom tty kvm; do
        touch "$dir/dev/$name"
        mount --bind "/dev/${name/kvm/null}" "$dir/dev/$name"
    done
    mount --rbind "$dir/dev" /dev
    for accel in auto kvm; do
        build/ferry run --timeout 600 --accel $accel -- echo ran 2>&1 || echo "status $?"
    done
    build/ferry run --timeout 2 --accel tcg -- sleep 9 2>&1 | grep -c KVM.\( || true
END
    # Another user's id would be another directory for runs, which would be the real root's.
    unshare --mount --map-current-user --keep-caps bash -e "$dir/inside"
"#;

fn kvm_that_does_not_work() {
    let result = shell(scratch().path(), FALSE_KVM);
    let lines = Vec::from_iter(result.out.lines());
    assert!(
        lines[0].starts_with("ferry: no guest starts under KVM") && lines[1] == "ran",
        "{result}"
    );
    assert!(result.out.ends_with("status 125\n0\n"), "{result}");
}

/// Has QEMU's own test protocol write to RAM, and then to a register of the NIC.
const WRITES: &str = "writel 0 1\noutl 0xcf8 0x80000810\noutl 0xcfc 0xe0000000\n\
    outl 0xcf8 0x80000804\noutw 0xcfc 2\nwritel 0xe0000054 0\nreadl 0xe0000000\n";

fn ram_that_is_not_shared() {
    let shared =
        "-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=1G,share=on";
    for (memory, complaints) in [
        (shared, 0),
        ("-machine q35", 1),
        (&shared.replace("=on", "=off"), 1),
    ] {
        let mut command = ferry("device");
        command.stdout(Stdio::piped()).stderr(Stdio::piped());
        let (mut device, mut line) = (command.spawn().expect("cannot run ferry"), String::new());
        let out = device.stdout.as_mut().expect("it is piped");
        BufReader::new(out)
            .read_line(&mut line)
            .expect("cannot read");
        let qemu = format!(
            "exec build/ferry toolchain --writable /tmp /tmp -- timeout 60 qemu-system-x86_64 -S \
            -nodefaults -display none -qtest stdio {}",
            line.replace(shared, memory)
        );
        let mut command = Command::new("sh");
        command.args(["-c", &qemu]);
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut qemu = command.spawn().expect("cannot run QEMU");
        qemu.stdin
            .as_mut()
            .expect("it is piped")
            .write_all(WRITES.as_bytes())
            .expect("cannot write");
        let answers = BufReader::new(qemu.stdout.as_mut().expect("it is piped")).lines();
        let answered = answers.take(WRITES.lines().count()).count();
        let _ = (qemu.kill(), qemu.wait());
        signal(&device, Signal::INT);
        let result = ferry::Outcome::from(device.wait_with_output().expect("cannot wait"));
        assert_eq!(answered, WRITES.lines().count(), "{result}");
        assert_eq!(
            result.err.matches("cannot reach the RAM").count(),
            complaints,
            "{memory}: {result}"
        );
    }
}

/// The failure is named while the other guest waits, and what that waits for at the timeout.
fn timeout_explains_itself() {
    let steps = "[ $FERRY_RANK = 1 ] && exit 7; ibv_rc_pingpong -g 1";
    let result = script("--device roce --guests 2 --timeout 1.5m", steps).expect_status(124);
    assert_eq!(
        result
            .err
            .matches("guest1's command failed with status 7")
            .count(),
        2,
        "{result}"
    );
    assert!(!result.err.contains("kernel log"), "{result}");
    result
        .expect_err("guest0 still runs: ibv_rc_pingpong")
        .expect_err("500 receives are waiting");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("disturbed/interrupts", || {
        interrupts(8, SECOND, 20 * SECOND)
    });
    plan.test("disturbed/unread_output", unread_output);
    plan.test("disturbed/like_any_command", like_any_command);
    plan.test("disturbed/out_of_memory", out_of_memory);
    plan.test(
        "disturbed/out_of_memory_while_quiet",
        out_of_memory_while_quiet,
    );
    plan.test("disturbed/kvm_that_does_not_work", kvm_that_does_not_work);
    plan.test("disturbed/ram_that_is_not_shared", ram_that_is_not_shared);
}

pub(crate) fn stress(plan: &mut Plan) {
    plan.test(
        "stress/disturbed/timeout_explains_itself",
        timeout_explains_itself,
    );
    // In about one boot of twenty, the allocation that fails first is one under `GFP_NOFS`.
    plan.test("stress/disturbed/out_of_memory", || {
        (0..60).for_each(|_| out_of_memory())
    });
    plan.test_alone("stress/disturbed/interrupts", || {
        // The moments reach from the start to well into the rounds of the command.
        let start = Instant::now();
        script("--guests 2", "true").expect_status(0);
        interrupts(200, start.elapsed().mul_f64(1.2), 5 * SECOND)
    });
}
