// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! QEMU's options for a guest's RDMA NICs and Ethernet interfaces, and their places on the PCI bus.
//!
//! Both `ferry run` and `ferry device` need these options. A *unit* is the number of a NIC or an
//! interface within its guest. A guest's *index* counts the guests of this process from 0, while
//! its *number* is the one in its name. `cluster` holds the command line's options for the set of
//! guests. The *device server* is the process that emulates the NICs.

use crate::{cli::ClusterOptions, qemu_options::QemuOptions};
use anyhow::Result;
use ferry_device::{Config, NicName, Region, mac_address_of};
use ferry_protocol::run_dir;
use serde::Serialize;
use std::path::{Path, PathBuf};

/// The first slot of the root bus for the NICs or their root ports. QEMU assigns the lower slots
/// itself.
const FIRST_NIC_SLOT: usize = 0x10;
/// The first slot for `eth1` and the later interfaces. The four slots before it have room for a
/// guest's limit of 32 NICs.
const FIRST_INTERFACE_SLOT: usize = 0x14;
const FUNCTIONS_PER_SLOT: usize = 8;
/// How much address space below 4 GiB all PCIe root ports together may claim for the BARs behind
/// them.
const MAX_BRIDGE_WINDOW_BYTES: u64 = 512 << 20;
/// How long QEMU waits for the device server's reply. A timeout breaks the connection for good, and
/// a busy host can delay a reply for long.
const VFIO_USER_TIMEOUT_MS: u32 = 60_000;

/// How a guest's emulated NICs are attached.
#[derive(Clone, Copy, Default)]
pub(crate) struct NicWiring {
    /// Whether each NIC is behind a PCIe root port, rather than on the root bus.
    pub(crate) has_root_ports: bool,
    /// Whether a guest's CPU waits until the device has handled each MMIO write. `--check` needs
    /// that wait, to see a buffer as it was when the doorbell was rung.
    pub(crate) waits_for_writes: bool,
}

/// The value of `-device` for an emulated NIC. It must be JSON, because `socket` is a structure.
#[derive(Serialize)]
struct VfioUserDevice {
    driver: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    bus: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    addr: Option<String>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    multifunction: bool,
    #[serde(rename = "x-no-posted-writes")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    no_posted_writes: bool,
    #[serde(rename = "x-msg-timeout")]
    timeout_ms: u32,
    socket: SocketAddress,
}

/// QEMU's `SocketAddress`, as its JSON options spell it.
#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum SocketAddress {
    Unix { path: PathBuf },
}

/// Returns `SLOT.FUNCTION` for the device at `position` in a series that begins at `first_slot`.
/// The devices share slots, since the bus has too few.
fn pci_address(first_slot: usize, position: usize) -> String {
    let slot = first_slot + position / FUNCTIONS_PER_SLOT;
    let function = position % FUNCTIONS_PER_SLOT;
    format!("{slot:#x}.{function}")
}

/// Returns whether a guest with `nics` NICs should have them behind root ports.
///
/// On the root bus, QEMU hides a NIC's PCIe link, with its speed and width, from the guest. But
/// only on the root bus can all of a NIC's BARs lie above 4 GiB, as they must if there are many
/// NICs.
pub(crate) fn wants_root_ports(config: &Config, nics: usize) -> bool {
    // A root port's address window must hold both the doorbell BAR and the register BAR, which
    // rounds it up to twice the size of the doorbell BAR.
    let window_bytes = 2 * u64::from(Region::Doorbells.size(config));
    let windows_fit = nics == 1 || window_bytes * nics as u64 <= MAX_BRIDGE_WINDOW_BYTES;
    config.is_express() && windows_fit
}

/// Adds the emulated NICs of the guest at `index`, if it has any. Their sockets are in `dir`.
pub(crate) fn add_nics(
    options: &mut QemuOptions,
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    wiring: NicWiring,
) -> Result<()> {
    if !cluster.device(index).is_emulated() {
        return Ok(());
    }
    // QEMU finds a slot for a single NIC by itself.
    let needs_address = cluster.nics > 1;
    for unit in 0..cluster.nics {
        let path = dir.join(run_dir::nic_socket(index * cluster.nics + unit));
        let mut device = VfioUserDevice {
            driver: "vfio-user-pci",
            bus: None,
            addr: None,
            multifunction: false,
            no_posted_writes: wiring.waits_for_writes,
            timeout_ms: VFIO_USER_TIMEOUT_MS,
            socket: SocketAddress::Unix { path },
        };
        let address = pci_address(FIRST_NIC_SLOT, unit);
        if wiring.has_root_ports {
            let mut port = format!("pcie-root-port,id=port{unit},hotplug=off,io-reserve=0");
            if needs_address {
                port += &format!(",slot={unit},addr={address},multifunction=on");
            }
            options.add("-device", port);
            device.bus = Some(format!("port{unit}"));
        } else if needs_address {
            device.addr = Some(address);
            device.multifunction = true;
        }
        options.add("-device", serde_json::to_string(&device)?);
    }
    Ok(())
}

/// Adds the virtio-net interfaces of the guest at `index`. The switch's sockets are in `dir`.
pub(crate) fn add_interfaces(
    options: &mut QemuOptions,
    cluster: &ClusterOptions,
    index: usize,
    dir: &Path,
    mtu: usize,
) {
    for unit in 0..cluster.interfaces() {
        let id = match unit {
            0 => "net".into(),
            _ => format!("net{unit}"),
        };
        let switch_port = index * cluster.interfaces() + unit;
        let socket = dir.join(run_dir::ethernet_socket(switch_port));
        let socket = socket.display();
        options.add(
            "-netdev",
            format!("stream,id={id},addr.type=unix,addr.path={socket}"),
        );

        // The driver pairs a RoCE NIC with the interface that has the same MAC address.
        let mac = mac_address_of(NicName {
            guest: cluster.guest_number(index),
            unit: Some(unit),
        });
        let mac = mac.map(|byte| format!("{byte:02x}")).join(":");
        // The empty `romfile` leaves out the option ROM for network boot.
        let mut device = format!("virtio-net-pci,netdev={id},mac={mac},host_mtu={mtu},romfile=");
        if unit > 0 {
            let address = pci_address(FIRST_INTERFACE_SLOT, unit - 1);
            device += &format!(",addr={address},multifunction=on");
        }
        options.add("-device", device);
    }
}
