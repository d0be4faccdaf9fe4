// SPDX-License-Identifier: GPL-2.0

//! MSI-X vectors together with their handlers.

use kernel::{
    device::Bound,
    irq,
    pci::{self, IrqType, IrqTypes, IrqVectorRegistration},
    prelude::*, //
};

/// A device's MSI-X vectors, which get their handlers one after the other.
///
/// Dropping it frees the handlers, the last one first, and then the vectors.
///
/// # Invariants
///
/// `handlers[n]` is registered for vector `n` of `vectors`, and is dropped before `vectors` is.
pub struct MsixVectors<'a, H: irq::Handler> {
    handlers: KVec<Pin<KBox<irq::Registration<'a, H>>>>,
    vectors: IrqVectorRegistration<'a>,
}

impl<'a, H: irq::Handler + 'a> MsixVectors<'a, H> {
    /// Allocates at least one vector and at most `most`.
    ///
    /// # Safety
    ///
    /// The result must be dropped, not forgotten, before `'a` ends.
    pub unsafe fn new(device: &'a pci::Device<Bound>, most: u32) -> Result<Self> {
        let vectors = device.alloc_irq_vectors(1, most, IrqTypes::default().with(IrqType::MsiX))?;
        Ok(Self {
            handlers: KVec::with_capacity(vectors.len(), GFP_KERNEL)?,
            vectors,
        })
    }

    /// The number of the next vector that has no handler, if there is one.
    pub fn next_free(&self) -> Option<usize> {
        Some(self.handlers.len()).filter(|&next| next < self.vectors.len())
    }

    /// Gives `handler` to the [next free](Self::next_free) vector.
    pub fn push(&mut self, name: &'static CStr, handler: H) -> Result {
        let request: irq::IrqRequest<'_> =
            self.vectors.index(self.next_free().ok_or(ENOSPC)?)?.into();
        // SAFETY: Only the lifetime changes. The request holds a number, which is valid until
        // `vectors` is dropped, and by the type's invariant its registration goes before that.
        let request =
            unsafe { core::mem::transmute::<irq::IrqRequest<'_>, irq::IrqRequest<'a>>(request) };
        // SAFETY: The registration is dropped with `self`, which `new`'s caller does not forget.
        let registration =
            unsafe { irq::Registration::new(request, irq::Flags::TRIGGER_NONE, name, Ok(handler)) };
        Ok(self
            .handlers
            .push(KBox::pin_init(registration, GFP_KERNEL)?, GFP_KERNEL)?)
    }
}

impl<H: irq::Handler> Drop for MsixVectors<'_, H> {
    fn drop(&mut self) {
        while self.handlers.pop().is_some() {}
    }
}
