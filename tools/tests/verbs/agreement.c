// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What packets would give if the ends of a connection, or its link, disagree. */

#include "endpoint.h"

TEST(mtu_mismatch)
{
	OPEN_PAIR();
	for (int larger = 0; larger < 2; larger++) {
		trying("the sender's is %s", larger ? "larger" : "smaller");
		near->attr.path_mtu = larger ? IBV_MTU_4096 : IBV_MTU_512;
		join(near, far);
		SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 512, REMOTE(far));
		FAILS(REM_INV_REQ_ERR, IBV_WR_RDMA_WRITE, .length = 8192, REMOTE(far));
		FAILS(BAD_RESP_ERR, IBV_WR_RDMA_READ, .length = 8192, REMOTE(far));
		post_receive(far, 0, 8192);
		EQUAL(STATUS(near, IBV_WR_SEND, .length = 8192), IBV_WC_REM_INV_REQ_ERR);
		COMPLETES(far, IBV_WC_WR_FLUSH_ERR);
	}
}

TEST(mtu_mismatch_on_uc)
{
	OPEN_PAIR(.uc = true);
	near->attr.path_mtu = IBV_MTU_4096;
	join(near, far);
	post_receive(far, 0, 8192);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8192);
	SUCCEEDS(near, IBV_WR_SEND, .length = 9);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, 9);
}

TEST(path_mtu_exceeds_the_link)
{
	long long mtu = shell("cat /sys/class/net/eth0/mtu");
	enum ibv_wc_status fitting, longer;

	OPEN_PAIR();
	near->attr.path_mtu = far->attr.path_mtu = IBV_MTU_4096;
	near->attr.timeout = 8;
	join(near, far);
	shell("ip link set eth0 mtu 1500");
	fitting = STATUS(near, IBV_WR_RDMA_WRITE, .length = 1024, REMOTE(far));
	longer = STATUS(near, IBV_WR_RDMA_WRITE, .length = 1025, REMOTE(far));
	shell("ip link set eth0 mtu %lld", mtu);
	EQUAL(fitting, IBV_WC_SUCCESS);
	EQUAL(longer, IBV_WC_RETRY_EXC_ERR);
	join(near, far);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 8192, REMOTE(far));
}

TEST(more_reads_than_the_responder_takes)
{
	OPEN_PAIR();
	far->attr.max_dest_rd_atomic = 2;
	join(near, far);
	ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
	for (int i = 0; i < 4; i++)
		add_request(near,
			    (struct request){ IBV_WR_RDMA_READ, .length = 8192, REMOTE(far) });
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	COMPLETES(near, IBV_WC_SUCCESS);
	COMPLETES(near, IBV_WC_REM_INV_REQ_ERR);
	COMPLETES(near, IBV_WC_WR_FLUSH_ERR);
	EXPECT_EVENT(far, far->qp, IBV_EVENT_QP_REQ_ERR);
}

/* A packet does not name its sender's QP, so it is carried out and the answer goes astray. */
TEST(responder_has_another_peer)
{
	OPEN_PAIR();
	near->attr.timeout = 8;
	join(near, far);
	far->peer_qpn = 0x7abc;
	EQUAL(restart_qp(far), 0);
	fill(near->buffer, 8, 1);
	EQUAL(STATUS(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far)), IBV_WC_RETRY_EXC_ERR);
	CHECK(filled(far->buffer, 8, 1));
}

TEST(write_with_immediate_and_a_bad_rkey)
{
	OPEN_PAIR();
	post_receive(far, 1, 8);
	post_receive(far, 2, 8);
	EQUAL(STATUS(near, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8,
		     .remote = (uintptr_t)far->buffer, .rkey = far->mr->rkey ^ 1),
	      IBV_WC_REM_ACCESS_ERR);
	EQUAL(COMPLETES(far, IBV_WC_LOC_ACCESS_ERR).wr_id, 1);
	EQUAL(COMPLETES(far, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
}

TEST(local_buffer_is_checked_when_the_response_comes)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_RDMA_READ, IBV_WR_ATOMIC_CMP_AND_SWP,
						      IBV_WR_ATOMIC_FETCH_AND_ADD };

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		trying("opcode %d", opcodes[i]);
		FAILS(REM_ACCESS_ERR, opcodes[i], .length = 8, .lkey = near->mr->lkey ^ 1,
		      .remote = (uintptr_t)far->buffer, .rkey = far->mr->rkey ^ 1);
		FAILS(LOC_PROT_ERR, opcodes[i], .length = 8, .lkey = near->mr->lkey ^ 1,
		      .operand = 1, REMOTE(far));
	}
	/* Both atomic operations have been carried out. */
	EQUAL(far->buffer[0], 2);
}
