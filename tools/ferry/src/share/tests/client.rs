// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Stands in for QEMU and a guest's kernel, so that a test can send any FUSE request.

use rustix::{
    event::{EventfdFlags, eventfd},
    fs::{MemfdFlags, memfd_create},
    io::Errno,
    net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg},
};
use std::{
    fs::File,
    io::{IoSlice, Read, Write},
    mem::MaybeUninit,
    os::{
        fd::AsFd,
        unix::{fs::FileExt, net::UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

/// The messages of vhost-user.
const GET_FEATURES: u32 = 1;
const SET_FEATURES: u32 = 2;
const SET_OWNER: u32 = 3;
const SET_MEM_TABLE: u32 = 5;
const SET_VRING_NUM: u32 = 8;
const SET_VRING_ADDR: u32 = 9;
const SET_VRING_KICK: u32 = 12;
const VIRTIO_F_VERSION_1: u64 = 1 << 32;
const REQUEST_QUEUE: u32 = 1;
const QUEUE_SIZE: u32 = 16;

/// The pages of the guest's memory. The available ring stays zero, and so names descriptor 0.
const PAGE: u64 = 4096;
const DESCRIPTORS: u64 = 0;
const AVAILABLE: u64 = PAGE;
const USED: u64 = 2 * PAGE;
const REQUEST: u64 = 3 * PAGE;
const REPLY: u64 = 4 * PAGE;
const MEMORY: u64 = 5 * PAGE;

const FUSE_INIT: u32 = 26;
const IN_HEADER: usize = 40;
const OUT_HEADER: usize = 16;

pub(super) fn words(values: &[u32]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

pub(super) fn quads(values: &[u64]) -> Vec<u8> {
    values
        .iter()
        .flat_map(|value| value.to_le_bytes())
        .collect()
}

pub(super) struct Client {
    socket: UnixStream,
    memory: File,
    kick: File,
    sent: u16,
}

impl Client {
    pub(super) fn new(socket: UnixStream) -> Self {
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(MEMORY).unwrap();
        let kick = File::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        let mut client = Self {
            socket,
            memory,
            kick,
            sent: 0,
        };
        client.tell(SET_OWNER, &[], None);
        client.tell(SET_FEATURES, &quads(&[VIRTIO_F_VERSION_1]), None);
        client.tell(
            SET_MEM_TABLE,
            &quads(&[1, 0, MEMORY, 0, 0]),
            Some(&client.memory),
        );
        client.tell(SET_VRING_NUM, &words(&[REQUEST_QUEUE, QUEUE_SIZE]), None);
        let queue = u64::from(REQUEST_QUEUE);
        client.tell(
            SET_VRING_ADDR,
            &quads(&[queue, DESCRIPTORS, USED, AVAILABLE, 0]),
            None,
        );
        client.tell(SET_VRING_KICK, &quads(&[queue]), Some(&client.kick));
        // The answer shows that the server has dealt with all of those.
        client.tell(GET_FEATURES, &[], None);
        client.socket.read_exact(&mut [0; 20]).unwrap();
        client
            .request(FUSE_INIT, 0, &words(&[7, 31, 0, 0]))
            .unwrap();
        client
    }

    fn tell(&self, message: u32, body: &[u8], file: Option<&File>) {
        const VERSION: u32 = 1;
        let bytes = [&words(&[message, VERSION, body.len() as u32]), body].concat();
        let files = Vec::from_iter(file.map(File::as_fd));
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        sendmsg(
            &self.socket,
            &[IoSlice::new(&bytes)],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
    }

    fn answered(&self) -> u16 {
        let mut index = [0; 2];
        self.memory.read_exact_at(&mut index, USED + 2).unwrap();
        u16::from_le_bytes(index)
    }

    /// Sends a request about `node` as the guest's root, and returns the body of the reply.
    pub(super) fn request(
        &mut self,
        opcode: u32,
        node: u64,
        body: &[u8],
    ) -> Result<Vec<u8>, Errno> {
        // The second word of a descriptor's end has its flags, and above them the next's index.
        const CHAINED_TO_SECOND: u32 = 1 | (1 << 16);
        const DEVICE_WRITES: u32 = 2;
        self.sent += 1;
        let length = (IN_HEADER + body.len()) as u32;
        let header = [
            words(&[length, opcode]),
            quads(&[self.sent.into(), node, 0, 0]),
        ]
        .concat();
        let chain = [
            quads(&[REQUEST]),
            words(&[length, CHAINED_TO_SECOND]),
            quads(&[REPLY]),
            words(&[PAGE as u32, DEVICE_WRITES]),
        ];
        self.memory
            .write_all_at(&[&header, body].concat(), REQUEST)
            .unwrap();
        self.memory
            .write_all_at(&chain.concat(), DESCRIPTORS)
            .unwrap();
        self.memory
            .write_all_at(&self.sent.to_le_bytes(), AVAILABLE + 2)
            .unwrap();
        self.kick.write_all(&1u64.to_ne_bytes()).unwrap();

        let start = Instant::now();
        while self.answered() != self.sent {
            assert!(
                start.elapsed().as_secs() < 30,
                "virtiofsd does not answer request {opcode}"
            );
            thread::sleep(Duration::from_millis(1));
        }
        let mut reply = vec![0; PAGE as usize];
        self.memory.read_exact_at(&mut reply, REPLY).unwrap();
        match i32::from_le_bytes(reply[4..8].try_into().unwrap()) {
            0 => Ok(reply.split_off(OUT_HEADER)),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }
}
