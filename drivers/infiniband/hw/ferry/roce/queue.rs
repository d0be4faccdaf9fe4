// SPDX-License-Identifier: GPL-2.0

//! The pages that hold a queue, and how commands name them.

use crate::{
    hardware::Hardware,
    page_list::PageList,
    ring::{self, Dma, Memory as _}, //
};
use ferry_abi::{
    admin::Buffer,
    roce::queue::{self, Barrier},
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
use rdma::{support::Leakable, Udata, Umem};

const WORDS_PER_PAGE: usize = PAGE_SIZE / size_of::<u64>();

/// A kernel client's queue. It is made of single pages, so no size can make it hard to allocate.
pub(crate) struct Pages(KVVec<Dma>);

impl queue::Memory for Pages {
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

/// A [`Backing`], as a command names it.
#[derive(Clone, Copy, Default)]
pub(super) struct Named {
    pub(super) memory: Buffer,
    /// For the submission.
    pub(super) flags: u8,
}

fn name(
    hardware: &Hardware<'_>,
    mut pages: impl ExactSizeIterator<Item = u64>,
) -> Result<(Option<PageList<Dma>>, Named)> {
    if pages.len() == 1 {
        let memory = Buffer {
            length: 0,
            address: Split64::new(pages.next().ok_or(EINVAL)?),
        };
        return Ok((None, Named { memory, flags: 0 }));
    }
    let (list, memory, flags) = PageList::new(pages, || hardware.allocate_page())?;
    Ok((Some(list), Named { memory, flags }))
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

    /// Has `run` send the command that lends the device the first `bytes` of this.
    pub(super) fn lend<T>(
        mut self,
        hardware: &Hardware<'_>,
        bytes: usize,
        run: impl FnOnce(Self, Named) -> Result<T>,
    ) -> Result<T> {
        let (list, named) = match &mut self {
            Self::None => (None, Named::default()),
            Self::User(umem) => name(
                hardware,
                umem.blocks(queue::PAGE_SIZE as u64, 0).ok_or(EINVAL)?,
            )?,
            Self::Kernel(pages) => {
                let address = |at: usize| {
                    pages
                        .0
                        .get(at / PAGE_SIZE)
                        .map_or(0, |page| page.dma_address() + (at % PAGE_SIZE) as u64)
                };
                name(hardware, (0..bytes).step_by(queue::PAGE_SIZE).map(address))?
            }
        };
        hardware.take_back(&mut Leakable::new(list), run(self, named))
    }

    /// Has `run` send the command that moves a queue here. Then this takes the place of `old`.
    pub(super) fn replace(
        self,
        old: &mut Self,
        hardware: &Hardware<'_>,
        bytes: usize,
        run: impl FnOnce(Named) -> Result,
    ) -> Result {
        self.lend(hardware, bytes, |new, named| {
            let mut new = Leakable::new(new);
            hardware.take_back(&mut new, run(named))?;
            core::mem::swap(old, &mut new);
            Ok(())
        })
    }
}
