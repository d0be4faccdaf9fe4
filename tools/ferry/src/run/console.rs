// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Reads a guest's serial console, keeps its last lines, and picks out the kernel's *reports*.
//!
//! A report is a warning, an oops, a panic or a finding of one of the kernel's checkers, such as
//! KASAN. It fails the run, unless the guest dies early in its boot and is booted again. A stack
//! trace that comes from a lack of memory, or from a quirk of the host, does not fail the run.

use super::supervisor::GuestEvent;
use ferry_protocol::wire::LOG_MARKER;
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    sync::Arc,
};

/// How many of the console's last lines are kept, to be printed if the guest fails.
const KEPT_LINES: usize = 400;
/// The log stops growing this many lines after a report begins, so that the report stays in it.
const KEPT_LINES_AFTER_REPORT: usize = KEPT_LINES * 3 / 4;
/// A line of more bytes than this is split.
const MAX_LINE_LEN: u64 = 4096;

/// The starts of the first lines of most reports.
const REPORT_PREFIXES: [&str; 4] = ["WARNING:", "BUG:", "Oops:", "Kernel panic"];
/// The reports that start with a subsystem's name, each with a phrase that marks the line as one.
const SUBSYSTEM_REPORTS: [(&str, &str); 3] = [
    ("kmemleak:", "suspected memory leaks"),
    ("DMAR:", "fault addr"),
    ("watchdog:", " BUG:"),
];
/// Catches the reports whose first line is in neither `REPORT_PREFIXES` nor `SUBSYSTEM_REPORTS`.
const STACK_TRACE: &str = "Call Trace:";

/// A stack trace follows a line with `OOM_KILLER` or `ALLOCATION_FAILURE`, although the kernel is
/// not at fault.
const OOM_KILLER: &str = " invoked oom-killer: ";
const ALLOCATION_FAILURE: &str = ": page allocation failure: ";

/// A hypervisor causes this message and a stack trace when it offers a CPU feature without the
/// feature's MSR. The kernel carries on.
const MISSING_MSR: &str = "unchecked MSR access error: ";
/// The kernel's files that set up the CPUs, and that warn if the host's CPUs are unusual.
const CPU_SETUP_FILES: [&str; 7] = [
    "arch/x86/events/",
    "arch/x86/kernel/apic/apic.c",
    "arch/x86/kernel/cpu/",
    "arch/x86/kernel/fpu/xstate.c",
    "arch/x86/kernel/kvm",
    "arch/x86/kernel/smpboot.c",
    "arch/x86/kernel/tsc",
];
/// The tasks that boot the kernel and its CPUs, as a warning names them.
const BOOT_TASKS: [&str; 2] = [": swapper", ": cpuhp/"];
/// Messages about the host that look like warnings, but have no stack trace.
const HOST_REMARKS: [&str; 3] = [
    "WARNING: BIOS bug: ",
    "WARNING: This combination of AMD",
    "WARNING: SMP operation may be",
];

/// The starts of the messages with which Ferry's driver and the C `efa` driver report that a device
/// has stopped working, or works again. The run repeats them to the user. They must match
/// `hw/hardware.rs` and `recovery.rs` in `drivers/infiniband/hw/ferry/`, and the kernel's
/// `drivers/infiniband/hw/efa/efa_com.c`.
const DRIVER_MESSAGES: [&str; 6] = [
    "closing the admin queue: ",
    "stopping the device: ",
    "restarted the device ",
    "giving up on the device ",
    "The device didn't send any completion ",
    "the device cannot be stopped",
];

/// The starts of the lines with which QEMU reports that KVM cannot run a guest. QEMU then keeps the
/// guest stopped for ever.
const KVM_FAILURES: [&str; 5] = [
    "KVM internal error",
    "KVM: entry failed",
    "KVM: exception ",
    "KVM: unknown exit",
    "error: kvm run failed",
];

/// Removes the bracketed timestamp and task id from the start of a line.
fn strip_log_prefix(mut line: &str) -> &str {
    while line.starts_with('[') {
        match line.split_once(']') {
            Some((_field, remainder)) => line = remainder,
            None => break,
        }
    }
    line.trim_start()
}

fn starts_with_any(text: &str, prefixes: &[&str]) -> bool {
    prefixes.iter().any(|prefix| text.starts_with(prefix))
}

fn is_start_of_report(text: &str) -> bool {
    let is_subsystem_report = SUBSYSTEM_REPORTS
        .iter()
        .any(|(subsystem, phrase)| text.starts_with(subsystem) && text.contains(phrase));
    is_subsystem_report || text.starts_with(STACK_TRACE) || starts_with_any(text, &REPORT_PREFIXES)
}

/// Returns whether a line begins a warning, with a stack trace, that the host's CPU or hypervisor
/// has caused.
fn is_caused_by_host(text: &str) -> bool {
    if let Some(location) = text.strip_prefix(MISSING_MSR) {
        // A location inside a module ends in "[MODULE])", and there the module is at fault.
        return !location.ends_with("])");
    }
    let Some(warning) = text.strip_prefix("WARNING: ") else {
        return false;
    };
    let is_during_boot = BOOT_TASKS.iter().any(|task| warning.contains(task));
    is_during_boot && starts_with_any(warning, &CPU_SETUP_FILES)
}

/// Returns "killed process PID (NAME)", if the line is the OOM killer's.
fn oom_victim(text: &str) -> Option<String> {
    let details = text.strip_prefix("Out of memory")?;
    let details = details.trim_start_matches([':', ' ']);
    let without_statistics = details.split(" total-vm").next()?;
    Some(without_statistics.replacen("Killed", "killed", 1))
}

/// Returns the driver's message, if the line has one of [`DRIVER_MESSAGES`].
fn driver_message(line: &str) -> Option<&str> {
    let start = DRIVER_MESSAGES.iter().find_map(|start| line.find(start))?;
    Some(&line[start..])
}

/// Turns the lines of one console into events.
#[derive(Default)]
struct Classifier {
    /// How many of the stack traces still to come are known to be harmless.
    harmless_traces: usize,
    /// Only the first report becomes an event.
    has_seen_report: bool,
}

impl Classifier {
    fn classify(&mut self, line: &str) -> Option<GuestEvent> {
        if line.ends_with(LOG_MARKER) {
            // The guest logs this line on request, to show that all earlier lines have arrived.
            return Some(GuestEvent::Synced);
        }
        let text = strip_log_prefix(line);
        if let Some((task, _details)) = text.split_once(ALLOCATION_FAILURE) {
            self.harmless_traces += 1;
            let description = format!("an allocation failed in {task}");
            return Some(GuestEvent::OutOfMemory(description));
        }
        if let Some(victim) = oom_victim(text) {
            return Some(GuestEvent::OutOfMemory(victim));
        }
        if text.contains(OOM_KILLER) || is_caused_by_host(text) {
            self.harmless_traces += 1;
            return None;
        }
        if starts_with_any(text, &HOST_REMARKS) {
            return None;
        }
        if text.starts_with(STACK_TRACE) && self.harmless_traces > 0 {
            self.harmless_traces -= 1;
            return None;
        }
        if is_start_of_report(text) && !self.has_seen_report {
            self.has_seen_report = true;
            return Some(GuestEvent::KernelReport(text.into()));
        }
        driver_message(line).map(|message| GuestEvent::DriverMessage(message.into()))
    }
}

/// Reads one line, without its line ending. Returns `None` at the end of the stream.
fn read_line(source: &mut impl BufRead) -> Option<String> {
    let mut bytes = Vec::new();
    let mut limited = source.take(MAX_LINE_LEN);
    limited.read_until(b'\n', &mut bytes).ok()?;
    if bytes.is_empty() {
        return None;
    }
    Some(String::from_utf8_lossy(&bytes).trim_end().into())
}

/// The last lines of a guest's console, mixed with what its QEMU and virtiofsd print. A clone
/// refers to the same lines.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<Mutex<VecDeque<String>>>);

impl Log {
    fn push(&self, line: String) {
        let mut lines = self.0.lock();
        if lines.len() == KEPT_LINES {
            lines.pop_front();
        }
        lines.push_back(line);
    }

    /// Adds the lines of `console` to the log until it ends, and passes each event to `on_event`.
    pub(super) fn watch(&self, console: impl Read, mut on_event: impl FnMut(GuestEvent)) {
        let mut console = BufReader::new(console);
        let mut classifier = Classifier::default();
        let mut lines_since_report = 0;
        while let Some(line) = read_line(&mut console) {
            let event = classifier.classify(&line);
            if classifier.has_seen_report {
                lines_since_report += 1;
            }
            let is_marker = event == Some(GuestEvent::Synced);
            if !is_marker && lines_since_report < KEPT_LINES_AFTER_REPORT {
                self.push(line);
            }
            if let Some(event) = event {
                on_event(event);
            }
        }
    }

    /// Adds the lines of a host process's standard error to the log, until that ends.
    pub(super) fn append_from(&self, stderr: impl Read) {
        self.watch(stderr, |_event| {});
    }

    /// Adds the lines of QEMU's standard error to the log until that ends, and passes each failure
    /// of KVM to `on_event`.
    pub(super) fn watch_qemu(&self, stderr: impl Read, mut on_event: impl FnMut(GuestEvent)) {
        let mut stderr = BufReader::new(stderr);
        while let Some(line) = read_line(&mut stderr) {
            self.push(line.clone());
            if starts_with_any(&line, &KVM_FAILURES) {
                on_event(GuestEvent::KvmFailed(line));
            }
        }
    }

    pub(super) fn text(&self) -> String {
        self.0.lock().iter().flat_map(|line| [line, "\n"]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn events(console: &str) -> Vec<GuestEvent> {
        let mut events = Vec::new();
        Log::default().watch(console.as_bytes(), |event| events.push(event));
        events
    }

    fn report(first_line: &str) -> GuestEvent {
        GuestEvent::KernelReport(first_line.into())
    }

    #[test]
    fn a_line_that_only_resembles_a_report_is_ignored() {
        for line in [
            "[    1.5] mydriver: DEBUG: ready",
            "[    1.5] DEBUG: ready",
            "[    1.5] OopsTest[77]: segfault at 0",
            "[    1.5][   T77] nvme0: WARNING: no such Call Trace: here",
        ] {
            assert_eq!(events(line), [], "{line}");
        }
    }

    #[test]
    fn each_kind_of_report_is_recognised_once() {
        for text in [
            "WARNING: a.c:1 at f+0x1/0x2, CPU#0: sh/1",
            "BUG: KASAN: use-after-free in f",
            "watchdog: BUG: soft lockup - CPU#0 stuck for 22s!",
            "Oops: 0002 [#1] SMP",
            "Kernel panic - not syncing: no",
            "Call Trace:",
            "kmemleak: 1 new suspected memory leaks",
            "DMAR: [DMA Read NO_PASID] Request device [00:02.0] fault addr 0x1000",
        ] {
            for prefix in ["", "[    1.5] ", "[    1.5][    T1] "] {
                let console = format!("{prefix}{text}\r\nCall Trace:\r\n");
                assert_eq!(events(&console), [report(text)]);
            }
        }
    }

    #[test]
    fn a_warning_that_the_host_causes_is_ignored_and_hides_no_report() {
        let from_driver = "WARNING: hw/eq.rs:7 at probe+0x1/0x2 [ferry], CPU#0: swapper/0/1";
        for text in [
            "unchecked MSR access error: RDMSR from 0xc0010117 at rIP: 0xffff (f+0x6/0x30)",
            "unchecked MSR access error: WRMSR to 0x48 (tried to write 0x01) at rIP: 0xffff (f+0x4/0x20)",
            "WARNING: arch/x86/kernel/fpu/xstate.c:640 at f+0x1/0x2, CPU#0: swapper/0",
            "WARNING: arch/x86/kernel/cpu/amd.c:1175 at init_amd+0x1/0x2, CPU#1: swapper/1/0",
            "WARNING: arch/x86/events/intel/core.c:1 at f+0x1/0x2, CPU#1: cpuhp/1/22",
        ] {
            let console = format!("[ 0.1] {text}\r\n[ 0.1] Call Trace:\r\n");
            assert_eq!(events(&console), [], "{text}");
            for real in [from_driver, "Call Trace:", "Kernel panic - not syncing: no"] {
                assert_eq!(events(&format!("{console}{real}\n")), [report(real)]);
            }
        }
        // A line of `HOST_REMARKS` has no stack trace of its own, so the next stack trace is a
        // report.
        let console = "WARNING: BIOS bug: CPU MTRRs don't cover all of memory\nCall Trace:";
        assert_eq!(events(console), [report("Call Trace:")]);
    }

    #[test]
    fn a_similar_warning_from_a_module_or_a_program_is_a_report() {
        for text in [
            "unchecked MSR access error: RDMSR from 0x1 at rIP: 0xffff (f+0x6/0x30 [mine])",
            "WARNING: arch/x86/kernel/cpu/common.c:470 at f+0x1/0x2, CPU#0: insmod/99",
            "WARNING: drivers/infiniband/core/device.c:1 at f+0x1/0x2, CPU#0: swapper/0/1",
        ] {
            let events = events(&format!("{text}\nCall Trace:\n"));
            assert!(
                matches!(events[..], [GuestEvent::KernelReport(_)]),
                "{text}"
            );
        }
    }

    #[test]
    fn a_failure_of_kvm_is_recognised_only_in_qemus_own_output() {
        let failure = "KVM internal error. Suberror: 3";
        let output = format!("KVM: injection failed, MSI lost\n{failure}\nextra data[0]: 0x1\n");
        let log = Log::default();
        let mut qemu_events = Vec::new();
        log.watch_qemu(output.as_bytes(), |event| qemu_events.push(event));
        assert_eq!(qemu_events, [GuestEvent::KvmFailed(failure.into())]);
        assert_eq!(log.text(), output);
        // A guest can print anything on its console.
        assert_eq!(events(&output), []);
    }

    #[test]
    fn the_oom_killer_excuses_exactly_one_stack_trace() {
        let console = "[ 9.1] tail invoked oom-killer: gfp_mask=0x140cca\n\
            [ 9.1] Call Trace:\n\
            [ 9.2] Out of memory: Killed process 81 (tail) total-vm:1kB\n\
            [ 9.9] Call Trace:\n";
        let killed = GuestEvent::OutOfMemory("killed process 81 (tail)".into());
        assert_eq!(events(console), [killed, report("Call Trace:")]);
    }
}
