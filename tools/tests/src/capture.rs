// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `--pcap`: Wireshark and Scapy, which share no code with Ferry, must read the RoCE device's
//! packets as they were meant.
//!
//! `--pcap` records the packets between the guests in a file. `verbs` is the test program in
//! `tools/tests/verbs`.

use crate::{
    runner::Plan,
    support::{Run, ferry, scratch, source_of},
};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
    process::Command,
};

const PCAP_FILE: &str = "all opcodes.pcap";

/// The bits of a BTH opcode that name the transport service.
const SERVICE_MASK: u64 = 0xe0;
/// The reliable datagram service, which RoCE devices do not have.
const SERVICE_RD: u64 = 0x40;
/// Congestion notification packets, which the device does not send.
const SERVICE_CNP: u64 = 0x80;
/// An RC opcode that is reserved, though Wireshark has a name for it.
const RESERVED_OPCODE: u64 = 0x15;

/// A packet's header fields, by Wireshark's names without `infiniband.`.
type Packet<'a> = BTreeMap<&'a str, u64>;

/// Runs a command in `dir`, in the guests' root file system with tshark and Scapy added. Returns
/// the command's output.
fn run_tool(dir: &Path, argv: &[&str]) -> String {
    let program = fs::canonicalize("build/ferry").expect("ferry is not built");
    Command::new(program)
        .args([
            "exec",
            "--package",
            "tshark",
            "--package",
            "python3-scapy",
            "--",
        ])
        .args(argv)
        .current_dir(dir)
        .succeed()
        .stdout
}

/// Parses a decimal number, or a hexadecimal one with `0x`.
fn parse_number(text: &str) -> Option<u64> {
    match text.strip_prefix("0x") {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Parses a field as tshark prints it. Returns `None` if the packet lacks the field.
fn parse_tshark_field(field: &str, text: &str) -> Option<u64> {
    // tshark prints some fields twice, and `immdt` and `ieth` as bare hexadecimal bytes.
    let value = text.split(',').next()?;
    if field == "immdt" || field == "ieth" {
        return u64::from_str_radix(value.trim_start_matches("0x"), 16).ok();
    }
    parse_number(value)
}

/// Parses a line of `verbs every_opcode`, which has `FIELD=VALUE` words for a packet that it
/// expects.
fn parse_expected_packet(line: &str) -> Packet<'_> {
    let mut packet = Packet::new();
    for word in line.split(' ') {
        let (field, value) = word.split_once('=').expect("a word is not FIELD=VALUE");
        packet.insert(field, value.parse().expect("a value is not a number"));
    }
    packet
}

/// Has tshark decode `fields` of each RoCE packet in the capture.
fn decode<'a>(dir: &Path, fields: &BTreeSet<&'a str>) -> Vec<Packet<'a>> {
    let options: Vec<String> = fields
        .iter()
        .map(|field| format!("-einfiniband.{field}"))
        .collect();
    let mut argv = vec![
        "tshark",
        "-r",
        PCAP_FILE,
        "-Y",
        "infiniband",
        "-T",
        "fields",
    ];
    argv.extend(options.iter().map(String::as_str));

    let mut packets = Vec::new();
    for line in run_tool(dir, &argv).lines() {
        let mut packet = Packet::new();
        // tshark prints the columns in the order of the `-e` options, which is that of `fields`.
        for (&field, text) in fields.iter().zip(line.split('\t')) {
            if let Some(value) = parse_tshark_field(field, text) {
                packet.insert(field, value);
            }
        }
        packets.push(packet);
    }
    packets
}

/// The packets that tshark finds malformed or warns of, one to a line.
fn faulty_packets(dir: &Path) -> String {
    let argv = [
        "tshark",
        "-r",
        PCAP_FILE,
        "-oip.check_checksum:TRUE",
        // RoCE has no UDP checksum, not even over IPv6, where tshark would otherwise object.
        "-oudp.ignore_ipv6_zero_checksum:TRUE",
        "-Y",
        "_ws.malformed || _ws.expert.severity >= warning",
    ];
    run_tool(dir, &argv)
}

/// The BTH opcodes that Wireshark knows and that a RoCE device can send.
fn opcodes_known_to_wireshark(dir: &Path) -> BTreeSet<u64> {
    let mut opcodes = BTreeSet::new();
    for line in run_tool(dir, &["tshark", "-G", "values"]).lines() {
        let columns: Vec<&str> = line.split('\t').collect();
        // A line that starts with `V` gives the name of one value of a field.
        if let ["V", "infiniband.bth.opcode", value, ..] = columns[..] {
            opcodes.extend(parse_number(value));
        }
    }
    opcodes.remove(&RESERVED_OPCODE);
    opcodes.retain(|opcode| ![SERVICE_RD, SERVICE_CNP].contains(&(opcode & SERVICE_MASK)));
    opcodes
}

/// A guest sends a packet of every opcode that Wireshark knows and a RoCE device can send. Each
/// must be in the capture with the fields that were posted, be well formed, and have the right
/// ICRC.
fn every_opcode() {
    let scratch = scratch();
    let dir = scratch.path();
    let outcome = ferry("run --device roce --timeout 300 --share . --pcap")
        .arg(dir.join(PCAP_FILE))
        .args(["--", "build/tests/verbs", "every_opcode"])
        .succeed();
    let expected: Vec<Packet<'_>> = outcome
        .stdout
        .trim()
        .lines()
        .map(parse_expected_packet)
        .collect();

    let fields = expected
        .iter()
        .flat_map(|packet| packet.keys().copied())
        .collect();
    let captured = decode(dir, &fields);
    for wanted in &expected {
        let matches = |packet: &Packet<'_>| {
            wanted
                .iter()
                .all(|(field, value)| packet.get(field) == Some(value))
        };
        assert!(
            captured.iter().any(matches),
            "tshark did not find {wanted:?} in {captured:?}"
        );
    }
    assert_eq!(faulty_packets(dir), "");

    let sent_opcodes: BTreeSet<u64> = expected.iter().map(|packet| packet["bth.opcode"]).collect();
    assert_eq!(opcodes_known_to_wireshark(dir), sent_opcodes);

    // The script prints `True` for each packet whose ICRC is the one that Scapy computes.
    let icrc_is_right = run_tool(
        dir,
        &["python3", "-c", &source_of("check_icrc.py"), PCAP_FILE],
    );
    assert_eq!(icrc_is_right, "True\n".repeat(captured.len()));
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    plan.test("packets/capture", every_opcode);
}
