// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Translates a part of a WR's SGEs to DMA addresses, and checks their lkeys.

use super::wr_error::WrError;
use crate::{memory::DmaRange, nic::MrTable};
use ferry_abi::{admin::PdId, roce::io::Sge};

/// A range of bytes in a message.
#[derive(Clone, Copy)]
pub(crate) struct MessageRange {
    pub(crate) offset: u32,
    pub(crate) length: u32,
    /// The length of the whole message, as far as that is known.
    pub(crate) message_length: u32,
}

/// Replaces the contents of `dma_ranges` with the memory that holds `range` of the message in
/// `sg_list`.
///
/// Each SGE must be in an MR of `pd` that allows `required_access`. An SGE is checked only as far
/// as the whole message reaches into it.
pub(crate) fn translate_sg_list(
    mrs: &MrTable,
    pd: PdId,
    sg_list: &[Sge],
    required_access: u8,
    range: MessageRange,
    dma_ranges: &mut Vec<DmaRange>,
) -> Result<(), WrError> {
    dma_ranges.clear();
    // What is left of `range`, counted from the start of the next SGE.
    let mut remaining = range;
    for sge in sg_list {
        let used = Sge {
            length: sge.length.min(remaining.message_length),
            ..*sge
        };
        let offset = remaining.offset.min(used.length);
        let length = remaining.length.min(used.length - offset);
        mrs.translate(pd, &used, required_access, offset, length, dma_ranges)
            .map_err(|reason| WrError::Lkey(used.key, reason))?;
        remaining.offset -= offset;
        remaining.length -= length;
        remaining.message_length -= used.length;
    }
    Ok(())
}
