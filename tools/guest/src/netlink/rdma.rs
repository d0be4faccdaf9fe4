// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `NETLINK_RDMA` requests, as the `rdma` tool sends them.
//!
//! The payload of each message is a list of attributes. The numbers are those of the kernel's
//! `include/uapi/rdma/rdma_netlink.h`.

use super::Socket;
use netlink_packet_core::{DefaultNla, NlasIterator};
use rustix::net::netlink;
use std::io;

const RDMA_NL_NLDEV: u16 = 5;

const RDMA_NLDEV_CMD_GET: u16 = 1;
const RDMA_NLDEV_CMD_NEWLINK: u16 = 3;
const RDMA_NLDEV_CMD_RES_CM_ID_GET: u16 = 11;

const RDMA_NLDEV_ATTR_DEV_INDEX: u16 = 1;
const RDMA_NLDEV_ATTR_DEV_NAME: u16 = 2;
const RDMA_NLDEV_ATTR_RES_STATE: u16 = 27;
const RDMA_NLDEV_ATTR_RES_CM_ID: u16 = 30;
const RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY: u16 = 31;
const RDMA_NLDEV_ATTR_RES_SRC_ADDR: u16 = 33;
const RDMA_NLDEV_ATTR_NDEV_NAME: u16 = 51;
const RDMA_NLDEV_ATTR_LINK_TYPE: u16 = 65;

/// From `enum rdma_cm_state` in the kernel's `drivers/infiniband/core/cma_priv.h`.
const RDMA_CM_LISTEN: u8 = 8;

/// Returns the netlink message type of an nldev command, as `RDMA_NL_GET_TYPE()` does.
fn message_type(command: u16) -> u16 {
    (RDMA_NL_NLDEV << 10) + command
}

fn string_attribute(kind: u16, text: &str) -> DefaultNla {
    DefaultNla::new(kind, format!("{text}\0").into_bytes())
}

/// Returns the value of each attribute of one kind in a list of attributes.
fn values_of(kind: u16, attributes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    NlasIterator::new(attributes)
        .flatten()
        .filter(move |attribute| attribute.kind() == kind)
        .map(|attribute| attribute.value().to_vec())
}

/// Does what `rdma link add NAME type LINK_TYPE netdev NETDEV` does.
pub(crate) fn add_link(name: &str, link_type: &str, netdev: &str) -> io::Result<()> {
    let attributes = [
        string_attribute(RDMA_NLDEV_ATTR_DEV_NAME, name),
        string_attribute(RDMA_NLDEV_ATTR_LINK_TYPE, link_type),
        string_attribute(RDMA_NLDEV_ATTR_NDEV_NAME, netdev),
    ];
    let socket = Socket::open(Some(netlink::RDMA))?;
    socket.execute(message_type(RDMA_NLDEV_CMD_NEWLINK), &attributes.as_slice())
}

/// Returns the port of the CM ID that `attributes` describe, if that CM ID is listening.
fn listening_port(attributes: &[u8]) -> Option<u16> {
    let state = values_of(RDMA_NLDEV_ATTR_RES_STATE, attributes).next()?;
    if state != [RDMA_CM_LISTEN] {
        return None;
    }
    // Both `sockaddr_in` and `sockaddr_in6` start with a 16-bit family and a big-endian port.
    let sockaddr = values_of(RDMA_NLDEV_ATTR_RES_SRC_ADDR, attributes).next()?;
    let port = sockaddr.get(2..4)?.try_into().ok()?;
    Some(u16::from_be_bytes(port))
}

/// Returns the ports on which an RDMA CM ID is listening, as `rdma resource show cm_id` lists them.
pub(crate) fn listening_ports() -> io::Result<Vec<u16>> {
    let socket = Socket::open(Some(netlink::RDMA))?;
    let no_attributes: &[DefaultNla] = &[];
    let mut ports = Vec::new();
    for device in socket.dump(message_type(RDMA_NLDEV_CMD_GET), &no_attributes)? {
        let Some(index) = values_of(RDMA_NLDEV_ATTR_DEV_INDEX, &device.0).next() else {
            continue;
        };
        let request = DefaultNla::new(RDMA_NLDEV_ATTR_DEV_INDEX, index);
        for reply in socket.dump(message_type(RDMA_NLDEV_CMD_RES_CM_ID_GET), &request)? {
            for table in values_of(RDMA_NLDEV_ATTR_RES_CM_ID, &reply.0) {
                let cm_ids = values_of(RDMA_NLDEV_ATTR_RES_CM_ID_ENTRY, &table);
                ports.extend(cm_ids.filter_map(|cm_id| listening_port(&cm_id)));
            }
        }
    }
    Ok(ports)
}
