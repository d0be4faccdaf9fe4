// SPDX-License-Identifier: GPL-2.0

//! On-demand paging (ODP): memory regions (MRs) that pin nothing, and whose pages a device asks
//! for.
//!
//! The MMU notifiers, their locks and the work that serves page faults are all here. A driver only
//! edits its device's page table, and passes the device's faults to [`MrTable::fault`]. Implicit
//! MRs, which cover all addresses, and explicit MRs differ in nothing but their range.
//!
//! C header: [`include/rdma/ib_umem_odp.h`](srctree/include/rdma/ib_umem_odp.h)

mod mr;

pub(crate) use mr::{MrRange, PageAccess, PageTableOps};

use crate::{bindings, values::wr::Sge};
use kernel::{
    dma::DmaAddress,
    prelude::*,
    rbtree::{RBTree, RBTreeNode},
    sync::{atomic::Relaxed, new_spinlock_irq, Arc, SpinLockIrq}, //
};
use mr::{Job, OdpMr};

/// The largest number of pages in one call of [`map_pages`](crate::Operations::map_pages). It is
/// the number of pages that one MMU notifier covers: 2 MiB, if a page has 4 KiB.
pub const MAX_PAGES: usize = 512;

/// A page of `PAGE_SIZE` bytes that the device may use.
#[derive(Clone, Copy)]
pub struct Page {
    /// The page's DMA address.
    pub address: DmaAddress,
    /// Whether the device may write the page.
    pub writable: bool,
}

/// A range of an MR that the device waits for. This crate trusts none of the fields.
#[derive(Clone, Copy)]
pub struct Fault {
    /// The device's name for the fault, for [`resolve_fault`](crate::Operations::resolve_fault).
    pub token: u32,
    /// The local key of the MR.
    pub lkey: u32,
    /// The first address of the range.
    pub iova: u64,
    /// The length of the range, in bytes.
    pub length: u32,
    /// Whether the device wants to write the range.
    pub write: bool,
}

/// Whether `advise_mr` waits for the pages that it prefetches.
#[derive(Clone, Copy)]
pub(crate) enum PrefetchMode {
    Wait,
    Background,
}

/// The ODP MRs of a device, by their lkeys.
#[pin_data]
pub struct MrTable {
    #[pin]
    by_lkey: SpinLockIrq<RBTree<u32, Arc<OdpMr>>>,
}

impl MrTable {
    /// Makes an empty table, for [`Builder::odp`](crate::Builder::odp).
    pub fn new() -> Result<Arc<Self>> {
        Arc::pin_init(
            pin_init!(Self { by_lkey <- new_spinlock_irq!(RBTree::new()) }),
            GFP_KERNEL,
        )
    }

    /// Has a workqueue serve a fault, independently of other MRs. This works in any context.
    ///
    /// A fault is never resolved if its MR does not exist, or if there is no memory to queue it in.
    /// So the device must report a fault again if it stays unresolved.
    pub fn fault(&self, fault: Fault) {
        let job = Job {
            fault_token: Some(fault.token),
            iova: fault.iova,
            length: fault.length,
            access: if fault.write {
                PageAccess::Write
            } else {
                PageAccess::Read
            },
        };
        let by_lkey = self.by_lkey.lock();
        if let Some(mr) = by_lkey.get(&fault.lkey) {
            // If the job cannot be queued, the device will report the fault again.
            let _ = mr.submit(job);
        }
    }

    /// Gives the device the pages of `sge` before it asks for them.
    ///
    /// Fails with `ENOENT` if `sge` names no ODP MR, and with `EPERM` if the MR is not in `pd`.
    pub(crate) fn prefetch(
        &self,
        pd: *mut bindings::ib_pd,
        sge: &Sge,
        access: PageAccess,
        mode: PrefetchMode,
    ) -> Result {
        let mr = self.by_lkey.lock().get(&sge.lkey).cloned().ok_or(ENOENT)?;
        if mr.pd != pd.addr() {
            return Err(EPERM);
        }
        let job = Job {
            fault_token: None,
            iova: sge.addr,
            length: sge.length,
            access,
        };
        // Check the range here, so that the process learns of a bad one even if it does not wait.
        mr.addresses_of(&job)?;
        match mode {
            PrefetchMode::Wait => mr.serve(&job),
            PrefetchMode::Background => mr.submit(job),
        }
    }
}

/// The paging state of one MR, as its entry in an [`MrTable`].
///
/// Once the attachment has been dropped, the device has none of the MR's pages, and the driver is
/// not called for the MR again.
pub(crate) struct Attachment {
    mr: Arc<OdpMr>,
    table: Arc<MrTable>,
    lkey: u32,
}

impl Attachment {
    /// Starts to page an MR on demand. Fails with `EIO` if `table` has an MR with the same lkey.
    ///
    /// # Safety
    ///
    /// - `pd` is valid, and this is the system call of the process that registers the MR.
    /// - The device of `pd` outlives the result, and `page_table` may be used for as long.
    pub(crate) unsafe fn new(
        table: &Arc<MrTable>,
        pd: *mut bindings::ib_pd,
        page_table: PageTableOps,
        lkey: u32,
        range: MrRange,
        access: c_int,
    ) -> Result<Self> {
        // SAFETY: `OdpMr::new` requires of `pd` what this function does. Either `drop` shuts the MR
        // down, or the MR is dropped below before anything else can reach it.
        let mr = unsafe { OdpMr::new(pd, page_table, range, access) }?;
        let node = RBTreeNode::new(lkey, mr.clone(), GFP_KERNEL)?;

        // The guard is dropped before `node` and `mr`, whose drop can sleep.
        let mut by_lkey = table.by_lkey.lock();
        if by_lkey.get(&lkey).is_some() {
            return Err(EIO);
        }
        by_lkey.insert(node);
        Ok(Self {
            mr,
            table: table.clone(),
            lkey,
        })
    }

    /// Adds the MR's counters, which `rdma statistic show mr` prints, to a netlink message.
    ///
    /// # Safety
    ///
    /// `message` is valid, and nothing else uses it during the call.
    pub(crate) unsafe fn put_stats(&self, message: *mut bindings::sk_buff) -> Result {
        let attr_type = bindings::rdma_nldev_attr_RDMA_NLDEV_ATTR_STAT_HWCOUNTERS as c_int;
        // SAFETY: The message is valid and ours.
        let nest = unsafe { bindings::nla_nest_start(message, attr_type) };
        if nest.is_null() {
            return Err(EMSGSIZE);
        }
        let counters = [
            (c"page_faults", &self.mr.faulted_pages),
            (c"page_invalidations", &self.mr.invalidated_pages),
            (c"page_prefetch", &self.mr.prefetched_pages),
        ];
        for (name, counter) in counters {
            let value = counter.load(Relaxed);
            // SAFETY: The message is valid and ours, and the name is copied.
            let status = unsafe {
                bindings::rdma_nl_stat_hwcounter_entry(message, name.as_char_ptr(), value)
            };
            if status != 0 {
                // The RDMA core drops the MR's whole entry, and the open nest with it.
                return Err(EMSGSIZE);
            }
        }
        // SAFETY: `nest` is an open nest in the message.
        unsafe { bindings::nla_nest_end(message, nest) };
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // The node is freed after the spinlock has been released.
        let node = self.table.by_lkey.lock().remove_node(&self.lkey);
        drop(node);
        self.mr.shut_down();
    }
}
