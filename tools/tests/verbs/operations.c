// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the RoCE device's operations, on each transport and through each interface for posting.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data.
 */

#include "endpoint.h"

#include <arpa/inet.h>

enum {
	/*
	 * The inline data that each QP of run_on_transport() asks for, and that inline_sends sends.
	 */
	MAX_INLINE_DATA = 512
};

static void run_on_pair(struct endpoint_options options, void (*check)(void))
{
	trying("srq %d, xrc %d, uc %d, ud %d, ibv_post_send %d", options.srq, options.xrc,
	       options.uc, options.ud, options.use_post_send);
	open_pair(options);
	check();
	close_pair();
}

/* Runs `check` on a pair that posts by ibv_wr_*(), and on one that posts by ibv_post_send(). */
static void run_on_transport(struct endpoint_options options, void (*check)(void))
{
	options.max_inline_data = MAX_INLINE_DATA;
	run_on_pair(options, check);
	options.use_post_send = true;
	run_on_pair(options, check);
}

static void run_on_reliable_transports(void (*check)(void))
{
	run_on_transport((struct endpoint_options){}, check);
	run_on_transport((struct endpoint_options){ .srq = true }, check);
	run_on_transport((struct endpoint_options){ .xrc = true }, check);
}

static void run_on_connected_transports(void (*check)(void))
{
	run_on_reliable_transports(check);
	run_on_transport((struct endpoint_options){ .uc = true }, check);
}

static void run_on_all_transports(void (*check)(void))
{
	run_on_connected_transports(check);
	run_on_transport((struct endpoint_options){ .ud = true }, check);
}

static void check_inline_send(void)
{
	const uint64_t wr_id = 9;
	const uint32_t imm_data = 0x01020304;
	size_t grh_size = requester->options.ud ? GRH_SIZE : 0;
	uint8_t message[MAX_INLINE_DATA];
	struct ibv_wc wc;

	CHECK(transfer_and_verify(requester, responder, 1));

	/* In SQD the WR is held back, so its source can be erased before the device runs it. */
	EQUAL(set_qp_state(requester->qp, IBV_QPS_SQD), 0);
	fill(message, sizeof(message), 2);
	post_recv(responder, 0, PAGE);
	POST_WR(requester, IBV_WR_SEND_WITH_IMM, .wr_id = wr_id, .addr = (uintptr_t)message,
		.length = sizeof(message), .imm_data = imm_data, .send_flags = IBV_SEND_INLINE);
	explicit_bzero(message, sizeof(message));
	EQUAL(set_qp_state(requester->qp, IBV_QPS_RTS), 0);

	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_SEND);
	EQUAL(wc.wr_id, wr_id);
	EQUAL(wc.qp_num, requester->qp->qp_num);

	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_RECV);
	EQUAL(wc.qp_num, requester->dest_qp_num);
	CHECK(wc.wc_flags & IBV_WC_WITH_IMM);
	EQUAL(ntohl(wc.imm_data), imm_data);
	EQUAL(wc.byte_len, grh_size + sizeof(message));
	CHECK(filled(responder->buffer + grh_size, sizeof(message), 2));
}

/* Inline data is copied when its WR is posted, and needs no MR. */
TEST(inline_sends)
{
	run_on_all_transports(check_inline_send);
}

static void check_write_with_immediate(void)
{
	const uint32_t length = 50000;
	const size_t recv_wr_id = 5;
	const uint32_t imm_data = 7;
	struct ibv_wc wc;

	fill(requester->buffer, length, 1);
	/*
	 * The write's data does not go to the receive's buffer, so the receive has a length of 0.
	 */
	post_recv(responder, recv_wr_id, 0);
	wc = EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE_WITH_IMM, .length = length,
			       .imm_data = imm_data, REMOTE_BUFFER(responder));
	EQUAL(wc.opcode, IBV_WC_RDMA_WRITE);

	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_RECV_RDMA_WITH_IMM);
	EQUAL(wc.wr_id, recv_wr_id);
	EQUAL(ntohl(wc.imm_data), imm_data);
	EQUAL(wc.byte_len, length);
	CHECK(filled(responder->buffer, length, 1));
	/* The byte after the data is untouched. */
	EQUAL(responder->buffer[length], 0);
}

TEST(writes_with_immediate_data)
{
	run_on_connected_transports(check_write_with_immediate);
}

static void check_atomics(void)
{
	/* The addition carries into the upper half of the 64-bit word. */
	const uint64_t sum = UINT32_MAX + 2ull;
	uint64_t *fetched = (uint64_t *)requester->buffer;
	uint64_t *remote_word = (uint64_t *)responder->buffer;
	struct ibv_wc wc;

	*remote_word = UINT32_MAX;
	wc = EXPECT_WR_SUCCESS(requester, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 2,
			       REMOTE_BUFFER(responder));
	EQUAL(wc.opcode, IBV_WC_FETCH_ADD);
	EQUAL(*fetched, UINT32_MAX);
	EQUAL(*remote_word, sum);

	/*
	 * The word is 0x100000001, so only its lower half equals `compare`, so nothing is swapped.
	 */
	EXPECT_WR_SUCCESS(requester, IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare = 1,
			  .operand = 5, REMOTE_BUFFER(responder));
	EQUAL(*fetched, sum);
	EQUAL(*remote_word, sum);

	wc = EXPECT_WR_SUCCESS(requester, IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare = sum,
			       .operand = 5, REMOTE_BUFFER(responder));
	EQUAL(wc.opcode, IBV_WC_COMP_SWAP);
	EQUAL(*fetched, sum);
	EQUAL(*remote_word, 5);
}

TEST(atomics)
{
	run_on_reliable_transports(check_atomics);
}

TEST(atomic_write_and_flush)
{
	const uint64_t value = 0x0102030405060708;
	uint64_t remote_addr;
	struct ibv_qp_ex *qp;
	struct ibv_wc wc;

	OPEN_PAIR();
	wc = EXPECT_WR_SUCCESS(requester, IBV_WR_ATOMIC_WRITE, .operand = value,
			       REMOTE_BUFFER(responder));
	EQUAL(wc.opcode, IBV_WC_ATOMIC_WRITE);
	EQUAL(*(uint64_t *)responder->buffer, value);

	fill(requester->buffer, PAGE, 1);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE_BUFFER(responder));
	POST_WR(requester, IBV_WR_FLUSH, .length = PAGE, REMOTE_BUFFER(responder));
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_FLUSH);
	CHECK(filled(responder->buffer, PAGE, 1));

	/*
	 * A whole MR can be flushed. A persistent flush fails if the QP allows it but the MR does
	 * not.
	 */
	responder->attr.qp_access_flags |= IBV_ACCESS_FLUSH_PERSISTENT;
	connect_endpoints(requester, responder);
	remote_addr = (uintptr_t)responder->buffer;
	qp = ibv_qp_to_qp_ex(requester->qp);
	ibv_wr_start(qp);
	ibv_wr_flush(qp, responder->mr->rkey, remote_addr, 0, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR);
	ibv_wr_flush(qp, responder->mr->rkey, remote_addr, 8, IBV_FLUSH_PERSISTENT,
		     IBV_FLUSH_RANGE);
	EQUAL(ibv_wr_complete(qp), 0);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	EXPECT_WC(requester, IBV_WC_REM_ACCESS_ERR);
}

/*
 * A send and its receive can each have the device's max_sge, with boundaries that do not line up.
 */
TEST(most_buffers)
{
	enum {
		NUM_SGES = 32,
		SEND_SGE_LENGTH = 100,
		RECV_SGE_LENGTH = 101,
		SGE_SPACING = 1000,
		LENGTH = NUM_SGES * SEND_SGE_LENGTH,
	};
	struct ibv_sge send_sges[NUM_SGES];
	struct ibv_sge recv_sges[NUM_SGES];
	struct ibv_recv_wr recv_wr = { .sg_list = recv_sges, .num_sge = NUM_SGES };
	struct ibv_recv_wr *bad_wr;
	uint8_t message[NUM_SGES * RECV_SGE_LENGTH];
	struct ibv_qp_ex *qp;
	struct ibv_wc wc;

	OPEN_PAIR(.max_sge = NUM_SGES);
	fill(message, sizeof(message), 1);
	for (int i = 0; i < NUM_SGES; i++) {
		/* The send's SGEs go downwards in memory, and the receive's upwards. */
		size_t send_offset = (NUM_SGES - i) * SGE_SPACING;

		memcpy(requester->buffer + send_offset, message + i * SEND_SGE_LENGTH,
		       SEND_SGE_LENGTH);
		send_sges[i] = buffer_sge(requester, send_offset, SEND_SGE_LENGTH);
		recv_sges[i] = buffer_sge(responder, i * SGE_SPACING, RECV_SGE_LENGTH);
	}

	EQUAL(ibv_post_recv(responder->qp, &recv_wr, &bad_wr), 0);
	qp = ibv_qp_to_qp_ex(requester->qp);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, NUM_SGES, send_sges);
	EQUAL(ibv_wr_complete(qp), 0);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, LENGTH);

	for (int i = 0; i < NUM_SGES; i++)
		memcpy(message + i * RECV_SGE_LENGTH, responder->buffer + i * SGE_SPACING,
		       RECV_SGE_LENGTH);
	CHECK(filled(message, LENGTH, 1));
	/* The receive's spare bytes are untouched. */
	EQUAL(message[LENGTH], 0);
}

/*
 * No WR of an ibv_wr_*() batch runs if the batch is aborted or does not fit. The next batch works.
 */
TEST(batches_are_all_or_nothing)
{
	const int depth = 4;
	struct ibv_data_buf inline_buffers[] = {
		{ .addr = "abc", .length = 3 },
		{ .addr = "defghijklm", .length = 10 },
	};
	/* This WR must never run, so it needs no remote buffer. */
	struct wr_params write_wr = WR(IBV_WR_RDMA_WRITE, .length = 8);
	struct ibv_qp_ex *qp;

	OPEN_PAIR(.depth = depth);
	qp = ibv_qp_to_qp_ex(requester->qp);
	ibv_wr_start(qp);
	add_wr(requester, write_wr);
	ibv_wr_abort(qp);

	ibv_wr_start(qp);
	for (int i = 0; i < depth + 1; i++)
		add_wr(requester, write_wr);
	EQUAL(ibv_wr_complete(qp), ENOMEM);
	CHECK(cq_stays_empty(requester));

	ibv_wr_start(qp);
	ibv_wr_rdma_write(qp, responder->mr->rkey, (uintptr_t)responder->buffer);
	ibv_wr_set_inline_data_list(qp, COUNT(inline_buffers), inline_buffers);
	EQUAL(ibv_wr_complete(qp), 0);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(strcmp((char *)responder->buffer, "abcdefghijklm"), 0);
}

/*
 * Between ibv_start_poll() and ibv_end_poll(), a thread may call verbs that change the CQ or its
 * QPs. They must not deadlock, nor disturb the completion that the thread is reading.
 */
TEST(verbs_in_the_middle_of_a_poll)
{
	struct ibv_qp *other_qp;

	OPEN_PAIR();
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 0, .length = 8, REMOTE_BUFFER(responder));
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 1, .length = 8, REMOTE_BUFFER(responder));
	start_poll(requester);
	/* SIGALRM ends a deadlock long before the runner's timeout would. */
	alarm(TIMEOUT_SECONDS);

	other_qp = MADE(create_qp(requester));
	EQUAL(ibv_destroy_qp(other_qp), 0);
	EQUAL(ibv_resize_cq(requester->cq, 2 * requester->cq->cqe), 0);
	EQUAL(requester->cq_ex->wr_id, 0);

	EVENTUALLY(ibv_next_poll(requester->cq_ex) == 0);
	EQUAL(set_qp_state(requester->qp, IBV_QPS_RESET), 0);
	EQUAL(ibv_destroy_qp(requester->qp), 0);
	EQUAL(requester->cq_ex->wr_id, 1);
	EQUAL(ibv_wc_read_opcode(requester->cq_ex), IBV_WC_RDMA_WRITE);
	ibv_end_poll(requester->cq_ex);
}

/* ibv_start_poll() and ibv_next_poll() give each completion once, with all its fields. */
TEST(extended_cq)
{
	const int num_messages = 3;
	const int first_length = 10;
	const int first_imm_data = 20;
	struct ibv_poll_cq_attr poll_attr = {};
	struct ibv_cq_ex *cq;

	OPEN_PAIR(.ud = true);
	cq = responder->cq_ex;
	EQUAL(ibv_start_poll(cq, &poll_attr), ENOENT);
	for (int i = 0; i < num_messages; i++) {
		post_recv(responder, i, 100);
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND_WITH_IMM, .length = first_length + i,
				  .imm_data = first_imm_data + i);
	}

	start_poll(responder);
	for (int i = 0; i < num_messages; i++) {
		bool is_last = i == num_messages - 1;

		EQUAL(cq->wr_id, i);
		EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RECV);
		EQUAL(ibv_wc_read_byte_len(cq), GRH_SIZE + first_length + i);
		EQUAL(ntohl(ibv_wc_read_imm_data(cq)), first_imm_data + i);
		EQUAL(ibv_wc_read_qp_num(cq), responder->qp->qp_num);
		EQUAL(ibv_wc_read_src_qp(cq), requester->qp->qp_num);
		EQUAL(ibv_wc_read_wc_flags(cq), IBV_WC_GRH | IBV_WC_WITH_IMM);
		EQUAL(ibv_next_poll(cq), is_last ? ENOENT : 0);
	}
	ibv_end_poll(cq);
	CHECK(cq_stays_empty(responder));
}
