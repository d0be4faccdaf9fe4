// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the RoCE device's SRQs, and of resizing SRQs and CQs that have entries.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. rounds(N, M) is N, or M under `make
 * stress`.
 */

#include "endpoint.h"

/* Two QPs take one SRQ's receives in order. A QP with an SRQ has no receive queue of its own. */
TEST(srq_serves_several_qps)
{
	const int num_messages = 4;
	const uint32_t length = 8;
	struct endpoint *second_requester = OPEN_ENDPOINT();
	struct endpoint second_responder;

	OPEN_PAIR(.srq = true);
	second_responder = *responder;
	second_responder.qp = MADE(create_qp(responder));
	connect_endpoints(second_requester, &second_responder);

	for (int i = 0; i < num_messages; i++)
		post_recv(responder, i * length, length);
	for (int i = 0; i < num_messages; i++) {
		struct endpoint *sender = i % 2 == 0 ? requester : second_requester;
		struct ibv_wc wc;

		fill(sender->buffer, length, i);
		EXPECT_WR_SUCCESS(sender, IBV_WR_SEND, .length = length);
		wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
		EQUAL(wc.qp_num, sender->dest_qp_num);
		CHECK(filled(responder->buffer + i * length, length, i));
	}

	/* Without its pointer to the SRQ, the endpoint posts to its QP. */
	second_responder.srq = NULL;
	EQUAL(try_post_recv(&second_responder, 0, (struct ibv_sge){}), EINVAL);
}

static int resize_srq(struct ibv_srq *srq, uint32_t max_wr)
{
	struct ibv_srq_attr attr = { .max_wr = max_wr };

	return ibv_modify_srq(srq, &attr, IBV_SRQ_MAX_WR);
}

/*
 * The numbers of receives so far. Receive number n has the wr_id n, and takes one byte at the
 * offset n of the responder's buffer.
 */
static uint32_t recvs_posted;
static uint32_t recvs_completed;

/* Posts receives until `count` are waiting in the SRQ. */
static void post_recvs_until_waiting(uint32_t count)
{
	while (recvs_posted - recvs_completed < count) {
		post_recv(responder, recvs_posted, 1);
		recvs_posted++;
	}
}

/* Sends messages until only `count` receives are waiting in the SRQ. */
static void consume_recvs_until_waiting(uint32_t count)
{
	while (recvs_posted - recvs_completed > count) {
		struct ibv_wc wc;

		requester->buffer[0] = recvs_completed;
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 1);
		wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
		EQUAL(wc.wr_id, recvs_completed);
		EQUAL(responder->buffer[recvs_completed], requester->buffer[0]);
		recvs_completed++;
	}
}

/* An SRQ that grows keeps its receives in order, and then holds exactly its new max_wr. */
TEST(srq_resize_keeps_receives)
{
	static const uint32_t new_sizes[] = { 16, 32, 256 };

	OPEN_PAIR(.srq = true, .depth = 8);
	for (size_t i = 0; i < COUNT(new_sizes); i++) {
		struct ibv_srq_attr attr;

		/* Seven receives fit in the SRQ even at its first size. */
		post_recvs_until_waiting(7);
		EQUAL(resize_srq(responder->srq, UINT32_MAX), EINVAL);
		EQUAL(resize_srq(responder->srq, new_sizes[i]), 0);
		EQUAL(ibv_query_srq(responder->srq, &attr), 0);
		EQUAL(attr.max_wr, new_sizes[i]);
		CHECK(attr.max_sge >= DEFAULT_MAX_RECV_SGE);

		post_recvs_until_waiting(new_sizes[i]);
		EQUAL(try_post_recv(responder, 0, (struct ibv_sge){}), ENOMEM);
		/*
		 * Three receives stay, so that each resize finds them at another place in the ring.
		 */
		consume_recvs_until_waiting(3);
	}
}

/* The requester's signaled WRs have consecutive wr_ids, which these two counters provide. */
static uint64_t wrs_posted;
static uint64_t wcs_polled;

static void post_numbered_write(uint32_t length, unsigned int send_flags)
{
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = wrs_posted, .length = length,
		.send_flags = send_flags, REMOTE_BUFFER(responder));
	wrs_posted++;
}

/* Has the device put `count` completions into the requester's CQ, and does not poll for them. */
static void add_completions(int count)
{
	volatile uint8_t *flag = responder->buffer;

	*flag = 0;
	requester->buffer[0] = 1;
	for (int i = 0; i < count; i++)
		post_numbered_write(0, IBV_SEND_SIGNALED);
	/* When this unsignaled write has set the flag, the writes before it have completed. */
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 1, REMOTE_BUFFER(responder));
	EVENTUALLY(*flag != 0);
}

static void poll_completions_in_order(int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_wc wc = EXPECT_WC(requester, IBV_WC_SUCCESS);

		EQUAL(wc.wr_id, wcs_polled);
		wcs_polled++;
	}
}

/* A CQ that grows or shrinks keeps its completions in order, and stays armed. */
TEST(cq_resize_keeps_completions)
{
	OPEN_PAIR(.cqe = 16, .selective_signaling = true, .comp_channel = true);
	/*
	 * After 10 completions have been added and polled, the next 12 wrap around the end of the
	 * ring of 16. The CQ then cannot shrink to 8 entries.
	 */
	add_completions(10);
	poll_completions_in_order(10);
	add_completions(12);
	EQUAL(ibv_resize_cq(requester->cq, 8), EINVAL);
	EQUAL(requester->cq->cqe, 16);

	/* The CQ grows to 40, without an event, and is filled. */
	EQUAL(ibv_req_notify_cq(requester->cq, ANY_COMPLETION), 0);
	EQUAL(ibv_resize_cq(requester->cq, 40), 0);
	CHECK(requester->cq->cqe >= 40);
	CHECK(!get_cq_event(requester, QUIET_SECONDS));
	add_completions(40 - 12);
	CHECK(get_cq_event(requester, TIMEOUT_SECONDS));

	/* The CQ shrinks to exactly the 4 completions that remain. */
	poll_completions_in_order(40 - 4);
	EQUAL(ibv_resize_cq(requester->cq, 4), 0);
	EQUAL(requester->cq->cqe, 4);
	poll_completions_in_order(4);

	CHECK(cq_stays_empty(requester));
	CHECK(transfer_and_verify(requester, responder, 1));
	EXPECT_NO_EVENT(requester);
}

enum {
	MIN_CQ_SIZE = 16,
	/* This many completions fit in the CQ at every size. */
	MAX_OUTSTANDING = 13,
};

static _Atomic bool resizing_is_over;

/* Cycles the CQ through the sizes from 16 to 256. */
static void resize_repeatedly(void)
{
	for (int i = 0; i < rounds(30, 300); i++)
		EQUAL(ibv_resize_cq(requester->cq, MIN_CQ_SIZE << (i % 5)), 0);
	resizing_is_over = true;
}

static void write_until_resizing_is_over(void)
{
	while (!resizing_is_over) {
		while (wrs_posted - wcs_polled < MAX_OUTSTANDING)
			post_numbered_write(PAGE, 0);
		/* Only some are polled, so that a resize finds completions in the CQ. */
		poll_completions_in_order(5);
	}
	poll_completions_in_order(wrs_posted - wcs_polled);
}

static void write_or_resize(int thread)
{
	if (thread == 0)
		write_until_resizing_is_over();
	else
		resize_repeatedly();
}

/* No completion is lost, repeated or reordered while another thread resizes the CQ. */
TEST(cq_resize_under_traffic)
{
	OPEN_PAIR(.cqe = MIN_CQ_SIZE);
	in_threads(2, write_or_resize);
	CHECK(cq_stays_empty(requester));
	CHECK(transfer_and_verify(requester, responder, 1));
}
