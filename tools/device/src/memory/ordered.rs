// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Copies whose bytes become visible in a known order, which `memcpy`'s do not.

use std::sync::atomic::Ordering;
use vm_memory::{Bytes, VolatileSlice};

pub(super) const WORD: usize = size_of::<u64>();

/// The order in which a guest's CPUs see the bytes of a payload.
#[derive(Clone, Copy, Default)]
pub(super) enum Order {
    #[default]
    Any,
    /// Whoever sees the last byte sees all. Programs that poll a buffer for a message rely on it.
    LastByteLast,
    /// That of their addresses.
    Ascending,
}

impl Order {
    /// The order for the pieces of a payload before its last one.
    pub(super) fn before_the_end(self) -> Self {
        match self {
            Self::LastByteLast => Self::Any,
            order => order,
        }
    }

    /// Writes `bytes`, which must be as long as `target`.
    #[inline(always)]
    pub(super) fn write(self, bytes: &[u8], target: VolatileSlice<'_>) {
        match self {
            Self::Any => target.copy_from(bytes),
            Self::LastByteLast => {
                let start = last_word(target);
                target.copy_from(&bytes[..start]);
                store_word(&bytes[start..], target, start);
            }
            Self::Ascending => write_ascending(bytes, target),
        }
    }

    /// Copies `source`, which must be as long as `target`.
    #[inline(always)]
    pub(super) fn copy(self, source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
        match self {
            Self::Any => source.copy_to_volatile_slice(target),
            Self::LastByteLast => {
                let start = last_word(target);
                let Ok((head, tail)) = source.split_at(start) else {
                    return;
                };
                // The tail is read first, since the two may overlap.
                let mut word = [0u8; WORD];
                let length = tail.copy_to(&mut word);
                head.copy_to_volatile_slice(target);
                store_word(&word[..length], target, start);
            }
            Self::Ascending => copy_ascending(source, target),
        }
    }
}

/// The offset of the widest aligned word that ends `target`.
///
/// That word is held back, and not just its last byte, so that a flag or a counter at the end of a
/// message is never seen half written.
fn last_word(target: VolatileSlice<'_>) -> usize {
    let end = target.ptr_guard().as_ptr().addr() + target.len();
    let fits = |&size: &usize| size <= target.len() && end % size == 0;
    target.len() - [8, 4, 2, 1].into_iter().find(fits).unwrap_or(0)
}

/// Stores the word that [`last_word`] has found, after all earlier writes.
fn store_word(word: &[u8], target: VolatileSlice<'_>, at: usize) {
    let mut padded = [0; WORD];
    padded[..word.len()].copy_from_slice(word);
    let value = u64::from_le_bytes(padded);
    // The word is aligned and within the target, so the store cannot be refused.
    let _ = match word.len() {
        8 => target.store(value.to_le(), at, Ordering::Release),
        4 => target.store((value as u32).to_le(), at, Ordering::Release),
        2 => target.store((value as u16).to_le(), at, Ordering::Release),
        1 => target.store(value as u8, at, Ordering::Release),
        _ => Ok(()),
    };
}

fn write_ascending(bytes: &[u8], target: VolatileSlice<'_>) {
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        // A store that is not aligned is refused.
        let word = bytes[at..]
            .first_chunk()
            .map(|&word| u64::from_ne_bytes(word));
        if word.is_some_and(|word| target.store(word, at, Ordering::Release).is_ok()) {
            at += WORD;
        } else {
            let _ = target.store(byte, at, Ordering::Release);
            at += 1;
        }
    }
}

fn copy_ascending(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    let (mut buffer, length) = ([0u8; 4096], source.len().min(target.len()));
    for at in (0..length).step_by(buffer.len()) {
        let part = (length - at).min(buffer.len());
        if let (Ok(from), Ok(to)) = (source.subslice(at, part), target.subslice(at, part)) {
            from.copy_to(&mut buffer);
            write_ascending(&buffer[..part], to);
        }
    }
}
