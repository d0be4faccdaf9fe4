// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Shared receive queues, and queues that change their size while they are in use. */

#include "endpoint.h"

TEST(srq_serves_several_qps)
{
	struct endpoint *second = OPEN(), sibling;

	OPEN_PAIR(.srq = true);
	sibling = *far;
	sibling.qp = MADE(create_qp(far));
	join(second, &sibling);
	for (int i = 0; i < 4; i++)
		post_receive(far, 8 * i, 8);
	for (int i = 0; i < 4; i++) {
		struct endpoint *sender = i % 2 ? second : near;
		struct ibv_wc wc;

		fill(sender->buffer, 8, i);
		SUCCEEDS(sender, IBV_WR_SEND, .length = 8);
		wc = COMPLETES(far, IBV_WC_SUCCESS);
		CHECK(wc.qp_num == sender->peer_qpn && filled(far->buffer + 8 * i, 8, i));
	}
	sibling.srq = NULL;
	EQUAL(try_receive(&sibling, 0, (struct ibv_sge){}), EINVAL);
}

static int resize_srq(struct ibv_srq *srq, uint32_t depth)
{
	return ibv_modify_srq(srq, &(struct ibv_srq_attr){ .max_wr = depth }, IBV_SRQ_MAX_WR);
}

TEST(srq_resize_keeps_receives)
{
	static const uint32_t depths[] = { 16, 32, 256 };
	uint32_t posted = 0, received = 0;

	OPEN_PAIR(.srq = true, .depth = 8);
	for (size_t i = 0; i < COUNT(depths); i++) {
		struct ibv_srq_attr attr;

		/* Seven are waiting each time, at another place in the ring. */
		while (posted < received + 7)
			post_receive(far, posted++, 1);
		EQUAL(resize_srq(far->srq, UINT32_MAX), EINVAL);
		EQUAL(resize_srq(far->srq, depths[i]) ?: ibv_query_srq(far->srq, &attr), 0);
		CHECK(attr.max_wr == depths[i] && attr.max_sge >= 3);
		while (posted < received + depths[i])
			post_receive(far, posted++, 1);
		EQUAL(try_receive(far, 0, (struct ibv_sge){}), ENOMEM);
		while (received < posted - 3) {
			near->buffer[0] = received;
			SUCCEEDS(near, IBV_WR_SEND, .length = 1);
			EQUAL(COMPLETES(far, IBV_WC_SUCCESS).wr_id, received);
			EQUAL(far->buffer[received++], near->buffer[0]);
		}
	}
}

/* Leaves completions unread. The last write is not signalled, and shows that they are there. */
static void complete(uint64_t *id, int count)
{
	far->buffer[0] = 0;
	near->buffer[0] = 1;
	while (count--)
		POST(near, IBV_WR_RDMA_WRITE, (*id)++, .flags = IBV_SEND_SIGNALED, REMOTE(far));
	POST(near, IBV_WR_RDMA_WRITE, .length = 1, REMOTE(far));
	EVENTUALLY(*(volatile uint8_t *)far->buffer);
}

static void consume(uint64_t *id, int count)
{
	while (count--)
		EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, (*id)++);
}

TEST(cq_resize_keeps_completions)
{
	uint64_t made = 0, seen = 0;

	OPEN_PAIR(.cqe = 16, .selective = true, .channel = true);
	/* Twelve entries, around the ring's end. */
	complete(&made, 10);
	consume(&seen, 10);
	complete(&made, 12);
	EQUAL(ibv_resize_cq(near->cq, 8), EINVAL);
	EQUAL(near->cq->cqe, 16);

	EQUAL(ibv_req_notify_cq(near->cq, 0), 0);
	EQUAL(ibv_resize_cq(near->cq, 40), 0);
	CHECK(near->cq->cqe >= 40 && !is_notified(near, 0.1));
	complete(&made, 28);
	CHECK(is_notified(near, 30));
	consume(&seen, 36);

	EQUAL(ibv_resize_cq(near->cq, 4), 0);
	EQUAL(near->cq->cqe, 4);
	consume(&seen, 4);
	CHECK(stays_quiet(near) && exchange(near, far, 1));
	EXPECT_EVENT(near, NULL, NO_EVENT);
}

static _Atomic int resizes;

static void resize_or_use(int thread)
{
	const int enough = rounds(30, 300);
	uint64_t made = 0, seen = 0;

	for (; thread && resizes < enough; resizes++)
		EQUAL(ibv_resize_cq(near->cq, 16 << resizes % 5), 0);
	while (!thread && resizes < enough) {
		while (made < seen + 13)
			POST(near, IBV_WR_RDMA_WRITE, made++, .length = PAGE, REMOTE(far));
		consume(&seen, 5);
	}
	consume(&seen, made - seen);
}

TEST(cq_resize_under_traffic)
{
	OPEN_PAIR(.cqe = 16);
	in_threads(2, resize_or_use);
	CHECK(stays_quiet(near) && exchange(near, far, 1));
}
