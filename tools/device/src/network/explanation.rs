// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A few lines on what has failed in a network, and on what is still waiting.

use super::Network;
use crate::{check::QpAddress, nic::Wait, trace::NicName};
use std::net::Ipv6Addr;

const FAILURES: usize = 6;
const REQUESTS: usize = 6;
const MESSAGES: usize = 4;

/// 4100 as `4,100`.
fn grouped(number: u64) -> String {
    match number {
        ..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

impl Network {
    /// The latest failed requests and commands, oldest first. They are forgotten by this.
    pub fn take_failures(&self) -> Vec<String> {
        let mut all = Vec::new();
        for nic in 0..self.nics() {
            let device = self.lock(nic);
            let host = &device.nic().host;
            let own = host.failures.take().into_iter();
            all.extend(own.map(|(time, text)| (time, format!("{} {text}", host.name))));
        }
        all.sort_by_key(|&(time, _)| time);
        all.drain(all.len().saturating_sub(FAILURES)..)
            .map(|(_, line)| line)
            .collect()
    }

    fn peer_name(&self, QpAddress { gid, qp }: QpAddress) -> String {
        match (0..self.nics()).find(|&nic| self.lock(nic).has_address(gid)) {
            Some(nic) => format!("{} qp {qp:#x}", self.name(nic)),
            None => format!("{} qp {qp:#x}", Ipv6Addr::from(gid).to_canonical()),
        }
    }

    fn describe_wait(&self, name: NicName, wait: &Wait) -> String {
        let (qp, operation, peer, retries, cause) = match *wait {
            Wait::Message { qp, receives: 1 } => {
                return format!("{name} qp {qp:#x}: a receive is waiting for a message");
            }
            Wait::Message { qp, receives } => {
                let count = grouped(receives.into());
                return format!("{name} qp {qp:#x}: {count} receives are waiting for messages");
            }
            Wait::Request {
                qp,
                operation,
                peer,
                retries,
                ref cause,
            } => (qp, operation, self.peer_name(peer), retries, cause),
        };
        let state = match retries {
            0 => "has not ended".into(),
            1 => "has been retried once".into(),
            _ => format!("has been retried {} times", grouped(retries)),
        };
        let cause = cause
            .as_ref()
            .map_or(String::new(), |cause| format!(", because {cause}"));
        let cause = cause
            .replace("the peer's QP", &peer)
            .replace("the peer", &peer);
        let to = if cause.contains(&peer) {
            String::new()
        } else {
            format!(" to {peer}")
        };
        format!("{name} qp {qp:#x}: {operation}{to} {state}{cause}")
    }

    /// What QPs are waiting for: the requests that have been retried most, and then receives.
    pub fn waits(&self) -> Vec<String> {
        let (mut requests, mut messages) = (Vec::new(), Vec::new());
        for nic in 0..self.nics() {
            let (name, waits) = (self.name(nic), self.lock(nic).waits());
            for wait in waits {
                match wait {
                    Wait::Request { retries, .. } => requests.push((retries, name, wait)),
                    Wait::Message { .. } => messages.push((0, name, wait)),
                }
            }
        }
        requests.sort_by_key(|&(retries, ..)| std::cmp::Reverse(retries));
        let shown = requests
            .iter()
            .take(REQUESTS)
            .chain(messages.iter().take(MESSAGES));
        let mut lines =
            Vec::from_iter(shown.map(|(_, name, wait)| self.describe_wait(*name, wait)));
        match requests.len() + messages.len() - lines.len() {
            0 => {}
            more => lines.push(format!("more QPs are waiting: {}", grouped(more as u64))),
        }
        lines
    }
}
