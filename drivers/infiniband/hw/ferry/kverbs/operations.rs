// SPDX-License-Identifier: GPL-2.0

//! Kernel clients' verbs, which reach each device's own queues in the same way.

/// Implements [`rdma::KernelVerbs`] for a device whose QPs and CQs have a `kernel` part.
macro_rules! kernel_verbs {
    ($device:ident) => {
        impl<'a> rdma::KernelVerbs for $device<'a> {
            fn post_send<'r>(
                qp: &Self::Qp,
                requests: impl Iterator<Item = rdma::wr::Send<'r, Self::Ah, Self::Mr>>,
            ) -> Result
            where
                Self: 'r,
            {
                qp.kernel().ok_or(EINVAL)?.post_send(requests)
            }

            fn post_recv<'r>(
                qp: &Self::Qp,
                requests: impl Iterator<Item = rdma::wr::Recv<'r>>,
            ) -> Result {
                qp.kernel().ok_or(EINVAL)?.post_recv(requests)
            }

            fn poll_cq(cq: &Self::Cq, completions: &mut rdma::wc::Completions<'_>) -> Result {
                cq.kernel().map(|cq| cq.poll(completions)).ok_or(EINVAL)
            }

            fn arm_cq(cq: &Self::Cq, solicited_only: bool) -> Result<bool> {
                cq.kernel().ok_or(EINVAL)?.arm(solicited_only)
            }

            fn get_dma_mr(
                &self,
                pd: &Self::Pd,
                access: rdma::AccessFlags,
                keys: &mut rdma::Keys,
            ) -> impl PinInit<Self::Mr, Error> {
                self.keyed(Self::Mr::for_dma(self, pd, access), keys)
            }

            fn alloc_mr(
                &self,
                pd: &Self::Pd,
                pages: u32,
                keys: &mut rdma::Keys,
            ) -> impl PinInit<Self::Mr, Error> {
                self.keyed(Self::Mr::for_fast_registration(self, pd, pages), keys)
            }

            fn set_page(mr: &Self::Mr, index: usize, address: kernel::dma::DmaAddress) -> Result {
                mr.set_page(index, address)
            }
        }
    };
}

pub(crate) use kernel_verbs;
