// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The RoCE device's operations, on each transport and through each interface. */

#include "endpoint.h"

#include <arpa/inet.h>

/* Runs `test` on a pair of each of the first `count` transports, posting in both ways. */
static void on_transports(size_t count, void (*test)(void))
{
	static const struct wishes transports[] = {
		{}, { .srq = true }, { .xrc = true }, { .uc = true }, { .ud = true },
	};

	for (size_t i = 0; i < 2 * count; i++) {
		struct wishes wishes = transports[i / 2];

		wishes.classic = i % 2;
		wishes.inline_bytes = 512;
		trying("transport %zu, classic %d", i / 2, wishes.classic);
		open_pair(wishes);
		test();
		close_pair();
	}
}

enum {
	RELIABLE = 3,
	CONNECTED,
	ALL
};

static void send_inline(void)
{
	size_t headroom = near->wishes.ud * UD_HEADROOM;
	uint8_t message[512];
	struct ibv_wc wc;

	CHECK(exchange(near, far, 1));
	/* The QP holds the request back, so it must have copied the bytes. */
	EQUAL(set_state(near->qp, IBV_QPS_SQD), 0);
	fill(message, sizeof(message), 2);
	post_receive(far, 0, PAGE);
	POST(near, IBV_WR_SEND_WITH_IMM, 9, (uintptr_t)message, .length = sizeof(message),
	     .immediate = 0x01020304, .flags = IBV_SEND_INLINE);
	explicit_bzero(message, sizeof(message));
	EQUAL(set_state(near->qp, IBV_QPS_RTS), 0);

	wc = COMPLETES(near, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_SEND && wc.wr_id == 9 && wc.qp_num == near->qp->qp_num);
	wc = COMPLETES(far, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_RECV && wc.qp_num == near->peer_qpn);
	CHECK(wc.wc_flags & IBV_WC_WITH_IMM && ntohl(wc.imm_data) == 0x01020304);
	EQUAL(wc.byte_len, headroom + sizeof(message));
	CHECK(filled(far->buffer + headroom, sizeof(message), 2));
}

TEST(inline_sends)
{
	on_transports(ALL, send_inline);
}

static void write_with_immediate(void)
{
	struct ibv_wc wc;

	fill(near->buffer, 50000, 1);
	post_receive(far, 5, 0);
	wc = SUCCEEDS(near, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 50000, .immediate = 7,
		      REMOTE(far));
	EQUAL(wc.opcode, IBV_WC_RDMA_WRITE);
	wc = COMPLETES(far, IBV_WC_SUCCESS);
	CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wr_id == 5 && ntohl(wc.imm_data) == 7);
	CHECK(wc.byte_len == 50000 && filled(far->buffer, 50000, 1) && !far->buffer[50000]);
}

TEST(writes_with_immediate_data)
{
	on_transports(CONNECTED, write_with_immediate);
}

static void add_and_swap(void)
{
	uint64_t *found = (uint64_t *)near->buffer, *word = (uint64_t *)far->buffer;
	struct ibv_wc wc;

	*word = UINT32_MAX;
	wc = SUCCEEDS(near, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 2, REMOTE(far));
	CHECK(wc.opcode == IBV_WC_FETCH_ADD && *found == UINT32_MAX && *word == 0x100000001);
	SUCCEEDS(near, IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare = 1, .operand = 5,
		 REMOTE(far));
	CHECK(*found == 0x100000001 && *word == 0x100000001);
	wc = SUCCEEDS(near, IBV_WR_ATOMIC_CMP_AND_SWP, .length = 8, .compare = *word, .operand = 5,
		      REMOTE(far));
	CHECK(wc.opcode == IBV_WC_COMP_SWAP && *found == 0x100000001 && *word == 5);
}

TEST(atomics)
{
	on_transports(RELIABLE, add_and_swap);
}

TEST(atomic_write_and_flush)
{
	struct ibv_qp_ex *qp;

	OPEN_PAIR();
	EQUAL(SUCCEEDS(near, IBV_WR_ATOMIC_WRITE, .operand = 0x0102030405060708, REMOTE(far))
		      .opcode,
	      IBV_WC_ATOMIC_WRITE);
	EQUAL(*(uint64_t *)far->buffer, 0x0102030405060708);

	fill(near->buffer, PAGE, 1);
	POST(near, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE(far));
	POST(near, IBV_WR_FLUSH, .length = PAGE, REMOTE(far));
	COMPLETES(near, IBV_WC_SUCCESS);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).opcode, IBV_WC_FLUSH);
	CHECK(filled(far->buffer, PAGE, 1));

	/* The QP allows persistence, and the region does not. */
	far->attr.qp_access_flags |= IBV_ACCESS_FLUSH_PERSISTENT;
	join(near, far);
	qp = ibv_qp_to_qp_ex(near->qp);
	ibv_wr_start(qp);
	ibv_wr_flush(qp, far->mr->rkey, (uintptr_t)far->buffer, 0, IBV_FLUSH_GLOBAL, IBV_FLUSH_MR);
	ibv_wr_flush(qp, far->mr->rkey, (uintptr_t)far->buffer, 8, IBV_FLUSH_PERSISTENT,
		     IBV_FLUSH_RANGE);
	EQUAL(ibv_wr_complete(qp), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	COMPLETES(near, IBV_WC_REM_ACCESS_ERR);
}

TEST(most_buffers)
{
	enum {
		SGES = 32,
		GATHERED = 100,
		SCATTERED = 101
	};
	struct ibv_sge gather[SGES], scatter[SGES];
	struct ibv_recv_wr recv = { .sg_list = scatter, .num_sge = SGES }, *bad;
	uint8_t message[SGES * SCATTERED];
	struct ibv_qp_ex *qp;

	OPEN_PAIR(.sges = SGES);
	fill(message, sizeof(message), 1);
	for (int i = 0; i < SGES; i++) {
		uint8_t *piece = near->buffer + 1000 * (SGES - i);

		memcpy(piece, message + GATHERED * i, GATHERED);
		gather[i] = (struct ibv_sge){ (uintptr_t)piece, GATHERED, near->mr->lkey };
		scatter[i] = (struct ibv_sge){ (uintptr_t)far->buffer + 1000 * i, SCATTERED,
					       far->mr->lkey };
	}
	EQUAL(ibv_post_recv(far->qp, &recv, &bad), 0);
	qp = ibv_qp_to_qp_ex(near->qp);
	ibv_wr_start(qp);
	ibv_wr_send(qp);
	ibv_wr_set_sge_list(qp, SGES, gather);
	EQUAL(ibv_wr_complete(qp), 0);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, SGES * GATHERED);
	for (int i = 0; i < SGES; i++)
		memcpy(message + SCATTERED * i, far->buffer + 1000 * i, SCATTERED);
	CHECK(filled(message, SGES * GATHERED, 1) && !message[SGES * GATHERED]);
}

TEST(batches_are_all_or_nothing)
{
	struct ibv_data_buf pieces[] = { { "abc", 3 }, { "defghijklm", 10 } };
	struct request write = { IBV_WR_RDMA_WRITE, .length = 8 };
	struct ibv_qp_ex *qp;

	OPEN_PAIR(.depth = 4);
	qp = ibv_qp_to_qp_ex(near->qp);
	ibv_wr_start(qp);
	add_request(near, write);
	ibv_wr_abort(qp);
	ibv_wr_start(qp);
	for (int i = 0; i < 5; i++)
		add_request(near, write);
	EQUAL(ibv_wr_complete(qp), ENOMEM);
	CHECK(stays_quiet(near));

	ibv_wr_start(qp);
	ibv_wr_rdma_write(qp, far->mr->rkey, (uintptr_t)far->buffer);
	ibv_wr_set_inline_data_list(qp, COUNT(pieces), pieces);
	EQUAL(ibv_wr_complete(qp), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	CHECK(!strcmp((char *)far->buffer, "abcdefghijklm"));
}

TEST(verbs_in_the_middle_of_a_poll)
{
	OPEN_PAIR();
	for (int i = 0; i < 2; i++)
		POST(near, IBV_WR_RDMA_WRITE, .id = i, .length = 8, REMOTE(far));
	start_poll(near);
	/* A deadlock must not wait for the runner's limit. */
	alarm(30);
	EQUAL(ibv_destroy_qp(MADE(create_qp(near))), 0);
	EQUAL(ibv_resize_cq(near->cq, 2 * near->cq->cqe), 0);
	EQUAL(near->cq_ex->wr_id, 0);
	EVENTUALLY(!ibv_next_poll(near->cq_ex));
	EQUAL(set_state(near->qp, IBV_QPS_RESET) ?: ibv_destroy_qp(near->qp), 0);
	CHECK(near->cq_ex->wr_id == 1 && ibv_wc_read_opcode(near->cq_ex) == IBV_WC_RDMA_WRITE);
	ibv_end_poll(near->cq_ex);
}

TEST(extended_cq)
{
	struct ibv_cq_ex *cq;

	OPEN_PAIR(.ud = true);
	cq = far->cq_ex;
	EQUAL(ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}), ENOENT);
	for (int i = 0; i < 3; i++) {
		post_receive(far, i, 100);
		SUCCEEDS(near, IBV_WR_SEND_WITH_IMM, .length = 10 + i, .immediate = 20 + i);
	}
	start_poll(far);
	for (int i = 0; i < 3; i++) {
		EQUAL(cq->wr_id, i);
		EQUAL(ibv_wc_read_opcode(cq), IBV_WC_RECV);
		EQUAL(ibv_wc_read_byte_len(cq), UD_HEADROOM + 10 + i);
		EQUAL(ntohl(ibv_wc_read_imm_data(cq)), 20 + i);
		EQUAL(ibv_wc_read_qp_num(cq), far->qp->qp_num);
		EQUAL(ibv_wc_read_src_qp(cq), near->qp->qp_num);
		EQUAL(ibv_wc_read_wc_flags(cq), IBV_WC_GRH | IBV_WC_WITH_IMM);
		EQUAL(ibv_next_poll(cq), i < 2 ? 0 : ENOENT);
	}
	ibv_end_poll(cq);
	CHECK(stays_quiet(far));
}
