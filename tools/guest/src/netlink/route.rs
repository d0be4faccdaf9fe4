// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The `NETLINK_ROUTE` requests that configure a network interface, as `ip link` and `ip address`
//! do.

use super::Socket;
use libc::{RTM_GETADDR, RTM_NEWADDR, RTM_SETLINK};
use netlink_packet_core::Parseable;
use netlink_packet_route::{
    AddressFamily,
    address::{
        AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage, AddressMessageBuffer,
    },
    link::{LinkAttribute, LinkFlags, LinkMessage},
};
use rustix::net::netdevice::name_to_index;
use std::{io, net::Ipv4Addr};

/// A network interface, and a socket through which to configure it.
pub(crate) struct Interface {
    socket: Socket,
    index: u32,
}

impl Interface {
    pub(crate) fn open(name: &str) -> io::Result<Self> {
        let socket = Socket::open(None)?;
        let index = name_to_index(&socket.0, name)?;
        Ok(Self { socket, index })
    }

    /// Does what `ip link set NAME up [mtu MTU]` does.
    pub(crate) fn set_up(&self, mtu: Option<usize>) -> io::Result<()> {
        let mut request = LinkMessage::default();
        request.header.index = self.index;
        request.header.flags = LinkFlags::Up;
        request.header.change_mask = LinkFlags::Up;
        if let Some(mtu) = mtu {
            request.attributes.push(LinkAttribute::Mtu(mtu as u32));
        }
        self.socket.execute(RTM_SETLINK, &request)
    }

    /// Does what `ip address add ADDRESS/PREFIX_LEN dev NAME` does.
    pub(crate) fn add_address(&self, address: Ipv4Addr, prefix_len: u8) -> io::Result<()> {
        let mut request = AddressMessage::default();
        request.header.family = AddressFamily::Inet;
        request.header.prefix_len = prefix_len;
        request.header.index = self.index;
        request.attributes = vec![AddressAttribute::Local(address.into())];
        self.socket.execute(RTM_NEWADDR, &request)
    }

    /// Returns whether the interface has an IPv6 address that cannot be used yet.
    pub(crate) fn has_tentative_address(&self) -> io::Result<bool> {
        let mut request = AddressMessage::default();
        request.header.family = AddressFamily::Inet6;
        for reply in self.socket.dump(RTM_GETADDR, &request)? {
            let buffer = AddressMessageBuffer::new_checked(&reply.0).map_err(io::Error::other)?;
            let address = AddressHeader::parse(&buffer).map_err(io::Error::other)?;
            if address.index == self.index && address.flags.contains(AddressHeaderFlags::Tentative)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
