// SPDX-License-Identifier: GPL-2.0

//! Keeps a device's MSI-X vectors and their interrupt handlers in one value.
//!
//! In the `kernel` crate a handler's registration borrows the vectors, so one structure cannot hold
//! both.
//!
//! C header: [`include/linux/pci.h`](srctree/include/linux/pci.h)

use core::mem;
use kernel::{
    device::Bound,
    irq,
    pci::{self, IrqType, IrqTypes, IrqVectorRegistration},
    prelude::*, //
};

/// A device's MSI-X vectors, which get their handlers one after the other.
///
/// Dropping an `MsixVectors` frees the handlers, the last one first, and then the vectors.
///
/// # Invariants
///
/// `handlers[n]` is registered for vector `n` of `vectors`, and is dropped before `vectors` is.
pub struct MsixVectors<'a, H: irq::Handler> {
    handlers: KVec<Pin<KBox<irq::Registration<'a, H>>>>,
    vectors: IrqVectorRegistration<'a>,
}

impl<'a, H: irq::Handler + 'a> MsixVectors<'a, H> {
    /// Allocates at least one vector, and at most `max_vectors`.
    ///
    /// # Safety
    ///
    /// The result must be dropped, not forgotten, before `'a` ends.
    pub unsafe fn new(device: &'a pci::Device<Bound>, max_vectors: u32) -> Result<Self> {
        let min_vectors = 1;
        let irq_types = IrqTypes::default().with(IrqType::MsiX);
        let vectors = device.alloc_irq_vectors(min_vectors, max_vectors, irq_types)?;
        // INVARIANT: There is no handler yet.
        Ok(Self {
            handlers: KVec::with_capacity(vectors.len(), GFP_KERNEL)?,
            vectors,
        })
    }

    /// Returns the number of the first vector that has no handler, if there is such a vector.
    pub fn next_free(&self) -> Option<usize> {
        let next = self.handlers.len();
        (next < self.vectors.len()).then_some(next)
    }

    /// Registers `handler` for the [next free](Self::next_free) vector, or fails with `ENOSPC`.
    pub fn push(&mut self, name: &'static CStr, handler: H) -> Result {
        let vector = self.next_free().ok_or(ENOSPC)?;
        let request: irq::IrqRequest<'_> = self.vectors.index(vector)?.into();
        // SAFETY: Only the lifetime changes. The request holds an IRQ number, which is valid until
        // `vectors` is dropped. By the type's invariant, the registration is dropped before that.
        let request =
            unsafe { mem::transmute::<irq::IrqRequest<'_>, irq::IrqRequest<'a>>(request) };
        // SAFETY: The registration is dropped with `self`, which the caller of `new` has promised
        // not to forget.
        let registration =
            unsafe { irq::Registration::new(request, irq::Flags::TRIGGER_NONE, name, Ok(handler)) };
        let registration = KBox::pin_init(registration, GFP_KERNEL)?;
        // INVARIANT: The registration is for the vector whose number is its index.
        self.handlers.push(registration, GFP_KERNEL)?;
        Ok(())
    }
}

impl<H: irq::Handler> Drop for MsixVectors<'_, H> {
    fn drop(&mut self) {
        // The drop of the `KVec` would free the first handler first.
        while let Some(handler) = self.handlers.pop() {
            drop(handler);
        }
    }
}
