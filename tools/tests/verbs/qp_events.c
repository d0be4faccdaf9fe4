// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of when a program gets asynchronous events and completion events, and when it does not.
 * They run on the RoCE device and also on rxe.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which a script in
 * tools/tests/guest starts in a guest. FERRY_OR_RXE(A, B) is A on Ferry's RoCE device, and B on rxe
 * (Soft-RoCE). post_recv() takes an offset in the buffer, which is also the wr_id, and a length.
 * The last argument of transfer_and_verify() is an arbitrary seed for the data.
 */

#include "endpoint.h"

/* A CQ holds as many completions as its `cqe`. One more is an error of the CQ, and of its QP. */
TEST(cq_overrun)
{
	OPEN_PAIR(.cqe = 4);
	for (int i = 0; i < requester->cq->cqe; i++)
		POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
	EXPECT_NO_EVENT(requester);

	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
	EXPECT_EVENT(requester, requester->cq, IBV_EVENT_CQ_ERR);
	EXPECT_EVENT(requester, requester->qp, FERRY_OR_RXE(IBV_EVENT_QP_FATAL, NO_EVENT));
	EQUAL(query_qp_state(requester->qp), FERRY_OR_RXE(IBV_QPS_ERR, IBV_QPS_RTS));
	close_pair();
}

/* A QP in RTR gets IBV_EVENT_COMM_EST once, for the first packet that it receives. */
TEST(communication_established)
{
	OPEN_PAIR();
	EQUAL(set_qp_state(responder->qp, IBV_QPS_RESET), 0);
	EQUAL(move_qp(responder, responder->qp, IBV_QPS_INIT), 0);
	EQUAL(move_qp(responder, responder->qp, IBV_QPS_RTR), 0);
	EXPECT_NO_EVENT(responder);

	CHECK(transfer_and_verify(requester, responder, 1));
	EXPECT_EVENT(responder, responder->qp, FERRY_OR_RXE(IBV_EVENT_COMM_EST, NO_EVENT));
	EXPECT_NO_EVENT(responder);
	EQUAL(query_qp_state(responder->qp), IBV_QPS_RTR);
}

/* Returns sq_draining of a QP, which must be in SQD. */
static bool sq_is_draining(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init_attr = {};
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init_attr), 0);
	EQUAL(attr.qp_state, IBV_QPS_SQD);
	return attr.sq_draining;
}

static void move_to_sqd_with_event(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
}

/*
 * An idle send queue is drained at once. A WR that is posted in SQD waits until the QP is in RTS.
 */
TEST(drained_queue_holds_requests_back)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	move_to_sqd_with_event(requester->qp);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 0, .length = 8, REMOTE_BUFFER(responder));
	EXPECT_EVENT(requester, requester->qp, IBV_EVENT_SQ_DRAINED);
	CHECK(!sq_is_draining(requester->qp));
	CHECK(cq_stays_empty(requester));

	EQUAL(set_qp_state(requester->qp, IBV_QPS_RTS), 0);
	/* rxe looks at its send queue again only when another WR is posted. */
	if (device_kind == RXE)
		POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 1);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, 0);
}

/* A send queue is not drained while a send that has begun still waits for its receive. */
TEST(draining_waits_for_a_begun_send)
{
	OPEN_PAIR();
	/* The responder has no receive yet, so the send is retried. */
	POST_WR(requester, IBV_WR_SEND);
	CHECK(cq_stays_empty(requester));
	move_to_sqd_with_event(requester->qp);
	EXPECT_EVENT(requester, requester->qp, FERRY_OR_RXE(NO_EVENT, IBV_EVENT_SQ_DRAINED));
	EQUAL(sq_is_draining(requester->qp), FERRY_OR_RXE(true, false));
	if (device_kind == RXE)
		return;

	post_recv(responder, 0, 8);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	EXPECT_EVENT(requester, requester->qp, IBV_EVENT_SQ_DRAINED);
	CHECK(!sq_is_draining(requester->qp));
}

static int set_srq_limit(struct ibv_srq *srq, uint32_t srq_limit)
{
	struct ibv_srq_attr attr = { .srq_limit = srq_limit };

	return ibv_modify_srq(srq, &attr, IBV_SRQ_LIMIT);
}

static uint32_t query_srq_limit(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	EQUAL(ibv_query_srq(srq, &attr), 0);
	return attr.srq_limit;
}

/* When an SRQ first has fewer receives than its limit, it raises one event and clears the limit. */
TEST(srq_limit_reached)
{
	const int num_recvs = 5;
	const int limit = 3;

	OPEN_PAIR(.srq = true);
	for (int i = 0; i < num_recvs; i++)
		post_recv(responder, i, 8);
	/* A limit cannot exceed the SRQ's size, which is DEFAULT_DEPTH (64). */
	EQUAL(set_srq_limit(responder->srq, 1000), EINVAL);
	EQUAL(set_srq_limit(responder->srq, limit), 0);

	for (int remaining = num_recvs - 1; remaining >= 0; remaining--) {
		int event = remaining == limit - 1 ? IBV_EVENT_SRQ_LIMIT_REACHED : NO_EVENT;

		trying("%d receives remain", remaining);
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND);
		EXPECT_EVENT(responder, responder->srq, event);
		EQUAL(query_srq_limit(responder->srq), remaining >= limit ? limit : 0);
	}
}

/* A QP with an SRQ raises an event when it enters ERR. The SRQ's receives are not flushed. */
TEST(last_wqe_reached)
{
	const size_t recv_wr_id = 7;
	struct ibv_wc wc;

	OPEN_PAIR(.srq = true);
	post_recv(responder, recv_wr_id, 8);
	EQUAL(set_qp_state(responder->qp, IBV_QPS_ERR), 0);
	EXPECT_EVENT(responder, responder->qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	CHECK(cq_stays_empty(responder));

	connect_endpoints(requester, responder);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, recv_wr_id);
}

/* Runs a send with the given flags, and takes the completions of both ends. */
static void complete_send(unsigned int send_flags)
{
	post_recv(responder, 0, 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .send_flags = send_flags);
	EXPECT_WC(responder, IBV_WC_SUCCESS);
}

/*
 * A CQ that is armed for solicited completions raises one event, for a solicited send or an error.
 */
TEST(solicited_events)
{
	OPEN_PAIR(.comp_channel = true);
	EQUAL(ibv_req_notify_cq(responder->cq, SOLICITED_ONLY), 0);
	complete_send(0);
	CHECK(!get_cq_event(responder, QUIET_SECONDS));
	complete_send(IBV_SEND_SOLICITED);
	CHECK(get_cq_event(responder, TIMEOUT_SECONDS));
	/* The CQ is no longer armed. An event that wrongly comes gets 1 second to show. */
	complete_send(IBV_SEND_SOLICITED);
	CHECK(!get_cq_event(responder, 1));

	/* A flushed receive counts as an error, except on rxe. */
	EQUAL(ibv_req_notify_cq(responder->cq, SOLICITED_ONLY), 0);
	post_recv(responder, 0, 8);
	EQUAL(set_qp_state(responder->qp, IBV_QPS_ERR), 0);
	if (device_kind == RXE)
		CHECK(!get_cq_event(responder, 1));
	else
		CHECK(get_cq_event(responder, TIMEOUT_SECONDS));
}

static void expect_port_change(struct endpoint *ep, enum ibv_event_type expected_event,
			       enum ibv_port_state expected_state)
{
	struct ibv_port_attr port_attr;
	int event;

	/* The GID table changes together with the port, and its events are skipped. */
	do {
		event = get_async_event(ep->context, NULL, TIMEOUT_SECONDS);
	} while (event == IBV_EVENT_GID_CHANGE);
	EQUAL(event, expected_event);
	EQUAL(ibv_query_port(ep->context, PORT_NUM, &port_attr), 0);
	EQUAL(port_attr.state, expected_state);
}

/*
 * port_events LINK_DOWN_COMMAND LINK_UP_COMMAND
 *
 * Runs the two shell commands, which take the Ethernet link down and up. Checks that the RDMA port
 * follows, and then works again.
 */
TOOL(port_events)
{
	struct endpoint *ep = OPEN_ENDPOINT(.ud = true);

	shell("%s", argument(0));
	expect_port_change(ep, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
	shell("%s", argument(1));
	expect_port_change(ep, IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
	/* The port's GIDs may come back a little later. */
	EVENTUALLY(TRY_OPEN_ENDPOINT());
	expect_working_device();
}
