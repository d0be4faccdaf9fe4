// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Plays the parts of QEMU and of a guest's kernel, so that a test can send virtiofsd any FUSE
//! request.
//!
//! The client sets up one split virtqueue over vhost-user, and has one request in flight at a time.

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
        fd::{AsFd, BorrowedFd},
        unix::{fs::FileExt, net::UnixStream},
    },
    thread,
    time::{Duration, Instant},
};

// The numbers of the vhost-user protocol.
const VHOST_USER_VERSION: u32 = 1;
const VHOST_USER_GET_FEATURES: u32 = 1;
const VHOST_USER_SET_FEATURES: u32 = 2;
const VHOST_USER_SET_OWNER: u32 = 3;
const VHOST_USER_SET_MEM_TABLE: u32 = 5;
const VHOST_USER_SET_VRING_NUM: u32 = 8;
const VHOST_USER_SET_VRING_ADDR: u32 = 9;
const VHOST_USER_SET_VRING_KICK: u32 = 12;
/// A header of three 32-bit words, and the 64 feature bits.
const FEATURES_REPLY_LEN: usize = 20;

const VIRTIO_F_VERSION_1: u64 = 1 << 32;
const VRING_DESC_F_NEXT: u16 = 1;
const VRING_DESC_F_WRITE: u16 = 2;
/// Where the available ring and the used ring have their `idx`.
const RING_INDEX_OFFSET: u64 = 2;
/// Queue 0 of virtiofs is for high-priority requests.
const REQUEST_QUEUE: u32 = 1;
const QUEUE_SIZE: u32 = 16;

// The guest's memory has one page for each of these.
const PAGE_SIZE: u64 = 4096;
const DESCRIPTOR_TABLE: u64 = 0;
/// The ring's entries stay zero, so every request starts at descriptor 0.
const AVAILABLE_RING: u64 = PAGE_SIZE;
const USED_RING: u64 = 2 * PAGE_SIZE;
const REQUEST_BUFFER: u64 = 3 * PAGE_SIZE;
const REPLY_BUFFER: u64 = 4 * PAGE_SIZE;
const MEMORY_SIZE: u64 = 5 * PAGE_SIZE;

// From the kernel's include/uapi/linux/fuse.h. The client speaks version 7.31 of the protocol.
const FUSE_INIT: u32 = 26;
const FUSE_MAJOR: u32 = 7;
const FUSE_MINOR: u32 = 31;
const FUSE_IN_HEADER_LEN: usize = 40;
const FUSE_OUT_HEADER_LEN: usize = 16;

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

/// Encodes consecutive 32-bit fields.
pub(super) fn le_u32s(fields: &[u32]) -> Vec<u8> {
    fields.iter().copied().flat_map(u32::to_le_bytes).collect()
}

/// Encodes consecutive 64-bit fields.
pub(super) fn le_u64s(fields: &[u64]) -> Vec<u8> {
    fields.iter().copied().flat_map(u64::to_le_bytes).collect()
}

/// Encodes a `struct vring_desc`.
fn vring_desc(addr: u64, len: u32, flags: u16, next: u16) -> Vec<u8> {
    let mut bytes = addr.to_le_bytes().to_vec();
    bytes.extend(len.to_le_bytes());
    bytes.extend(flags.to_le_bytes());
    bytes.extend(next.to_le_bytes());
    bytes
}

/// A connection to one virtiofsd.
pub(super) struct Client {
    socket: UnixStream,
    /// The guest's memory, which virtiofsd maps.
    memory: File,
    /// The eventfd that tells virtiofsd of a new request.
    kick: File,
    requests_sent: u16,
}

impl Client {
    /// Sets up the virtqueue, and opens the FUSE session.
    pub(super) fn new(socket: UnixStream) -> Self {
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len(MEMORY_SIZE).unwrap();
        let kick = File::from(eventfd(0, EventfdFlags::CLOEXEC).unwrap());
        let mut client = Self {
            socket,
            memory,
            kick,
            requests_sent: 0,
        };
        client.set_up_queue();
        // struct fuse_init_in: major, minor, max_readahead, flags. FUSE_INIT is about no node, so
        // its node id is 0.
        let init_in = le_u32s(&[FUSE_MAJOR, FUSE_MINOR, 0, 0]);
        client.request(FUSE_INIT, 0, &init_in).unwrap();
        client
    }

    fn set_up_queue(&mut self) {
        self.send_vhost(VHOST_USER_SET_OWNER, &[], &[]);
        let features = le_u64s(&[VIRTIO_F_VERSION_1]);
        self.send_vhost(VHOST_USER_SET_FEATURES, &features, &[]);

        // The number of regions, 1, and then the region's guest address, size, user address and
        // file offset.
        let table = le_u64s(&[1, 0, MEMORY_SIZE, 0, 0]);
        self.send_vhost(VHOST_USER_SET_MEM_TABLE, &table, &[self.memory.as_fd()]);

        let size = le_u32s(&[REQUEST_QUEUE, QUEUE_SIZE]);
        self.send_vhost(VHOST_USER_SET_VRING_NUM, &size, &[]);
        let queue = u64::from(REQUEST_QUEUE);
        // struct vhost_vring_addr: the index with no flags, the descriptor table, the two rings,
        // and no log.
        let addresses = le_u64s(&[queue, DESCRIPTOR_TABLE, USED_RING, AVAILABLE_RING, 0]);
        self.send_vhost(VHOST_USER_SET_VRING_ADDR, &addresses, &[]);
        let kick = self.kick.as_fd();
        self.send_vhost(VHOST_USER_SET_VRING_KICK, &le_u64s(&[queue]), &[kick]);

        // The messages above have no replies. The reply to GET_FEATURES shows that virtiofsd has
        // handled them.
        self.send_vhost(VHOST_USER_GET_FEATURES, &[], &[]);
        let mut reply = [0; FEATURES_REPLY_LEN];
        self.socket.read_exact(&mut reply).unwrap();
    }

    /// Sends a vhost-user message, with at most one file descriptor.
    fn send_vhost(&self, message_type: u32, body: &[u8], fds: &[BorrowedFd<'_>]) {
        let header = le_u32s(&[message_type, VHOST_USER_VERSION, body.len() as u32]);
        let message = [&header, body].concat();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !fds.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(fds));
        }
        let buffers = [IoSlice::new(&message)];
        sendmsg(&self.socket, &buffers, &mut control, SendFlags::empty()).unwrap();
    }

    fn write_memory(&self, address: u64, bytes: &[u8]) {
        self.memory.write_all_at(bytes, address).unwrap();
    }

    fn requests_answered(&self) -> u16 {
        let mut index = [0; 2];
        let address = USED_RING + RING_INDEX_OFFSET;
        self.memory.read_exact_at(&mut index, address).unwrap();
        u16::from_le_bytes(index)
    }

    /// Sends a FUSE request about `node` as the guest's superuser, and returns the body of the
    /// reply.
    pub(super) fn request(
        &mut self,
        opcode: u32,
        node: u64,
        body: &[u8],
    ) -> Result<Vec<u8>, Errno> {
        self.requests_sent += 1;
        let length = (FUSE_IN_HEADER_LEN + body.len()) as u32;
        // struct fuse_in_header has len, opcode, unique and nodeid. Its uid, gid and pid stay 0.
        let mut request = le_u32s(&[length, opcode]);
        request.extend(le_u64s(&[self.requests_sent.into(), node]));
        request.resize(FUSE_IN_HEADER_LEN, 0);
        request.extend(body);
        self.write_memory(REQUEST_BUFFER, &request);

        // Descriptor 0 has the request, and links to descriptor 1, which takes the reply.
        let chain = [
            vring_desc(REQUEST_BUFFER, length, VRING_DESC_F_NEXT, 1),
            vring_desc(REPLY_BUFFER, PAGE_SIZE as u32, VRING_DESC_F_WRITE, 0),
        ];
        self.write_memory(DESCRIPTOR_TABLE, &chain.concat());
        let index = self.requests_sent.to_le_bytes();
        self.write_memory(AVAILABLE_RING + RING_INDEX_OFFSET, &index);
        // Adding 1 to the eventfd wakes virtiofsd.
        self.kick.write_all(&1u64.to_ne_bytes()).unwrap();

        let start = Instant::now();
        while self.requests_answered() != self.requests_sent {
            assert!(
                start.elapsed() < REPLY_TIMEOUT,
                "virtiofsd does not answer request {opcode}"
            );
            thread::sleep(Duration::from_millis(1));
        }

        let mut reply = vec![0; PAGE_SIZE as usize];
        self.memory.read_exact_at(&mut reply, REPLY_BUFFER).unwrap();
        // The second field of struct fuse_out_header is 0 or a negative errno.
        match i32::from_le_bytes(reply[4..8].try_into().unwrap()) {
            0 => Ok(reply.split_off(FUSE_OUT_HEADER_LEN)),
            error => Err(Errno::from_raw_os_error(-error)),
        }
    }
}
