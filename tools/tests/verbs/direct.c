// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* libferry's direct verbs, on the objects of ordinary ones. */

#include "endpoint.h"

#include <infiniband/ferrydv.h>

static enum ibv_qp_state direct_state(struct ibv_qp *qp)
{
	enum ibv_qp_state state;

	EQUAL(ferrydv_get_qp_state(qp, &state), 0);
	return state;
}

static void send_directly(size_t offset, uint32_t seed)
{
	struct ibv_sge sink = { (uintptr_t)far->buffer + offset, 8, far->mr->lkey }, source;
	struct ibv_recv_wr recv = { .wr_id = offset, .sg_list = &sink, .num_sge = 1 }, *bad_recv;
	struct ibv_send_wr send =
		classic_request(near, (struct request){ IBV_WR_SEND, .length = 8 }, &source);
	struct ibv_send_wr *bad_send;

	fill(near->buffer, 8, seed);
	EQUAL(far->srq ? ferrydv_post_srq_recv(far->srq, &recv, &bad_recv) :
			 ferrydv_post_recv(far->qp, &recv, &bad_recv),
	      0);
	EQUAL(ferrydv_post_send(near->qp, &send, &bad_send), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	CHECK(filled(far->buffer + offset, 8, seed));
}

TEST(direct_posts_polls_and_arms)
{
	for (int srq = 0; srq < 2; srq++) {
		struct ibv_wc wcs[4];

		OPEN_PAIR(.srq = srq, .channel = true);
		EQUAL(ferrydv_arm_cq(far->cq, 1), 0);
		send_directly(0, 1);
		CHECK(!is_notified(far, 0.1));
		EQUAL(ferrydv_arm_cq(far->cq, 0), 0);
		send_directly(8, 2);
		CHECK(is_notified(far, 30));
		send_directly(16, 3);

		EQUAL(ferrydv_poll_cq_array(far->cq, 2, wcs), 2);
		EQUAL(ferrydv_poll_cq_array(far->cq, 2, wcs + 2), 1);
		for (size_t i = 0; i < 3; i++)
			CHECK(!wcs[i].status && wcs[i].wr_id == 8 * i && wcs[i].byte_len == 8);
		CHECK(exchange(near, far, 4));
	}
}

TEST(direct_states)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };

	OPEN_PAIR();
	EQUAL(direct_state(far->qp), IBV_QPS_RTS);
	/* The device makes this change, and no verb. */
	EQUAL(STATUS(near, IBV_WR_RDMA_READ, .length = 8, REMOTE(near)), IBV_WC_REM_ACCESS_ERR);
	EQUAL(direct_state(far->qp), IBV_QPS_ERR);

	EQUAL(ferrydv_modify_qp(far->qp, &attr, IBV_QP_STATE), 0);
	CHECK(far->qp->state == IBV_QPS_RESET && direct_state(far->qp) == IBV_QPS_RESET);
	EQUAL(state_of(far->qp), IBV_QPS_RESET);
	attr.qp_state = IBV_QPS_RTS;
	EQUAL(ferrydv_modify_qp(far->qp, &attr, IBV_QP_STATE), EINVAL);
}

TEST(direct_device_query)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr direct = {}, ordinary = {};

	EQUAL(ferrydv_query_device(context, &direct) ?: ibv_query_device(context, &ordinary), 0);
	CHECK(direct.max_qp && !memcmp(&direct, &ordinary, sizeof(direct)));
}
