// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! QEMU's options for a guest's RDMA NICs and network interfaces.

use crate::cli::ClusterOptions;
use ferry_device::{Config, NicName, Region, mac_address_of};
use ferry_protocol::run_dir;
use std::path::Path;

/// The first of the slots of the root bus that hold the NICs or their ports, and the further interfaces.
/// QEMU fills the lower ones by itself.
const NIC_SLOTS: usize = 0x10;
const INTERFACE_SLOTS: usize = 0x14;
/// How much of the space below 4 GiB the ports' windows may take.
const LOW_WINDOWS: u64 = 512 << 20;

/// Options, each with its value.
pub(crate) type Options = Vec<(&'static str, String)>;

/// Eight to a slot, since the bus has too few.
fn address(first_slot: usize, unit: usize) -> String {
    format!("{:#x}.{}", first_slot + unit / 8, unit % 8)
}

/// Whether a guest's NICs go behind root ports. On the root bus, QEMU would hide an endpoint's link.
/// But only there can all of its BARs lie above 4 GiB, as they must if there are many.
pub(crate) fn wants_ports(config: &Config, nics: usize) -> bool {
    // The registers take a port's window to twice the doorbells' size.
    let window = 2 * u64::from(Region::Doorbells.size(config));
    config.is_express() && (nics == 1 || window * nics as u64 <= LOW_WINDOWS)
}

/// Those for a guest's emulated NICs, whose sockets QEMU sees in `dir`. A guest that `waits`
/// for each of its writes lets the checker see a buffer as it was posted.
pub(crate) fn nics(
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    has_ports: bool,
    waits: bool,
) -> Options {
    let mut options = Options::new();
    for unit in (0..cluster.nics).filter(|_| cluster.device(index).is_emulated()) {
        let address = (cluster.nics > 1).then(|| address(NIC_SLOTS, unit));
        let place = if has_ports {
            let place = address.map(|at| format!(",slot={unit},addr={at},multifunction=on"));
            let port = format!("pcie-root-port,id=port{unit},hotplug=off,io-reserve=0");
            options.push(("-device", port + &place.unwrap_or_default()));
            format!(r#""bus":"port{unit}","#)
        } else {
            address
                .map(|at| format!(r#""addr":"{at}","multifunction":true,"#))
                .unwrap_or_default()
        };
        let socket = dir.join(run_dir::nic_socket(index * cluster.nics + unit));
        let socket = format!(r#"{{"type":"unix","path":"{}"}}"#, socket.display());
        let posting = if waits {
            r#""x-no-posted-writes":true,"#
        } else {
            ""
        };
        // A device that is late breaks the connection for good, and a busy host can make it late.
        let device = format!(
            r#"{{"driver":"vfio-user-pci",{place}{posting}"x-msg-timeout":60000,"socket":{socket}}}"#
        );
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
        let socket = dir.join(run_dir::ethernet_socket(
            index * cluster.interfaces() + unit,
        ));
        let mac = mac_address_of(NicName {
            guest: cluster.number(index),
            unit: Some(unit),
        });
        let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        let (id, place) = match unit {
            0 => ("net".into(), String::new()),
            _ => (
                format!("net{unit}"),
                format!(
                    ",addr={},multifunction=on",
                    address(INTERFACE_SLOTS, unit - 1)
                ),
            ),
        };
        [
            (
                "-netdev",
                format!(
                    "stream,id={id},addr.type=unix,addr.path={}",
                    socket.display()
                ),
            ),
            (
                "-device",
                format!("virtio-net-pci,netdev={id},mac={mac},host_mtu={mtu},romfile={place}"),
            ),
        ]
    };
    (0..cluster.interfaces()).flat_map(each).collect()
}
