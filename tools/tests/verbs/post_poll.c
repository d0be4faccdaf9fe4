// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Posts WRs and polls for their completions. endpoint.h documents the public functions.
 *
 * `ferry run --check` reports a program's RDMA mistakes, and names the function that called into
 * the provider. tools/tests/src/check/mistakes.rs expects the names post_wr(), add_wr(), start_wr()
 * and try_post_recv(), so it must change if one of them does.
 *
 * An endpoint is what a test works with: an open device with a QP, a CQ and a registered buffer.
 */

#include "endpoint.h"

#include <arpa/inet.h>

enum {
	/* poll_cq_within() polls this often before it starts to sleep between polls. */
	BUSY_POLLS = 2000,
	POLL_SLEEP_US = 200,
	/* transfer_and_verify() stays below a page, even with a GRH in front. */
	MAX_TRANSFER_LENGTH = 4000,
	/* How long transfer_and_verify() waits for each completion. */
	TRANSFER_TIMEOUT_SECONDS = 5,
};

/* Returns whether each send WR must name its destination, as on UD and SRD. */
static bool sends_datagrams(const struct endpoint *ep)
{
	return device_kind == EFA || ep->options.ud;
}

static struct ibv_sge sge_of_wr(const struct endpoint *ep, const struct wr_params *params)
{
	return (struct ibv_sge){
		.addr = params->addr ?: (uintptr_t)ep->buffer,
		.length = params->length,
		.lkey = params->lkey ?: ep->mr->lkey,
	};
}

static bool opcode_takes_sge(enum ibv_wr_opcode opcode)
{
	return opcode != IBV_WR_ATOMIC_WRITE && opcode != IBV_WR_FLUSH &&
	       opcode != IBV_WR_LOCAL_INV && opcode != IBV_WR_BIND_MW;
}

/* Calls the ibv_wr_*() function that starts a WR with the given opcode. */
static void start_wr(struct ibv_qp_ex *qp, const struct wr_params *params)
{
	uint64_t remote_addr = params->remote_addr;
	uint32_t rkey = params->rkey;

	switch (params->opcode) {
	case IBV_WR_RDMA_WRITE:
		ibv_wr_rdma_write(qp, rkey, remote_addr);
		break;
	case IBV_WR_RDMA_WRITE_WITH_IMM:
		ibv_wr_rdma_write_imm(qp, rkey, remote_addr, htonl(params->imm_data));
		break;
	case IBV_WR_RDMA_READ:
		ibv_wr_rdma_read(qp, rkey, remote_addr);
		break;
	case IBV_WR_SEND_WITH_IMM:
		ibv_wr_send_imm(qp, htonl(params->imm_data));
		break;
	case IBV_WR_SEND_WITH_INV:
		ibv_wr_send_inv(qp, params->invalidate_rkey);
		break;
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		ibv_wr_atomic_cmp_swp(qp, rkey, remote_addr, params->compare, params->operand);
		break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		ibv_wr_atomic_fetch_add(qp, rkey, remote_addr, params->operand);
		break;
	case IBV_WR_ATOMIC_WRITE:
		ibv_wr_atomic_write(qp, rkey, remote_addr, &params->operand);
		break;
	case IBV_WR_FLUSH:
		ibv_wr_flush(qp, rkey, remote_addr, params->length, IBV_FLUSH_GLOBAL,
			     IBV_FLUSH_RANGE);
		break;
	case IBV_WR_LOCAL_INV:
		ibv_wr_local_inv(qp, params->invalidate_rkey);
		break;
	case IBV_WR_BIND_MW:
		ibv_wr_bind_mw(qp, params->mw, rkey, &params->bind_info);
		break;
	default:
		ibv_wr_send(qp);
		break;
	}
}

void add_wr(struct endpoint *ep, struct wr_params params)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(ep->qp);
	struct ibv_sge sge = sge_of_wr(ep, &params);

	qp->wr_id = params.wr_id;
	qp->wr_flags = params.send_flags & ~IBV_SEND_INLINE;
	start_wr(qp, &params);
	if (sends_datagrams(ep))
		ibv_wr_set_ud_addr(qp, ep->ah, ep->dest_qp_num, QKEY);
	if (ep->options.xrc)
		ibv_wr_set_xrc_srqn(qp, ep->remote_srqn);
	if (params.send_flags & IBV_SEND_INLINE)
		ibv_wr_set_inline_data(qp, (void *)sge.addr, sge.length);
	else if (opcode_takes_sge(params.opcode))
		ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
}

struct ibv_send_wr build_send_wr(struct endpoint *ep, struct wr_params params, struct ibv_sge *sge)
{
	struct ibv_send_wr wr = {
		.wr_id = params.wr_id,
		.sg_list = sge,
		.num_sge = params.length > 0 ? 1 : 0,
		.opcode = params.opcode,
		.send_flags = params.send_flags,
		.imm_data = htonl(params.imm_data),
		.wr.rdma.remote_addr = params.remote_addr,
		.wr.rdma.rkey = params.rkey,
		.qp_type.xrc.remote_srqn = ep->remote_srqn,
	};

	*sge = sge_of_wr(ep, &params);
	if (sends_datagrams(ep)) {
		wr.wr.ud.ah = ep->ah;
		wr.wr.ud.remote_qpn = ep->dest_qp_num;
		wr.wr.ud.remote_qkey = QKEY;
	}

	switch (params.opcode) {
	case IBV_WR_ATOMIC_CMP_AND_SWP:
		wr.wr.atomic.remote_addr = params.remote_addr;
		wr.wr.atomic.rkey = params.rkey;
		wr.wr.atomic.compare_add = params.compare;
		wr.wr.atomic.swap = params.operand;
		break;
	case IBV_WR_ATOMIC_FETCH_AND_ADD:
		wr.wr.atomic.remote_addr = params.remote_addr;
		wr.wr.atomic.rkey = params.rkey;
		wr.wr.atomic.compare_add = params.operand;
		break;
	case IBV_WR_SEND_WITH_INV:
	case IBV_WR_LOCAL_INV:
		wr.invalidate_rkey = params.invalidate_rkey;
		break;
	case IBV_WR_BIND_MW:
		wr.bind_mw.mw = params.mw;
		wr.bind_mw.rkey = params.rkey;
		wr.bind_mw.bind_info = params.bind_info;
		break;
	default:
		break;
	}
	return wr;
}

int post_wr(struct endpoint *ep, struct wr_params params)
{
	if (ep->options.use_post_send) {
		struct ibv_sge sge;
		struct ibv_send_wr wr = build_send_wr(ep, params, &sge);
		struct ibv_send_wr *bad_wr;

		return ibv_post_send(ep->qp, &wr, &bad_wr);
	}
	ibv_wr_start(ibv_qp_to_qp_ex(ep->qp));
	add_wr(ep, params);
	return ibv_wr_complete(ibv_qp_to_qp_ex(ep->qp));
}

struct ibv_sge buffer_sge(const struct endpoint *ep, size_t offset, uint32_t length)
{
	return (struct ibv_sge){
		.addr = (uintptr_t)ep->buffer + offset,
		.length = length,
		.lkey = ep->mr->lkey,
	};
}

int try_post_recv(struct endpoint *ep, uint64_t wr_id, struct ibv_sge sge)
{
	struct ibv_recv_wr wr = { .wr_id = wr_id, .sg_list = &sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_wr;

	if (ep->srq)
		return ibv_post_srq_recv(ep->srq, &wr, &bad_wr);
	return ibv_post_recv(ep->qp, &wr, &bad_wr);
}

void post_recv(struct endpoint *ep, size_t offset, uint32_t length)
{
	EQUAL(try_post_recv(ep, offset, buffer_sge(ep, offset, length)), 0);
}

bool poll_cq_within(struct endpoint *ep, struct ibv_wc *wc, double timeout_seconds)
{
	double deadline = 0;

	for (int polls = 1;; polls++) {
		int num_polled = ibv_poll_cq(ep->cq, 1, wc);

		if (num_polled != 0)
			return num_polled == 1;
		if (polls < BUSY_POLLS)
			continue;

		/* The host process that emulates the device may need this CPU. */
		usleep(POLL_SLEEP_US);
		if (deadline == 0)
			deadline = seconds() + timeout_seconds;
		if (seconds() > deadline)
			return false;
	}
}

struct ibv_wc wait_for_wc(struct endpoint *ep)
{
	struct ibv_wc wc = {};

	CHECK(poll_cq_within(ep, &wc, TIMEOUT_SECONDS));
	return wc;
}

void start_poll(struct endpoint *ep)
{
	struct ibv_poll_cq_attr attr = {};

	EVENTUALLY(ibv_start_poll(ep->cq_ex, &attr) == 0);
	EQUAL(ep->cq_ex->status, IBV_WC_SUCCESS);
}

bool cq_stays_empty(struct endpoint *ep)
{
	struct ibv_wc wc;

	return !poll_cq_within(ep, &wc, QUIET_SECONDS);
}

static bool next_wc_is_success(struct endpoint *ep)
{
	struct ibv_wc wc;

	if (!poll_cq_within(ep, &wc, TRANSFER_TIMEOUT_SECONDS))
		return false;
	return wc.status == IBV_WC_SUCCESS;
}

/* Runs one of the operations of transfer_and_verify(). */
static bool transfer_once(struct endpoint *sender, struct endpoint *peer, enum ibv_wr_opcode opcode,
			  size_t seed)
{
	uint32_t length = 1 + seed * HASH_MULTIPLIER % MAX_TRANSFER_LENGTH;
	struct wr_params params = WR(opcode, .length = length, REMOTE_BUFFER(peer));
	bool is_read = opcode == IBV_WR_RDMA_READ;
	uint8_t *source = is_read ? peer->buffer : sender->buffer;
	uint8_t *destination = is_read ? sender->buffer : peer->buffer;

	if (sender->options.selective_signaling)
		params.send_flags = IBV_SEND_SIGNALED;
	/* A UD message is placed after the room for its GRH. */
	if (sender->options.ud)
		destination += GRH_SIZE;

	fill(source, length, seed);
	memset(destination, 0, length);
	if (opcode == IBV_WR_SEND)
		post_recv(peer, 0, PAGE);
	if (post_wr(sender, params) != 0)
		return false;
	if (!next_wc_is_success(sender))
		return false;
	if (opcode == IBV_WR_SEND && !next_wc_is_success(peer))
		return false;
	CHECK(filled(destination, length, seed));
	return true;
}

bool transfer_and_verify(struct endpoint *sender, struct endpoint *peer, uint32_t seed)
{
	if (!transfer_once(sender, peer, IBV_WR_SEND, seed))
		return false;
	if (sender->options.no_rdma || sender->options.ud || sender->options.uc)
		return true;
	if (!transfer_once(sender, peer, IBV_WR_RDMA_WRITE, seed + 1))
		return false;
	return transfer_once(sender, peer, IBV_WR_RDMA_READ, seed + 2);
}

void expect_working_device(void)
{
	struct endpoint *sender = OPEN_ENDPOINT();
	struct endpoint *peer = OPEN_ENDPOINT();

	connect_endpoints(sender, peer);
	CHECK(transfer_and_verify(sender, peer, 1));
	close_endpoint(sender);
	close_endpoint(peer);
}
