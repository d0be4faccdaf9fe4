// SPDX-License-Identifier: GPL-2.0

//! QEMU's options for a guest's RDMA NICs and network interfaces.

use crate::{cli::ClusterOptions, run_dir};
use ferry_device::{NicName, mac_address_of};
use std::path::Path;

/// The first of the slots of the root bus that hold the NICs' ports, and the further interfaces.
/// QEMU fills the lower ones by itself.
const PORT_SLOTS: usize = 0x10;
const INTERFACE_SLOTS: usize = 0x14;

/// Options, each with its value.
pub(crate) type Options = Vec<(&'static str, String)>;

/// Eight to a slot, since the bus has too few.
fn address(first_slot: usize, unit: usize) -> String {
    format!("addr={:#x}.{},multifunction=on", first_slot + unit / 8, unit % 8)
}

/// Those for a guest's emulated NICs, whose sockets QEMU sees in `dir`. On the root bus, QEMU would
/// hide the link of one that `is_express`.
pub(crate) fn nics(
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    is_express: bool,
) -> Options {
    let mut options = Options::new();
    for unit in (0..cluster.nics).filter(|_| cluster.device(index).is_emulated()) {
        let mut bus = String::new();
        if is_express || cluster.nics > 1 {
            let mut port = format!("pcie-root-port,id=port{unit},hotplug=off,io-reserve=0");
            if cluster.nics > 1 {
                port += &format!(",slot={unit},{}", address(PORT_SLOTS, unit));
            }
            options.push(("-device", port));
            bus = format!(r#""bus":"port{unit}","#);
        }
        let socket = dir.join(run_dir::nic_socket(index * cluster.nics + unit));
        let socket = format!(r#"{{"type":"unix","path":"{}"}}"#, socket.display());
        // A device that is late breaks the connection for good, and a busy host can make it late.
        let device =
            format!(r#"{{"driver":"vfio-user-pci",{bus}"x-msg-timeout":60000,"socket":{socket}}}"#);
        options.push(("-device", device));
    }
    options
}

/// Those for a guest's network interfaces.
pub(crate) fn interfaces(
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    mtu: usize,
) -> Options {
    let each = |unit: usize| {
        let socket = dir.join(run_dir::ethernet_socket(index * cluster.interfaces() + unit));
        let mac = mac_address_of(NicName { guest: cluster.number(index), unit: Some(unit) });
        let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        let (id, place) = match unit {
            0 => ("net".into(), String::new()),
            _ => (format!("net{unit}"), format!(",{}", address(INTERFACE_SLOTS, unit - 1))),
        };
        [
            ("-netdev", format!("stream,id={id},addr.type=unix,addr.path={}", socket.display())),
            (
                "-device",
                format!("virtio-net-pci,netdev={id},mac={mac},host_mtu={mtu},romfile={place}"),
            ),
        ]
    };
    (0..cluster.interfaces()).flat_map(each).collect()
}
