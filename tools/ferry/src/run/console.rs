// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Keeps and watches a guest's kernel log.

use super::supervisor::News;
use ferry_protocol::wire::LOG_END;
use parking_lot::Mutex;
use std::{
    collections::VecDeque,
    io::{BufRead, BufReader, Read},
    sync::Arc,
};

const KEPT_LINES: usize = 400;

/// A longer line is taken in pieces.
const LONGEST_LINE: u64 = 4096;

/// How warnings, oopses and the reports of the debug kernel's checkers begin a line.
const REPORTS: [&str; 4] = ["WARNING:", "BUG:", "Oops:", "Kernel panic"];
/// The same for those whose line begins with the name of a part of the kernel.
const NAMED_REPORTS: [(&str, &str); 3] = [
    ("kmemleak:", "suspected memory leaks"),
    ("DMAR:", "fault addr"),
    ("watchdog:", " BUG:"),
];
/// Any other report has one too.
const STACK: &str = "Call Trace:";
/// After these the kernel shows a stack although nothing is wrong with it.
const MEMORY_DUMPS: [&str; 2] = [" invoked oom-killer: ", ": page allocation failure: "];

/// The kernel shows a stack after this, and goes on as if the register were there. A hypervisor
/// causes it, by offering a feature of the CPU without its register.
const MISSING_REGISTER: &str = "unchecked MSR access error: ";
/// The kernel's code that sets up the CPUs, and warns when the host's are not as it expects.
const PLATFORM_CODE: [&str; 7] = [
    "arch/x86/events/",
    "arch/x86/kernel/apic/apic.c",
    "arch/x86/kernel/cpu/",
    "arch/x86/kernel/fpu/xstate.c",
    "arch/x86/kernel/kvm",
    "arch/x86/kernel/smpboot.c",
    "arch/x86/kernel/tsc",
];
/// The tasks that boot the kernel and its CPUs.
const BOOT_TASKS: [&str; 2] = [": swapper", ": cpuhp/"];
/// These begin as warnings do, but are remarks on the host, and have no stack of their own.
const PLATFORM_REMARKS: [&str; 3] = [
    "WARNING: BIOS bug: ",
    "WARNING: This combination of AMD",
    "WARNING: SMP operation may be",
];

/// How the two drivers begin to say that a device has stopped serving, or serves again.
const DEVICE_NEWS: [&str; 6] = [
    "closing the admin queue: ",
    "stopping the device: ",
    "restarted the device ",
    "giving up on the device ",
    "The device didn't send any completion ",
    "the device cannot be stopped",
];

fn device_news(line: &str) -> Option<&str> {
    DEVICE_NEWS
        .iter()
        .find_map(|start| Some(&line[line.find(start)?..]))
}

/// A line without the time and the task that the kernel puts in front.
fn message(mut line: &str) -> &str {
    while let Some((_, rest)) = line.strip_prefix('[').and_then(|line| line.split_once(']')) {
        line = rest;
    }
    line.trim_start()
}

/// Whether a line begins a report with a stack that the host's CPU or hypervisor has caused.
fn is_caused_by_host(text: &str) -> bool {
    if let Some(place) = text.strip_prefix(MISSING_REGISTER) {
        // The place ends in the name of its module, if it is in one.
        return !place.ends_with("])");
    }
    let Some(warning) = text.strip_prefix("WARNING: ") else {
        return false;
    };
    PLATFORM_CODE.iter().any(|file| warning.starts_with(file))
        && BOOT_TASKS.iter().any(|task| warning.contains(task))
}

/// Tells what a log's lines mean.
#[derive(Default)]
struct Reader {
    /// The stacks that are yet to come for lack of memory, or because of the host.
    harmless_stacks: usize,
    has_report: bool,
}

impl Reader {
    fn read(&mut self, line: &str) -> Option<News> {
        let text = message(line);
        if line.ends_with(LOG_END) {
            return Some(News::LogEnd);
        } else if MEMORY_DUMPS.iter().any(|sign| text.contains(sign)) {
            self.harmless_stacks += 1;
            let failed = text.split_once(MEMORY_DUMPS[1]);
            return failed
                .map(|(name, _)| News::OutOfMemory(format!("an allocation failed in {name}")));
        } else if let Some(rest) = text.strip_prefix("Out of memory") {
            let words = rest
                .trim_start_matches([':', ' '])
                .split(" total-vm")
                .next();
            return words.map(|words| News::OutOfMemory(words.replacen("Killed", "killed", 1)));
        } else if is_caused_by_host(text) {
            self.harmless_stacks += 1;
            return None;
        } else if PLATFORM_REMARKS.iter().any(|start| text.starts_with(start)) {
            return None;
        } else if text.starts_with(STACK) && self.harmless_stacks > 0 {
            self.harmless_stacks -= 1;
            return None;
        }
        let is_report = text.starts_with(STACK)
            || REPORTS.iter().any(|start| text.starts_with(start))
            || NAMED_REPORTS
                .iter()
                .any(|(start, sign)| text.starts_with(start) && text.contains(sign));
        match is_report && !std::mem::replace(&mut self.has_report, true) {
            true => Some(News::Report(text.into())),
            false => device_news(line).map(|words| News::Driver(words.into())),
        }
    }
}

/// The latest lines.
#[derive(Clone, Default)]
pub(super) struct Log(Arc<Mutex<VecDeque<String>>>);

impl Log {
    /// Reads `source` to its end, and tells `notify` of what matters. Of reports, the first does.
    pub(super) fn follow(&self, source: impl Read, mut notify: impl FnMut(News)) {
        let (mut source, mut reader) = (BufReader::new(source), Reader::default());
        let (mut bytes, mut since_report) = (Vec::new(), 0);
        while (&mut source)
            .take(LONGEST_LINE)
            .read_until(b'\n', &mut bytes)
            .is_ok_and(|n| n > 0)
        {
            let line = String::from_utf8_lossy(&bytes).trim_end().to_owned();
            bytes.clear();
            let news = reader.read(&line);
            since_report += usize::from(reader.has_report);
            // What follows a report must not push it out.
            if news != Some(News::LogEnd) && since_report < KEPT_LINES * 3 / 4 {
                let mut lines = self.0.lock();
                lines.push_back(line);
                let excess = lines.len().saturating_sub(KEPT_LINES);
                lines.drain(..excess);
            }
            news.into_iter().for_each(&mut notify);
        }
    }

    pub(super) fn text(&self) -> String {
        self.0.lock().iter().flat_map(|line| [line, "\n"]).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn news(log: &str) -> Vec<News> {
        let mut all = Vec::new();
        Log::default().follow(log.as_bytes(), |news| all.push(news));
        all
    }

    #[test]
    fn only_the_kernels_reports_are_faults() {
        for line in [
            "[    1.5] mydriver: DEBUG: ready",
            "[    1.5] DEBUG: ready",
            "[    1.5] OopsTest[77]: segfault at 0",
            "[    1.5][   T77] nvme0: WARNING: no such Call Trace: here",
        ] {
            assert_eq!(news(line), [], "{line}");
        }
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
            for start in ["", "[    1.5] ", "[    1.5][    T1] "] {
                assert_eq!(
                    news(&format!("{start}{text}\r\nCall Trace:\r\n")),
                    [News::Report(text.into())]
                );
            }
        }
    }

    #[test]
    fn what_the_host_causes_is_no_fault_and_hides_none() {
        let driver = "WARNING: hw/eq.rs:7 at probe+0x1/0x2 [ferry], CPU#0: swapper/0/1";
        for text in [
            "unchecked MSR access error: RDMSR from 0xc0010117 at rIP: 0xffff (f+0x6/0x30)",
            "unchecked MSR access error: WRMSR to 0x48 (tried to write 0x01) at rIP: 0xffff (f+0x4/0x20)",
            "WARNING: arch/x86/kernel/fpu/xstate.c:640 at f+0x1/0x2, CPU#0: swapper/0",
            "WARNING: arch/x86/kernel/cpu/amd.c:1175 at init_amd+0x1/0x2, CPU#1: swapper/1/0",
            "WARNING: arch/x86/events/intel/core.c:1 at f+0x1/0x2, CPU#1: cpuhp/1/22",
        ] {
            let log = format!("[ 0.1] {text}\r\n[ 0.1] Call Trace:\r\n");
            assert_eq!(news(&log), [], "{text}");
            for fault in [driver, "Call Trace:", "Kernel panic - not syncing: no"] {
                assert_eq!(
                    news(&format!("{log}{fault}\n")),
                    [News::Report(fault.into())]
                );
            }
        }
        let remark = "WARNING: BIOS bug: CPU MTRRs don't cover all of memory\n";
        assert_eq!(
            news(&format!("{remark}Call Trace:")),
            [News::Report("Call Trace:".into())]
        );
    }

    #[test]
    fn the_same_from_a_module_or_a_program_is_a_fault() {
        for text in [
            "unchecked MSR access error: RDMSR from 0x1 at rIP: 0xffff (f+0x6/0x30 [mine])",
            "WARNING: arch/x86/kernel/cpu/common.c:470 at f+0x1/0x2, CPU#0: insmod/99",
            "WARNING: drivers/infiniband/core/device.c:1 at f+0x1/0x2, CPU#0: swapper/0/1",
        ] {
            assert!(
                matches!(
                    news(&format!("{text}\nCall Trace:\n"))[..],
                    [News::Report(_)]
                ),
                "{text}"
            );
        }
    }

    #[test]
    fn lack_of_memory_excuses_one_stack() {
        let log = "[ 9.1] tail invoked oom-killer: gfp_mask=0x140cca\n[ 9.1] Call Trace:\n\
            [ 9.2] Out of memory: Killed process 81 (tail) total-vm:1kB\n[ 9.9] Call Trace:\n";
        let killed = News::OutOfMemory("killed process 81 (tail)".into());
        assert_eq!(news(log), [killed, News::Report("Call Trace:".into())]);
    }
}
