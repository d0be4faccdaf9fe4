// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry doctor`: what the host lacks, and what is not confined on it. It changes nothing.

use crate::{
    confinement::{self, Filter, RENAME_ABI, SOCKET_ABI},
    share,
};
use anyhow::Result;
use ferry_protocol::Stream;
use ferry_setup::{Setup, doctor::Finding};
use landlock::ABI;
use std::thread;

#[derive(Default)]
struct Report {
    text: String,
    is_lacking: bool,
}

impl Report {
    fn line(&mut self, verdict: &str, what: &str) {
        self.text += &format!("{verdict:<8}{what}\n");
    }

    fn need(&mut self, holds: bool, what: &str, remedy: &str) {
        match holds {
            true => self.line("ok", what),
            false => self.line("lacks", &format!("{what}: {remedy}")),
        }
        self.is_lacking |= !holds;
    }

    fn like(&mut self, holds: bool, what: &str, consequence: &str) {
        match holds {
            true => self.line("ok", what),
            false => self.line("note", &format!("no {what}: {consequence}")),
        }
    }

    /// Names only the first thing that Landlock lacks, since that includes the others.
    fn examine_landlock(&mut self, abi: ABI) {
        let steps = [
            (
                ABI::V1,
                "Landlock",
                "QEMU and virtiofsd are not confined to their run's files",
            ),
            (
                RENAME_ABI,
                "Landlock ABI 2",
                "the virtiofsd of a writable share is not confined to it, and QEMU and virtiofsd can connect to your Unix sockets",
            ),
            (
                SOCKET_ABI,
                "Landlock ABI 9",
                "QEMU and virtiofsd can connect to your Unix sockets",
            ),
        ];
        match steps.into_iter().find(|(needed, ..)| abi < *needed) {
            Some((_, what, consequence)) => self.like(false, what, consequence),
            None => self.line("ok", "Landlock"),
        }
    }

    fn examine_confinement(&mut self) {
        let has_seccomp = thread::spawn(|| Filter::new()?.load())
            .join()
            .is_ok_and(|it| it.is_ok());
        self.need(
            has_seccomp,
            "seccomp",
            "a run takes a kernel with CONFIG_SECCOMP_FILTER",
        );
        self.examine_landlock(confinement::landlock_abi());
        let unchecked = "a changed guest kernel can leave a writable share, where only Landlock stops it, \
            and not from changing modes and times; a guest cannot make a set-group-id directory";
        self.like(
            share::can_check_names(),
            "check of the names in a share",
            unchecked,
        );
    }
}

/// The status is 1 if something that is needed is lacking.
pub(crate) fn examine() -> Result<u8> {
    let mut report = Report::default();
    for finding in ferry_setup::doctor::examine(&Setup::locate()?)? {
        match finding {
            Finding::Ok(what) => report.line("ok", &what),
            Finding::Note(what) => report.line("note", &what),
            Finding::Lacks(what) => {
                report.line("lacks", &what);
                report.is_lacking = true;
            }
        }
    }
    let slow = "guests are slower; it takes a CPU with vmx or svm, and access to /dev/kvm";
    report.like(crate::cpu::has_kvm(), "KVM", slow);
    report.examine_confinement();
    Stream::Out.write(report.text.as_bytes())?;
    Ok(report.is_lacking.into())
}

#[test]
fn the_doctor_says_what_an_older_landlock_leaves_open() {
    for (abi, words) in [
        (
            ABI::Unsupported,
            "note    no Landlock: QEMU and virtiofsd are not confined",
        ),
        (
            ABI::V1,
            "note    no Landlock ABI 2: the virtiofsd of a writable share",
        ),
        (
            ABI::V6,
            "note    no Landlock ABI 9: QEMU and virtiofsd can connect",
        ),
        (ABI::V9, "ok      Landlock\n"),
    ] {
        let mut report = Report::default();
        report.examine_landlock(abi);
        assert!(
            report.text.starts_with(words) && !report.is_lacking,
            "{}",
            report.text
        );
    }
}
