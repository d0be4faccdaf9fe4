// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--pcap`, as Wireshark and Scapy read it.

use crate::{
    ferry::{ferry, outcome, scratch},
    plan::Plan,
};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

const FILE: &str = "all opcodes.pcap";
/// Prints whether each CRC is right.
const SCAPY: &str = "
import sys
from scapy.all import raw, rdpcap
from scapy.contrib.roce import BTH
for packet in rdpcap(sys.argv[1]):
    if BTH in packet:
        print(packet[BTH].compute_icrc(None) == raw(packet)[-4:])
";
/// The reliable datagram service, which RoCE devices do not have, and congestion notifications.
const UNUSED_SERVICES: [u64; 2] = [0x40, 0x80];
const RESERVED: u64 = 0x15;

type Packet<'a> = BTreeMap<&'a str, u64>;

fn judge(dir: &Path, words: &[&str]) -> String {
    let program = fs::canonicalize("build/ferry").expect("ferry is not built");
    let mut command = std::process::Command::new(program);
    command.args(ferry("exec --package tshark --package python3-scapy --").get_args());
    outcome(command.args(words).current_dir(dir))
        .expect_status(0)
        .out
}

/// tshark shows some fields as bytes, and repeats some.
fn number(field: &str, text: &str) -> Option<u64> {
    let text = text.split(',').next()?;
    match text
        .strip_prefix("0x")
        .or(["immdt", "ieth"].contains(&field).then_some(text))
    {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

fn posted(line: &str) -> Packet<'_> {
    let fields = line
        .split(' ')
        .map(|word| word.split_once('=').expect("no field"));
    fields
        .map(|(name, value)| (name, value.parse().expect("no number")))
        .collect()
}

fn decoded<'a>(dir: &Path, fields: &BTreeSet<&'a str>) -> Vec<Packet<'a>> {
    let options: Vec<String> = fields
        .iter()
        .map(|name| format!("-einfiniband.{name}"))
        .collect();
    let mut words = vec!["tshark", "-r", FILE, "-Y", "infiniband", "-T", "fields"];
    words.extend(options.iter().map(String::as_str));
    let packet = |line: &str| {
        let values = fields.iter().zip(line.split('\t'));
        values
            .filter_map(|(&name, text)| Some((name, number(name, text)?)))
            .collect()
    };
    judge(dir, &words).lines().map(packet).collect()
}

fn every_opcode() {
    let scratch = scratch();
    let dir = scratch.path();
    let mut run = ferry("run --device roce --timeout 300 --share . --pcap");
    run.arg(dir.join(FILE))
        .args(["--", "build/tests/verbs", "every_opcode"]);
    let lines = outcome(&mut run).expect_status(0).out;
    let posted: Vec<Packet<'_>> = lines.trim().lines().map(posted).collect();

    let decoded = decoded(
        dir,
        &posted
            .iter()
            .flat_map(|packet| packet.keys().copied())
            .collect(),
    );
    for wanted in &posted {
        let is_it = |packet: &Packet<'_>| {
            wanted
                .iter()
                .all(|(name, value)| packet.get(name) == Some(value))
        };
        assert!(
            decoded.iter().any(is_it),
            "tshark did not find {wanted:?} in {decoded:?}"
        );
    }
    // RoCE has no UDP checksum, over IPv6 either.
    let checks = [
        "-oip.check_checksum:TRUE",
        "-oudp.ignore_ipv6_zero_checksum:TRUE",
    ];
    let faulty = "_ws.malformed || _ws.expert.severity >= warning";
    assert_eq!(
        judge(
            dir,
            &["tshark", "-r", FILE, checks[0], checks[1], "-Y", faulty]
        ),
        ""
    );

    let values = judge(dir, &["tshark", "-G", "values"]);
    let known = values
        .lines()
        .filter_map(|line| line.strip_prefix("V\tinfiniband.bth.opcode\t"));
    let known = known.filter_map(|rest| number("", rest.split('\t').next()?));
    let known: BTreeSet<u64> = known
        .filter(|opcode| *opcode != RESERVED && !UNUSED_SERVICES.contains(&(opcode & 0xe0)))
        .collect();
    assert_eq!(
        known,
        posted.iter().map(|packet| packet["bth.opcode"]).collect()
    );

    let verdicts = judge(dir, &["python3", "-c", SCAPY, FILE]);
    assert_eq!(verdicts, "True\n".repeat(decoded.len()));
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("packets/capture", every_opcode);
}
