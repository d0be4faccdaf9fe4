// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fuzzes EFA's admin commands. Each command is first built so that it is mostly valid if the
//! objects that it names exist, and then `mutate` may overwrite some of its fields.
//!
//! `input` is the fuzzer's input, read as a series of choices: `below(n)` gives a number below `n`,
//! `one_in(n)` is true once in `n` times, and `pick` takes one of a list, in which a repeated entry
//! is more likely. Numbers that have no comment are arbitrary.

use super::{guest::Guest, input::Input};
use crate::{admin::entry_of, efa::QKEY, gid, ram::PAGE_SIZE};
use ferry_abi::{Split64, admin::*, page_list};

/// Submits one random command to one of the two NICs.
pub(super) fn submit(guest: &mut Guest<'_>) {
    let nic = guest.pick_nic();
    let input = &mut guest.input;
    let mut entry = command(input, guest.page_list);
    input.mutate(&mut entry.payload);
    // Corruption after the checksum has been computed is kept rare, because the NIC does not look
    // at the payload of an entry with a wrong checksum.
    let is_corrupted = input.one_in(16);
    guest.rig.submit_tampered(nic, entry, |bytes| {
        if is_corrupted {
            let flipped_bits = input.byte();
            let offset = input.below(bytes.len());
            bytes[offset] ^= flipped_bits;
        }
    });
}

/// Returns a random command. `page_list` is the address of a valid page list, for `RegMr`.
fn command(input: &mut Input<'_>, page_list: u64) -> AqEntry {
    // All of EFA's opcodes, and `SetGid`, the first that only the RoCE device has. `Opcode::ALL` is
    // in ascending order.
    let efa_opcodes = Opcode::ALL.partition_point(|&opcode| opcode < Opcode::SetGid);
    let opcode = input.pick(&Opcode::ALL[..=efa_opcodes]);
    // A NIC hands out low numbers first, so these often name objects that exist.
    let first_id = input.below(4) as u16;
    let second_id = input.below(4) as u16;
    let pd = PdId(first_id);
    let eqn = EqId(first_id % 2);
    let qp_handle = QpHandle(first_id.into());
    let uar = UarId(second_id);
    let cntr_handle = CounterId(second_id.into());
    let attachment = CounterAttachment {
        cntr_handle,
        qp_handle,
        events: CounterEvent::ALL_BITS >> input.below(11),
        ..Default::default()
    };
    match opcode {
        Opcode::AllocPd => entry_of(AllocPd {}),
        Opcode::DeallocPd => entry_of(DeallocPd { pd }),
        Opcode::AllocUar => entry_of(AllocUar {}),
        Opcode::DeallocUar => entry_of(DeallocUar { uar }),
        Opcode::CreateAh => entry_of(CreateAh {
            dest_addr: gid(second_id.into()),
            pd,
        }),
        Opcode::DestroyAh => entry_of(DestroyAh {
            ah: AhId(second_id),
            pd,
        }),
        Opcode::RegMr => reg_mr(input, pd, page_list),
        Opcode::AllocMr => entry_of(AllocMr {
            pd,
            reserved: 0,
            max_pages: 1 << input.below(12),
        }),
        Opcode::DeregMr => {
            let generation = Key::GENERATION.put(second_id % 2 + 1);
            let index = input.below(12) as u32;
            entry_of(DeregMr {
                lkey: Key(generation | index),
            })
        }
        Opcode::CreateEq => entry_of(CreateEq {
            depth: 1 << input.below(13),
            msix_vec: second_id as u8,
            // An EQ's entry has 16 bytes.
            entry_size_words: 4,
            base_addr: Split64::new(input.address()),
            event_bitmask: CreateEq::COMPLETION_EVENTS,
        }),
        Opcode::DestroyEq => entry_of(DestroyEq { eqn }),
        Opcode::CreateCq => entry_of(CreateCq {
            cq_caps_1: input.pick(&[0, CreateCq::INTERRUPT_MODE_ENABLED]),
            // The size of a CQE in 32-bit words, with flags.
            cq_caps_2: input.pick(&[
                4,
                8,
                8 | CreateCq::SET_SRC_ADDR,
                8 | CreateCq::SQ_COMP_64_BIT_REQ_ID,
            ]),
            sub_cq_depth: 1 << input.below(16),
            eqn,
            base_addr: Split64::new(input.address()),
            num_sub_cqs: input.pick(&[2, 2, 1, 3]),
            uar,
            ..Default::default()
        }),
        Opcode::DestroyCq => entry_of(DestroyCq {
            cq_idx: CqId(first_id),
        }),
        Opcode::CreateQp => entry_of(CreateQp {
            pd,
            qp_type: input.pick(QpType::ALL) as u8,
            flags: input.pick(&[
                0,
                CreateQp::UNSOLICITED_WRITE_RECV,
                CreateQp::SQ_64_BIT_REQ_ID,
            ]),
            rq_base_addr: Split64::new(input.address()),
            send_cq_idx: second_id.into(),
            recv_cq_idx: input.pick(&[second_id, first_id]).into(),
            send_queue_ring_size: 64 << input.below(13),
            send_queue_depth: input.pick(&[0, 1, 16]),
            // 0, or a power of two of at least one descriptor's 16 bytes.
            recv_queue_ring_size: (8 << input.below(17)) & !15,
            uar,
            ..Default::default()
        }),
        Opcode::ModifyQp => entry_of(ModifyQp {
            modify_mask: u32::from(input.byte()) & ModifyQp::ALL,
            qp_handle,
            qp_state: input.pick(QpState::ALL) as u32,
            cur_qp_state: input.pick(QpState::ALL) as u32,
            qkey: QKEY,
            rnr_retry: input.below(8) as u8,
            ..Default::default()
        }),
        Opcode::QueryQp => entry_of(QueryQp { qp_handle }),
        Opcode::DestroyQp => entry_of(DestroyQp { qp_handle }),
        Opcode::CreateEventCounter => entry_of(CreateEventCounter {
            uar,
            reserved: 0,
            paddr: Split64::new(input.address()),
        }),
        Opcode::DestroyEventCounter => entry_of(DestroyEventCounter { cntr_handle }),
        Opcode::AttachEventCounter => entry_of(AttachEventCounter { attachment }),
        Opcode::DetachEventCounter => entry_of(DetachEventCounter { attachment }),
        Opcode::ModifyEventCounter => entry_of(ModifyEventCounter {
            cntr_handle,
            operation: input.below(2) as u8,
            reserved: [0; 7],
            value: Split64::new(input.number()),
        }),
        Opcode::GetStats => entry_of(GetStats {
            stats_type: input.below(6) as u8,
            ..Default::default()
        }),
        Opcode::GetFeature | Opcode::SetFeature => feature_command(input, opcode),
        // An opcode that EFA does not have, with an empty payload.
        _ => AqEntry {
            opcode: opcode as u8,
            ..entry_of(AllocPd {})
        },
    }
}

/// Returns a `GetFeature` or a `SetFeature`. The two start with the same header.
fn feature_command(input: &mut Input<'_>, opcode: Opcode) -> AqEntry {
    let header = FeatureHeader {
        control_buffer: CtrlBuffInfo {
            length: size_of::<HostInfo>() as u32,
            address: Split64::new(input.address()),
        },
        feature_id: input.below(11) as u8,
        ..Default::default()
    };
    let mut aenq = AenqDesc::default();
    if opcode == Opcode::SetFeature {
        aenq.enabled_groups = input.below(32) as u32;
    }
    AqEntry {
        opcode: opcode as u8,
        ..entry_of(SetFeature { header, aenq })
    }
}

/// Returns a `RegMr` whose page list is inline (in the command), direct (an array at
/// `list_address`) or indirect (a chain of arrays that point to blocks of page addresses).
fn reg_mr(input: &mut Input<'_>, pd: PdId, list_address: u64) -> AqEntry {
    // Around the limits of an inline list, and of one block of an indirect list.
    let page_count: usize = input.pick(&[1, 4, 5, 512, 513, 2048]);
    let mut command = RegMr {
        pd,
        pbl: [Split64::new(input.address()); INLINE_PBL_SIZE],
        mr_length: Split64::new(page_count as u64 * PAGE_SIZE),
        phys_page_size_shift: input.pick(&[12, 12, 12, 0, 21, 30]),
        permissions: input.byte() & access::ALL,
        iova: Split64::new(input.address()),
        ..Default::default()
    };
    let (flags, list_size) = match input.below(3) {
        0 => return entry_of(command),
        1 => (AqEntry::CTRL_DATA, page_count * page_list::ADDRESS_SIZE),
        _ => {
            let blocks = page_count.div_ceil(page_list::PAGES_PER_BLOCK);
            (
                AqEntry::CTRL_DATA | AqEntry::CTRL_DATA_INDIRECT,
                page_list::chunk_length(blocks),
            )
        }
    };
    command.set_control_buffer(CtrlBuffInfo {
        length: list_size as u32,
        address: Split64::new(list_address),
    });
    AqEntry::new(&command, flags)
}
