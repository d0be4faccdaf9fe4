// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the direct verbs, ferrydv_*(), on objects that ordinary verbs have created. libferry is
 * the provider for Ferry's RoCE device, and its direct verbs call it without going through
 * libibverbs.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data.
 */

#include "endpoint.h"

#include <infiniband/ferrydv.h>

enum {
	LENGTH = 8
};

static enum ibv_qp_state direct_qp_state(struct ibv_qp *qp)
{
	enum ibv_qp_state state;

	EQUAL(ferrydv_get_qp_state(qp, &state), 0);
	return state;
}

/*
 * Posts a receive and a send by direct verbs, and checks that the data arrives at `offset`, which
 * is also the receive's wr_id. The receive's WC is left in the responder's CQ.
 */
static void send_by_direct_verbs(size_t offset, uint32_t seed)
{
	struct ibv_sge recv_sge = buffer_sge(responder, offset, LENGTH);
	struct ibv_recv_wr recv_wr = { .wr_id = offset, .sg_list = &recv_sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_recv_wr;
	struct ibv_sge send_sge;
	struct ibv_send_wr send_wr =
		build_send_wr(requester, WR(IBV_WR_SEND, .length = LENGTH), &send_sge);
	struct ibv_send_wr *bad_send_wr;

	fill(requester->buffer, LENGTH, seed);
	if (responder->srq)
		EQUAL(ferrydv_post_srq_recv(responder->srq, &recv_wr, &bad_recv_wr), 0);
	else
		EQUAL(ferrydv_post_recv(responder->qp, &recv_wr, &bad_recv_wr), 0);
	EQUAL(ferrydv_post_send(requester->qp, &send_wr, &bad_send_wr), 0);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	CHECK(filled(responder->buffer + offset, LENGTH, seed));
}

static void check_direct_data_path(void)
{
	struct ibv_wc wcs[4];

	/*
	 * send_by_direct_verbs() takes an offset and a seed. The three sends go to consecutive
	 * offsets, and none of them is solicited.
	 */
	EQUAL(ferrydv_arm_cq(responder->cq, SOLICITED_ONLY), 0);
	send_by_direct_verbs(0, 1);
	CHECK(!get_cq_event(responder, QUIET_SECONDS));

	EQUAL(ferrydv_arm_cq(responder->cq, ANY_COMPLETION), 0);
	send_by_direct_verbs(LENGTH, 2);
	CHECK(get_cq_event(responder, TIMEOUT_SECONDS));
	send_by_direct_verbs(2 * LENGTH, 3);

	/* The three WCs are polled at most two at a time. */
	EQUAL(ferrydv_poll_cq_array(responder->cq, 2, &wcs[0]), 2);
	EQUAL(ferrydv_poll_cq_array(responder->cq, 2, &wcs[2]), 1);
	for (size_t i = 0; i < 3; i++) {
		EQUAL(wcs[i].status, IBV_WC_SUCCESS);
		EQUAL(wcs[i].wr_id, i * LENGTH);
		EQUAL(wcs[i].byte_len, LENGTH);
	}
	/* Ordinary verbs still work on the same queues. */
	CHECK(transfer_and_verify(requester, responder, 4));
}

TEST(direct_posts_polls_and_arms)
{
	OPEN_PAIR(.comp_channel = true);
	check_direct_data_path();
	OPEN_PAIR(.comp_channel = true, .srq = true);
	check_direct_data_path();
}

/* The direct verbs and the ordinary ones agree on a QP's state, whoever has changed it. */
TEST(direct_states)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RESET };

	OPEN_PAIR();
	EQUAL(direct_qp_state(responder->qp), IBV_QPS_RTS);

	/* The rkey is of the wrong PD, so the device itself moves the responder to ERR. */
	EXPECT_WR_STATUS(requester, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 8,
			 REMOTE_BUFFER(requester));
	EQUAL(direct_qp_state(responder->qp), IBV_QPS_ERR);

	EQUAL(ferrydv_modify_qp(responder->qp, &attr, IBV_QP_STATE), 0);
	EQUAL(responder->qp->state, IBV_QPS_RESET);
	EQUAL(direct_qp_state(responder->qp), IBV_QPS_RESET);
	EQUAL(query_qp_state(responder->qp), IBV_QPS_RESET);

	/* A QP cannot go straight from RESET to RTS. */
	attr.qp_state = IBV_QPS_RTS;
	EQUAL(ferrydv_modify_qp(responder->qp, &attr, IBV_QP_STATE), EINVAL);
}

/* ferrydv_query_device() gives the same attributes as ibv_query_device(). */
TEST(direct_device_query)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr direct_attr = {};
	struct ibv_device_attr ordinary_attr = {};

	EQUAL(ferrydv_query_device(context, &direct_attr), 0);
	EQUAL(ibv_query_device(context, &ordinary_attr), 0);
	CHECK(direct_attr.max_qp != 0);
	EQUAL(memcmp(&direct_attr, &ordinary_attr, sizeof(direct_attr)), 0);
}
