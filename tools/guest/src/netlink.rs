// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The few requests that Ferry has for a guest's network. A user's root may have no `ip` or `rdma`.

use rustix::net::{
    AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType, netdevice, netlink,
    recv, send, socket_with,
};
use std::{io, net::Ipv4Addr, os::fd::OwnedFd};

const NLM_F_REQUEST: u16 = 1;
const NLM_F_ACK: u16 = 4;
const NLM_F_DUMP: u16 = 0x300;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLA_TYPE_MASK: u16 = 0x3fff;
const HEADER: usize = 16;
const RTM_SETLINK: u16 = 19;
const RTM_NEWADDR: u16 = 20;
const IFF_UP: u32 = 1;
const IFLA_MTU: u16 = 4;
const IFA_LOCAL: u16 = 2;
/// `RDMA_NL_NLDEV`'s commands, and then its attributes.
const NLDEV_GET: u16 = (5 << 10) + 1;
const NLDEV_NEWLINK: u16 = (5 << 10) + 3;
const NLDEV_RES_CM_ID_GET: u16 = (5 << 10) + 11;
const NLDEV_DEV_INDEX: u16 = 1;
const NLDEV_DEV_NAME: u16 = 2;
const NLDEV_RES_STATE: u16 = 27;
const NLDEV_RES_CM_ID: u16 = 30;
const NLDEV_RES_CM_ID_ENTRY: u16 = 31;
const NLDEV_RES_SRC_ADDR: u16 = 33;
const NLDEV_NDEV_NAME: u16 = 51;
const NLDEV_LINK_TYPE: u16 = 65;
const RDMA_CM_LISTEN: u8 = 8;

fn open(protocol: Option<Protocol>) -> io::Result<OwnedFd> {
    Ok(socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        protocol,
    )?)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let mut bytes = [
        &(4 + value.len() as u16).to_ne_bytes(),
        &kind.to_ne_bytes(),
        value,
    ]
    .concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}

/// The values of the attributes in `bytes` that are of one kind.
fn values(mut bytes: &[u8], wanted: u16) -> impl Iterator<Item = &[u8]> {
    let next = move || {
        let &[a, b, c, d] = bytes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = bytes.get(4..length)?;
        bytes = bytes.get(length.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & NLA_TYPE_MASK, value))
    };
    std::iter::from_fn(next).filter_map(move |(kind, value)| (kind == wanted).then_some(value))
}

/// Returns the bodies of the answers.
fn exchange(socket: &OwnedFd, kind: u16, flags: u16, body: &[u8]) -> io::Result<Vec<Vec<u8>>> {
    let length = ((HEADER + body.len()) as u32).to_ne_bytes();
    let flags = (NLM_F_REQUEST | flags).to_ne_bytes();
    let message = [&length[..], &kind.to_ne_bytes(), &flags, &[0; 8], body].concat();
    send(socket, &message, SendFlags::empty())?;
    let (mut buffer, mut answers) = (vec![0; 32 << 10], Vec::new());
    loop {
        let (length, _) = recv(socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..length];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let body = rest.get(HEADER..length).ok_or(io::ErrorKind::InvalidData)?;
            if [NLMSG_ERROR, NLMSG_DONE].contains(&u16::from_ne_bytes([e, f])) {
                return match body
                    .first_chunk()
                    .map_or(0, |&errno| i32::from_ne_bytes(errno))
                {
                    0.. => Ok(answers),
                    errno => Err(io::Error::from_raw_os_error(-errno)),
                };
            }
            answers.push(body.into());
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn request(socket: &OwnedFd, kind: u16, parts: &[&[u8]]) -> io::Result<()> {
    exchange(socket, kind, NLM_F_ACK, &parts.concat()).map(drop)
}

/// The ports at which the RDMA connection manager listens.
pub(super) fn rdma_listeners() -> io::Result<Vec<u16>> {
    let (socket, mut ports) = (open(Some(netlink::RDMA))?, Vec::new());
    let devices = exchange(&socket, NLDEV_GET, NLM_F_DUMP, &[])?;
    for index in devices
        .iter()
        .flat_map(|device| values(device, NLDEV_DEV_INDEX))
    {
        let device = attribute(NLDEV_DEV_INDEX, index);
        let answers = exchange(&socket, NLDEV_RES_CM_ID_GET, NLM_F_DUMP, &device)?;
        let tables = answers
            .iter()
            .flat_map(|answer| values(answer, NLDEV_RES_CM_ID));
        let listeners = (tables.flat_map(|table| values(table, NLDEV_RES_CM_ID_ENTRY)))
            .filter(|id| values(id, NLDEV_RES_STATE).any(|state| state == [RDMA_CM_LISTEN]));
        // In an address of either IP, the port follows the family.
        let addresses = listeners.flat_map(|id| values(id, NLDEV_RES_SRC_ADDR));
        ports.extend(
            addresses.filter_map(|it| Some(u16::from_be_bytes([*it.get(2)?, *it.get(3)?]))),
        );
    }
    Ok(ports)
}

pub(super) fn bring_up(interface: &str, mtu: Option<usize>) -> io::Result<()> {
    let socket = open(None)?;
    let link = [
        0,
        netdevice::name_to_index(&socket, interface)?,
        IFF_UP,
        IFF_UP,
    ];
    let mtu = mtu
        .map(|mtu| attribute(IFLA_MTU, &(mtu as u32).to_ne_bytes()))
        .unwrap_or_default();
    request(
        &socket,
        RTM_SETLINK,
        &[link.map(u32::to_ne_bytes).as_flattened(), &mtu],
    )
}

pub(super) fn add_address(interface: &str, address: Ipv4Addr, prefix: u8) -> io::Result<()> {
    let socket = open(None)?;
    let index = netdevice::name_to_index(&socket, interface)?.to_ne_bytes();
    let head = [AddressFamily::INET.as_raw() as u8, prefix, 0, 0];
    request(
        &socket,
        RTM_NEWADDR,
        &[&head, &index, &attribute(IFA_LOCAL, &address.octets())],
    )
}

/// Puts one of the kernel's software devices, `rxe` or `siw`, on an interface.
pub(super) fn add_rdma_link(name: &str, kind: &str, interface: &str) -> io::Result<()> {
    let texts = [
        (NLDEV_DEV_NAME, name),
        (NLDEV_LINK_TYPE, kind),
        (NLDEV_NDEV_NAME, interface),
    ];
    let body = texts
        .map(|(kind, text)| attribute(kind, format!("{text}\0").as_bytes()))
        .concat();
    request(&open(Some(netlink::RDMA))?, NLDEV_NEWLINK, &[&body])
}
