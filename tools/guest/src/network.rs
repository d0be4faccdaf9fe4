// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Gives a guest its name, its addresses and its Ethernet.

use super::{netlink, retry::retry};
use anyhow::{Context, Result};
use ferry_protocol::wire::Boot;
use std::{fs, io, net::Ipv4Addr};

/// In `/proc/net/if_inet6`, the flag of an address that cannot be used yet.
const TENTATIVE: u8 = 0x40;

/// Each interface has a subnet. They are from ranges that are reserved for examples and for
/// benchmarks, and so are no real network's.
fn address(rank: usize, interface: usize) -> Ipv4Addr {
    match interface {
        0 => Ipv4Addr::new(192, 0, 2, rank as u8 + 1),
        _ => Ipv4Addr::new(198, 18, interface as u8, rank as u8 + 1),
    }
}

/// In a user's root the file may be a link to nowhere.
fn replace(path: &str, text: &str) -> Result<()> {
    let _ = (fs::create_dir_all("/etc"), fs::remove_file(path));
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}

/// The kernel attends to a new carrier only once a second. Until then the interface counts as down
/// and has no link-local address, so nothing can be sent to or from a RoCE port's first GID.
fn check_ready(name: &str) -> io::Result<()> {
    let read = |file: &str| fs::read_to_string(format!("/sys/class/net/{name}/{file}"));
    let is_down = read("operstate")? == "down\n";
    // Reading this makes the kernel do that work at once, or waits for it if it has begun.
    read("carrier")?;
    let addresses = fs::read_to_string("/proc/net/if_inet6").unwrap_or_default();
    let is_tentative = |line: &str| {
        matches!(Vec::from_iter(line.split_whitespace())[..], [.., flags, its] if its == name
            && u8::from_str_radix(flags, 16).is_ok_and(|flags| flags & TENTATIVE != 0))
    };
    match is_down || addresses.lines().any(is_tentative) {
        true => Err(io::ErrorKind::NetworkDown.into()),
        false => Ok(()),
    }
}

pub(super) fn set_up(boot: &Boot) -> Result<()> {
    rustix::system::sethostname(format!("guest{}", boot.rank).as_bytes())?;
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    hosts.extend((0..boot.guests).map(|rank| format!("{} guest{rank}\n", address(rank, 0))));
    for unit in 1..boot.interfaces {
        let line = |rank| format!("{} guest{rank}-{unit}\n", address(rank, unit));
        hosts.extend((0..boot.guests).map(line));
    }
    replace("/etc/hosts", &hosts)?;
    replace("/etc/resolv.conf", "")?;
    if boot.interfaces > 1 {
        // They are on one switch, and each must answer for its own address only.
        fs::write("/proc/sys/net/ipv4/conf/all/arp_ignore", "1")?;
        // One NIC finds another of the same guest by ARP. Without this the kernel drops that
        // request, because its source is one of the guest's own addresses.
        fs::write("/proc/sys/net/ipv4/conf/all/accept_local", "1")?;
    }
    netlink::bring_up("lo", None).context("cannot set lo up")?;
    (0..boot.interfaces).try_for_each(|unit| {
        let name = format!("eth{unit}");
        // No other guest can have these addresses, and looking for one takes a second.
        // A kernel without IPv6 has no such file.
        let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_dad"), "0");
        netlink::add_address(&name, address(boot.rank, unit), 24)
            .and_then(|()| netlink::bring_up(&name, Some(boot.mtu)))
            .and_then(|()| retry(io::ErrorKind::NetworkDown, || check_ready(&name)))
            .with_context(|| format!("cannot set {name} up"))
    })
}
