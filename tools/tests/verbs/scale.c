// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the RoCE device with many threads, with many objects, and with the longest message.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. The last argument of fill() and
 * transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated device's
 * objects of one kind. rounds(N, M) is N, or M under `make stress`.
 */

#include "mappings.h"

enum {
	NUM_THREADS = 4,
	WRS_PER_THREAD = 500,
	NUM_WRS = NUM_THREADS * WRS_PER_THREAD,
};

/* The number of completions for each wr_id, and in total. */
static _Atomic int completions_by_wr_id[NUM_WRS];
static _Atomic int num_completions;

/* Posts a fetch-and-add of 1, and returns false if the send queue is full. */
static bool try_post_increment(struct endpoint *ep, uint64_t wr_id)
{
	int error = post_wr(ep, WR(IBV_WR_ATOMIC_FETCH_AND_ADD, .wr_id = wr_id, .length = 8,
				   .operand = 1, REMOTE_BUFFER(responder)));

	CHECK(error == 0 || error == ENOMEM);
	return error == 0;
}

/* Takes one completion of any thread's WR, and returns false if there is none. */
static bool try_poll_completion(void)
{
	struct ibv_wc wc;
	int earlier_completions;

	if (ibv_poll_cq(requester->cq, 1, &wc) == 0)
		return false;
	EQUAL(wc.status, IBV_WC_SUCCESS);
	earlier_completions = completions_by_wr_id[wc.wr_id]++;
	EQUAL(earlier_completions, 0);
	num_completions++;
	return true;
}

static void post_and_poll_shared_queues(int thread)
{
	/* The limit is arbitrary, and only ends a test that hangs. */
	double deadline = seconds() + 100;
	/*
	 * The copy has the same QP and CQ, but lets this thread choose its interface for posting.
	 */
	struct endpoint ep = *requester;
	int num_posted = 0;

	ep.options.use_post_send = thread % 2 == 1;
	while (num_completions < NUM_WRS) {
		bool has_posted = false;
		bool has_polled;

		if (num_posted < WRS_PER_THREAD)
			has_posted = try_post_increment(&ep, thread * WRS_PER_THREAD + num_posted);
		if (has_posted)
			num_posted++;
		CHECK(seconds() < deadline);

		has_polled = try_poll_completion();
		if (!has_posted && !has_polled)
			usleep(100);
	}
}

/*
 * When threads post to one QP by both interfaces, and poll one CQ, each WR runs and completes once.
 */
TEST(threads_share_a_qp_and_a_cq)
{
	OPEN_PAIR();
	in_threads(NUM_THREADS, post_and_poll_shared_queues);
	EQUAL(*(uint64_t *)responder->buffer, NUM_WRS);
}

/* Creates many QPs, and moves data through a sample of them. */
TEST(many_qps)
{
	const int num_qps = rounds(1024, 16384);
	const int num_samples = 16;
	struct ibv_qp **qps = MADE(calloc(num_qps, sizeof(*qps)));

	/* The smallest queues keep the memory of so many QPs small. */
	OPEN_PAIR(.depth = 1, .cqe = 4);
	for (int i = 0; i < num_qps; i++)
		qps[i] = MADE(create_qp(responder));
	CHECK(live("qp") > num_qps);

	for (int i = num_qps - 1; i >= 0; i -= num_qps / num_samples) {
		responder->qp = qps[i];
		connect_endpoints(requester, responder);
		CHECK(transfer_and_verify(requester, responder, i));
		CHECK(transfer_and_verify(responder, requester, i));
	}
}

/* Registers an MR for each byte of a buffer, and reads a sample of the bytes by their own rkeys. */
TEST(many_regions)
{
	const int num_mrs = rounds(4096, 262144);
	const int num_samples = 64;
	uint32_t *rkeys = MADE(calloc(num_mrs, sizeof(*rkeys)));

	OPEN_PAIR(.buffer_size = num_mrs);
	fill(responder->buffer, num_mrs, 1);
	for (int i = 0; i < num_mrs; i++) {
		struct ibv_mr *mr = MADE(
			ibv_reg_mr(responder->pd, responder->buffer + i, 1, READ_WRITE_ACCESS));

		rkeys[i] = mr->rkey;
	}
	CHECK(live("mr") > num_mrs);

	for (int i = num_mrs - 1; i >= 0; i -= num_mrs / num_samples) {
		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .length = 1,
				  .remote_addr = (uintptr_t)responder->buffer + i,
				  .rkey = rkeys[i]);
		EQUAL(requester->buffer[0], responder->buffer[i]);
	}
}

/* A send of the port's max_msg_sz arrives, and one that is a byte longer fails. */
TEST(longest_message)
{
	const uint32_t max_msg_sz = 1 << 30;
	uint8_t *source = map_aliased_pattern(max_msg_sz + 1);
	uint8_t *destination = map_aliased_huge_pages(max_msg_sz);
	struct ibv_sge recv_sge = { .addr = (uintptr_t)destination, .length = max_msg_sz };
	struct ibv_mr *source_mr;
	struct ibv_mr *destination_mr;
	struct ibv_wc wc;

	OPEN_PAIR();
	source_mr = MADE(ibv_reg_mr(requester->pd, source, max_msg_sz + 1, 0));
	destination_mr =
		MADE(ibv_reg_mr(responder->pd, destination, max_msg_sz, READ_WRITE_ACCESS));
	recv_sge.lkey = destination_mr->lkey;
	EQUAL(try_post_recv(responder, 0, recv_sge), 0);

	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .addr = (uintptr_t)source, .length = max_msg_sz,
			  .lkey = source_mr->lkey);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, max_msg_sz);
	/*
	 * Each buffer is the same ALIAS_PERIOD bytes mapped over and over, so only that many bytes
	 * are compared. They hold the end of the message, which has overwritten the rest.
	 */
	EQUAL(memcmp(source, destination, ALIAS_PERIOD), 0);

	EXPECT_WR_STATUS(requester, IBV_WC_LOC_LEN_ERR, IBV_WR_SEND, .addr = (uintptr_t)source,
			 .length = max_msg_sz + 1, .lkey = source_mr->lkey);
}
