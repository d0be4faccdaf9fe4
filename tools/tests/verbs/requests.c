// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Posts and polls. */

#include "endpoint.h"

#include <arpa/inet.h>

static struct ibv_sge buffer_of(const struct endpoint *ep, const struct request *request)
{
	return (struct ibv_sge){ request->address ?: (uintptr_t)ep->buffer, request->length,
				 request->lkey ?: ep->mr->lkey };
}

/* Says whether the operation has a buffer. */
static bool add_operation(struct ibv_qp_ex *qp, const struct request *request)
{
	uint64_t remote = request->remote;
	uint32_t rkey = request->rkey;

	switch (request->opcode) {
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, rkey, remote);
		return true;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, rkey, remote, htonl(request->immediate));
		return true;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, rkey, remote);
		return true;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htonl(request->immediate));
		return true;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, request->immediate);
		return true;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, rkey, remote, request->compare, request->operand);
		return true;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, rkey, remote, request->operand);
		return true;
	case IBV_WR_ATOMIC_WRITE:
		ibv_wr_atomic_write(qp, rkey, remote, &request->operand);
		return false;
	case IBV_WR_FLUSH:
		ibv_wr_flush(qp, rkey, remote, request->length, IBV_FLUSH_GLOBAL, IBV_FLUSH_RANGE);
		return false;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, request->immediate);
		return false;
	case IBV_WR_BIND_MW:
		ibv_wr_bind_mw(qp, request->window, rkey, &request->binding);
		return false;
	default:
		ibv_wr_send(qp);
		return true;
	}
}

void add_request(struct endpoint *ep, struct request request)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);
	struct ibv_sge sge = buffer_of(ep, &request);
	bool has_buffer;

	qp->wr_id = request.id;
	qp->wr_flags = request.flags & ~IBV_SEND_INLINE;
	has_buffer = add_operation(qp, &request);
	if (device_kind == EFA || ep->wishes.ud)
		ibv_wr_set_ud_addr(qp, ep->ah, ep->peer_qpn, QKEY);
	if (ep->wishes.xrc)
		ibv_wr_set_xrc_srqn(qp, ep->peer_srq);
	if (request.flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(qp, (void *)sge.addr, sge.length);
	else if (has_buffer)
		ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
}

struct ibv_send_wr classic_request(struct endpoint *ep, struct request request, struct ibv_sge *sge)
{
	bool swaps = request.opcode == IBV_WR_ATOMIC_CMP_AND_SWP;
	struct ibv_send_wr wr = {
		.wr_id = request.id,
		.sg_list = sge,
		.num_sge = request.length > 0,
		.opcode = request.opcode,
		.send_flags = request.flags,
		.imm_data = htonl(request.immediate),
		.wr.rdma = { request.remote, request.rkey },
		.qp_type.xrc.remote_srqn = ep->peer_srq,
	};

	*sge = buffer_of(ep, &request);
	if (device_kind == EFA || ep->wishes.ud)
		wr.wr.ud = (typeof(wr.wr.ud)){ ep->ah, ep->peer_qpn, QKEY };
	if (swaps || request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (typeof(wr.wr.atomic)){ request.remote,
						       swaps ? request.compare : request.operand,
						       request.operand, request.rkey };
	if (request.opcode == IBV_WR_SEND_WITH_INV || request.opcode == IBV_WR_LOCAL_INV)
		wr.invalidate_rkey = request.immediate;
	if (request.opcode == IBV_WR_BIND_MW)
		wr.bind_mw = (typeof(wr.bind_mw)){ request.window, request.rkey, request.binding };
	return wr;
}

int post(struct endpoint *ep, struct request request)
{
	if (ep->wishes.classic) {
		struct ibv_sge sge;
		struct ibv_send_wr wr = classic_request(ep, request, &sge), *bad;

		return ibv_post_send(ep->qp, &wr, &bad);
	}
	ibv_wr_start(ibv_qp_to_qp_ex(ep->qp));
	add_request(ep, request);
	return ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp));
}

int try_receive(struct endpoint *ep, uint64_t id, struct ibv_sge sge)
{
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *bad;

	return ep->srq ? ibv_post_srq_recv(ep->srq, &wr, &bad) : ibv_post_recv(ep->qp, &wr, &bad);
}

void post_receive(struct endpoint *ep, size_t offset, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)ep->buffer + offset, length, ep->mr->lkey };

	EQUAL(try_receive(ep, offset, sge), 0);
}

bool poll_for(struct endpoint *ep, struct ibv_wc *wc, double limit)
{
	double end = 0;
	int count;

	for (int spins = 1; !(count = ibv_poll_cq(ep->cq, 1, wc)); spins++) {
		if (spins < 2000)
			continue;
		/* The device's process may need this CPU. */
		usleep(200);
		end = end ?: seconds() + limit;
		if (seconds() > end)
			return false;
	}
	return count == 1;
}

struct ibv_wc next_completion(struct endpoint *ep)
{
	struct ibv_wc wc = {};

	CHECK(poll_for(ep, &wc, 30));
	return wc;
}

void start_poll(struct endpoint *ep)
{
	EVENTUALLY(!ibv_start_poll(ep->cq_ex, &(struct ibv_poll_cq_attr){}));
	EQUAL(ep->cq_ex->status, IBV_WC_SUCCESS);
}

bool stays_quiet(struct endpoint *ep)
{
	return !poll_for(ep, &(struct ibv_wc){}, 0.1);
}

static bool succeeds(struct endpoint *ep)
{
	struct ibv_wc wc;

	return poll_for(ep, &wc, 5) && wc.status == IBV_WC_SUCCESS;
}

bool exchange(struct endpoint *one, struct endpoint *other, uint32_t seed)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ };
	bool only_sends = one->wishes.no_rdma || one->wishes.ud || one->wishes.uc;

	for (size_t i = 0; i < (only_sends ? 1 : COUNT(opcodes)); i++) {
		struct request request = { opcodes[i],
					   .length = 1 + (seed + i) * 2654435761u % 4000,
					   .flags = one->wishes.selective ? IBV_SEND_SIGNALED : 0,
					   REMOTE(other) };
		bool reading = opcodes[i] == IBV_WR_RDMA_READ, sending = opcodes[i] == IBV_WR_SEND;
		uint8_t *sink = (reading ? one : other)->buffer + one->wishes.ud * UD_HEADROOM;

		fill((reading ? other : one)->buffer, request.length, seed + i);
		memset(sink, 0, request.length);
		if (sending)
			post_receive(other, 0, PAGE);
		if (post(one, request) || !succeeds(one) || (sending && !succeeds(other)))
			return false;
		/* A request may fail, but one that succeeds must be right. */
		CHECK(filled(sink, request.length, seed + i));
	}
	return true;
}

void expect_working_device(void)
{
	struct endpoint *one = OPEN(), *other = OPEN();

	join(one, other);
	CHECK(exchange(one, other, 1));
	close_endpoint(one);
	close_endpoint(other);
}
