// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of connections whose two QPs, or whose QP and Ethernet interface, have attributes that do
 * not match.
 *
 * The emulated RoCE device has two ways to carry traffic. With `ferry run --link packets` it makes
 * real RoCE packets, and with `--link direct` it copies data between QPs without making any. The
 * results must be the same, so `make test` runs these tests on the direct link, and `make stress`
 * on the packet link.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill() and filled() is an arbitrary
 * seed for the data.
 */

#include "endpoint.h"

enum {
	/* A message of this length takes several packets at every path MTU. */
	MULTI_PACKET = 8192,
	/* A value for the QP attribute `timeout` that is about 1 ms, so that retries end soon. */
	SHORT_ACK_TIMEOUT = 8,
};

/* With different path MTUs, a message that fits both works, and one of several packets fails. */
TEST(mtu_mismatch)
{
	/* The responder has IBV_MTU_1024. */
	static const enum ibv_mtu requester_mtus[] = { IBV_MTU_512, IBV_MTU_4096 };

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(requester_mtus); i++) {
		trying("path_mtu %d", requester_mtus[i]);
		requester->attr.path_mtu = requester_mtus[i];
		connect_endpoints(requester, responder);

		/* 512 bytes are one packet at either MTU. */
		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 512,
				  REMOTE_BUFFER(responder));
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_INV_REQ_ERR, IBV_WR_RDMA_WRITE,
					   .length = MULTI_PACKET, REMOTE_BUFFER(responder));
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_BAD_RESP_ERR, IBV_WR_RDMA_READ,
					   .length = MULTI_PACKET, REMOTE_BUFFER(responder));
		post_recv(responder, 0, MULTI_PACKET);
		EXPECT_WR_STATUS(requester, IBV_WC_REM_INV_REQ_ERR, IBV_WR_SEND,
				 .length = MULTI_PACKET);
		EXPECT_WC(responder, IBV_WC_WR_FLUSH_ERR);
	}
}

/* UC silently drops a message whose packets are too large, and keeps the receive for the next. */
TEST(mtu_mismatch_on_uc)
{
	struct ibv_wc wc;

	OPEN_PAIR(.uc = true);
	requester->attr.path_mtu = IBV_MTU_4096;
	connect_endpoints(requester, responder);

	post_recv(responder, 0, MULTI_PACKET);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = MULTI_PACKET);
	/* The message of 9 bytes fits in one packet, and its length identifies it. */
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 9);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, 9);
}

/*
 * Packets that are too large for the Ethernet interface's MTU are lost, even though the QPs' path
 * MTU allows them.
 */
TEST(path_mtu_exceeds_the_link)
{
	/* This is the largest RoCE MTU that an Ethernet MTU of 1500 has room for. */
	const uint32_t port_mtu = 1024;
	long long original_mtu = shell("cat /sys/class/net/eth0/mtu");
	struct ibv_wc fitting_wc;
	struct ibv_wc oversized_wc;

	OPEN_PAIR();
	requester->attr.path_mtu = IBV_MTU_4096;
	responder->attr.path_mtu = IBV_MTU_4096;
	requester->attr.timeout = SHORT_ACK_TIMEOUT;
	connect_endpoints(requester, responder);

	/*
	 * The statuses are checked after eth0's MTU is restored, so that a failure harms no later
	 * test.
	 */
	shell("ip link set eth0 mtu 1500");
	fitting_wc =
		RUN_WR(requester, IBV_WR_RDMA_WRITE, .length = port_mtu, REMOTE_BUFFER(responder));
	oversized_wc = RUN_WR(requester, IBV_WR_RDMA_WRITE, .length = port_mtu + 1,
			      REMOTE_BUFFER(responder));
	shell("ip link set eth0 mtu %lld", original_mtu);
	EQUAL(fitting_wc.status, IBV_WC_SUCCESS);
	EQUAL(oversized_wc.status, IBV_WC_RETRY_EXC_ERR);

	connect_endpoints(requester, responder);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = MULTI_PACKET,
			  REMOTE_BUFFER(responder));
}

/* The first read beyond the responder's max_dest_rd_atomic is an invalid request. */
TEST(more_reads_than_the_responder_takes)
{
	OPEN_PAIR();
	responder->attr.max_dest_rd_atomic = 2;
	connect_endpoints(requester, responder);

	/* The requester's default max_rd_atomic of 4 lets it issue all four reads at once. */
	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	for (int i = 0; i < 4; i++)
		add_wr(requester,
		       WR(IBV_WR_RDMA_READ, .length = MULTI_PACKET, REMOTE_BUFFER(responder)));
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

	EXPECT_WC(requester, IBV_WC_SUCCESS);
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	EXPECT_WC(requester, IBV_WC_REM_INV_REQ_ERR);
	EXPECT_WC(requester, IBV_WC_WR_FLUSH_ERR);
	EXPECT_EVENT(responder, responder->qp, IBV_EVENT_QP_REQ_ERR);
}

/*
 * An RC packet does not name its source QP. So a responder with the wrong dest_qp_num executes the
 * write, but its ACK goes elsewhere and the requester runs out of retries.
 */
TEST(responder_has_another_peer)
{
	OPEN_PAIR();
	requester->attr.timeout = SHORT_ACK_TIMEOUT;
	connect_endpoints(requester, responder);
	responder->dest_qp_num = UNUSED_QP_NUM;
	EQUAL(reset_and_move_to_rts(responder), 0);

	fill(requester->buffer, 8, 1);
	EXPECT_WR_STATUS(requester, IBV_WC_RETRY_EXC_ERR, IBV_WR_RDMA_WRITE, .length = 8,
			 REMOTE_BUFFER(responder));
	CHECK(filled(responder->buffer, 8, 1));
}

/* A write with immediate data and a bad rkey still consumes a receive, which reports the error. */
TEST(write_with_immediate_and_a_bad_rkey)
{
	struct ibv_wc wc;

	OPEN_PAIR();
	/* The offsets 1 and 2 serve as the receives' wr_ids. */
	post_recv(responder, 1, 8);
	post_recv(responder, 2, 8);
	EXPECT_WR_STATUS(requester, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8,
			 .remote_addr = (uintptr_t)responder->buffer,
			 .rkey = WRONG_KEY(responder->mr->rkey));

	wc = EXPECT_WC(responder, IBV_WC_LOC_ACCESS_ERR);
	EQUAL(wc.wr_id, 1);
	wc = EXPECT_WC(responder, IBV_WC_WR_FLUSH_ERR);
	EQUAL(wc.wr_id, 2);
}

/*
 * The lkey of a read or an atomic operation is needed only for the response. So a bad rkey is found
 * first, and with a good rkey the responder executes the operation in spite of a bad lkey.
 */
TEST(local_buffer_is_checked_when_the_response_comes)
{
	static const enum ibv_wr_opcode opcodes[] = {
		IBV_WR_RDMA_READ,
		IBV_WR_ATOMIC_CMP_AND_SWP,
		IBV_WR_ATOMIC_FETCH_AND_ADD,
	};

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(opcodes); i++) {
		uint32_t bad_lkey = WRONG_KEY(requester->mr->lkey);

		trying("opcode %d", opcodes[i]);
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, opcodes[i], .length = 8,
					   .lkey = bad_lkey,
					   .remote_addr = (uintptr_t)responder->buffer,
					   .rkey = WRONG_KEY(responder->mr->rkey));
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_LOC_PROT_ERR, opcodes[i], .length = 8,
					   .lkey = bad_lkey, .operand = 1,
					   REMOTE_BUFFER(responder));
	}
	/* The compare-and-swap has changed 0 to 1, and the fetch-and-add has added 1. */
	EQUAL(responder->buffer[0], 2);
}
