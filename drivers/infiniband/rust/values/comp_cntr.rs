// SPDX-License-Identifier: GPL-2.0

//! The attributes of completion counters, with which a process counts a QP's completions.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

c_flags! {
    /// A set of [`AttachOp`]s.
    AttachOps(u32);
    /// An operation of a QP that a counter can count: `enum ib_qp_attach_comp_cntr_op`.
    AttachOp {
        /// A send that the QP posts.
        Send = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_SEND,
        /// A receive that the QP posts.
        Recv = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RECV,
        /// An RDMA read that the QP posts.
        RdmaRead = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RDMA_READ,
        /// An RDMA read that a peer sends to the QP.
        RemoteRdmaRead = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ,
        /// An RDMA write that the QP posts.
        RdmaWrite = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
        /// An RDMA write that a peer sends to the QP.
        RemoteRdmaWrite = ib_qp_attach_comp_cntr_op_IB_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE,
    }
}

c_enum! {
    /// One of the two values of a counter: `enum ib_comp_cntr_entry`.
    Entry {
        /// The number of operations that have succeeded.
        Comp = ib_uverbs_comp_cntr_entry_IB_UVERBS_COMP_CNTR_ENTRY_COMP,
        /// The number of operations that have failed.
        Err = ib_uverbs_comp_cntr_entry_IB_UVERBS_COMP_CNTR_ENTRY_ERR,
    }
}

/// A `V` for each [`Entry`] of a counter.
#[derive(Clone, Copy)]
pub struct PerEntry<V> {
    /// The `V` for the operations that have succeeded, [`Entry::Comp`].
    pub comp: V,
    /// The `V` for the operations that have failed, [`Entry::Err`].
    pub err: V,
}

c_enum! {
    /// How a process changes a counter's value: `enum ib_comp_cntr_modify_op`.
    ModifyOp {
        /// The operand replaces the value.
        Set = ib_uverbs_comp_cntr_modify_op_IB_UVERBS_COMP_CNTR_MODIFY_OP_SET,
        /// The operand is added to the value.
        Inc = ib_uverbs_comp_cntr_modify_op_IB_UVERBS_COMP_CNTR_MODIFY_OP_INC,
    }
}

/// What a device's completion counters can do: `struct ib_comp_cntr_caps`.
#[derive(Default)]
pub struct Caps {
    /// The largest number of counters that can exist at once.
    pub max_counters: u32,
    /// The largest value of a counter, after which it wraps to 0.
    pub max_value: u64,
    /// The operations that a counter can count.
    pub supported_qp_attach_ops: AttachOps,
}
