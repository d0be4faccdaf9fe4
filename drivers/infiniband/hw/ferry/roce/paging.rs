// SPDX-License-Identifier: GPL-2.0

//! The device's page tables of on-demand regions.

use super::{Roce, ACCESS};
use crate::verbs::{
    mr::{access_bits, Mr},
    pd::Pd,
};
use ferry_abi::{
    event::AenqEntry,
    roce::{
        access,
        admin::{MapPages, ResolveFault},
        event::PageFault, //
    },
};
use kernel::prelude::*;
use rdma::{
    odp::{self, Fault, Page},
    AccessFlags,
    Keys, //
};

static_assert!(odp::MAX_PAGES <= MapPages::MAX_PAGES);

pub(super) fn fault(event: &AenqEntry) -> Fault {
    let fault: PageFault = zerocopy::transmute!(event.data);
    Fault {
        token: fault.token,
        lkey: fault.lkey.0,
        iova: fault.iova.get(),
        length: fault.length,
        write: fault.write != 0,
    }
}

fn entry(page: Page) -> u64 {
    page.address | MapPages::PRESENT | if page.writable { MapPages::WRITABLE } else { 0 }
}

pub(super) fn register<'a>(
    roce: &Roce<'a>,
    pd: &Pd<'a>,
    iova: u64,
    length: u64,
    flags: AccessFlags,
) -> Result<(Mr<'a>, Keys)> {
    let bits = access_bits(flags, ACCESS)? | access::ON_DEMAND;
    Mr::for_paging(roce, pd.id()?, iova, length, bits, odp::MAX_PAGES)
}

/// Commands allocate nothing, and neither does resetting the device, so reclaim can wait for them.
pub(super) fn map_pages(
    mr: &Mr<'_>,
    iova: u64,
    pages: &mut dyn Iterator<Item = Option<Page>>,
) -> Result {
    let mut count = 0;
    for page in pages {
        mr.set_page(count, page.map_or(0, entry))?;
        count += 1;
    }
    mr.map_pages(iova, count)
}

pub(super) fn resolve_fault(mr: &Mr<'_>, token: u32, result: Result) {
    // If this fails, the device reports the fault again.
    let _ = mr.hardware().run(&ResolveFault {
        token,
        failed: result.is_err().into(),
    });
}
