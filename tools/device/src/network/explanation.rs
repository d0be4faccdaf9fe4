// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The lines that explain a `ferry run` which has failed or timed out: the NICs' latest failures,
//! and what their QPs are still waiting for.

use super::Network;
use crate::{
    check::QpAddress,
    nic::{PendingSend, QpWait},
    trace::NicName,
};
use std::{cmp::Reverse, net::Ipv6Addr};

const MAX_FAILURE_LINES: usize = 6;
const MAX_SEND_LINES: usize = 6;
const MAX_RECEIVE_LINES: usize = 4;

/// Formats 4100 as `4,100`.
fn with_commas(number: u64) -> String {
    if number < 1000 {
        return number.to_string();
    }
    format!("{},{:03}", with_commas(number / 1000), number % 1000)
}

fn describe_receives(name: NicName, qp_num: u32, count: u32) -> String {
    if count == 1 {
        return format!("{name} qp {qp_num:#x}: a receive is waiting for a message");
    }
    let count = with_commas(count.into());
    format!("{name} qp {qp_num:#x}: {count} receives are waiting for messages")
}

impl Network {
    /// Returns the latest failures of WRs and admin commands, oldest first, and forgets all
    /// failures.
    pub fn take_failures(&self) -> Vec<String> {
        let mut failures = Vec::new();
        for nic in 0..self.nic_count() {
            let device = self.lock(nic);
            let host = &device.nic().host;
            for failure in host.failures.take() {
                failures.push((host.name, failure));
            }
        }
        failures.sort_by_key(|(_, failure)| failure.time);
        let latest = &failures[failures.len().saturating_sub(MAX_FAILURE_LINES)..];
        latest
            .iter()
            .map(|(name, failure)| format!("{name} {}", failure.text))
            .collect()
    }

    /// Names a QP by its NIC, or by its GID if no NIC has the GID.
    fn name_qp(&self, QpAddress { gid, qp_num }: QpAddress) -> String {
        match (0..self.nic_count()).find(|&nic| self.lock(nic).has_gid(gid)) {
            Some(nic) => format!("{} qp {qp_num:#x}", self.name(nic)),
            None => format!("{} qp {qp_num:#x}", Ipv6Addr::from(gid).to_canonical()),
        }
    }

    fn describe_send(&self, name: NicName, send: &PendingSend) -> String {
        let peer = self.name_qp(send.peer);
        let state = match send.retries {
            0 => "has not ended".into(),
            1 => "has been retried once".into(),
            retries => format!("has been retried {} times", with_commas(retries)),
        };
        let mut cause = String::new();
        // A NIC does not know its peer's name, so its text says "the peer".
        if let Some(text) = &send.cause {
            let text = text
                .replace("the peer's QP", &peer)
                .replace("the peer", &peer);
            cause = format!(", because {text}");
        }
        // The line is to name the peer only once, so the destination is left out if the cause has
        // it.
        let destination = if cause.contains(&peer) {
            String::new()
        } else {
            format!(" to {peer}")
        };
        format!(
            "{name} qp {:#x}: {}{destination} {state}{cause}",
            send.qp_num, send.operation
        )
    }

    /// Returns lines on what QPs are waiting for: first the send WRs that have been retried most
    /// often, and then posted receives.
    pub fn describe_waits(&self) -> Vec<String> {
        let mut sends = Vec::new();
        let mut receive_lines = Vec::new();
        for nic in 0..self.nic_count() {
            let name = self.name(nic);
            let waits = self.lock(nic).waits();
            for wait in waits {
                match wait {
                    QpWait::Send(send) => sends.push((name, send)),
                    QpWait::Receives { qp_num, count } => {
                        receive_lines.push(describe_receives(name, qp_num, count))
                    }
                }
            }
        }
        let waiting_qps = sends.len() + receive_lines.len();
        sends.sort_by_key(|(_, send)| Reverse(send.retries));

        let mut lines = Vec::new();
        for (name, send) in sends.iter().take(MAX_SEND_LINES) {
            lines.push(self.describe_send(*name, send));
        }
        lines.extend(receive_lines.into_iter().take(MAX_RECEIVE_LINES));
        let omitted = waiting_qps - lines.len();
        if omitted > 0 {
            lines.push(format!(
                "more QPs are waiting: {}",
                with_commas(omitted as u64)
            ));
        }
        lines
    }
}
