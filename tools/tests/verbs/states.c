// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of QP states, and of the order and limits of work queues. They run on the RoCE device and
 * also on rxe, which shows that they ask for InfiniBand's behaviour and not only for Ferry's.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data.
 */

#include "endpoint.h"

/*
 * Checks that the QP cannot enter `state` from the state before if any required attribute is
 * missing.
 */
static void check_each_attribute_is_required(struct endpoint *ep, enum ibv_qp_state state)
{
	int mask = required_attr_mask(ep->qp->qp_type, state);
	struct ibv_qp_attr attr = ep->attr;

	attr.qp_state = state;
	for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
		if (mask & bit)
			EQUAL(ibv_modify_qp(ep->qp, &attr, mask & ~bit), EINVAL);
}

static void check_transitions(struct endpoint *ep)
{
	EQUAL(set_qp_state(ep->qp, IBV_QPS_RESET), 0);
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		trying("QP type %d, state %d", ep->qp->qp_type, state);
		check_each_attribute_is_required(ep, state);
		/* A state cannot be skipped. */
		if (state < IBV_QPS_RTS)
			EQUAL(move_qp(ep, ep->qp, state + 1), EINVAL);
		EQUAL(query_qp_state(ep->qp), state - 1);
		EQUAL(move_qp(ep, ep->qp, state), 0);
	}
	/* Only an error takes a QP to SQE, and only RESET takes it out of ERR. */
	EQUAL(set_qp_state(ep->qp, IBV_QPS_SQE), EINVAL);
	EQUAL(set_qp_state(ep->qp, IBV_QPS_ERR), 0);
	EQUAL(set_qp_state(ep->qp, IBV_QPS_RTS), EINVAL);
}

/* ibv_modify_qp() refuses an invalid transition, and then leaves the QP in its state. */
TEST(each_step_needs_its_attributes)
{
	check_transitions(OPEN_ENDPOINT());
	check_transitions(OPEN_ENDPOINT(.uc = true));
	check_transitions(OPEN_ENDPOINT(.ud = true));
}

/* ibv_query_qp() returns the attributes with which an RC QP was created and modified. */
TEST(attributes_are_read_back)
{
	/* The mask has IBV_QP_DEST_QPN and every bit below it. */
	const int all_attributes = (IBV_QP_DEST_QPN << 1) - 1;
	struct endpoint *ep = OPEN_ENDPOINT(.set_rnr_retry = true, .rnr_retry = 3);
	struct ibv_qp_init_attr init_attr;
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(ep->qp, &attr, all_attributes, &init_attr), 0);
	EQUAL(attr.path_mtu, ep->attr.path_mtu);
	EQUAL(attr.sq_psn, ep->attr.sq_psn);
	EQUAL(attr.rq_psn, ep->attr.rq_psn);
	EQUAL(attr.qp_access_flags, ep->attr.qp_access_flags);
	EQUAL(attr.max_rd_atomic, ep->attr.max_rd_atomic);
	EQUAL(attr.max_dest_rd_atomic, ep->attr.max_dest_rd_atomic);
	EQUAL(attr.min_rnr_timer, ep->attr.min_rnr_timer);
	EQUAL(attr.timeout, ep->attr.timeout);
	EQUAL(attr.retry_cnt, ep->attr.retry_cnt);
	EQUAL(attr.rnr_retry, ep->attr.rnr_retry);
	EQUAL(attr.port_num, ep->attr.port_num);
	EQUAL(attr.ah_attr.grh.dgid.global.interface_id,
	      ep->attr.ah_attr.grh.dgid.global.interface_id);
	EQUAL(attr.dest_qp_num, ep->qp->qp_num);

	EQUAL(init_attr.qp_type, IBV_QPT_RC);
	CHECK(init_attr.sq_sig_all);
	CHECK(init_attr.send_cq == ep->cq);
	CHECK(init_attr.cap.max_send_wr >= DEFAULT_DEPTH);
	CHECK(init_attr.cap.max_recv_sge >= DEFAULT_MAX_RECV_SGE);
}

/* A receive is refused in RESET. One that is posted in INIT takes a message in RTR. */
TEST(receives_wait_from_init_on)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	EQUAL(set_qp_state(responder->qp, IBV_QPS_RESET), 0);
	/* The wr_id of the refused receive is 1, and that of the accepted one is 2. */
	EQUAL(try_post_recv(responder, 1, (struct ibv_sge){}), EINVAL);
	EQUAL(move_qp(responder, responder->qp, IBV_QPS_INIT), 0);
	post_recv(responder, 2, 8);
	EQUAL(move_qp(responder, responder->qp, IBV_QPS_RTR), 0);

	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, 2);
}

/* ibv_post_send() is refused in RESET, INIT and RTR. */
TEST(sends_need_rts)
{
	struct endpoint *ep = OPEN_ENDPOINT(.use_post_send = true);

	EQUAL(set_qp_state(ep->qp, IBV_QPS_RESET), 0);
	for (enum ibv_qp_state state = IBV_QPS_RESET; state < IBV_QPS_RTS; state++) {
		trying("state %d", state);
		EQUAL(post_wr(ep, WR(IBV_WR_SEND)), EINVAL);
		EQUAL(move_qp(ep, ep->qp, state + 1), 0);
	}
}

/*
 * ERR flushes each queue's WRs in order, unsignaled ones too, and then each WR that is posted
 * later.
 */
TEST(flushing_keeps_the_order)
{
	const int wrs_per_queue = 10;
	/* The receives have the wr_ids from 0, and the sends those from here. */
	const uint64_t first_send_id = 100;
	uint64_t next_send_id = first_send_id;
	uint64_t next_recv_id = 0;
	struct ibv_wc wc;

	OPEN_PAIR(.selective_signaling = true);
	for (int i = 0; i < wrs_per_queue; i++) {
		post_recv(requester, i, 8);
		POST_WR(requester, IBV_WR_SEND, .wr_id = first_send_id + i);
	}
	EQUAL(set_qp_state(requester->qp, IBV_QPS_ERR), 0);
	for (int i = 0; i < 2 * wrs_per_queue; i++) {
		wc = EXPECT_WC(requester, IBV_WC_WR_FLUSH_ERR);
		if (wc.wr_id < first_send_id) {
			EQUAL(wc.wr_id, next_recv_id);
			next_recv_id++;
		} else {
			EQUAL(wc.wr_id, next_send_id);
			next_send_id++;
		}
		EQUAL(wc.qp_num, requester->qp->qp_num);
	}

	/*
	 * A send and a receive that are posted in ERR are flushed too. Their wr_ids are arbitrary.
	 */
	wc = EXPECT_WR_STATUS(requester, IBV_WC_WR_FLUSH_ERR, IBV_WR_SEND, .wr_id = 7);
	EQUAL(wc.wr_id, 7);

	post_recv(requester, 8, 8);
	/*
	 * rxe flushes a new receive only when the responder half of the QP next runs, which this
	 * call causes.
	 */
	if (device_kind == RXE)
		EQUAL(set_qp_state(requester->qp, IBV_QPS_ERR), 0);
	wc = EXPECT_WC(requester, IBV_WC_WR_FLUSH_ERR);
	EQUAL(wc.wr_id, 8);
}

/* RESET drops a QP's outstanding WRs without completing them. */
TEST(reset_forgets_requests)
{
	OPEN_PAIR();
	/* Both WRs stay outstanding. Their wr_id is arbitrary. */
	post_recv(requester, 1000, 8);
	POST_WR(requester, IBV_WR_SEND, .wr_id = 1000);
	CHECK(cq_stays_empty(requester));

	/* Connecting again takes both QPs through RESET. */
	connect_endpoints(requester, responder);
	CHECK(cq_stays_empty(requester));
	CHECK(transfer_and_verify(requester, responder, 1));
	CHECK(transfer_and_verify(responder, requester, 2));
}

/*
 * A signaled WR frees the send queue's slots of the unsignaled ones before it. Errors always
 * complete.
 */
TEST(unsignalled_requests)
{
	const int depth = 4;
	const uint32_t length = 8;
	struct ibv_wc wc;

	OPEN_PAIR(.selective_signaling = true, .depth = depth);
	for (int round = 0; round < 20; round++) {
		fill(requester->buffer, depth * length, round);
		for (int i = 0; i < depth; i++)
			POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = i,
				.addr = (uintptr_t)requester->buffer + i * length, .length = length,
				.remote_addr = (uintptr_t)responder->buffer + i * length,
				.rkey = responder->mr->rkey,
				.send_flags = i == depth - 1 ? IBV_SEND_SIGNALED : 0);
		wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
		EQUAL(wc.wr_id, depth - 1);
		CHECK(filled(responder->buffer, depth * length, round));
	}

	/*
	 * Neither write is signaled. The write with the wr_id 5 has an rkey of the wrong PD, and
	 * only that write completes.
	 */
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 4, .length = 8, REMOTE_BUFFER(responder));
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 5, .length = 8, REMOTE_BUFFER(requester));
	wc = EXPECT_WC(requester, IBV_WC_REM_ACCESS_ERR);
	EQUAL(wc.wr_id, 5);
}

/*
 * Each queue takes exactly as many WRs as ibv_query_qp() reports, and refuses the next with ENOMEM.
 */
TEST(full_queues_refuse)
{
	struct ibv_qp_init_attr init_attr;
	struct ibv_qp_attr attr;

	/*
	 * The device may round this depth up. The responder has no receives, so no send completes.
	 */
	OPEN_PAIR(.depth = 5, .use_post_send = true);
	EQUAL(ibv_query_qp(requester->qp, &attr, IBV_QP_CAP, &init_attr), 0);

	for (uint32_t i = 0; i < init_attr.cap.max_send_wr; i++)
		POST_WR(requester, IBV_WR_SEND);
	EQUAL(post_wr(requester, WR(IBV_WR_SEND)), ENOMEM);

	for (uint32_t i = 0; i < init_attr.cap.max_recv_wr; i++)
		post_recv(requester, 0, 8);
	EQUAL(try_post_recv(requester, 0, (struct ibv_sge){}), ENOMEM);
}

/*
 * Of a list of WRs, ibv_post_send() posts those before the first bad one, which it returns in
 * bad_wr.
 */
TEST(chain_stops_at_a_bad_request)
{
	struct ibv_sge too_many_sges[64] = {};
	struct ibv_send_wr wrs[3];
	struct ibv_send_wr *bad_wr;
	struct ibv_wc wc;

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(wrs); i++) {
		struct wr_params params =
			WR(IBV_WR_RDMA_WRITE, .wr_id = i, .length = 8, REMOTE_BUFFER(responder));

		wrs[i] = build_send_wr(requester, params, &too_many_sges[0]);
	}
	wrs[0].next = &wrs[1];
	wrs[1].next = &wrs[2];
	wrs[1].num_sge = COUNT(too_many_sges);

	EQUAL(ibv_post_send(requester->qp, wrs, &bad_wr), EINVAL);
	CHECK(bad_wr == &wrs[1]);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, 0);
	CHECK(cq_stays_empty(requester));
}

/* A WR without an SGE works, and its rkey and remote address are not checked. */
TEST(empty_requests_need_no_key)
{
	struct ibv_wc wc;

	OPEN_PAIR(.use_post_send = true);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ);
	post_recv(responder, 0, 0);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, 0);
}

/* On RC, a write does not pass an earlier send that is waiting for a receive. */
TEST(requests_wait_behind_a_stalled_send)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	fill(requester->buffer, 8, 1);
	POST_WR(requester, IBV_WR_SEND, .wr_id = 1);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = 2, .length = 8, REMOTE_BUFFER(responder));
	CHECK(cq_stays_empty(requester));
	CHECK(all_are(responder->buffer, 8, 0));

	post_recv(responder, PAGE, 8);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, 1);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.wr_id, 2);
	CHECK(filled(responder->buffer, 8, 1));
}

/* A write with IBV_SEND_FENCE sends the data that the read before it has fetched. */
TEST(fence_waits_for_a_read)
{
	const uint32_t length = 30000;
	struct ibv_wc wc;

	OPEN_PAIR();
	fill(responder->buffer, length, 1);
	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	add_wr(requester, WR(IBV_WR_RDMA_READ, .length = length, REMOTE_BUFFER(responder)));
	add_wr(requester, WR(IBV_WR_RDMA_WRITE, .length = length, .send_flags = IBV_SEND_FENCE,
			     .remote_addr = (uintptr_t)responder->buffer + length,
			     .rkey = responder->mr->rkey));
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_RDMA_READ);
	wc = EXPECT_WC(requester, IBV_WC_SUCCESS);
	EQUAL(wc.opcode, IBV_WC_RDMA_WRITE);
	CHECK(filled(responder->buffer + length, length, 1));
}

/* An object that another object uses cannot be destroyed, and still works after the attempt. */
TEST(objects_in_use_stay)
{
	OPEN_PAIR(.srq = true, .comp_channel = true);
	EQUAL(ibv_dealloc_pd(responder->pd), EBUSY);
	EQUAL(ibv_destroy_cq(responder->cq), EBUSY);
	EQUAL(ibv_destroy_srq(responder->srq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(responder->channel), EBUSY);
	CHECK(transfer_and_verify(requester, responder, 1));
	close_pair();
}
