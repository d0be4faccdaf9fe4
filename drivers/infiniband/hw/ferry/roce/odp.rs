// SPDX-License-Identifier: GPL-2.0

//! On-demand paging (ODP): connects the `rdma` crate's handling of page faults to the device.
//!
//! The device reports a fault with an asynchronous event. The crate faults the pages in, and calls
//! [`map_pages`] and then [`resolve_fault`], after which the device retries the access.

use super::{
    Roce,
    SUPPORTED_ACCESS, //
};
use crate::verbs::{
    access::access_bits,
    mr::{
        Mr,
        NewMr, //
    },
    pd::Pd, //
};
use ferry_abi::{
    event::AenqEntry,
    roce::{
        access,
        admin::{
            MapPages,
            ResolveFault, //
        },
        event::PageFault, //
    }, //
};
use kernel::prelude::*;
use rdma::{
    odp::{
        self,
        Fault,
        Page, //
    },
    AccessFlags, //
};

// One admin command can map as many pages as the crate passes at a time.
static_assert!(odp::MAX_PAGES <= MapPages::MAX_PAGES);

/// Reads the fault from an event of the group `PageFault`.
pub(super) fn decode_fault(event: &AenqEntry) -> Fault {
    let fault: PageFault = zerocopy::transmute!(event.data);
    Fault {
        token: fault.token,
        lkey: fault.lkey.0,
        iova: fault.iova.get(),
        length: fault.length,
        write: fault.is_write(),
    }
}

/// Returns the entry for `page` in the list of a [`MapPages`] command. `None` is an absent page.
fn page_list_entry(page: Option<Page>) -> u64 {
    let Some(page) = page else {
        return 0;
    };
    let mut entry = page.address | MapPages::PRESENT;
    if page.writable {
        entry |= MapPages::WRITABLE;
    }
    entry
}

/// Creates an ODP MR, with no pages mapped.
pub(super) fn reg_mr<'a>(
    roce: &Roce<'a>,
    pd: &Pd<'a>,
    iova: u64,
    length: u64,
    flags: AccessFlags,
) -> Result<NewMr<'a>> {
    let permissions = access_bits(flags, SUPPORTED_ACCESS)? | access::ON_DEMAND;
    Mr::new_odp(roce, pd.id()?, iova, length, permissions, odp::MAX_PAGES)
}

/// Maps `pages` into `mr`, from `iova` on. This allocates nothing, so memory reclaim can wait for
/// this function.
pub(super) fn map_pages(
    mr: &Mr<'_>,
    iova: u64,
    pages: &mut dyn Iterator<Item = Option<Page>>,
) -> Result {
    let mut page_count = 0;
    for page in pages {
        mr.set_page(page_count, page_list_entry(page))?;
        page_count += 1;
    }
    mr.map_pages(iova, page_count)
}

/// Tells the device whether a fault has been handled, or its access has to fail. `token` is the
/// number by which the device's event has identified the fault.
pub(super) fn resolve_fault(mr: &Mr<'_>, token: u32, result: Result) {
    let command = ResolveFault {
        token,
        failed: result.is_err().into(),
    };
    // A failure of the command is ignored, because the device then reports the fault again.
    let _ = mr.hardware().run(&command);
}
