// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* When events come, and when they do not. These run on the RoCE device and on rxe. */

#include "endpoint.h"

TEST(cq_overrun)
{
	OPEN_PAIR(.cqe = 4);
	for (int i = 0; i < near->cq->cqe; i++)
		POST(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
	EXPECT_EVENT(near, NULL, NO_EVENT);
	POST(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
	EXPECT_EVENT(near, near->cq, IBV_EVENT_CQ_ERR);
	EXPECT_EVENT(near, near->qp, BUT_RXE(IBV_EVENT_QP_FATAL, NO_EVENT));
	EQUAL(state_of(near->qp), BUT_RXE(IBV_QPS_ERR, IBV_QPS_RTS));
	close_pair();
}

TEST(communication_established)
{
	OPEN_PAIR();
	EQUAL(set_state(far->qp, IBV_QPS_RESET), 0);
	EQUAL(step_qp(far, far->qp, IBV_QPS_INIT) ?: step_qp(far, far->qp, IBV_QPS_RTR), 0);
	EXPECT_EVENT(far, NULL, NO_EVENT);
	CHECK(exchange(near, far, 1));
	EXPECT_EVENT(far, far->qp, BUT_RXE(IBV_EVENT_COMM_EST, NO_EVENT));
	EXPECT_EVENT(far, NULL, NO_EVENT);
	EQUAL(state_of(far->qp), IBV_QPS_RTR);
}

static bool is_draining(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){}), 0);
	EQUAL(attr.qp_state, IBV_QPS_SQD);
	return attr.sq_draining;
}

static void start_draining(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };

	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
}

TEST(drained_queue_holds_requests_back)
{
	OPEN_PAIR();
	start_draining(near->qp);
	POST(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
	EXPECT_EVENT(near, near->qp, IBV_EVENT_SQ_DRAINED);
	CHECK(!is_draining(near->qp) && stays_quiet(near));
	EQUAL(set_state(near->qp, IBV_QPS_RTS), 0);
	/* rxe looks at its queue again only when something is posted. */
	if (device_kind == RXE)
		POST(near, IBV_WR_RDMA_WRITE, .id = 1);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, 0);
}

TEST(draining_waits_for_a_begun_send)
{
	OPEN_PAIR();
	POST(near, IBV_WR_SEND);
	CHECK(stays_quiet(near));
	start_draining(near->qp);
	EXPECT_EVENT(near, near->qp, BUT_RXE(NO_EVENT, IBV_EVENT_SQ_DRAINED));
	EQUAL(is_draining(near->qp), BUT_RXE(true, false));
	if (device_kind == RXE)
		return;
	post_receive(far, 0, 8);
	COMPLETES(near, IBV_WC_SUCCESS);
	EXPECT_EVENT(near, near->qp, IBV_EVENT_SQ_DRAINED);
	CHECK(!is_draining(near->qp));
}

static uint32_t limit_of(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	EQUAL(ibv_query_srq(srq, &attr), 0);
	return attr.srq_limit;
}

TEST(srq_limit_reached)
{
	OPEN_PAIR(.srq = true);
	for (int i = 0; i < 5; i++)
		post_receive(far, i, 8);
	EQUAL(ibv_modify_srq(far->srq, &(struct ibv_srq_attr){ .srq_limit = 1000 }, IBV_SRQ_LIMIT),
	      EINVAL);
	EQUAL(ibv_modify_srq(far->srq, &(struct ibv_srq_attr){ .srq_limit = 3 }, IBV_SRQ_LIMIT), 0);
	for (int left = 4; left >= 0; left--) {
		trying("%d left", left);
		SUCCEEDS(near, IBV_WR_SEND);
		EXPECT_EVENT(far, far->srq, left == 2 ? IBV_EVENT_SRQ_LIMIT_REACHED : NO_EVENT);
		EQUAL(limit_of(far->srq), left > 2 ? 3 : 0);
	}
}

TEST(last_wqe_reached)
{
	OPEN_PAIR(.srq = true);
	post_receive(far, 7, 8);
	EQUAL(set_state(far->qp, IBV_QPS_ERR), 0);
	EXPECT_EVENT(far, far->qp, IBV_EVENT_QP_LAST_WQE_REACHED);
	/* The receive is the SRQ's, so it is not flushed. */
	CHECK(stays_quiet(far));
	join(near, far);
	SUCCEEDS(near, IBV_WR_SEND);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).wr_id, 7);
}

static bool message_wakes(unsigned int flags)
{
	post_receive(far, 0, 8);
	SUCCEEDS(near, IBV_WR_SEND, .flags = flags);
	COMPLETES(far, IBV_WC_SUCCESS);
	return is_notified(far, flags ? 1 : 0.1);
}

TEST(solicited_events)
{
	OPEN_PAIR(.channel = true);
	EQUAL(ibv_req_notify_cq(far->cq, 1), 0);
	CHECK(!message_wakes(0));
	CHECK(message_wakes(IBV_SEND_SOLICITED));
	CHECK(!message_wakes(IBV_SEND_SOLICITED));

	/* A failure counts as solicited. */
	EQUAL(ibv_req_notify_cq(far->cq, 1), 0);
	post_receive(far, 0, 8);
	EQUAL(set_state(far->qp, IBV_QPS_ERR), 0);
	EQUAL(is_notified(far, 1), BUT_RXE(true, false));
}

/* Changes of the GID table come with those of the port, and are passed over. */
static void expect_port(struct endpoint *ep, enum ibv_event_type event, enum ibv_port_state state)
{
	struct ibv_port_attr port;
	int got;

	while ((got = event_within(ep->context, NULL, 30)) == IBV_EVENT_GID_CHANGE)
		;
	EQUAL(got, event);
	EQUAL(ibv_query_port(ep->context, 1, &port), 0);
	EQUAL(port.state, state);
}

/* Takes the commands that bring the link down and up. */
TOOL(port_events)
{
	struct endpoint *ep = OPEN(.ud = true);

	shell("%s", argument(0));
	expect_port(ep, IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
	shell("%s", argument(1));
	expect_port(ep, IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
	EVENTUALLY(try_endpoint((struct wishes){}));
	expect_working_device();
}
