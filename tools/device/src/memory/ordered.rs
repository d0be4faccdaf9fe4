// SPDX-License-Identifier: GPL-2.0

//! Copies whose bytes become visible in the order of their addresses, which `memcpy`'s do not.

use std::sync::atomic::Ordering;
use vm_memory::{Bytes, VolatileSlice};

/// Writes `bytes`, which must fit.
pub(super) fn write(bytes: &[u8], target: VolatileSlice<'_>) {
    let mut at = 0;
    while let Some(&byte) = bytes.get(at) {
        // A store that is not aligned is refused.
        let word = bytes[at..].first_chunk().map(|&word| u64::from_ne_bytes(word));
        if word.is_some_and(|word| target.store(word, at, Ordering::Release).is_ok()) {
            at += size_of::<u64>();
        } else {
            let _ = target.store(byte, at, Ordering::Release);
            at += 1;
        }
    }
}

/// Copies until either ends.
pub(super) fn copy(source: VolatileSlice<'_>, target: VolatileSlice<'_>) {
    let (mut buffer, length) = ([0u8; 4096], source.len().min(target.len()));
    for at in (0..length).step_by(buffer.len()) {
        let part = (length - at).min(buffer.len());
        if let (Ok(from), Ok(to)) = (source.subslice(at, part), target.subslice(at, part)) {
            from.copy_to(&mut buffer);
            write(&buffer[..part], to);
        }
    }
}
