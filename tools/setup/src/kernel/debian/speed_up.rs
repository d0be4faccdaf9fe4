// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Takes work out of the boot of Debian's kernel that is slow on an emulated CPU: decompressing the
//! kernel, and verifying the signatures of its modules.

use anyhow::Result;
use std::{
    fs::{self, File},
    path::Path,
};
use walkdir::WalkDir;

// The offsets of fields in a bzImage's setup header. See the kernel's
// Documentation/arch/x86/boot.rst.
const SETUP_SECTS_OFFSET: usize = 0x1f1;
const PAYLOAD_OFFSET_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH_OFFSET: usize = 0x24c;
const SECTOR_SIZE: usize = 512;
/// The kernel's build appends the uncompressed size to the payload, as 32 bits.
const SIZE_TRAILER_LENGTH: usize = 4;

/// The last bytes of a signed module.
const SIGNATURE_MARKER: &[u8] = b"~Module signature appended~\n";
/// The size of the kernel's `struct module_signature`, which lies between the signature and the
/// marker. Its last field is the signature's length, as a big-endian `u32`.
const SIGNATURE_INFO_LENGTH: usize = 12;

/// Returns the compressed `vmlinux` inside `bzimage`, or `None` if the file is not a bzImage.
pub(super) fn compressed_vmlinux(bzimage: &[u8]) -> Option<&[u8]> {
    let read_u32 = |offset: usize| {
        let bytes = bzimage.get(offset..)?.first_chunk()?;
        Some(u32::from_le_bytes(*bytes) as usize)
    };
    // The payload's offset counts from the end of the boot sector and the setup sectors.
    let setup_sects = usize::from(*bzimage.get(SETUP_SECTS_OFFSET)?);
    let start = (1 + setup_sects) * SECTOR_SIZE + read_u32(PAYLOAD_OFFSET_OFFSET)?;
    let length = read_u32(PAYLOAD_LENGTH_OFFSET)?.checked_sub(SIZE_TRAILER_LENGTH)?;
    bzimage.get(start..start + length)
}

/// Returns the length of `module` without its signature, or `None` if the module is not signed.
fn length_without_signature(module: &[u8]) -> Option<usize> {
    let without_marker = module.strip_suffix(SIGNATURE_MARKER)?;
    let (with_signature, info) = without_marker.split_last_chunk::<SIGNATURE_INFO_LENGTH>()?;
    let signature_length = u32::from_be_bytes(*info.last_chunk()?);
    with_signature.len().checked_sub(signature_length as usize)
}

/// Cuts the signature off each module under `dir`.
///
/// An emulated CPU takes as long to verify a module's signature as to load the module. apt has
/// verified the package that the modules came in, unless the user has supplied it through
/// `FERRY_KERNEL_DEBS`.
pub(super) fn remove_module_signatures(dir: &Path) -> Result<()> {
    for entry in WalkDir::new(dir) {
        let path = entry?.into_path();
        if path.extension().is_none_or(|extension| extension != "ko") {
            continue;
        }
        if let Some(length) = length_without_signature(&fs::read(&path)?) {
            let module = File::options().write(true).open(&path)?;
            module.set_len(length as u64)?;
        }
    }
    Ok(())
}
