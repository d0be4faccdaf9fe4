// SPDX-License-Identifier: GPL-2.0

//! The memory of the RoCE device's CQs, QPs and SRQs, and the resizing of their rings.
//!
//! All of these queues are in system RAM, which need not be contiguous. An admin command gives the
//! device either the address of a queue's only page, or that of a list of its pages.
//!
//! The memory that holds a queue is its *backing*. A *late resize* is one whose admin command has
//! timed out, and may yet be carried out.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses.

use crate::hw::{
    admin::Slot,
    handle::{
        Create,
        Created,
        Handle, //
    },
    hardware::{
        succeeded,
        CommandError,
        Hardware, //
    },
    page_list::PageList,
    ring::{
        self,
        Dma,
        Memory as _, //
    }, //
};
use ferry_abi::{
    admin::{
        AqEntry,
        Command,
        CtrlBuffInfo, //
    },
    roce::{
        queue::{
            self,
            Barrier,
            QueueMemory,
            RingLayout, //
        },
        user::RingCmd, //
    },
    Split64, //
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        barrier::{
            dma_mb,
            mb,
            Full,
            Read,
            Write, //
        },
        Arc, //
    }, //
};
use rdma::{
    Udata,
    Umem, //
};

const WORDS_PER_PAGE: usize = PAGE_SIZE / size_of::<u64>();

/// The size of the pages in the device's page lists. The kernel's pages may be larger.
const DEVICE_PAGE_SIZE: usize = queue::PAGE_SIZE;

/// The memory of a kernel client's queue.
///
/// The memory consists of single pages, so that no size of queue is hard to allocate.
pub(crate) struct KernelPages(KVVec<Dma>);

impl KernelPages {
    /// Allocates at least `size` bytes of zeroed memory.
    pub(super) fn new(hardware: &Hardware<'_>, size: usize) -> Result<Arc<Self>> {
        let page_count = size.div_ceil(PAGE_SIZE);
        let mut pages = KVVec::with_capacity(page_count, GFP_KERNEL)?;
        for _ in 0..page_count {
            let page = ring::allocate(hardware.pci.as_ref(), PAGE_SIZE)?;
            pages.push(page, GFP_KERNEL)?;
        }
        Ok(Arc::new(Self(pages), GFP_KERNEL)?)
    }

    /// Returns the DMA address of the byte at `offset`, or 0 beyond the end.
    fn dma_address(&self, offset: usize) -> u64 {
        match self.0.get(offset / PAGE_SIZE) {
            Some(page) => page.dma_address() + (offset % PAGE_SIZE) as u64,
            None => 0,
        }
    }
}

/// A ring stays within the size that its pages were allocated for. So no access here is out of
/// range, and errors can be ignored.
impl QueueMemory for KernelPages {
    fn get(&self, word: usize) -> u64 {
        match self.0.get(word / WORDS_PER_PAGE) {
            Some(page) => page.word(word % WORDS_PER_PAGE).unwrap_or(0),
            None => 0,
        }
    }

    fn set(&self, word: usize, value: u64) {
        if let Some(page) = self.0.get(word / WORDS_PER_PAGE) {
            let _ = page.set_word(word % WORDS_PER_PAGE, value);
        }
    }

    fn barrier(&self, barrier: Barrier) {
        match barrier {
            Barrier::Read => dma_mb(Read),
            Barrier::Write => dma_mb(Write),
            Barrier::Full => mb(Full),
        }
    }
}

/// A queue's pages, in the form in which an admin command gives them to the device.
#[derive(Default)]
struct PagesForCommand {
    /// The value for the command's `memory` field.
    memory: CtrlBuffInfo,
    /// The list that `memory` points to. The list must be kept until the command has completed.
    page_list: Option<PageList<Dma>>,
    /// The command's flags, which give the form of the list.
    command_flags: u8,
}

impl PagesForCommand {
    fn new(
        hardware: &Hardware<'_>,
        mut addresses: impl ExactSizeIterator<Item = u64>,
    ) -> Result<Self> {
        if addresses.len() == 1 {
            // A queue of one page needs no list, so the command gets no flags and a length of 0.
            let only_page = addresses.next().ok_or(EINVAL)?;
            let memory = CtrlBuffInfo {
                length: 0,
                address: Split64::new(only_page),
            };
            return Ok(Self {
                memory,
                page_list: None,
                command_flags: 0,
            });
        }
        let (page_list, memory, command_flags) =
            PageList::new(addresses, || hardware.allocate_page())?;
        Ok(Self {
            memory,
            page_list: Some(page_list),
            command_flags,
        })
    }
}

/// The memory that holds a queue.
pub(super) enum Backing {
    /// An XRC target QP has no queues.
    None,
    User(Umem),
    Kernel(Arc<KernelPages>),
}

impl Backing {
    /// Pins `size` bytes of a process's memory at `address`, which must be aligned to a page.
    pub(super) fn pin_user(udata: &Udata, address: u64, size: usize) -> Result<Self> {
        if address % DEVICE_PAGE_SIZE as u64 != 0 {
            return Err(EINVAL);
        }
        udata.pin(address, size).map(Self::User)
    }

    /// Pins the ring of a verb whose request is a [`RingCmd`], which holds only the ring's address.
    pub(super) fn pin_requested_ring(udata: &Udata, layout: RingLayout) -> Result<Self> {
        let request: RingCmd = udata.request(size_of::<RingCmd>())?;
        Self::pin_user(udata, request.memory, layout.queue_size())
    }

    /// Lists the pages of the first `size` bytes for an admin command.
    fn list_pages(&mut self, hardware: &Hardware<'_>, size: usize) -> Result<PagesForCommand> {
        match self {
            Self::None => Ok(PagesForCommand::default()),
            Self::User(umem) => {
                // The IOVA is 0, because the device addresses a queue from the queue's start.
                let addresses = umem.dma_blocks(DEVICE_PAGE_SIZE as u64, 0).ok_or(EINVAL)?;
                PagesForCommand::new(hardware, addresses)
            }
            Self::Kernel(pages) => {
                let offsets = (0..size).step_by(DEVICE_PAGE_SIZE);
                PagesForCommand::new(hardware, offsets.map(|offset| pages.dma_address(offset)))
            }
        }
    }

    /// Creates a CQ, a QP or an SRQ in the first `size` bytes of this memory.
    ///
    /// `make_command` gets the value for the command's `memory` field. `wrap` turns the backing
    /// into what the object's handle will own.
    pub(super) fn create_object<'a, C: Create, M: Send + 'static>(
        mut self,
        hardware: &Arc<Hardware<'a>>,
        size: usize,
        make_command: impl FnOnce(CtrlBuffInfo) -> C,
        wrap: impl FnOnce(Self) -> Result<M>,
    ) -> Result<Created<'a, C, M>> {
        let pages = self.list_pages(hardware, size)?;
        let command = make_command(pages.memory);
        let memory = wrap(self)?;
        Handle::create_with_page_list(
            hardware,
            &command,
            pages.page_list,
            pages.command_flags,
            memory,
            command.parents(),
        )
    }
}

/// A resize whose command has timed out. Until it completes, the device may be using either ring.
struct LateResize {
    /// The place in the admin queue in which the completion will arrive.
    slot: Slot,
    backing: Backing,
    layout: RingLayout,
    _page_list: Option<PageList<Dma>>,
}

/// Which ring the device uses after a resize has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum RingInUse {
    Old,
    New,
}

/// The ring of a CQ or an SRQ. A resize moves the ring to other memory.
pub(super) struct ResizableRing {
    backing: Backing,
    pub(super) layout: RingLayout,
    /// Set while the outcome of a resize that has timed out is unknown.
    late_resize: Option<KBox<LateResize>>,
}

impl ResizableRing {
    pub(super) fn new(backing: Backing, layout: RingLayout) -> Self {
        Self {
            backing,
            layout,
            late_resize: None,
        }
    }

    /// Returns whether a resize has timed out, and has not been finished yet.
    pub(super) fn has_late_resize(&self) -> bool {
        self.late_resize.is_some()
    }

    /// Finishes a resize that had timed out, if any, and frees the ring that is not in use. Returns
    /// the ring that is in use, which is `Old` if there was no such resize.
    ///
    /// This fails with `ETIME` if that resize's completion has still not arrived.
    pub(super) fn finish_late_resize(&mut self) -> Result<RingInUse> {
        let Some(late) = &mut self.late_resize else {
            return Ok(RingInUse::Old);
        };
        let completion = late.slot.completion().ok_or(ETIME)?;
        let mut in_use = RingInUse::Old;
        if succeeded(&completion) {
            core::mem::swap(&mut self.backing, &mut late.backing);
            self.layout = late.layout;
            in_use = RingInUse::New;
        }
        self.late_resize = None;
        Ok(in_use)
    }

    /// Has the device move the ring to `backing`. An earlier late resize must have been finished.
    ///
    /// `make_command` gets the value for the command's `memory` field. If the command times out,
    /// both rings are kept until [`Self::finish_late_resize`].
    pub(super) fn resize<C: Command>(
        &mut self,
        hardware: &Hardware<'_>,
        mut backing: Backing,
        layout: RingLayout,
        make_command: impl FnOnce(CtrlBuffInfo) -> C,
    ) -> Result {
        let pages = backing.list_pages(hardware, layout.queue_size())?;
        // This is allocated before the command is sent. After a timeout, a failed allocation would
        // free the new ring, which the device may yet use.
        let late_resize = KBox::<LateResize>::new_uninit(GFP_KERNEL)?;
        let command = make_command(pages.memory);
        match hardware.execute(AqEntry::new(&command, pages.command_flags)) {
            Ok(_) => {
                self.backing = backing;
                self.layout = layout;
                Ok(())
            }
            Err(CommandError::Unanswered(slot, error)) => {
                let late = LateResize {
                    slot,
                    backing,
                    layout,
                    _page_list: pages.page_list,
                };
                self.late_resize = Some(late_resize.write(late));
                Err(error)
            }
            Err(error) => Err(error.into()),
        }
    }
}
