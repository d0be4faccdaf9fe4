// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The ring of a CQ in guest memory.
//!
//! A queue's *header* precedes its ring in guest memory. Software and the device exchange their
//! positions and flags there. An entry's *count* is its sequence number in its queue: the number of
//! entries before it.

use crate::{
    error::AdminError,
    memory::{DmaFault, GuestMemory},
    nic::Nic,
    roce::queue::{Queue, QueuePages, check_layout},
};
use ferry_abi::{
    admin::CtrlBuffInfo,
    roce::{
        io::Cqe,
        queue::{CqeFormat, RingLayout, header},
    },
};
use zerocopy::IntoBytes;

/// The offset of the timestamp in an entry that has one.
const TIMESTAMP_OFFSET: u64 = size_of::<Cqe>() as u64;
/// The bit of a CQE's flags that changes with each pass through the ring.
const PHASE_BIT: u8 = 1;

/// Checks the ring that an admin command describes, and reads its page list from `memory`. The
/// command's `flags` tell the form of that list.
pub(super) fn open(
    memory: CtrlBuffInfo,
    flags: u8,
    depth: u32,
    format: CqeFormat,
    nic: &Nic,
    pages: &QueuePages,
) -> Result<Queue, AdminError> {
    let layout = RingLayout {
        depth,
        stride: format.stride(),
    };
    check_layout::<Cqe>(layout, nic.config.max_cq_depth)?;
    let page_list = pages.read_page_list(memory, flags, layout.queue_size(), nic)?;
    // The CQ starts at offset 0 of its pages.
    Ok(Queue::new(page_list, 0, layout))
}

pub(super) fn format(queue: &Queue) -> CqeFormat {
    CqeFormat::new(queue.layout.stride as usize > size_of::<Cqe>())
}

/// Returns the number of CQEs that the device has written and software has not released.
pub(super) fn unpolled_cqes(queue: &Queue, memory: &GuestMemory) -> Result<u32, DmaFault> {
    let polled = queue.read_header(memory, header::COUNT)?;
    Ok(queue.count.wrapping_sub(polled))
}

/// Appends `cqe` to a ring that has room. `timestamp` is called only if the ring has timestamps.
pub(super) fn push(
    queue: &mut Queue,
    memory: &GuestMemory,
    mut cqe: Cqe,
    timestamp: impl FnOnce() -> Result<u64, DmaFault>,
) -> Result<(), DmaFault> {
    let address = queue.cqe_address(queue.count);
    if format(queue) == CqeFormat::Timestamped {
        memory.write(address + TIMESTAMP_OFFSET, timestamp()?.as_bytes())?;
    }
    // The depth is a power of two, so this bit of the count tells odd passes from even ones.
    let is_even_pass = queue.count & queue.layout.depth == 0;
    cqe.flags &= !PHASE_BIT;
    if is_even_pass {
        cqe.flags |= PHASE_BIT;
    }
    memory.publish_entry(address, &cqe, size_of::<Cqe>())?;
    queue.advance();
    Ok(())
}

/// Appends the newest `cqe_count` CQEs of `source` to `target`, with their timestamps.
pub(super) fn copy_newest(
    source: &Queue,
    target: &mut Queue,
    cqe_count: u32,
    memory: &GuestMemory,
) -> Result<(), DmaFault> {
    let oldest = source.count.wrapping_sub(cqe_count);
    for index in 0..cqe_count {
        let address = source.cqe_address(oldest.wrapping_add(index));
        let cqe = memory.read_value(address)?;
        push(target, memory, cqe, || {
            memory.read_value(address + TIMESTAMP_OFFSET)
        })?;
    }
    Ok(())
}
