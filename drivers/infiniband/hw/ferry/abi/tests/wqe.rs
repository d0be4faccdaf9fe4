// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Tests of the encoding of the RoCE device's send WQEs. They compare bytes with the offsets in the
//! device's specification, `Documentation/reference/roce-device.rst`, so that a change of a layout
//! fails them.
//!
//! An expectation is a list of pairs of a byte offset and the byte there. Opcodes are written as
//! the specification's numbers: 0 send, 1 RDMA write, 2 RDMA read, 3 compare-and-swap, 4
//! fetch-and-add, 5 atomic write, 6 flush, 7 fast registration, 8 local invalidation, 9 bind of an
//! MW, 10 masked compare-and-swap, 11 masked fetch-and-add. Addresses, keys and operands are
//! arbitrary values of one byte.

use ferry_abi::{
    admin::Key,
    roce::{
        access,
        io::{AddressVector, SendWqe, Sge},
        queue::{header, Barrier, QueueMemory, RingLayout, WorkRing},
        wqe::{FlushSelectivity, InvalidWr, MaskedOperand, RemoteMemory, SendWqeBuilder},
    },
    Split64,
};
use std::{cell::RefCell, iter};
use zerocopy::IntoBytes;

const REMOTE: RemoteMemory = RemoteMemory {
    remote_addr: 0xa1,
    rkey: 0xb2,
};
const SGE: Sge = Sge {
    length: 0x11,
    key: Key(0x22),
    addr: Split64::new(0x33),
};
/// The most SGEs that fit in a WQE of 128 bytes.
const MAX_SGE: usize = 5;
/// The most bytes of inline data that fit in a WQE of 128 bytes.
const MAX_INLINE: usize = 80;

// Byte offsets in a send WQE.
const OPCODE: usize = 0;
const FLAGS: usize = 1;
/// The number of SGEs, or of inline bytes.
const COUNT: usize = 2;
const IMM_DATA: usize = 4;
/// The part whose layout depends on the operation, such as the remote address and the rkey.
const SEGMENT: usize = 8;
/// The SGEs or the inline data.
const DATA: usize = 48;

/// A send queue of one WQE. An access beyond that WQE panics.
struct SendQueue {
    ring: WorkRing,
    words: RefCell<Vec<u64>>,
}

impl QueueMemory for SendQueue {
    fn get(&self, word: usize) -> u64 {
        self.words.borrow()[word]
    }

    fn set(&self, word: usize, value: u64) {
        self.words.borrow_mut()[word] = value;
    }

    fn barrier(&self, _: Barrier) {}
}

impl SendQueue {
    fn new() -> Self {
        let max_wr = 1;
        // The room for the SGEs also holds the inline data.
        let max_inline_data = 0;
        let layout = RingLayout::for_send_queue(max_wr, MAX_SGE as u32, max_inline_data).unwrap();
        Self {
            ring: WorkRing::new(0, layout),
            words: RefCell::new(vec![0; layout.queue_size() / size_of::<u64>()]),
        }
    }

    /// Finishes `wqe`, and returns its bytes.
    fn finish(&self, wqe: SendWqeBuilder) -> Vec<u8> {
        wqe.finish(&self.ring, self);
        self.words.borrow().as_bytes()[header::SIZE..].to_vec()
    }
}

/// Asserts that the WQE in `bytes` has the `expected` pairs of an offset and a byte, and zeros
/// everywhere else.
#[track_caller]
fn assert_bytes(bytes: &[u8], expected: &[(usize, u8)]) {
    let mut expected_bytes = vec![0; bytes.len()];
    for &(offset, byte) in expected {
        expected_bytes[offset] = byte;
    }
    assert_eq!(bytes, expected_bytes);
}

/// Asserts that `wqe`, once written to a new queue, has the `expected` bytes and otherwise zeros.
#[track_caller]
fn assert_encodes(wqe: SendWqeBuilder, expected: &[(usize, u8)]) {
    assert_bytes(&SendQueue::new().finish(wqe), expected);
}

/// Like [`assert_encodes`], for a WQE that also has [`REMOTE`] in an `RdmaSegment`.
#[track_caller]
fn assert_encodes_remote(wqe: SendWqeBuilder, expected: &[(usize, u8)]) {
    // These are the `remote_addr` and the `rkey` of `REMOTE`.
    let remote = [(SEGMENT, 0xa1), (SEGMENT + 8, 0xb2)];
    assert_encodes(wqe, &[&remote, expected].concat());
}

#[test]
fn sends_and_invalidations_are_encoded() {
    assert_encodes(SendWqeBuilder::send(), &[]);
    let with_imm = SendWqeBuilder::send().with_imm(7);
    assert_encodes(with_imm, &[(FLAGS, SendWqe::WITH_IMM), (IMM_DATA, 7)]);
    let with_inv = SendWqeBuilder::send_with_inv(7);
    assert_encodes(with_inv, &[(FLAGS, SendWqe::WITH_INV), (IMM_DATA, 7)]);
    assert_encodes(SendWqeBuilder::local_inv(7), &[(OPCODE, 8), (IMM_DATA, 7)]);
}

#[test]
fn rdma_and_atomic_operations_are_encoded() {
    const COMPARE: usize = SEGMENT + 16;
    const OPERAND: usize = SEGMENT + 24;

    assert_encodes_remote(SendWqeBuilder::rdma_write(REMOTE), &[(OPCODE, 1)]);
    assert_encodes_remote(SendWqeBuilder::rdma_read(REMOTE), &[(OPCODE, 2)]);
    let compare_swap = SendWqeBuilder::compare_swap(REMOTE, 6, 7);
    assert_encodes_remote(compare_swap, &[(OPCODE, 3), (COMPARE, 6), (OPERAND, 7)]);
    let fetch_add = SendWqeBuilder::fetch_add(REMOTE, 7);
    assert_encodes_remote(fetch_add, &[(OPCODE, 4), (OPERAND, 7)]);
    let atomic_write = SendWqeBuilder::atomic_write(REMOTE, 7);
    assert_encodes_remote(atomic_write, &[(OPCODE, 5), (OPERAND, 7)]);
    let flush = SendWqeBuilder::flush(REMOTE, 7, access::FLUSH_GLOBAL, FlushSelectivity::Mr);
    let placement_type = (SEGMENT + 32, access::FLUSH_GLOBAL);
    let whole_mr = (SEGMENT + 36, 1);
    let expected = [(OPCODE, 6), (OPERAND, 7), placement_type, whole_mr];
    assert_encodes_remote(flush, &expected);
}

#[test]
fn a_masked_atomic_operation_has_its_rkey_in_imm_data() {
    let compare = MaskedOperand { value: 1, mask: 2 };
    let operand = MaskedOperand { value: 3, mask: 4 };
    // The segment has five words: the remote address, the value to compare, the operand, and the
    // masks of those two.
    let common = [
        (IMM_DATA, 0xb2),
        (SEGMENT, 0xa1),
        (SEGMENT + 16, 3),
        (SEGMENT + 32, 4),
    ];
    let compare_bytes = [(OPCODE, 10), (SEGMENT + 8, 1), (SEGMENT + 24, 2)];
    assert_encodes(
        SendWqeBuilder::masked_compare_swap(REMOTE, compare, operand),
        &[&common[..], &compare_bytes].concat(),
    );
    assert_encodes(
        SendWqeBuilder::masked_fetch_add(REMOTE, operand),
        &[&common[..], &[(OPCODE, 11)]].concat(),
    );
}

#[test]
fn the_remote_srqn_joins_the_target_but_not_a_local_operation() {
    let mut write = SendWqeBuilder::rdma_write(REMOTE);
    // The SRQ's number, here an arbitrary 9, follows the 4-byte rkey.
    write.set_remote_srqn(9);
    assert_encodes_remote(write, &[(OPCODE, 1), (SEGMENT + 12, 9)]);

    let mut bind = SendWqeBuilder::bind_mw(&Default::default());
    bind.set_remote_srqn(9);
    assert_encodes(bind, &[(OPCODE, 9)]);
    let mut registration = SendWqeBuilder::reg_mr(&Default::default());
    registration.set_remote_srqn(9);
    assert_encodes(registration, &[(OPCODE, 7)]);
}

#[test]
fn a_datagram_has_its_destination_and_cannot_invalidate() {
    let av = AddressVector {
        hop_limit: 64,
        ..Default::default()
    };
    let mut send = SendWqeBuilder::send();
    // The remote QP number is 5 and the Q_Key is 6. They follow the 28-byte address vector, whose
    // last byte is the hop limit.
    assert_eq!(send.set_ud_addr(av, 5, 6), Ok(()));
    let expected = [(SEGMENT + 27, 64), (SEGMENT + 28, 5), (SEGMENT + 32, 6)];
    assert_encodes(send, &expected);
    let mut with_inv = SendWqeBuilder::send_with_inv(7);
    assert_eq!(with_inv.set_ud_addr(av, 5, 6), Err(InvalidWr));
}

#[test]
fn sges_replace_inline_data_and_are_limited_by_the_stride() {
    let sq = SendQueue::new();
    let mut wqe = SendWqeBuilder::send();
    wqe.set_inline_data(&sq.ring, &sq, iter::once(&b"abc"[..]))
        .unwrap();
    wqe.set_sg_list(&sq.ring, &sq, iter::once(SGE)).unwrap();
    // There is one SGE, with the length, the key and the address of `SGE`, and no inline flag.
    let expected = [(COUNT, 1), (DATA, 0x11), (DATA + 4, 0x22), (DATA + 8, 0x33)];
    assert_bytes(&sq.finish(wqe), &expected);

    let most = iter::repeat_n(SGE, MAX_SGE);
    assert_eq!(wqe.set_sg_list(&sq.ring, &sq, most), Ok(()));
    let too_many = iter::repeat_n(SGE, MAX_SGE + 1);
    assert_eq!(wqe.set_sg_list(&sq.ring, &sq, too_many), Err(InvalidWr));
}

#[test]
fn inline_data_is_the_same_however_it_is_split() {
    let data: Vec<u8> = (1..=MAX_INLINE as u8).collect();
    for length in 0..=MAX_INLINE {
        // Inline data is written in 8-byte words, so try sizes up to just over two words.
        for buffer_size in 1..=17 {
            let sq = SendQueue::new();
            let mut wqe = SendWqeBuilder::send();
            let buffers = data[..length].chunks(buffer_size);
            wqe.set_inline_data(&sq.ring, &sq, buffers).unwrap();
            let bytes = sq.finish(wqe);
            assert_eq!(bytes[FLAGS], SendWqe::INLINE);
            assert_eq!(usize::from(bytes[COUNT]), length);
            assert_eq!(bytes[DATA..DATA + length], data[..length]);
        }
    }
}

#[test]
fn inline_data_is_refused_beyond_the_stride_and_for_an_rdma_read() {
    let sq = SendQueue::new();
    let too_long = [0; MAX_INLINE + 1];
    // The size of the buffers, 8 bytes, is arbitrary.
    let result = SendWqeBuilder::send().set_inline_data(&sq.ring, &sq, too_long.chunks(8));
    assert_eq!(result, Err(InvalidWr));
    let result = SendWqeBuilder::rdma_read(REMOTE).set_inline_data(&sq.ring, &sq, iter::empty());
    assert_eq!(result, Err(InvalidWr));
}
