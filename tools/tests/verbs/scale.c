// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The RoCE device with many threads, many objects and the longest message. */

#include "mappings.h"

enum {
	THREADS = 4,
	EACH = 500
};

static _Atomic int completions[THREADS * EACH], completed;

static void post_and_take_any(int thread)
{
	double end = seconds() + 100;
	struct ibv_wc wc;

	for (int posted = 0; completed < THREADS * EACH;) {
		struct request add = { IBV_WR_ATOMIC_FETCH_AND_ADD, thread * EACH + posted,
				       .length = 8, .operand = 1, REMOTE(far) };
		/* Half of them post in each way. */
		struct endpoint own = *near;
		int error = ENOMEM;

		own.wishes.classic = thread % 2;
		if (posted < EACH)
			error = post(&own, add);
		CHECK((!error || error == ENOMEM) && seconds() < end);
		posted += !error;
		if (ibv_poll_cq(near->cq, 1, &wc)) {
			EQUAL(wc.status, IBV_WC_SUCCESS);
			EQUAL(completions[wc.wr_id]++, 0);
			completed++;
		} else if (error) {
			usleep(100);
		}
	}
}

TEST(threads_share_a_qp_and_a_cq)
{
	OPEN_PAIR();
	in_threads(THREADS, post_and_take_any);
	EQUAL(*(uint64_t *)far->buffer, THREADS * EACH);
}

TEST(many_qps)
{
	const int count = rounds(1024, 16384);
	struct ibv_qp **qps = MADE(calloc(count, sizeof(*qps)));

	OPEN_PAIR(.depth = 1, .cqe = 4);
	for (int i = 0; i < count; i++)
		qps[i] = MADE(create_qp(far));
	CHECK(live("qp") > count);
	for (int i = count - 1; i >= 0; i -= count / 16) {
		far->qp = qps[i];
		join(near, far);
		CHECK(exchange(near, far, i) && exchange(far, near, i));
	}
}

TEST(many_regions)
{
	const int count = rounds(4096, 262144);
	uint32_t *keys = MADE(calloc(count, sizeof(*keys)));

	OPEN_PAIR(.size = count);
	fill(far->buffer, count, 1);
	for (int i = 0; i < count; i++)
		keys[i] = MADE(ibv_reg_mr(far->pd, far->buffer + i, 1, ALL_ACCESS))->rkey;
	CHECK(live("mr") > count);
	for (int i = count - 1; i >= 0; i -= count / 64) {
		SUCCEEDS(near, IBV_WR_RDMA_READ, .length = 1, .remote = (uintptr_t)far->buffer + i,
			 .rkey = keys[i]);
		EQUAL(near->buffer[0], far->buffer[i]);
	}
}

TEST(longest_message)
{
	const uint32_t length = 1 << 30;
	uint8_t *source = patterned(length + 1), *sink = alias_huge_pages(length);
	uint32_t source_key, sink_key;

	OPEN_PAIR();
	source_key = MADE(ibv_reg_mr(near->pd, source, length + 1, 0))->lkey;
	sink_key = MADE(ibv_reg_mr(far->pd, sink, length, ALL_ACCESS))->lkey;
	EQUAL(try_receive(far, 0, (struct ibv_sge){ (uintptr_t)sink, length, sink_key }), 0);
	SUCCEEDS(near, IBV_WR_SEND, .address = (uintptr_t)source, .length = length,
		 .lkey = source_key);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, length);
	CHECK(!memcmp(source, sink, ALIASED));
	EQUAL(STATUS(near, IBV_WR_SEND, .address = (uintptr_t)source, .length = length + 1,
		     .lkey = source_key),
	      IBV_WC_LOC_LEN_ERR);
}
