// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry doctor`: reports what the host lacks for `ferry run`, and where the host cannot confine
//! QEMU and virtiofsd fully.
//!
//! Each line begins with `ok`, `note` or `lacks`. Only `lacks` means that no run can work. The
//! command changes nothing.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests.

use crate::{
    confinement::{self, Filter, RENAME_ABI, SOCKET_ABI, TRUNCATE_ABI},
    cpu, share,
};
use anyhow::Result;
use ferry_protocol::Stream;
use ferry_setup::{Setup, doctor::Finding};
use landlock::ABI;
use std::thread;

/// Returns the `note` line for a missing feature. A `Finding` is one line of the report.
fn note(missing: &str, consequence: &str) -> Finding {
    Finding::Note(format!("no {missing}: {consequence}"))
}

fn check_kvm() -> Finding {
    if cpu::has_kvm() {
        return Finding::Ok("KVM".into());
    }
    note(
        "KVM",
        "guests are slower; it takes a CPU with vmx or svm, and access to /dev/kvm",
    )
}

fn check_seccomp() -> Finding {
    // A filter cannot be removed, so a short-lived thread loads it.
    let probe = thread::spawn(|| Filter::new()?.load());
    match probe.join() {
        Ok(Ok(())) => Finding::Ok("seccomp".into()),
        _ => Finding::Lacks("seccomp: a run takes a kernel with CONFIG_SECCOMP_FILTER".into()),
    }
}

/// Reports on the kernel's Landlock `abi`. Only the oldest missing ABI is named, since the note on
/// it covers the newer ones too.
fn check_landlock(abi: ABI) -> Finding {
    if abi < ABI::V1 {
        note(
            "Landlock",
            "QEMU and virtiofsd are not confined to their run's files",
        )
    } else if abi < RENAME_ABI {
        note(
            "Landlock ABI 2",
            "the virtiofsd of a writable share is not confined to it, \
            that of a read-only share can truncate files, \
            and QEMU and virtiofsd can connect to your Unix sockets",
        )
    } else if abi < TRUNCATE_ABI {
        note(
            "Landlock ABI 3",
            "the virtiofsd of a read-only share can truncate files, \
            and QEMU and virtiofsd can connect to your Unix sockets",
        )
    } else if abi < SOCKET_ABI {
        note(
            "Landlock ABI 9",
            "QEMU and virtiofsd can connect to your Unix sockets",
        )
    } else {
        Finding::Ok("Landlock".into())
    }
}

/// Reports whether Ferry can inspect the file names that a guest passes to virtiofsd, to refuse
/// those that lead out of a share.
fn check_share_names() -> Finding {
    const FEATURE: &str = "check of the names in a share";
    if share::can_check_names() {
        return Finding::Ok(FEATURE.into());
    }
    note(
        FEATURE,
        "a changed guest kernel can leave a writable share, where only Landlock stops it, \
        and not from changing modes and times; a guest cannot make a set-group-id directory",
    )
}

fn format_line(finding: &Finding) -> String {
    match finding {
        Finding::Ok(text) => format!("ok      {text}\n"),
        Finding::Note(text) => format!("note    {text}\n"),
        Finding::Lacks(text) => format!("lacks   {text}\n"),
    }
}

/// Runs `ferry doctor`. The exit status is 1 if the host lacks something that every run needs.
pub(crate) fn doctor() -> Result<u8> {
    // `examine` checks Ferry's installation or checkout. The other checks are of the host's kernel.
    let mut findings = ferry_setup::doctor::examine(&Setup::locate()?)?;
    findings.push(check_kvm());
    findings.push(check_seccomp());
    findings.push(check_landlock(confinement::landlock_abi()));
    findings.push(check_share_names());

    let text: String = findings.iter().map(format_line).collect();
    Stream::Out.write(text.as_bytes())?;
    let is_lacking = findings
        .iter()
        .any(|finding| matches!(finding, Finding::Lacks(_)));
    Ok(is_lacking.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_older_landlock_gets_a_note_on_what_is_not_confined() {
        for (abi, expected_start) in [
            (
                ABI::Unsupported,
                "note    no Landlock: QEMU and virtiofsd are not confined",
            ),
            (
                ABI::V1,
                "note    no Landlock ABI 2: the virtiofsd of a writable share",
            ),
            (
                ABI::V2,
                "note    no Landlock ABI 3: the virtiofsd of a read-only share",
            ),
            (
                ABI::V6,
                "note    no Landlock ABI 9: QEMU and virtiofsd can connect",
            ),
            (ABI::V9, "ok      Landlock\n"),
        ] {
            let line = format_line(&check_landlock(abi));
            assert!(line.starts_with(expected_start), "{line}");
        }
    }
}
