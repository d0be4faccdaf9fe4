// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* How requests fail on InfiniBand's transports. These run on the RoCE device and on rxe. */

#include "endpoint.h"

#define REQUEST_ERROR BUT_RXE(IBV_EVENT_QP_REQ_ERR, NO_EVENT)
#define BAD_LOCAL_KEY BUT_RXE(IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR)

static const enum ibv_wr_opcode remote_opcodes[] = {
	IBV_WR_RDMA_WRITE,	     IBV_WR_RDMA_READ,	  IBV_WR_ATOMIC_CMP_AND_SWP,
	IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_WRITE, IBV_WR_FLUSH,
};

/* The permission that each of them needs. */
static const int needs[] = {
	IBV_ACCESS_REMOTE_WRITE,  IBV_ACCESS_REMOTE_READ,  IBV_ACCESS_REMOTE_ATOMIC,
	IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_WRITE, IBV_ACCESS_FLUSH_GLOBAL,
};

/* After a failed completion. rxe may change the state only after it has written that. */
static void expect_state(struct endpoint *ep, enum ibv_qp_state state)
{
	if (device_kind == RXE)
		EVENTUALLY(state_of(ep->qp) == state);
	EQUAL(state_of(ep->qp), state);
}

static void expect_both_in_error(void)
{
	EVENTUALLY(state_of(near->qp) == IBV_QPS_ERR);
	EVENTUALLY(state_of(far->qp) == IBV_QPS_ERR);
}

/* The responder must refuse the request, change nothing, and tell its own program. */
static void expect_refusal(struct request request, enum ibv_wc_status status, int event)
{
	join(near, far);
	memset(near->buffer, 1, PAGE);
	request.length = 8;
	request.operand = 1;
	EQUAL(post(near, request), 0);
	COMPLETES(near, status);
	EXPECT_EVENT(far, far->qp, event);
	expect_both_in_error();
	CHECK(all_are(far->buffer, 2 * PAGE, 0) && all_are(near->buffer, PAGE, 1));
}

TEST(remote_access_errors)
{
	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(remote_opcodes); i++) {
		struct ibv_mr *page = MADE(ibv_reg_mr(far->pd, far->buffer, PAGE, ROCE_ACCESS));
		struct ibv_mr *lacking =
			MADE(ibv_reg_mr(far->pd, far->buffer, PAGE, ROCE_ACCESS & ~needs[i]));
		struct ibv_mr *foreign = MADE(ibv_reg_mr(near->pd, far->buffer, PAGE, ROCE_ACCESS));
		const uint32_t keys[] = { page->rkey, page->rkey ^ 1, lacking->rkey,
					  foreign->rkey };

		for (size_t key = 0; key < COUNT(keys); key++) {
			/* The first key is right, so its address is wrong. */
			uintptr_t remote = (uintptr_t)far->buffer + (key ? 0 : PAGE);

			trying("opcode %d, key %zu", remote_opcodes[i], key);
			expect_refusal((struct request){ remote_opcodes[i], .remote = remote,
							 .rkey = keys[key] },
				       IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
		}
	}
}

TEST(operation_is_not_enabled)
{
	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(remote_opcodes); i++) {
		trying("opcode %d", remote_opcodes[i]);
		far->attr.qp_access_flags = near->attr.qp_access_flags & ~needs[i];
		expect_refusal((struct request){ remote_opcodes[i], REMOTE(far) },
			       IBV_WC_REM_INV_REQ_ERR, REQUEST_ERROR);
	}
}

TEST(nothing_is_carried_out_behind_a_refused_read)
{
	OPEN_PAIR();
	fill(near->buffer + PAGE, 8, 1);
	ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
	add_request(near, (struct request){ IBV_WR_RDMA_READ, .length = 8,
					    .remote = (uintptr_t)far->buffer + PAGE,
					    .rkey = far->mr->rkey ^ 1 });
	add_request(near,
		    (struct request){ IBV_WR_RDMA_WRITE, .length = 8,
				      .address = (uintptr_t)near->buffer + PAGE, REMOTE(far) });
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
	COMPLETES(near, IBV_WC_REM_ACCESS_ERR);
	COMPLETES(near, IBV_WC_WR_FLUSH_ERR);
	expect_both_in_error();
	CHECK(all_are(far->buffer, 8, 0));
}

TEST(misaligned_atomic)
{
	OPEN_PAIR();
	expect_refusal((struct request){ IBV_WR_ATOMIC_FETCH_AND_ADD, .rkey = far->mr->rkey,
					 .remote = (uintptr_t)far->buffer + 4 },
		       IBV_WC_REM_INV_REQ_ERR, REQUEST_ERROR);
}

TEST(no_responder_resources)
{
	OPEN_PAIR();
	far->attr.max_dest_rd_atomic = 0;
	expect_refusal((struct request){ IBV_WR_RDMA_READ, REMOTE(far) }, IBV_WC_REM_INV_REQ_ERR,
		       REQUEST_ERROR);
}

TEST(receive_is_too_short)
{
	OPEN_PAIR();
	fill(near->buffer, 9, 1);
	post_receive(far, 0, 8);
	EQUAL(STATUS(near, IBV_WR_SEND, .length = 9),
	      BUT_RXE(IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR));
	COMPLETES(far, BUT_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_QP_OP_ERR));
	expect_both_in_error();
	EQUAL(far->buffer[8], 0);
}

TEST(receive_has_a_bad_key)
{
	OPEN_PAIR();
	fill(near->buffer, 8, 1);
	EQUAL(try_receive(far, 0, (struct ibv_sge){ (uintptr_t)far->buffer, 8, far->mr->lkey ^ 1 }),
	      0);
	EQUAL(STATUS(near, IBV_WR_SEND, .length = 8), IBV_WC_REM_OP_ERR);
	COMPLETES(far, BUT_RXE(IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR));
	expect_both_in_error();
	CHECK(all_are(far->buffer, 8, 0));
}

TEST(local_error_flushes_the_rest)
{
	int order = 0;

	OPEN_PAIR();
	post_receive(near, 3, 8);
	ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
	add_request(near, (struct request){ IBV_WR_RDMA_WRITE, 1, .length = 8,
					    .lkey = near->mr->lkey ^ 1, REMOTE(far) });
	add_request(near, (struct request){ IBV_WR_RDMA_WRITE, 2, .length = 8, REMOTE(far) });
	fill(near->buffer, 8, 1);
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
	for (int i = 0; i < 3; i++) {
		struct ibv_wc wc = next_completion(near);

		EQUAL(wc.status, wc.wr_id == 1 ? BAD_LOCAL_KEY : IBV_WC_WR_FLUSH_ERR);
		order = 10 * order + wc.wr_id;
	}
	/* The two queues flush in either order. rxe flushes the failed request too. */
	CHECK(order == 123 || order == 132 || (device_kind == RXE && order == 312));
	expect_state(near, IBV_QPS_ERR);
	EQUAL(state_of(far->qp), IBV_QPS_RTS);
	CHECK(all_are(far->buffer, 8, 0));
}

TEST(rnr_retries_run_out)
{
	double start;

	OPEN_PAIR(.limit_rnr = true, .rnr_retry = 3);
	/* 81.92 ms. */
	far->attr.min_rnr_timer = 26;
	join(near, far);
	start = seconds();
	EQUAL(STATUS(near, IBV_WR_SEND), IBV_WC_RNR_RETRY_EXC_ERR);
	CHECK(seconds() - start > 3 * 0.08 && seconds() - start < 5);
	expect_state(near, IBV_QPS_ERR);
	EQUAL(state_of(far->qp), IBV_QPS_RTS);
}

static void expect_no_answer(void)
{
	double start = seconds();

	fill(near->buffer, 8, 1);
	EQUAL(STATUS(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far)), IBV_WC_RETRY_EXC_ERR);
	CHECK(seconds() - start < 5 && all_are(far->buffer, 8, 0));
	expect_state(near, IBV_QPS_ERR);
}

TEST(retries_run_out)
{
	double start;

	OPEN_PAIR();
	/* Three tries of 67 ms. */
	near->attr.timeout = 14;
	near->attr.retry_cnt = 2;

	trying("a peer in error");
	join(near, far);
	EQUAL(set_state(far->qp, IBV_QPS_ERR), 0);
	start = seconds();
	expect_no_answer();
	CHECK(seconds() - start > 3 * 0.06);

	trying("a PSN that is ahead");
	near->attr.sq_psn = 100;
	join(near, far);
	expect_no_answer();

	trying("a QP that does not exist");
	near->attr.sq_psn = far->attr.rq_psn;
	near->peer_qpn = 0x7abc;
	EQUAL(restart_qp(near), 0);
	expect_no_answer();
}

TEST(timeout_of_zero_retransmits_nothing)
{
	OPEN_PAIR();
	near->attr.timeout = 0;
	join(near, far);
	EQUAL(set_state(far->qp, IBV_QPS_RESET), 0);
	fill(near->buffer, 8, 1);
	POST(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
	CHECK(!poll_for(near, &(struct ibv_wc){}, 1));

	/* From here on, a retransmission would be answered. */
	EQUAL(start_qp(far), 0);
	CHECK(!poll_for(near, &(struct ibv_wc){}, 0.5) && all_are(far->buffer, 8, 0));
	EQUAL(state_of(near->qp), IBV_QPS_RTS);
}

TEST(uc_drops_in_silence)
{
	OPEN_PAIR(.uc = true);
	fill(near->buffer, 8, 1);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 8, .remote = (uintptr_t)far->buffer,
		 .rkey = far->mr->rkey ^ 1);
	CHECK(stays_quiet(far) && all_are(far->buffer, 8, 0));
	EXPECT_EVENT(far, NULL, NO_EVENT);
	CHECK(exchange(near, far, 2));
}

TEST(ud_drops_in_silence)
{
	OPEN_PAIR(.ud = true);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	CHECK(stays_quiet(far));

	post_receive(far, 0, PAGE);
	EQUAL(ibv_modify_qp(far->qp, &(struct ibv_qp_attr){ .qkey = QKEY + 1 }, IBV_QP_QKEY), 0);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	CHECK(stays_quiet(far));

	EQUAL(ibv_modify_qp(far->qp, &(struct ibv_qp_attr){ .qkey = QKEY }, IBV_QP_QKEY), 0);
	SUCCEEDS(near, IBV_WR_SEND, .length = 9);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, UD_HEADROOM + 9);
}

TEST(datagram_exceeds_the_mtu)
{
	OPEN_PAIR(.ud = true);
	post_receive(far, 0, 2 * PAGE);
	post_receive(far, 0, 2 * PAGE);
	SUCCEEDS(near, IBV_WR_SEND, .length = 4096);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, UD_HEADROOM + 4096);
	EQUAL(STATUS(near, IBV_WR_SEND, .length = 4097),
	      BUT_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS));
	CHECK(stays_quiet(far));
}

TEST(datagram_exceeds_its_receive)
{
	OPEN_PAIR(.ud = true);
	fill(near->buffer, 9, 1);
	post_receive(far, 0, UD_HEADROOM + 8);
	SUCCEEDS(near, IBV_WR_SEND, .length = 9);
	if (device_kind == RXE) {
		CHECK(stays_quiet(far));
		SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	}
	COMPLETES(far, BUT_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS));
	EQUAL(far->buffer[UD_HEADROOM + 8], 0);
	EQUAL(state_of(far->qp), IBV_QPS_RTS);
	CHECK(exchange(near, far, 2));
}

TEST(local_error_stops_only_unreliable_sends)
{
	for (int ud = 0; ud < 2; ud++) {
		trying(ud ? "UD" : "UC");
		OPEN_PAIR(.ud = ud, .uc = !ud);
		EQUAL(STATUS(near, IBV_WR_SEND, .length = 8, .lkey = near->mr->lkey ^ 1),
		      BAD_LOCAL_KEY);
		expect_state(near, BUT_RXE(IBV_QPS_SQE, IBV_QPS_ERR));
		EQUAL(STATUS(near, IBV_WR_SEND), IBV_WC_WR_FLUSH_ERR);
		if (device_kind == RXE)
			continue;
		CHECK(exchange(far, near, 1));
		EQUAL(set_state(near->qp, IBV_QPS_RTS), 0);
		CHECK(exchange(near, far, 2));
	}
}
