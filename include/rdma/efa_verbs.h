/* SPDX-License-Identifier: GPL-2.0 */
/*
 * Scalable reliable datagram (SRD) QPs and fast registration on EFA, for kernel clients.
 *
 * The names and the layouts are those of the header of this name in Amazon's efa driver, so a
 * client can be built against either header and run under either driver.
 */

#ifndef _EFA_VERBS_H_
#define _EFA_VERBS_H_

#include <linux/bitfield.h>
#include <linux/container_of.h>
#include <rdma/ib_verbs.h>

/* The revision of this interface. */
#define EFA_VERBS_VERSION 1

/* The qp_type of an SRD QP. */
#define EFA_QPT_SRD IB_QPT_RESERVED1

/*
 * The generation of a fast-registration MR's lkey and rkey: the four bits that tell successive
 * registrations of the MR apart. They are the only part of those keys that a client may change.
 */
#define EFA_MR_GEN_SHIFT 20
#define EFA_MR_GEN_MASK (0xfU << EFA_MR_GEN_SHIFT)

/**
 * struct ib_srd_wr - A send on an SRD QP.
 * @wr: What is given to ib_post_send().
 * @ah: The address of the destination's port.
 * @remote_qpn: The number of the destination QP.
 * @remote_qkey: The Q_Key of the destination QP.
 *
 * The layout differs from that of &struct ib_ud_wr, which is only for UD QPs.
 */
struct ib_srd_wr {
	struct ib_send_wr wr;
	struct ib_ah *ah;
	u32 remote_qpn;
	u32 remote_qkey;
};

/**
 * struct ib_srd_rdma_wr - An RDMA read or write on an SRD QP.
 * @wr: The WR and its destination.
 * @remote_addr: The address in the destination's MR.
 * @rkey: The rkey of that MR.
 */
struct ib_srd_rdma_wr {
	struct ib_srd_wr wr;
	u64 remote_addr;
	u32 rkey;
};

/**
 * srd_wr() - Get the &struct ib_srd_wr that contains a send WR.
 * @wr: A send, an RDMA read or an RDMA write for an SRD QP.
 *
 * Return: The containing structure.
 */
static inline const struct ib_srd_wr *srd_wr(const struct ib_send_wr *wr)
{
	return container_of_const(wr, struct ib_srd_wr, wr);
}

/**
 * srd_rdma_wr() - Get the &struct ib_srd_rdma_wr that contains a send WR.
 * @wr: An RDMA read or write for an SRD QP.
 *
 * Return: The containing structure.
 */
static inline const struct ib_srd_rdma_wr *srd_rdma_wr(const struct ib_send_wr *wr)
{
	return container_of_const(srd_wr(wr), struct ib_srd_rdma_wr, wr);
}

/**
 * efa_inc_fast_reg_key_gen() - Move both keys of an MR on to the next generation.
 * @mr: An MR from ib_alloc_mr().
 *
 * Call this before each IB_WR_REG_MR, in place of ib_update_fast_reg_key(). The generation wraps
 * around after 16 calls.
 */
static inline void efa_inc_fast_reg_key_gen(struct ib_mr *mr)
{
	u32 generation = FIELD_GET(EFA_MR_GEN_MASK, mr->rkey) + 1;

	generation &= FIELD_MAX(EFA_MR_GEN_MASK);
	FIELD_MODIFY(EFA_MR_GEN_MASK, &mr->lkey, generation);
	FIELD_MODIFY(EFA_MR_GEN_MASK, &mr->rkey, generation);
}

#endif /* _EFA_VERBS_H_ */
