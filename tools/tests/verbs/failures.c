// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of how WRs fail on RC, UC and UD. They run on the RoCE device and also on rxe, which shows
 * that they ask for InfiniBand's behaviour and not only for Ferry's.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. FERRY_OR_RXE(A, B) is A on Ferry's RoCE device,
 * and B on rxe (Soft-RoCE). post_recv() takes an offset in the buffer, which is also the wr_id, and
 * a length. The last argument of fill() and transfer_and_verify() is an arbitrary seed for the
 * data.
 */

#include "endpoint.h"

/* The event that a responder gets for an invalid request. */
#define INVALID_REQUEST_EVENT FERRY_OR_RXE(IBV_EVENT_QP_REQ_ERR, NO_EVENT)
/* The status of a send WR with a bad lkey. */
#define BAD_LKEY_STATUS FERRY_OR_RXE(IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR)

enum {
	/* Retries that are meant to run out must do so within this time. */
	MAX_RETRY_SECONDS = 5
};

/* Each operation on remote memory, with the access flag that the MR and the QP must have for it. */
static const struct remote_operation {
	enum ibv_wr_opcode opcode;
	int access;
} remote_operations[] = {
	{ IBV_WR_RDMA_WRITE, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_RDMA_READ, IBV_ACCESS_REMOTE_READ },
	{ IBV_WR_ATOMIC_CMP_AND_SWP, IBV_ACCESS_REMOTE_ATOMIC },
	{ IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_ACCESS_REMOTE_ATOMIC },
	{ IBV_WR_ATOMIC_WRITE, IBV_ACCESS_REMOTE_WRITE },
	{ IBV_WR_FLUSH, IBV_ACCESS_FLUSH_GLOBAL },
};

/* Checks a QP's state after a failed WC. rxe may write the WC before it changes the state. */
static void expect_qp_state(struct endpoint *ep, enum ibv_qp_state state)
{
	if (device_kind == RXE)
		EVENTUALLY(query_qp_state(ep->qp) == state);
	EQUAL(query_qp_state(ep->qp), state);
}

static void expect_both_qps_in_error(void)
{
	EVENTUALLY(query_qp_state(requester->qp) == IBV_QPS_ERR);
	EVENTUALLY(query_qp_state(responder->qp) == IBV_QPS_ERR);
}

/*
 * Connects the pair anew and posts a WR of 8 bytes, which the responder must refuse. The requester
 * must get `status` and the responder `event`, and the memory of both must stay as it was. The
 * requester's buffer is filled with ones and the responder's has zeros, so that data which moves in
 * either direction shows.
 */
static void expect_responder_to_refuse(struct wr_params wr, enum ibv_wc_status status, int event)
{
	connect_endpoints(requester, responder);
	memset(requester->buffer, 1, PAGE);
	wr.length = 8;
	wr.operand = 1;
	EQUAL(post_wr(requester, wr), 0);

	EXPECT_WC(requester, status);
	EXPECT_EVENT(responder, responder->qp, event);
	expect_both_qps_in_error();
	CHECK(all_are(responder->buffer, 2 * PAGE, 0));
	CHECK(all_are(requester->buffer, PAGE, 1));
}

static void check_remote_access_errors(const struct remote_operation *operation)
{
	uint8_t *page = responder->buffer;
	struct ibv_mr *mr = MADE(ibv_reg_mr(responder->pd, page, PAGE, ROCE_ACCESS));
	struct ibv_mr *mr_without_access =
		MADE(ibv_reg_mr(responder->pd, page, PAGE, ROCE_ACCESS & ~operation->access));
	struct ibv_mr *mr_of_other_pd = MADE(ibv_reg_mr(requester->pd, page, PAGE, ROCE_ACCESS));
	const struct {
		const char *name;
		uint8_t *address;
		uint32_t rkey;
	} cases[] = {
		{ "an address beyond the MR", page + PAGE, mr->rkey },
		{ "a wrong rkey", page, WRONG_KEY(mr->rkey) },
		{ "an MR without the access flag", page, mr_without_access->rkey },
		{ "an MR of another PD", page, mr_of_other_pd->rkey },
	};

	for (size_t i = 0; i < COUNT(cases); i++) {
		struct wr_params wr = WR(operation->opcode, .rkey = cases[i].rkey,
					 .remote_addr = (uintptr_t)cases[i].address);

		trying("opcode %d, %s", operation->opcode, cases[i].name);
		expect_responder_to_refuse(wr, IBV_WC_REM_ACCESS_ERR, IBV_EVENT_QP_ACCESS_ERR);
	}
}

/*
 * Every operation on remote memory checks the address, the rkey, the MR's access flags and its PD.
 */
TEST(remote_access_errors)
{
	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(remote_operations); i++)
		check_remote_access_errors(&remote_operations[i]);
}

/* An operation that the responder's qp_access_flags do not allow is an invalid request. */
TEST(operation_is_not_enabled)
{
	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(remote_operations); i++) {
		const struct remote_operation *operation = &remote_operations[i];

		trying("opcode %d", operation->opcode);
		responder->attr.qp_access_flags =
			requester->attr.qp_access_flags & ~operation->access;
		expect_responder_to_refuse(WR(operation->opcode, REMOTE_BUFFER(responder)),
					   IBV_WC_REM_INV_REQ_ERR, INVALID_REQUEST_EVENT);
	}
}

/* A valid write that is posted behind a read with a bad rkey is flushed, and changes nothing. */
TEST(nothing_is_carried_out_behind_a_refused_read)
{
	OPEN_PAIR();
	fill(requester->buffer + PAGE, 8, 1);
	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	add_wr(requester,
	       WR(IBV_WR_RDMA_READ, .length = 8, .remote_addr = (uintptr_t)responder->buffer + PAGE,
		  .rkey = WRONG_KEY(responder->mr->rkey)));
	add_wr(requester,
	       WR(IBV_WR_RDMA_WRITE, .length = 8, .addr = (uintptr_t)requester->buffer + PAGE,
		  REMOTE_BUFFER(responder)));
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

	EXPECT_WC(requester, IBV_WC_REM_ACCESS_ERR);
	EXPECT_WC(requester, IBV_WC_WR_FLUSH_ERR);
	expect_both_qps_in_error();
	CHECK(all_are(responder->buffer, 8, 0));
}

/* An atomic operation whose address is no multiple of 8 is an invalid request. */
TEST(misaligned_atomic)
{
	OPEN_PAIR();
	expect_responder_to_refuse(WR(IBV_WR_ATOMIC_FETCH_AND_ADD, .rkey = responder->mr->rkey,
				      .remote_addr = (uintptr_t)responder->buffer + 4),
				   IBV_WC_REM_INV_REQ_ERR, INVALID_REQUEST_EVENT);
}

/* A read is an invalid request if the responder's max_dest_rd_atomic is 0. */
TEST(no_responder_resources)
{
	OPEN_PAIR();
	responder->attr.max_dest_rd_atomic = 0;
	expect_responder_to_refuse(WR(IBV_WR_RDMA_READ, REMOTE_BUFFER(responder)),
				   IBV_WC_REM_INV_REQ_ERR, INVALID_REQUEST_EVENT);
}

/* A send that is longer than its receive fails at both ends, and writes nothing past the SGE. */
TEST(receive_is_too_short)
{
	OPEN_PAIR();
	fill(requester->buffer, 9, 1);
	post_recv(responder, 0, 8);
	EXPECT_WR_STATUS(requester, FERRY_OR_RXE(IBV_WC_REM_INV_REQ_ERR, IBV_WC_REM_OP_ERR),
			 IBV_WR_SEND, .length = 9);
	EXPECT_WC(responder, FERRY_OR_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_QP_OP_ERR));
	expect_both_qps_in_error();
	EQUAL(responder->buffer[8], 0);
}

/* A send whose receive has a bad lkey fails at both ends, and writes nothing. */
TEST(receive_has_a_bad_key)
{
	struct ibv_sge sge;

	OPEN_PAIR();
	fill(requester->buffer, 8, 1);
	sge = buffer_sge(responder, 0, 8);
	sge.lkey = WRONG_KEY(sge.lkey);
	EQUAL(try_post_recv(responder, 0, sge), 0);

	EXPECT_WR_STATUS(requester, IBV_WC_REM_OP_ERR, IBV_WR_SEND, .length = 8);
	EXPECT_WC(responder, FERRY_OR_RXE(IBV_WC_LOC_PROT_ERR, IBV_WC_LOC_QP_OP_ERR));
	expect_both_qps_in_error();
	CHECK(all_are(responder->buffer, 8, 0));
}

/* A bad lkey moves an RC QP to ERR, which flushes both its queues. The peer notices nothing. */
TEST(local_error_flushes_the_rest)
{
	enum {
		BAD_WRITE_ID = 1,
		GOOD_WRITE_ID = 2,
		RECV_ID = 3,
	};
	/*
	 * The wr_ids in the order of their completions, as the digits of a decimal number: 132 is
	 * BAD_WRITE_ID, RECV_ID, GOOD_WRITE_ID.
	 */
	int order = 0;

	OPEN_PAIR();
	post_recv(requester, RECV_ID, 8);
	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	add_wr(requester, WR(IBV_WR_RDMA_WRITE, .wr_id = BAD_WRITE_ID, .length = 8,
			     .lkey = WRONG_KEY(requester->mr->lkey), REMOTE_BUFFER(responder)));
	add_wr(requester, WR(IBV_WR_RDMA_WRITE, .wr_id = GOOD_WRITE_ID, .length = 8,
			     REMOTE_BUFFER(responder)));
	fill(requester->buffer, 8, 1);
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

	for (int i = 0; i < 3; i++) {
		struct ibv_wc wc = wait_for_wc(requester);

		EQUAL(wc.status, wc.wr_id == BAD_WRITE_ID ? BAD_LKEY_STATUS : IBV_WC_WR_FLUSH_ERR);
		order = 10 * order + wc.wr_id;
	}
	/*
	 * The send queue and the receive queue are flushed in either order. rxe completes the bad
	 * write by a flush too, so on rxe the receive may complete before the bad write.
	 */
	CHECK(order == 123 || order == 132 || (device_kind == RXE && order == 312));
	expect_qp_state(requester, IBV_QPS_ERR);
	EQUAL(query_qp_state(responder->qp), IBV_QPS_RTS);
	CHECK(all_are(responder->buffer, 8, 0));
}

/* A send with no receive fails after rnr_retry waits of the responder's min_rnr_timer. */
TEST(rnr_retries_run_out)
{
	const int rnr_retry = 3;
	double start;
	double elapsed;

	OPEN_PAIR(.set_rnr_retry = true, .rnr_retry = rnr_retry);
	responder->attr.min_rnr_timer = 26; /* 81.92 ms */
	connect_endpoints(requester, responder);

	start = seconds();
	EXPECT_WR_STATUS(requester, IBV_WC_RNR_RETRY_EXC_ERR, IBV_WR_SEND);
	elapsed = seconds() - start;
	/* Each retry has waited for at least min_rnr_timer, here rounded down to 0.08 s. */
	CHECK(elapsed > rnr_retry * 0.08);
	CHECK(elapsed < MAX_RETRY_SECONDS);
	expect_qp_state(requester, IBV_QPS_ERR);
	EQUAL(query_qp_state(responder->qp), IBV_QPS_RTS);
}

static void expect_write_to_run_out_of_retries(void)
{
	double start = seconds();

	fill(requester->buffer, 8, 1);
	EXPECT_WR_STATUS(requester, IBV_WC_RETRY_EXC_ERR, IBV_WR_RDMA_WRITE, .length = 8,
			 REMOTE_BUFFER(responder));
	CHECK(seconds() - start < MAX_RETRY_SECONDS);
	CHECK(all_are(responder->buffer, 8, 0));
	expect_qp_state(requester, IBV_QPS_ERR);
}

/* A write that is never acknowledged fails after retry_cnt retransmissions. */
TEST(retries_run_out)
{
	const int retry_cnt = 2;
	double start;

	OPEN_PAIR();
	requester->attr.timeout = 14; /* 67 ms */
	requester->attr.retry_cnt = retry_cnt;

	trying("a responder in the error state");
	connect_endpoints(requester, responder);
	EQUAL(set_qp_state(responder->qp, IBV_QPS_ERR), 0);
	start = seconds();
	expect_write_to_run_out_of_retries();
	/*
	 * The first transmission and each retry have waited for at least the timeout, here rounded
	 * down to 0.06 s.
	 */
	CHECK(seconds() - start > (1 + retry_cnt) * 0.06);

	trying("a PSN ahead of the one that the responder expects");
	requester->attr.sq_psn = 100;
	connect_endpoints(requester, responder);
	expect_write_to_run_out_of_retries();

	trying("a QP that does not exist");
	requester->attr.sq_psn = responder->attr.rq_psn;
	requester->dest_qp_num = UNUSED_QP_NUM;
	EQUAL(reset_and_move_to_rts(requester), 0);
	expect_write_to_run_out_of_retries();
}

/* A timeout of 0 is infinite: a lost packet is never retransmitted, and its WR never completes. */
TEST(timeout_of_zero_retransmits_nothing)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	requester->attr.timeout = 0;
	connect_endpoints(requester, responder);
	EQUAL(set_qp_state(responder->qp, IBV_QPS_RESET), 0);
	fill(requester->buffer, 8, 1);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
	/* The responder in RESET drops the packet. The requester is watched for 1 second. */
	CHECK(!poll_cq_within(requester, &wc, 1));

	/* From here on, the responder would execute a retransmission. */
	EQUAL(move_to_rts(responder), 0);
	CHECK(!poll_cq_within(requester, &wc, 0.5));
	CHECK(all_are(responder->buffer, 8, 0));
	EQUAL(query_qp_state(requester->qp), IBV_QPS_RTS);
}

/* UC drops a send that finds no receive, and a write with a bad rkey. Neither end is told. */
TEST(uc_drops_in_silence)
{
	OPEN_PAIR(.uc = true);
	fill(requester->buffer, 8, 1);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 8,
			  .remote_addr = (uintptr_t)responder->buffer,
			  .rkey = WRONG_KEY(responder->mr->rkey));
	CHECK(cq_stays_empty(responder));
	CHECK(all_are(responder->buffer, 8, 0));
	EXPECT_NO_EVENT(responder);
	CHECK(transfer_and_verify(requester, responder, 2));
}

static void set_qkey(struct ibv_qp *qp, uint32_t qkey)
{
	struct ibv_qp_attr attr = { .qkey = qkey };

	EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_QKEY), 0);
}

/* UD drops a datagram that finds no receive, or that has the wrong qkey. Neither end is told. */
TEST(ud_drops_in_silence)
{
	struct ibv_wc wc;

	OPEN_PAIR(.ud = true);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	CHECK(cq_stays_empty(responder));

	post_recv(responder, 0, PAGE);
	set_qkey(responder->qp, QKEY + 1);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	CHECK(cq_stays_empty(responder));

	/* The receive is still there for the next datagram, which its length identifies. */
	set_qkey(responder->qp, QKEY);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 9);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, GRH_SIZE + 9);
}

/* A datagram of the port's MTU arrives, and a longer one does not. */
TEST(datagram_exceeds_the_mtu)
{
	const uint32_t port_mtu = 4096;
	struct ibv_wc wc;

	OPEN_PAIR(.ud = true);
	post_recv(responder, 0, 2 * port_mtu);
	post_recv(responder, 0, 2 * port_mtu);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = port_mtu);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, GRH_SIZE + port_mtu);

	EXPECT_WR_STATUS(requester, FERRY_OR_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS), IBV_WR_SEND,
			 .length = port_mtu + 1);
	CHECK(cq_stays_empty(responder));
}

/* A datagram that is longer than its receive writes nothing past the SGE, and the QP survives. */
TEST(datagram_exceeds_its_receive)
{
	OPEN_PAIR(.ud = true);
	fill(requester->buffer, 9, 1);
	post_recv(responder, 0, GRH_SIZE + 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 9);
	if (device_kind == RXE) {
		/* rxe drops the datagram, and keeps the receive for one that fits. */
		CHECK(cq_stays_empty(responder));
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	}
	EXPECT_WC(responder, FERRY_OR_RXE(IBV_WC_LOC_LEN_ERR, IBV_WC_SUCCESS));
	EQUAL(responder->buffer[GRH_SIZE + 8], 0);
	EQUAL(query_qp_state(responder->qp), IBV_QPS_RTS);
	CHECK(transfer_and_verify(requester, responder, 2));
}

/* Runs a send with a bad lkey on an unreliable pair, and checks what the QP can do afterwards. */
static void check_send_queue_error(void)
{
	EXPECT_WR_STATUS(requester, BAD_LKEY_STATUS, IBV_WR_SEND, .length = 8,
			 .lkey = WRONG_KEY(requester->mr->lkey));
	expect_qp_state(requester, FERRY_OR_RXE(IBV_QPS_SQE, IBV_QPS_ERR));
	EXPECT_WR_STATUS(requester, IBV_WC_WR_FLUSH_ERR, IBV_WR_SEND);
	if (device_kind == RXE)
		return;
	CHECK(transfer_and_verify(responder, requester, 1));
	EQUAL(set_qp_state(requester->qp, IBV_QPS_RTS), 0);
	CHECK(transfer_and_verify(requester, responder, 2));
}

/*
 * A bad lkey moves a UC or UD QP to SQE, where it still receives, and from where it can go to RTS.
 * rxe moves the QP to ERR instead, so those two steps are skipped there.
 */
TEST(local_error_stops_only_unreliable_sends)
{
	trying("UC");
	OPEN_PAIR(.uc = true);
	check_send_queue_error();

	trying("UD");
	OPEN_PAIR(.ud = true);
	check_send_queue_error();
}
