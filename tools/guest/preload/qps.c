// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Records who posted each send WR, and who modified each QP or destroyed each AH.
 *
 * The device does not see a wr_id. It names a WR by its QP and its ordinal: the number of WRs that
 * were posted to the QP before it. This file counts WRs exactly as the device does.
 *
 * Posting goes through function pointers in the ibv_context and the ibv_qp_ex, which cannot be
 * preloaded. So the first ibv_modify_qp() of a QP replaces those pointers with wrappers.
 *
 * This file is part of the library that `ferry run --check` preloads into a guest's programs. Its
 * records go to the process's journal, a file that Ferry's agent in the guest reads when the
 * emulated device has found a mistake. check_sg_list() looks for stale MRs: those whose pages the
 * process has unmapped or replaced since it registered them. find_object(qp, BY_ADDRESS) returns a
 * QP's struct tracked_qp from the table in objects.c, and CALLER() returns the place in the program
 * that called a wrapper.
 */

#include "preload.h"

#include <infiniband/efadv.h>

struct tracked_qp {
	struct object object;
	/* The ordinal of the next WR. */
	uint64_t next_ordinal;
	/* The value of next_ordinal at the latest ibv_wr_start(). */
	uint64_t batch_start;
	/*
	 * The record of a WR that ibv_wr_*() has begun, which waits for the address in the WR's
	 * first SGE. Its kind is RECORD_NONE if there is no such WR.
	 */
	struct record pending_wr;
	/* The provider's ibv_wr_*() functions. */
	struct ibv_qp_ex real;
};

/* The provider's functions. One copy is enough, since all devices of a guest have one provider. */
static struct ibv_context_ops real_ops;

/* Sends, RDMA writes, RDMA reads and atomics have an ordinal. Local operations have none. */
static bool is_counted(enum ibv_wr_opcode opcode)
{
	/* All opcodes up to IBV_WR_ATOMIC_FETCH_AND_ADD are sends, writes, reads or atomics. */
	return opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_SEND_WITH_INV;
}

/* Records a send WR, and checks its MRs. */
static void record_send_wr(struct tracked_qp *tracked, struct ibv_qp *qp,
			   const struct ibv_send_wr *wr, struct caller caller)
{
	/* The SGEs of an inline WR refer to no MR. */
	bool has_sges = wr->num_sge > 0 && !(wr->send_flags & IBV_SEND_INLINE);
	uint64_t ordinal = __atomic_fetch_add(&tracked->next_ordinal, 1, __ATOMIC_RELAXED);

	journal_add_post((struct record){
		.kind = RECORD_POST_SEND,
		.qp_num = qp->qp_num,
		.caller = caller,
		.post.wr_id = wr->wr_id,
		.post.ordinal = ordinal,
		.post.addr = has_sges ? wr->sg_list[0].addr : 0,
	});
	if (has_sges) {
		struct record use = {
			.kind = RECORD_STALE_SEND,
			.qp_num = qp->qp_num,
			.caller = caller,
			.stale.wr_id = wr->wr_id,
		};

		check_sg_list(qp->context, wr->sg_list, wr->num_sge, use);
	}
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first_wr, struct ibv_send_wr **bad_wr)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);
	struct caller caller = CALLER();
	int error;

	if (!tracked)
		return real_ops.post_send(qp, first_wr, bad_wr);

	/* The records come first, since the device may ask about a WR as soon as it is posted. */
	for (struct ibv_send_wr *wr = first_wr; wr; wr = wr->next) {
		if (is_counted(wr->opcode))
			record_send_wr(tracked, qp, wr, caller);
	}

	error = real_ops.post_send(qp, first_wr, bad_wr);
	if (!error)
		return 0;

	/* The WRs from bad_wr on have not reached the device, so they give their ordinals back. */
	for (struct ibv_send_wr *wr = *bad_wr; wr; wr = wr->next) {
		if (is_counted(wr->opcode))
			__atomic_fetch_sub(&tracked->next_ordinal, 1, __ATOMIC_RELAXED);
	}
	return error;
}

/* Checks the MRs of a list of receive WRs. qp_num is 0 for an SRQ. */
static void check_recv_wrs(struct ibv_context *context, uint32_t qp_num,
			   const struct ibv_recv_wr *wr, struct caller caller)
{
	struct record use = { .kind = RECORD_STALE_RECV, .qp_num = qp_num, .caller = caller };

	for (; wr; wr = wr->next) {
		use.stale.wr_id = wr->wr_id;
		if (wr->num_sge > 0)
			check_sg_list(context, wr->sg_list, wr->num_sge, use);
	}
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	check_recv_wrs(qp->context, qp->qp_num, wr, CALLER());
	return real_ops.post_recv(qp, wr, bad_wr);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad_wr)
{
	check_recv_wrs(srq->context, 0, wr, CALLER());
	return real_ops.post_srq_recv(srq, wr, bad_wr);
}

/* The wrappers of the ibv_wr_*() functions, which build a WR in several calls. */

/* Writes the pending WR to the journal, if there is one. */
static void flush_pending_wr(struct tracked_qp *tracked)
{
	if (tracked->pending_wr.kind == RECORD_NONE)
		return;
	journal_add_post(tracked->pending_wr);
	tracked->pending_wr.kind = RECORD_NONE;
}

/* Starts the record of a new WR. Returns the provider's functions. */
static const struct ibv_qp_ex *begin_wr(struct ibv_qp_ex *qp, struct caller caller)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);

	flush_pending_wr(tracked);
	tracked->pending_wr = (struct record){
		.kind = RECORD_POST_SEND,
		.qp_num = qp->qp_base.qp_num,
		.caller = caller,
		.post.wr_id = qp->wr_id,
		.post.ordinal = tracked->next_ordinal,
	};
	tracked->next_ordinal++;
	return &tracked->real;
}

static void wr_send(struct ibv_qp_ex *qp)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_send(qp);
}

static void wr_send_imm(struct ibv_qp_ex *qp, __be32 imm_data)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_send_imm(qp, imm_data);
}

static void wr_send_inv(struct ibv_qp_ex *qp, uint32_t invalidate_rkey)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_send_inv(qp, invalidate_rkey);
}

static void wr_rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_rdma_read(qp, rkey, remote_addr);
}

static void wr_rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_rdma_write(qp, rkey, remote_addr);
}

static void wr_rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
			      __be32 imm_data)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_rdma_write_imm(qp, rkey, remote_addr, imm_data);
}

static void wr_atomic_fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
				uint64_t add)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_atomic_fetch_add(qp, rkey, remote_addr, add);
}

static void wr_atomic_cmp_swp(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t remote_addr,
			      uint64_t compare, uint64_t swap)
{
	const struct ibv_qp_ex *real = begin_wr(qp, CALLER());

	real->wr_atomic_cmp_swp(qp, rkey, remote_addr, compare, swap);
}

/*
 * Completes the pending WR with its SGEs, and checks their MRs. Returns the provider's functions.
 */
static const struct ibv_qp_ex *end_wr(struct ibv_qp_ex *qp, const struct ibv_sge *sg_list,
				      size_t num_sge)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);
	struct record *pending = &tracked->pending_wr;

	if (pending->kind != RECORD_NONE && num_sge) {
		struct record use = {
			.kind = RECORD_STALE_SEND,
			.qp_num = pending->qp_num,
			.caller = pending->caller,
			.stale.wr_id = pending->post.wr_id,
		};

		pending->post.addr = sg_list[0].addr;
		check_sg_list(qp->qp_base.context, sg_list, num_sge, use);
	}
	flush_pending_wr(tracked);
	return &tracked->real;
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	const struct ibv_sge sge = { .addr = addr, .length = length, .lkey = lkey };
	const struct ibv_qp_ex *real = end_wr(qp, &sge, 1);

	real->wr_set_sge(qp, lkey, addr, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t num_sge, const struct ibv_sge *sg_list)
{
	const struct ibv_qp_ex *real = end_wr(qp, sg_list, num_sge);

	real->wr_set_sge_list(qp, num_sge, sg_list);
}

static void wr_start(struct ibv_qp_ex *qp)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);

	/* The provider's wr_start() locks the send queue, which protects batch_start too. */
	tracked->real.wr_start(qp);
	tracked->batch_start = tracked->next_ordinal;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);
	uint64_t batch_size = tracked->next_ordinal - tracked->batch_start;
	int error;

	flush_pending_wr(tracked);
	/* If this call fails, no WR of the batch is posted, so all give their ordinals back. */
	error = tracked->real.wr_complete(qp);
	if (error)
		__atomic_fetch_sub(&tracked->next_ordinal, batch_size, __ATOMIC_RELAXED);
	return error;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	struct tracked_qp *tracked = find_object(qp, BY_ADDRESS);

	tracked->pending_wr.kind = RECORD_NONE;
	tracked->next_ordinal = tracked->batch_start;
	tracked->real.wr_abort(qp);
}

/* Saves the provider's table->name in saved.name, and puts this file's `name` in its place. */
#define WRAP(saved, table, name)                              \
	do {                                                  \
		if ((table)->name && (table)->name != name) { \
			(saved).name = (table)->name;         \
			(table)->name = name;                 \
		}                                             \
	} while (0)

/* Adds a QP to the table, and installs the wrappers of its posting functions. */
static void track_qp(struct ibv_qp *qp)
{
	/* An old libibverbs has no extended QPs, and to_qp_ex is then NULL. */
	typeof(ibv_qp_to_qp_ex) *to_qp_ex = REAL_VERB(ibv_qp_to_qp_ex);
	struct ibv_qp_ex *qp_ex = to_qp_ex ? to_qp_ex(qp) : NULL;
	struct tracked_qp *tracked = calloc(1, sizeof(*tracked));

	if (!tracked)
		return;
	tracked->object = (struct object){ .owner = qp, .key = BY_ADDRESS };
	add_object(&tracked->object);

	WRAP(real_ops, &qp->context->ops, post_send);
	WRAP(real_ops, &qp->context->ops, post_recv);
	WRAP(real_ops, &qp->context->ops, post_srq_recv);
	if (!qp_ex)
		return;
	WRAP(tracked->real, qp_ex, wr_send);
	WRAP(tracked->real, qp_ex, wr_send_imm);
	WRAP(tracked->real, qp_ex, wr_send_inv);
	WRAP(tracked->real, qp_ex, wr_rdma_read);
	WRAP(tracked->real, qp_ex, wr_rdma_write);
	WRAP(tracked->real, qp_ex, wr_rdma_write_imm);
	WRAP(tracked->real, qp_ex, wr_atomic_fetch_add);
	WRAP(tracked->real, qp_ex, wr_atomic_cmp_swp);
	WRAP(tracked->real, qp_ex, wr_set_sge);
	WRAP(tracked->real, qp_ex, wr_set_sge_list);
	WRAP(tracked->real, qp_ex, wr_start);
	WRAP(tracked->real, qp_ex, wr_complete);
	WRAP(tracked->real, qp_ex, wr_abort);
}

/*
 * Tracking starts here: there are many ways to create a QP, but every QP is modified before its
 * first WR is posted.
 */
EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask)
{
	struct record record = {
		.kind = RECORD_MODIFY_QP,
		.qp_num = qp->qp_num,
		.caller = CALLER(),
	};
	struct tracked_qp *tracked;

	if (!find_object(qp, BY_ADDRESS))
		track_qp(qp);
	/* An XRC target QP has no CQs. */
	if (qp->qp_type != IBV_QPT_XRC_RECV) {
		record.qp.send_cq_id = track_cq(qp->send_cq);
		record.qp.recv_cq_id = track_cq(qp->recv_cq);
	}
	tracked = find_object(qp, BY_ADDRESS);
	if (tracked)
		slot_write(&tracked->object.slot, record);
	return REAL_VERB(ibv_modify_qp)(qp, attr, attr_mask);
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
	struct object *object = remove_object(qp, BY_ADDRESS);
	int error = REAL_VERB(ibv_destroy_qp)(qp);

	finish_destroy(object, error);
	return error;
}

static void record_destroy_efa_ah(struct ibv_ah *ah, struct caller caller)
{
	typeof(efadv_query_ah) *query_ah = REAL_EFADV(efadv_query_ah);
	struct efadv_ah_attr attr;

	if (!query_ah)
		return;
	if (query_ah(ah, &attr, sizeof(attr)))
		return;
	journal_add_call((struct record){
		.kind = RECORD_DESTROY_AH,
		.caller = caller,
		.ah.ahn = attr.ahn,
	});
}

EXPORTED int ibv_destroy_ah(struct ibv_ah *ah)
{
	/* Only on an EFA does a posted WR still depend on its AH. */
	if (is_efa(ah->context))
		record_destroy_efa_ah(ah, CALLER());
	return REAL_VERB(ibv_destroy_ah)(ah);
}
