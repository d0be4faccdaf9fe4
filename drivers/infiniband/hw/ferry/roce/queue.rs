// SPDX-License-Identifier: GPL-2.0

//! The pages that hold a queue, and how commands name them.

use crate::hw::{
    admin::Slot,
    handle::{Create, Created, Handle},
    hardware::{succeeded, CommandError, Hardware},
    page_list::PageList,
    ring::{self, Dma, Memory as _},
};
use ferry_abi::{
    admin::{AqEntry, Command, CtrlBuffInfo},
    roce::queue::{self, Barrier, RingLayout},
    Split64, //
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::{
        barrier::{dma_mb, mb, Full, Read, Write},
        Arc, //
    },
};
use rdma::{Udata, Umem};

const WORDS_PER_PAGE: usize = PAGE_SIZE / size_of::<u64>();

/// A kernel client's queue. It is made of single pages, so no size can make it hard to allocate.
pub(crate) struct Pages(KVVec<Dma>);

impl queue::QueueMemory for Pages {
    fn get(&self, word: usize) -> u64 {
        let page = self.0.get(word / WORDS_PER_PAGE);
        page.and_then(|page| page.word(word % WORDS_PER_PAGE).ok())
            .unwrap_or(0)
    }

    fn set(&self, word: usize, value: u64) {
        // The rings stay within the size that the pages were allocated for.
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

/// What the device reaches through a queue.
pub(super) enum Backing {
    /// An XRC target has no queues.
    None,
    User(Umem),
    Kernel(Arc<Pages>),
}

/// The list of a [`Backing`]'s pages, if it needs one, and the flags for a command with that.
type List = (Option<PageList<Dma>>, u8);

fn name(
    hardware: &Hardware<'_>,
    mut pages: impl ExactSizeIterator<Item = u64>,
) -> Result<(CtrlBuffInfo, List)> {
    if pages.len() == 1 {
        let memory = CtrlBuffInfo {
            length: 0,
            address: Split64::new(pages.next().ok_or(EINVAL)?),
        };
        return Ok((memory, (None, 0)));
    }
    let (list, memory, flags) = PageList::new(pages, || hardware.allocate_page())?;
    Ok((memory, (Some(list), flags)))
}

impl Backing {
    /// Pins `bytes` that a process has set aside at `address`.
    pub(super) fn of_user(udata: &Udata, address: u64, bytes: usize) -> Result<Self> {
        if address % queue::PAGE_SIZE as u64 != 0 {
            return Err(EINVAL);
        }
        udata.pin(address, bytes).map(Self::User)
    }

    pub(super) fn allocate(hardware: &Hardware<'_>, bytes: usize) -> Result<Arc<Pages>> {
        let mut pages = KVVec::with_capacity(bytes.div_ceil(PAGE_SIZE), GFP_KERNEL)?;
        for _ in 0..bytes.div_ceil(PAGE_SIZE) {
            pages.push(
                ring::allocate(hardware.pci.as_ref(), PAGE_SIZE)?,
                GFP_KERNEL,
            )?;
        }
        Ok(Arc::new(Pages(pages), GFP_KERNEL)?)
    }

    /// The first `bytes` of this, as a command names them.
    fn name(&mut self, hardware: &Hardware<'_>, bytes: usize) -> Result<(CtrlBuffInfo, List)> {
        match self {
            Self::None => Ok(Default::default()),
            Self::User(umem) => name(
                hardware,
                umem.dma_blocks(queue::PAGE_SIZE as u64, 0).ok_or(EINVAL)?,
            ),
            Self::Kernel(pages) => {
                let address = |at: usize| {
                    pages
                        .0
                        .get(at / PAGE_SIZE)
                        .map_or(0, |page| page.dma_address() + (at % PAGE_SIZE) as u64)
                };
                name(hardware, (0..bytes).step_by(queue::PAGE_SIZE).map(address))
            }
        }
    }

    /// Makes an object on the first `bytes` of this. `hold` makes what its handle keeps.
    pub(super) fn lend<'a, C: Create, M: Send + 'static>(
        mut self,
        hardware: &Arc<Hardware<'a>>,
        bytes: usize,
        command: impl FnOnce(CtrlBuffInfo) -> C,
        hold: impl FnOnce(Self) -> Result<M>,
    ) -> Result<Created<'a, C, M>> {
        let (memory, list) = self.name(hardware, bytes)?;
        let command = command(memory);
        Handle::create_with_page_list(
            hardware,
            &command,
            list.0,
            list.1,
            hold(self)?,
            command.parents(),
        )
    }
}

/// A move whose answer is late. The device may be using either ring.
struct Move {
    slot: Slot,
    backing: Backing,
    shape: RingLayout,
    _list: List,
}

/// A queue that can be moved to other pages.
pub(super) struct Ring {
    backing: Backing,
    pub(super) shape: RingLayout,
    late: Option<KBox<Move>>,
}

impl Ring {
    pub(super) fn new(backing: Backing, shape: RingLayout) -> Self {
        Self {
            backing,
            shape,
            late: None,
        }
    }

    pub(super) fn is_moving(&self) -> bool {
        self.late.is_some()
    }

    /// Applies a late move, if there is one, and says whether the queue has moved by that.
    pub(super) fn settle(&mut self) -> Result<bool> {
        let Some(late) = &mut self.late else {
            return Ok(false);
        };
        let moved = succeeded(&late.slot.completion().ok_or(ETIME)?);
        if moved {
            core::mem::swap(&mut self.backing, &mut late.backing);
            self.shape = late.shape;
        }
        self.late = None;
        Ok(moved)
    }

    /// Runs the command that moves the queue to `backing`. No move may be late.
    pub(super) fn move_to<C: Command>(
        &mut self,
        hardware: &Hardware<'_>,
        mut backing: Backing,
        shape: RingLayout,
        command: impl FnOnce(CtrlBuffInfo) -> C,
    ) -> Result {
        let (memory, list) = backing.name(hardware, shape.queue_size())?;
        let room = KBox::<Move>::new_uninit(GFP_KERNEL)?;
        match hardware.execute(AqEntry::new(&command(memory), list.1)) {
            Ok(_) => (self.backing, self.shape) = (backing, shape),
            Err(CommandError::Unanswered(slot, why)) => {
                self.late = Some(room.write(Move {
                    slot,
                    backing,
                    shape,
                    _list: list,
                }));
                return Err(why);
            }
            Err(failure) => return Err(failure.into()),
        }
        Ok(())
    }
}
