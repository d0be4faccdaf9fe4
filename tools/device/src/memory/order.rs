// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Copies whose bytes become visible to a guest in a known order. `memcpy` promises no order, but
//! programs that poll a buffer for a message rely on the order that their NIC promises.

use std::sync::atomic::Ordering;
use vm_memory::{Bytes, VolatileSlice};

/// The size of the widest store that a guest sees all at once.
pub(super) const WORD_SIZE: usize = size_of::<u64>();
/// The size of the buffer through which an ascending copy passes.
const BOUNCE_BUFFER_SIZE: usize = 4096;

/// The order in which a guest's CPUs see the bytes of a payload.
#[derive(Clone, Copy, Default)]
pub(crate) enum WriteOrder {
    #[default]
    Any,
    /// A CPU that sees the last byte of the payload sees all of them.
    LastByteLast,
    /// The bytes become visible in the order of their addresses.
    Ascending,
}

impl WriteOrder {
    /// Returns the order for the chunks of a payload other than the last.
    pub(super) fn before_last_chunk(self) -> Self {
        match self {
            Self::LastByteLast => Self::Any,
            order => order,
        }
    }

    /// Returns the order for a chunk that is followed by the bytes `remaining` of its payload.
    pub(super) fn for_chunk_before(self, remaining: &[u8]) -> Self {
        if remaining.is_empty() {
            self
        } else {
            self.before_last_chunk()
        }
    }

    /// Writes `bytes` to `target`, which must have the same length.
    #[inline(always)]
    pub(super) fn write(self, bytes: &[u8], target: VolatileSlice<'_>) {
        match self {
            Self::Any => target.copy_from(bytes),
            Self::LastByteLast => {
                let offset = last_word_offset(target);
                target.copy_from(&bytes[..offset]);
                store_last_word(&bytes[offset..], target, offset);
            }
            Self::Ascending => write_ascending(bytes, target),
        }
    }

    /// Copies `source` to `target`, which must have the same length.
    #[inline(always)]
    pub(super) fn copy(self, source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
        match self {
            Self::Any => source.copy_to_volatile_slice(target),
            Self::LastByteLast => {
                let offset = last_word_offset(target);
                let Ok((head, tail)) = source.split_at(offset) else {
                    return;
                };
                // The tail is read first, since the source and the target may overlap.
                let mut word = [0u8; WORD_SIZE];
                let length = tail.copy_to(&mut word);
                head.copy_to_volatile_slice(target);
                store_last_word(&word[..length], target, offset);
            }
            Self::Ascending => copy_ascending(source, target),
        }
    }
}

/// Returns the offset of the widest aligned word, of 8, 4, 2 or 1 bytes, that ends `target`.
///
/// The whole word is written last, and not only the last byte, so that a guest never sees half of
/// a flag or a counter at the end of a message.
fn last_word_offset(target: VolatileSlice<'_>) -> usize {
    let end = target.ptr_guard().as_ptr().addr() + target.len();
    let fits = |&size: &usize| size <= target.len() && end % size == 0;
    let word_size = [8, 4, 2, 1].into_iter().find(fits).unwrap_or(0);
    target.len() - word_size
}

/// Stores `word` at the `offset` that [`last_word_offset`] has returned, with release ordering.
fn store_last_word(word: &[u8], target: VolatileSlice<'_>, offset: usize) {
    let mut padded = [0; WORD_SIZE];
    padded[..word.len()].copy_from_slice(word);
    let value = u64::from_le_bytes(padded);
    // The word is aligned and within the target, so the store cannot fail.
    let _ = match word.len() {
        8 => target.store(value.to_le(), offset, Ordering::Release),
        4 => target.store((value as u32).to_le(), offset, Ordering::Release),
        2 => target.store((value as u16).to_le(), offset, Ordering::Release),
        1 => target.store(value as u8, offset, Ordering::Release),
        _ => Ok(()),
    };
}

/// Writes `bytes` from first to last: whole 64-bit words where the target is aligned, else single
/// bytes.
fn write_ascending(bytes: &[u8], target: VolatileSlice<'_>) {
    let mut offset = 0;
    while let Some(&byte) = bytes.get(offset) {
        if let Some(&word) = bytes[offset..].first_chunk() {
            // The store fails, and writes nothing, if the address is not aligned.
            let stored = target.store(u64::from_ne_bytes(word), offset, Ordering::Release);
            if stored.is_ok() {
                offset += WORD_SIZE;
                continue;
            }
        }
        let _ = target.store(byte, offset, Ordering::Release);
        offset += 1;
    }
}

fn copy_ascending(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    let mut buffer = [0u8; BOUNCE_BUFFER_SIZE];
    let length = source.len().min(target.len());
    for offset in (0..length).step_by(BOUNCE_BUFFER_SIZE) {
        let chunk_length = (length - offset).min(BOUNCE_BUFFER_SIZE);
        let from = source.subslice(offset, chunk_length);
        let to = target.subslice(offset, chunk_length);
        if let (Ok(from), Ok(to)) = (from, to) {
            from.copy_to(&mut buffer);
            write_ascending(&buffer[..chunk_length], to);
        }
    }
}
