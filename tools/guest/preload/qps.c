// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Notes each request of a QP. The device counts them the same way, and so can name one. */

#include "preload.h"

#include <infiniband/efadv.h>

struct qp {
	struct object object;
	/* The sends, writes, reads and atomics so far, and before the batch that is open. */
	uint64_t ordinal, before_batch;
	/* The request of that batch which waits for its buffers, if its kind is not 0. */
	struct record open;
	/* The provider's functions. */
	struct ibv_qp_ex real;
};

static struct ibv_context_ops real_ops;

static bool is_counted(enum ibv_wr_opcode opcode)
{
	return opcode <= IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_SEND_WITH_INV;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *first, struct ibv_send_wr **bad)
{
	struct qp *own = find_object(qp, BY_ADDRESS);
	struct record record = { POST, qp->qp_num, .caller = CALLER() };
	struct record use = { STALE_REQUEST, qp->qp_num, .caller = record.caller };
	struct ibv_send_wr *wr;
	int error;

	for (wr = first; own && wr; wr = wr->next) {
		int count = wr->send_flags & IBV_SEND_INLINE || wr->num_sge < 0 ? 0 : wr->num_sge;

		if (!is_counted(wr->opcode))
			continue;
		record.post.wr_id = use.stale.wr_id = wr->wr_id;
		record.post.ordinal = __atomic_fetch_add(&own->ordinal, 1, __ATOMIC_RELAXED);
		record.post.address = count ? wr->sg_list->addr : 0;
		note_post(record);
		check_buffers(qp->context, wr->sg_list, count, use);
	}
	error = real_ops.post_send(qp, first, bad);
	for (wr = own && error ? *bad : NULL; wr; wr = wr->next)
		__atomic_fetch_sub(&own->ordinal, is_counted(wr->opcode), __ATOMIC_RELAXED);
	return error;
}

static void check_receives(struct ibv_context *context, struct ibv_recv_wr *wr, struct record use)
{
	for (; wr; wr = wr->next) {
		use.stale.wr_id = wr->wr_id;
		check_buffers(context, wr->sg_list, wr->num_sge < 0 ? 0 : wr->num_sge, use);
	}
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	check_receives(qp->context, first,
		       (struct record){ STALE_RECEIVE, qp->qp_num, .caller = CALLER() });
	return real_ops.post_recv(qp, first, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *first, struct ibv_recv_wr **bad)
{
	check_receives(srq->context, first, (struct record){ STALE_RECEIVE, .caller = CALLER() });
	return real_ops.post_srq_recv(srq, first, bad);
}

static void close_request(struct qp *own)
{
	if (own->open.kind)
		note_post(own->open);
	own->open.kind = 0;
}

static struct qp *open_request(struct ibv_qp_ex *qp, struct caller caller)
{
	struct qp *own = find_object(qp, BY_ADDRESS);

	close_request(own);
	own->open = (struct record){ POST, qp->qp_base.qp_num, .caller = caller,
				     .post = { qp->wr_id, own->ordinal++, 0 } };
	return own;
}

#define BUILDER(name, parameters, arguments)                     \
	static void name parameters                              \
	{                                                        \
		open_request(qp, CALLER())->real.name arguments; \
	}

/* clang-format off */
BUILDER(wr_send, (struct ibv_qp_ex *qp), (qp))
BUILDER(wr_send_imm, (struct ibv_qp_ex *qp, __be32 data), (qp, data))
BUILDER(wr_send_inv, (struct ibv_qp_ex *qp, uint32_t key), (qp, key))
BUILDER(wr_rdma_read, (struct ibv_qp_ex *qp, uint32_t key, uint64_t at), (qp, key, at))
BUILDER(wr_rdma_write, (struct ibv_qp_ex *qp, uint32_t key, uint64_t at), (qp, key, at))
BUILDER(wr_rdma_write_imm, (struct ibv_qp_ex *qp, uint32_t key, uint64_t at, __be32 data),
	(qp, key, at, data))
BUILDER(wr_atomic_fetch_add, (struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint64_t add),
	(qp, key, at, add))
BUILDER(wr_atomic_cmp_swp,
	(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint64_t compare, uint64_t swap),
	(qp, key, at, compare, swap))
/* clang-format on */

static struct qp *take_buffers(struct ibv_qp_ex *qp, const struct ibv_sge *buffers, size_t count)
{
	struct qp *own = find_object(qp, BY_ADDRESS);
	struct record use = { STALE_REQUEST, own->open.qp, .caller = own->open.caller,
			      .stale.wr_id = own->open.post.wr_id };

	if (own->open.kind && count) {
		own->open.post.address = buffers->addr;
		check_buffers(qp->qp_base.context, buffers, count, use);
	}
	close_request(own);
	return own;
}

static void wr_set_sge(struct ibv_qp_ex *qp, uint32_t key, uint64_t at, uint32_t length)
{
	take_buffers(qp, &(struct ibv_sge){ at, length, key }, 1)
		->real.wr_set_sge(qp, key, at, length);
}

static void wr_set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *buffers)
{
	take_buffers(qp, buffers, count)->real.wr_set_sge_list(qp, count, buffers);
}

static void wr_start(struct ibv_qp_ex *qp)
{
	struct qp *own = find_object(qp, BY_ADDRESS);

	own->real.wr_start(qp);
	own->before_batch = own->ordinal;
}

static int wr_complete(struct ibv_qp_ex *qp)
{
	struct qp *own = find_object(qp, BY_ADDRESS);
	uint64_t count = own->ordinal - own->before_batch;
	int error;

	close_request(own);
	error = own->real.wr_complete(qp);
	if (error)
		__atomic_fetch_sub(&own->ordinal, count, __ATOMIC_RELAXED);
	return error;
}

static void wr_abort(struct ibv_qp_ex *qp)
{
	struct qp *own = find_object(qp, BY_ADDRESS);

	own->open.kind = 0;
	own->ordinal = own->before_batch;
	own->real.wr_abort(qp);
}

/* Puts the function here in the place of the provider's of the same name. */
#define WRAP(real, table, name)                               \
	do {                                                  \
		if ((table)->name && (table)->name != name) { \
			(real).name = (table)->name;          \
			(table)->name = name;                 \
		}                                             \
	} while (0)

static void watch_qp(struct ibv_qp *qp)
{
	typeof(ibv_qp_to_qp_ex) *extend = VERB(ibv_qp_to_qp_ex);
	struct ibv_qp_ex *extended = extend ? extend(qp) : NULL;
	struct qp *own = calloc(1, sizeof(*own));

	if (!own)
		return;
	own->object = (struct object){ .owner = qp, .key = BY_ADDRESS };
	add_object(&own->object);
	/* A guest's devices all have one provider. */
	WRAP(real_ops, &qp->context->ops, post_send);
	WRAP(real_ops, &qp->context->ops, post_recv);
	WRAP(real_ops, &qp->context->ops, post_srq_recv);
	if (!extended)
		return;
	WRAP(own->real, extended, wr_send);
	WRAP(own->real, extended, wr_send_imm);
	WRAP(own->real, extended, wr_send_inv);
	WRAP(own->real, extended, wr_rdma_read);
	WRAP(own->real, extended, wr_rdma_write);
	WRAP(own->real, extended, wr_rdma_write_imm);
	WRAP(own->real, extended, wr_atomic_fetch_add);
	WRAP(own->real, extended, wr_atomic_cmp_swp);
	WRAP(own->real, extended, wr_set_sge);
	WRAP(own->real, extended, wr_set_sge_list);
	WRAP(own->real, extended, wr_start);
	WRAP(own->real, extended, wr_complete);
	WRAP(own->real, extended, wr_abort);
}

/* However a QP was made, this comes before its first request. */
EXPORTED int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct record record = { MODIFY, qp->qp_num, .caller = CALLER() };
	struct qp *own;

	if (!find_object(qp, BY_ADDRESS))
		watch_qp(qp);
	if (qp->qp_type != IBV_QPT_XRC_RECV) {
		record.modify.cqs[0] = watch_cq(qp->send_cq);
		record.modify.cqs[1] = watch_cq(qp->recv_cq);
	}
	own = find_object(qp, BY_ADDRESS);
	if (own)
		keep_record(&own->object.slot, record);
	return VERB(ibv_modify_qp)(qp, attr, mask);
}

EXPORTED int ibv_destroy_qp(struct ibv_qp *qp)
{
	return DESTROY(ibv_destroy_qp, qp);
}

/* Only an EFA keeps AHs that its requests depend on. */
EXPORTED int ibv_destroy_ah(struct ibv_ah *ah)
{
	typeof(efadv_query_ah) *query =
		is_efa(ah->context) ? REAL("libefa.so.1", efadv_query_ah) : NULL;
	struct efadv_ah_attr attr;

	if (query && !query(ah, &attr, sizeof(attr)))
		note_call((struct record){ DESTROY_AH, .caller = CALLER(), .ah.number = attr.ahn });
	return VERB(ibv_destroy_ah)(ah);
}
