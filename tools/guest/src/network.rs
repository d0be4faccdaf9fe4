// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sets up a guest's host name, `/etc/hosts` and Ethernet interfaces.

use crate::{netlink::route::Interface, retry::retry_on};
use anyhow::{Context, Result};
use ferry_protocol::wire::Boot;
use std::{fs, io, net::Ipv4Addr};

const PREFIX_LEN: u8 = 24;

/// Returns the address of `eth{unit}` in the guest called `guest{rank}`.
///
/// The `eth0` of all guests are in one subnet, their `eth1` in another, and so on. The subnets come
/// from the ranges that are reserved for documentation (192.0.2.0/24) and for benchmarks
/// (198.18.0.0/15), so they collide with no real network.
fn address(rank: usize, unit: usize) -> Ipv4Addr {
    // Host number 0 would be the subnet's own address.
    let host = rank as u8 + 1;
    match unit {
        0 => Ipv4Addr::new(192, 0, 2, host),
        _ => Ipv4Addr::new(198, 18, unit as u8, host),
    }
}

/// Returns the text of `/etc/hosts`. `guestN` names a guest's `eth0`, and `guestN-K` its `ethK`.
fn hosts_file(boot: &Boot) -> String {
    let mut text = String::from("127.0.0.1 localhost\n::1 localhost\n");
    for unit in 0..boot.interfaces {
        for rank in 0..boot.total_guests {
            let address = address(rank, unit);
            text += &match unit {
                0 => format!("{address} guest{rank}\n"),
                _ => format!("{address} guest{rank}-{unit}\n"),
            };
        }
    }
    text
}

/// Replaces a file in `/etc`. In a root file system from the user, the old file may be a dangling
/// symbolic link.
fn replace_etc_file(path: &str, text: &str) -> Result<()> {
    let _ = fs::create_dir_all("/etc");
    let _ = fs::remove_file(path);
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}

/// Fails with `NetworkDown` until the interface is up and its IPv6 link-local address is usable.
/// Before that, nothing can be sent to or from a RoCE port's first GID.
fn check_ready(name: &str, interface: &Interface) -> io::Result<()> {
    let read = |attribute: &str| fs::read_to_string(format!("/sys/class/net/{name}/{attribute}"));
    let is_down = read("operstate")? == "down\n";
    // The kernel handles a new carrier only once a second. Reading `carrier` makes the kernel
    // handle a pending change at once, and waits until that is done.
    read("carrier")?;
    if is_down || interface.has_tentative_address()? {
        return Err(io::ErrorKind::NetworkDown.into());
    }
    Ok(())
}

/// Gives an Ethernet interface its address, brings it up, and waits until it is usable.
fn set_up_ethernet(name: &str, address: Ipv4Addr, mtu: usize) -> io::Result<()> {
    // Duplicate address detection takes a second, and no other guest can have the same address, so
    // it is turned off. A kernel without IPv6 has no such file.
    let _ = fs::write(format!("/proc/sys/net/ipv6/conf/{name}/accept_dad"), "0");
    let interface = Interface::open(name)?;
    interface.add_address(address, PREFIX_LEN)?;
    interface.set_up(Some(mtu))?;
    retry_on(io::ErrorKind::NetworkDown, || check_ready(name, &interface))
}

fn set_up_loopback() -> io::Result<()> {
    Interface::open("lo")?.set_up(None)
}

/// Sets up the network as `boot`, the guest's settings from the host, describes it.
pub(crate) fn set_up(boot: &Boot) -> Result<()> {
    rustix::system::sethostname(format!("guest{}", boot.rank).as_bytes())?;
    replace_etc_file("/etc/hosts", &hosts_file(boot))?;
    // A guest has no name server, whatever its root file system may list.
    replace_etc_file("/etc/resolv.conf", "")?;
    if boot.interfaces > 1 {
        // The interfaces are on one switch, so each must answer ARP only for its own address.
        fs::write("/proc/sys/net/ipv4/conf/all/arp_ignore", "1")?;
        // One NIC finds another in the same guest by ARP. By default the kernel drops that request,
        // because its source is one of the guest's own addresses.
        fs::write("/proc/sys/net/ipv4/conf/all/accept_local", "1")?;
    }
    set_up_loopback().context("cannot set lo up")?;
    for unit in 0..boot.interfaces {
        let name = format!("eth{unit}");
        set_up_ethernet(&name, address(boot.rank, unit), boot.mtu)
            .with_context(|| format!("cannot set {name} up"))?;
    }
    Ok(())
}
