// SPDX-License-Identifier: GPL-2.0

//! The three requests that set a guest's network up. A user's root may have no `ip` or `rdma`.

use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, netlink,
    recv, send, socket_with,
};
use std::{io, net::Ipv4Addr, os::fd::OwnedFd};

/// `NLM_F_REQUEST | NLM_F_ACK`
const FLAGS: u16 = 1 | 4;
const HEADER: usize = 16;
const RTM_SETLINK: u16 = 19;
const RTM_NEWADDR: u16 = 20;
const IFF_UP: u32 = 1;
const IFLA_MTU: u16 = 4;
const IFA_LOCAL: u16 = 2;
/// `RDMA_NLDEV_CMD_NEWLINK` of `RDMA_NL_NLDEV`
const NLDEV_NEWLINK: u16 = (5 << 10) + 3;
const NLDEV_DEV_NAME: u16 = 2;
const NLDEV_NDEV_NAME: u16 = 51;
const NLDEV_LINK_TYPE: u16 = 65;

fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, protocol)?)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + value.len() as u16).to_ne_bytes(), &kind.to_ne_bytes(), value].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

fn request(socket: &OwnedFd, kind: u16, parts: &[&[u8]]) -> io::Result<()> {
    let body = parts.concat();
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &FLAGS.to_ne_bytes(), &[0; 8], &body].concat();
    send(socket, &message, SendFlags::empty())?;
    let mut answer = [0; HEADER + 4];
    recv(socket, &mut answer, RecvFlags::empty())?;
    match i32::from_ne_bytes(std::array::from_fn(|at| answer[HEADER + at])) {
        0 => Ok(()),
        errno => Err(io::Error::from_raw_os_error(-errno)),
    }
}

pub(super) fn bring_up(interface: &str, mtu: Option<usize>) -> io::Result<()> {
    let socket = open(None)?;
    let link = [0, netdevice::name_to_index(&socket, interface)?, IFF_UP, IFF_UP];
    let mtu = mtu.map(|mtu| attribute(IFLA_MTU, &(mtu as u32).to_ne_bytes())).unwrap_or_default();
    request(&socket, RTM_SETLINK, &[link.map(u32::to_ne_bytes).as_flattened(), &mtu])
}

pub(super) fn add_address(interface: &str, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
    let socket = open(None)?;
    let index = netdevice::name_to_index(&socket, interface)?.to_ne_bytes();
    let head = [AddressFamily::INET.as_raw() as u8, prefix, 0, 0];
    request(&socket, RTM_NEWADDR, &[&head, &index, &attribute(IFA_LOCAL, &address.octets())])
}

/// Puts one of the kernel's software devices, `rxe` or `siw`, on an interface.
pub(super) fn add_rdma_link(name: &str, kind: &str, interface: &str) -> io::Result<()> {
    let texts = [(NLDEV_DEV_NAME, name), (NLDEV_LINK_TYPE, kind), (NLDEV_NDEV_NAME, interface)];
    let body = texts.map(|(kind, text)| attribute(kind, format!("{text}\0").as_bytes())).concat();
    request(&open(Some(netlink::RDMA))?, NLDEV_NEWLINK, &[&body])
}
