// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The guest's side of `ferry run --check`, which finds mistakes in a program's use of RDMA.
//!
//! The agent preloads a library, built from `tools/guest/preload/`, into every dynamically linked
//! program. That library writes the program's verbs calls to a *journal*, one file for each
//! process. A thread of the agent answers the device server's questions from those journals;
//! [`ferry_protocol::check`] defines them.
//!
//! The *agent* is Ferry's process in each guest, which sets the guest up and runs commands in it.
//! The *device server* is the host process that emulates the RDMA NICs of all guests. It detects
//! the mistakes, but cannot tell which process made a call.

mod answers;
mod journal;
mod record;
mod sweeper;
mod symbols;

use crate::virtio_port;
use anyhow::Result;
use ferry_protocol::{
    channel,
    check::{self, Question, Source},
};
use journal::Journal;
use rustix::{process::setpriority_process, thread::gettid};
use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    thread,
};
use sweeper::Sweeper;
use symbols::Symbols;

const LIBRARY_PATH: &str = "/run/ferry/check/libferry-check.so";
const LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preload.so"));
/// The nice value that gives a thread the highest priority.
const HIGHEST_PRIORITY: i32 = -20;

/// The environment variable that programs need under `--check`. Without it, AddressSanitizer
/// refuses to start when another library is loaded before its own.
pub(crate) const ASAN_OPTIONS: (&str, &str) = ("ASAN_OPTIONS", "verify_asan_link_order=0");

/// Answers the device server's questions until the virtio port closes.
fn serve(mut port: &File) -> io::Result<()> {
    // `symbols` caches the names of the functions at call sites. `sweeper` deletes the journals of
    // processes that have exited.
    let mut symbols = Symbols::default();
    let mut sweeper = Sweeper::default();
    while let Some(question) = channel::receive(&mut port) {
        match question {
            // Which process and function made each of these verbs calls?
            Question::Sources(lookups) => {
                let journals = Journal::open_all();
                let sources: Vec<Source> = lookups
                    .into_iter()
                    .map(|lookup| answers::source(&journals, lookup, &mut symbols))
                    .collect();
                channel::send(port, &sources)?;
            }
            // Does the process still map the pages that it registered for this buffer?
            Question::Unmapped {
                lkey,
                address,
                dma_ranges,
            } => {
                let answer =
                    answers::first_unmapped(&Journal::open_all(), lkey, address, &dma_ranges);
                channel::send(port, &answer)?;
            }
            // How many CQEs has the program polled from one of this QP's CQs?
            Question::Polled { qp_num, is_send_cq } => {
                let answer = answers::polled_cqes(&Journal::open_all(), qp_num, is_send_cq);
                channel::send(port, &answer)?;
            }
            // Which WRs have used an MR whose pages the process had unmapped or replaced?
            Question::StaleUses => {
                let answer = answers::take_stale_uses(&Journal::open_all(), &mut symbols);
                channel::send(port, &answer)?;
            }
            // The journals of processes that have exited may be deleted. There is no answer.
            Question::Sweep => sweeper.sweep(),
        }
        // An ELF file that stayed open could keep the user from rebuilding or unmounting it.
        symbols.close_files();
    }
    Ok(())
}

/// Has the dynamic linker load the library into every program that starts from here on.
fn install_library() -> io::Result<()> {
    // Each process creates its own journal, so like /tmp, the directory is writable for every user.
    fs::create_dir_all(journal::DIRECTORY)?;
    fs::set_permissions(journal::DIRECTORY, Permissions::from_mode(0o1777))?;
    fs::write(LIBRARY_PATH, LIBRARY)?;
    // Unlike LD_PRELOAD, this file works even if `mpirun` or a script clears the environment.
    let mut preload_list = File::options()
        .create(true)
        .append(true)
        .open("/etc/ld.so.preload")?;
    // The first newline ends the last line of an existing file.
    writeln!(preload_list, "\n{LIBRARY_PATH}")
}

/// Installs the library, and starts the thread that answers the device server.
pub(crate) fn start() -> Result<()> {
    install_library()?;
    let port = virtio_port::wait_and_open(check::PORT)?;
    thread::spawn(move || {
        // The device may hold a WR until it has an answer, while the program busy-polls its CQ. So
        // this thread must be able to preempt the program.
        let _ = setpriority_process(Some(gettid()), HIGHEST_PRIORITY);
        serve(&port)
    });
    Ok(())
}
