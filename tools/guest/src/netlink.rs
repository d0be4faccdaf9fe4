// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends netlink requests to the guest's kernel, since a root file system from the user may have no
//! `ip` or `rdma`.
//!
//! This file sends a request and collects its replies. [`route`] and [`rdma`] build the requests.

pub(crate) mod rdma;
pub(crate) mod route;

use netlink_packet_core::{
    Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_ALIGNTO, NetlinkDeserializable,
    NetlinkHeader, NetlinkMessage, NetlinkPayload,
};
use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, recv, send, socket_with,
};
use std::{convert::Infallible, io, os::fd::OwnedFd};

/// The kernel sends no larger datagram in a dump.
const RECEIVE_BUFFER_SIZE: usize = 32 << 10;

/// The payload of a reply, not yet parsed. Each request parses only the few fields that it needs,
/// which keeps the parsers of all other messages out of the `ferry` binary, which every guest holds
/// in its memory.
struct Payload(Vec<u8>);

impl NetlinkDeserializable for Payload {
    type Error = Infallible;

    fn deserialize(_header: &NetlinkHeader, payload: &[u8]) -> Result<Self, Infallible> {
        Ok(Self(payload.into()))
    }
}

/// A netlink socket to the kernel.
struct Socket(OwnedFd);

impl Socket {
    /// Opens a socket. A `protocol` of `None` is `NETLINK_ROUTE`.
    fn open(protocol: Option<Protocol>) -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC;
        let fd = socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, protocol)?;
        Ok(Self(fd))
    }

    /// Sends a request that changes something, and waits for the acknowledgement.
    fn execute(&self, message_type: u16, payload: &impl Emitable) -> io::Result<()> {
        self.send(message_type, NLM_F_ACK, payload)?;
        self.receive_replies()?;
        Ok(())
    }

    /// Sends a request for a list, and returns the payload of each reply.
    fn dump(&self, message_type: u16, payload: &impl Emitable) -> io::Result<Vec<Payload>> {
        self.send(message_type, NLM_F_DUMP, payload)?;
        self.receive_replies()
    }

    fn send(&self, message_type: u16, flags: u16, payload: &impl Emitable) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        let mut message = vec![0; header.buffer_len() + payload.buffer_len()];
        header.length = message.len() as u32;
        header.message_type = message_type;
        header.flags = NLM_F_REQUEST | flags;
        header.emit(&mut message);
        payload.emit(&mut message[header.buffer_len()..]);
        send(&self.0, &message, SendFlags::empty())?;
        Ok(())
    }

    /// Collects replies until an acknowledgement, the end of a dump, or an error.
    fn receive_replies(&self) -> io::Result<Vec<Payload>> {
        let mut buffer = vec![0; RECEIVE_BUFFER_SIZE];
        let mut replies = Vec::new();
        loop {
            let (length, _untruncated) = recv(&self.0, &mut buffer[..], RecvFlags::empty())?;
            let mut offset = 0;
            while offset < length {
                let message = NetlinkMessage::<Payload>::deserialize(&buffer[offset..length])
                    .map_err(io::Error::other)?;
                offset += (message.header.length as usize).next_multiple_of(NLMSG_ALIGNTO.into());
                let code = match message.payload {
                    NetlinkPayload::InnerMessage(payload) => {
                        replies.push(payload);
                        continue;
                    }
                    // An acknowledgement is an error message with code 0.
                    NetlinkPayload::Error(error) => error.raw_code(),
                    NetlinkPayload::Done(done) => done.code,
                    _ => continue,
                };
                if code < 0 {
                    return Err(io::Error::from_raw_os_error(-code));
                }
                return Ok(replies);
            }
        }
    }
}
