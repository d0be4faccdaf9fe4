// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The states of QPs and the edges of their queues. These run on the RoCE device and on rxe. */

#include "endpoint.h"

TEST(each_step_needs_its_attributes)
{
	static const struct wishes transports[] = { {}, { .uc = true }, { .ud = true } };

	for (size_t i = 0; i < COUNT(transports); i++) {
		struct endpoint *ep = open_endpoint(transports[i]);
		struct ibv_qp_attr attr = ep->attr;

		EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
		for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++) {
			int mask = mask_for(ep->qp->qp_type, attr.qp_state);

			trying("transport %zu, state %d", i, attr.qp_state);
			for (int bit = IBV_QP_STATE << 1; bit <= mask; bit <<= 1)
				if (mask & bit)
					EQUAL(ibv_modify_qp(ep->qp, &attr, mask & ~bit), EINVAL);
			if (attr.qp_state < IBV_QPS_RTS)
				EQUAL(step_qp(ep, ep->qp, attr.qp_state + 1), EINVAL);
			EQUAL(state_of(ep->qp), attr.qp_state - 1);
			EQUAL(step_qp(ep, ep->qp, attr.qp_state), 0);
		}
		EQUAL(set_state(ep->qp, IBV_QPS_SQE), EINVAL);
		EQUAL(set_state(ep->qp, IBV_QPS_ERR), 0);
		EQUAL(set_state(ep->qp, IBV_QPS_RTS), EINVAL);
	}
}

TEST(attributes_are_read_back)
{
	struct endpoint *ep = OPEN(.limit_rnr = true, .rnr_retry = 3);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(ep->qp, &attr, (IBV_QP_DEST_QPN << 1) - 1, &init), 0);
#define SAME(field) EQUAL(attr.field, ep->attr.field)
	SAME(path_mtu);
	SAME(sq_psn);
	SAME(rq_psn);
	SAME(qp_access_flags);
	SAME(max_rd_atomic);
	SAME(max_dest_rd_atomic);
	SAME(min_rnr_timer);
	SAME(timeout);
	SAME(retry_cnt);
	SAME(rnr_retry);
	SAME(port_num);
	SAME(ah_attr.grh.dgid.global.interface_id);
	EQUAL(attr.dest_qp_num, ep->qp->qp_num);
	CHECK(init.qp_type == IBV_QPT_RC && init.sq_sig_all && init.send_cq == ep->cq);
	CHECK(init.cap.max_send_wr >= 64 && init.cap.max_recv_sge >= 3);
}

TEST(receives_wait_from_init_on)
{
	OPEN_PAIR();
	EQUAL(set_state(far->qp, IBV_QPS_RESET), 0);
	EQUAL(try_receive(far, 1, (struct ibv_sge){}), EINVAL);
	EQUAL(step_qp(far, far->qp, IBV_QPS_INIT), 0);
	post_receive(far, 2, 8);
	EQUAL(step_qp(far, far->qp, IBV_QPS_RTR), 0);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).wr_id, 2);
}

TEST(sends_need_rts)
{
	struct endpoint *ep = OPEN(.classic = true);

	EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
	for (enum ibv_qp_state next = IBV_QPS_INIT; next <= IBV_QPS_RTS; next++) {
		trying("state %d", next - 1);
		EQUAL(post(ep, (struct request){ .opcode = IBV_WR_SEND }), EINVAL);
		EQUAL(step_qp(ep, ep->qp, next), 0);
	}
}

TEST(flushing_keeps_the_order)
{
	uint64_t sends = 100, receives = 0;

	OPEN_PAIR(.selective = true);
	for (int i = 0; i < 10; i++) {
		post_receive(near, i, 8);
		POST(near, IBV_WR_SEND, .id = 100 + i);
	}
	EQUAL(set_state(near->qp, IBV_QPS_ERR), 0);
	for (int i = 0; i < 20; i++) {
		struct ibv_wc wc = COMPLETES(near, IBV_WC_WR_FLUSH_ERR);

		EQUAL(wc.wr_id, wc.wr_id < 100 ? receives++ : sends++);
		EQUAL(wc.qp_num, near->qp->qp_num);
	}
	POST(near, IBV_WR_SEND, .id = 7);
	EQUAL(COMPLETES(near, IBV_WC_WR_FLUSH_ERR).wr_id, 7);
	post_receive(near, 8, 8);
	/* rxe flushes it only when its responder next runs, which this step brings about. */
	if (device_kind == RXE)
		EQUAL(set_state(near->qp, IBV_QPS_ERR), 0);
	EQUAL(COMPLETES(near, IBV_WC_WR_FLUSH_ERR).wr_id, 8);
}

TEST(reset_forgets_requests)
{
	OPEN_PAIR();
	post_receive(near, 1000, 8);
	POST(near, IBV_WR_SEND, .id = 1000);
	CHECK(stays_quiet(near));
	join(near, far);
	CHECK(stays_quiet(near) && exchange(near, far, 1) && exchange(far, near, 2));
}

TEST(unsignalled_requests)
{
	OPEN_PAIR(.selective = true, .depth = 4);
	/* A signalled request gives back the places of those before it. */
	for (int round = 0; round < 20; round++) {
		fill(near->buffer, 32, round);
		for (int i = 0; i < 4; i++)
			POST(near, IBV_WR_RDMA_WRITE, i, (uintptr_t)near->buffer + 8 * i,
			     (uintptr_t)far->buffer + 8 * i, 8, .rkey = far->mr->rkey,
			     .flags = i == 3 ? IBV_SEND_SIGNALED : 0);
		EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, 3);
		CHECK(filled(far->buffer, 32, round));
	}
	POST(near, IBV_WR_RDMA_WRITE, 4, .length = 8, REMOTE(far));
	POST(near, IBV_WR_RDMA_WRITE, 5, .length = 8, REMOTE(near));
	EQUAL(COMPLETES(near, IBV_WC_REM_ACCESS_ERR).wr_id, 5);
}

TEST(full_queues_refuse)
{
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	OPEN_PAIR(.depth = 5, .classic = true);
	EQUAL(ibv_query_qp(near->qp, &attr, IBV_QP_CAP, &init), 0);
	for (uint32_t i = 0; i < init.cap.max_send_wr; i++)
		POST(near, IBV_WR_SEND);
	EQUAL(post(near, (struct request){ .opcode = IBV_WR_SEND }), ENOMEM);
	for (uint32_t i = 0; i < init.cap.max_recv_wr; i++)
		post_receive(near, 0, 8);
	EQUAL(try_receive(near, 0, (struct ibv_sge){}), ENOMEM);
}

TEST(chain_stops_at_a_bad_request)
{
	struct ibv_sge sges[64] = {};
	struct ibv_send_wr chain[3], *bad;

	OPEN_PAIR();
	for (int i = 0; i < 3; i++) {
		chain[i] = classic_request(
			near, (struct request){ IBV_WR_RDMA_WRITE, i, .length = 8, REMOTE(far) },
			sges);
		chain[i].next = i < 2 ? &chain[i + 1] : NULL;
	}
	chain[1].num_sge = COUNT(sges);
	EQUAL(ibv_post_send(near->qp, chain, &bad), EINVAL);
	CHECK(bad == &chain[1]);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, 0);
	CHECK(stays_quiet(near));
}

TEST(empty_requests_need_no_key)
{
	OPEN_PAIR(.classic = true);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE);
	SUCCEEDS(near, IBV_WR_RDMA_READ);
	post_receive(far, 0, 0);
	SUCCEEDS(near, IBV_WR_SEND);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, 0);
}

TEST(requests_wait_behind_a_stalled_send)
{
	OPEN_PAIR();
	fill(near->buffer, 8, 1);
	POST(near, IBV_WR_SEND, .id = 1);
	POST(near, IBV_WR_RDMA_WRITE, .id = 2, .length = 8, REMOTE(far));
	CHECK(stays_quiet(near) && all_are(far->buffer, 8, 0));
	post_receive(far, PAGE, 8);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, 1);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).wr_id, 2);
	CHECK(filled(far->buffer, 8, 1));
}

TEST(fence_waits_for_a_read)
{
	enum {
		LENGTH = 30000
	};

	OPEN_PAIR();
	fill(far->buffer, LENGTH, 1);
	ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
	add_request(near, (struct request){ IBV_WR_RDMA_READ, .length = LENGTH, REMOTE(far) });
	add_request(near, (struct request){ IBV_WR_RDMA_WRITE, .length = LENGTH,
					    .remote = (uintptr_t)far->buffer + LENGTH,
					    .rkey = far->mr->rkey, .flags = IBV_SEND_FENCE });
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
	EQUAL(COMPLETES(near, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
	CHECK(filled(far->buffer + LENGTH, LENGTH, 1));
}

TEST(objects_in_use_stay)
{
	OPEN_PAIR(.srq = true, .channel = true);
	EQUAL(ibv_dealloc_pd(far->pd), EBUSY);
	EQUAL(ibv_destroy_cq(far->cq), EBUSY);
	EQUAL(ibv_destroy_srq(far->srq), EBUSY);
	EQUAL(ibv_destroy_comp_channel(far->channel), EBUSY);
	CHECK(exchange(near, far, 1));
	close_pair();
}
