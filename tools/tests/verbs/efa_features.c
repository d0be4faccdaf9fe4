// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of EFA's own attributes and of libefa's efadv_*() calls. They run under Ferry's driver and
 * under the kernel's own efa driver. The limits that they expect are the emulated device's
 * defaults.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated device's
 * objects of one kind. counter() reads a statistic of the emulated device.
 */

#include "efa.h"

#include <arpa/inet.h>

static void check_port(struct ibv_context *context)
{
	struct ibv_port_attr port_attr;
	__be16 pkey;

	EQUAL(ibv_query_port(context, PORT_NUM, &port_attr), 0);
	EQUAL(strcmp(ibv_port_state_str(port_attr.state), "active"), 0);
	EQUAL(port_attr.max_msg_sz, EFA_MAX_SEND_LENGTH);
	EQUAL(ibv_query_pkey(context, PORT_NUM, 0, &pkey), 0);
	/* This is the default P_Key, with full membership. */
	EQUAL(pkey, 0xffff);
}

static void check_efa_attr(struct ibv_context *context)
{
	const uint32_t caps = EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE |
			      EFADV_DEVICE_ATTR_CAPS_RNR_RETRY |
			      EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID |
			      EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV;
	struct efadv_device_attr efa_attr;

	EQUAL(efadv_query_device(context, &efa_attr, sizeof(efa_attr)), 0);
	EQUAL(efa_attr.inline_buf_size, 32);
	EQUAL(efa_attr.max_rdma_size, 1 << 30);
	/* Later releases of libefa report further capabilities. */
	EQUAL(efa_attr.device_caps & caps, caps);
}

TEST(device_queries)
{
	const uint32_t amazon_vendor_id = 0x1d0f;
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_device *device = ep->context->device;
	struct ibv_device_attr_ex attr;

	EQUAL(ibv_query_device_ex(ep->context, NULL, &attr), 0);
	EQUAL(attr.orig_attr.vendor_id, amazon_vendor_id);
	EQUAL(attr.orig_attr.max_qp, 256);
	EQUAL(ibv_get_device_guid(device), ep->gid.global.interface_id);
	EQUAL(strcmp(ibv_get_device_name(device), "efa_0"), 0);
	EQUAL(strcmp(ibv_node_type_str(device->node_type), "unspecified"), 0);
	check_port(ep->context);
	check_efa_attr(ep->context);
}

/* ibv_query_qp() returns the attributes with which an SRD QP was created and modified. */
TEST(query_qp)
{
	const int mask = IBV_QP_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY | IBV_QP_CAP;
	struct endpoint *ep = OPEN_ENDPOINT(.set_rnr_retry = true, .rnr_retry = 3);
	struct ibv_qp_init_attr init_attr;
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(ep->qp, &attr, mask, &init_attr), 0);
	EQUAL(attr.qp_state, IBV_QPS_RTS);
	EQUAL(attr.qkey, QKEY);
	EQUAL(attr.rnr_retry, 3);
	EQUAL(attr.cap.max_send_wr, DEFAULT_DEPTH);
	EQUAL(init_attr.cap.max_recv_sge, DEFAULT_MAX_RECV_SGE);
}

/* An SRD QP from efadv_create_driver_qp() works like those from efadv_create_qp_ex(). */
TEST(driver_qp)
{
	struct ibv_qp_init_attr init_attr = {
		.qp_type = IBV_QPT_DRIVER,
		.cap = { .max_send_wr = 4, .max_recv_wr = 4, .max_send_sge = 1, .max_recv_sge = 1 },
	};

	OPEN_PAIR();
	init_attr.send_cq = responder->cq;
	init_attr.recv_cq = responder->cq;
	responder->qp =
		MADE(efadv_create_driver_qp(responder->pd, &init_attr, EFADV_QP_DRIVER_TYPE_SRD));
	EQUAL(move_to_rts(responder), 0);
	connect_endpoints(requester, responder);
	CHECK(transfer_and_verify(requester, responder, 1));
}

/* efadv_query_mr() reports all three of an MR's interconnect IDs as valid, and as 0. */
TEST(query_mr)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct efadv_mr_attr attr;

	/* A field that the query does not write must not pass for 0. */
	memset(&attr, 0xff, sizeof(attr));
	EQUAL(efadv_query_mr(ep->mr, &attr, sizeof(attr)), 0);
	EQUAL(attr.ic_id_validity, EFADV_MR_ATTR_VALIDITY_RECV_IC_ID |
					   EFADV_MR_ATTR_VALIDITY_RDMA_READ_IC_ID |
					   EFADV_MR_ATTR_VALIDITY_RDMA_RECV_IC_ID);
	EQUAL(attr.recv_ic_id, 0);
	EQUAL(attr.rdma_read_ic_id, 0);
	EQUAL(attr.rdma_recv_ic_id, 0);
}

/* Inline data is gathered from two SGEs during the post, and a receive scatters it over three. */
TEST(inline_and_scattered)
{
	enum {
		LENGTH = 32,
		FIRST_SEND_SGE_LENGTH = 20,
		NUM_RECV_SGES = 3,
		/* The receive's SGEs have one byte to spare, and gaps between them. */
		RECV_SGE_LENGTH = 11,
		RECV_SGE_SPACING = 100,
	};
	struct endpoint *sender = OPEN_ENDPOINT();
	struct endpoint *receiver = OPEN_ENDPOINT();
	uint8_t message[LENGTH];
	struct ibv_sge send_sges[] = {
		{ .addr = (uintptr_t)message, .length = FIRST_SEND_SGE_LENGTH },
		{ .addr = (uintptr_t)message + FIRST_SEND_SGE_LENGTH,
		  .length = LENGTH - FIRST_SEND_SGE_LENGTH },
	};
	struct ibv_send_wr send_wr = {
		.sg_list = send_sges,
		.num_sge = COUNT(send_sges),
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE,
		.wr.ud.ah = sender->ah,
		.wr.ud.remote_qpn = receiver->qp->qp_num,
		.wr.ud.remote_qkey = QKEY,
	};
	struct ibv_send_wr *bad_send_wr;
	struct ibv_sge recv_sges[NUM_RECV_SGES];
	struct ibv_recv_wr recv_wr = { .sg_list = recv_sges, .num_sge = NUM_RECV_SGES };
	struct ibv_recv_wr *bad_recv_wr;

	/* The send waits for a receive, and meanwhile its source is overwritten. */
	fill(message, LENGTH, 1);
	EQUAL(ibv_post_send(sender->qp, &send_wr, &bad_send_wr), 0);
	memset(message, 0, LENGTH);

	for (int i = 0; i < NUM_RECV_SGES; i++)
		recv_sges[i] = buffer_sge(receiver, i * RECV_SGE_SPACING, RECV_SGE_LENGTH);
	EQUAL(ibv_post_recv(receiver->qp, &recv_wr, &bad_recv_wr), 0);
	EQUAL(wait_for_wc(receiver).byte_len, LENGTH);

	for (int i = 0; i < LENGTH; i++) {
		int sge_index = i / RECV_SGE_LENGTH;

		message[i] = receiver->buffer[sge_index * RECV_SGE_SPACING + i % RECV_SGE_LENGTH];
	}
	CHECK(filled(message, LENGTH, 1));
	/* The byte after the first SGE, and the spare byte of the last, are untouched. */
	EQUAL(receiver->buffer[RECV_SGE_LENGTH], 0);
	EQUAL(receiver->buffer[2 * RECV_SGE_SPACING + RECV_SGE_LENGTH - 1], 0);
}

/* Between QPs that both allow it, a write with immediate data needs no posted receive. */
TEST(unsolicited_write)
{
	OPEN_PAIR(.unsolicited_write_recv = true);
	/* The length of 100, the seed of 3 and the immediate data of 7 are arbitrary. */
	fill(requester->buffer, 100, 3);
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 100,
			  .imm_data = 7, REMOTE_BUFFER(responder));

	start_poll(responder);
	CHECK(efadv_wc_is_unsolicited(efadv_cq_from_ibv_cq_ex(responder->cq_ex)));
	EQUAL(ntohl(ibv_wc_read_imm_data(responder->cq_ex)), 7);
	CHECK(filled(responder->buffer, 100, 3));
}

/*
 * A receive's WC names the sender by the number of the receiver's AH for it, in `slid`. If the
 * receiver has no such AH, the WC has the sender's GID instead.
 */
TEST(source_gid_and_ah_number)
{
	const uint16_t no_ah_number = 0xffff;
	struct endpoint *sender = OPEN_ENDPOINT();
	struct endpoint *receiver = OPEN_ENDPOINT(.no_ah = true);
	struct efadv_ah_attr ah_attr;
	struct ibv_ah *ah;
	union ibv_gid sgid;

	connect_endpoints(sender, receiver);
	post_recv(receiver, 0, 8);
	EXPECT_VENDOR_ERR(sender, EFA_OK, IBV_WR_SEND);
	start_poll(receiver);
	EQUAL(efadv_wc_read_sgid(efadv_cq_from_ibv_cq_ex(receiver->cq_ex), &sgid), 0);
	EQUAL(memcmp(&sgid, &sender->gid, sizeof(sgid)), 0);
	EQUAL(ibv_wc_read_slid(receiver->cq_ex), no_ah_number);
	ibv_end_poll(receiver->cq_ex);

	ah = MADE(create_ah(receiver->pd, sgid));
	EQUAL(efadv_query_ah(ah, &ah_attr, sizeof(ah_attr)), 0);
	post_recv(receiver, 0, 8);
	EXPECT_VENDOR_ERR(sender, EFA_OK, IBV_WR_SEND);
	EQUAL(wait_for_wc(receiver).slid, ah_attr.ahn);
}

/*
 * AHs with the same PD and destination share one object in the device, until the last is destroyed.
 */
TEST(ah_cache)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_ah *first_ah = ep->ah;
	struct ibv_pd *other_pd;

	ep->ah = MADE(create_ah(ep->pd, ep->gid));
	EQUAL(live("ah"), 1);
	EQUAL(ibv_destroy_ah(first_ah), 0);
	EXPECT_VENDOR_ERR(ep, EFA_OK, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));

	other_pd = MADE(ibv_alloc_pd(ep->context));
	MADE(create_ah(other_pd, ep->gid));
	EQUAL(live("ah"), 2);
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	EQUAL(live("ah"), 1);
}

/* UD drops and counts a message that finds no receive, and places one that does after the GRH. */
TEST(ud_leaves_headroom_and_drops)
{
	long long drops_before;

	OPEN_PAIR(.ud = true);
	drops_before = counter("rx_drops");
	/*
	 * The two messages have different lengths, which shows that only the one of 100 bytes
	 * arrives.
	 */
	fill(requester->buffer, 100, 4);
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_SEND, .length = 50);
	EQUAL(counter("rx_drops"), drops_before + 1);

	post_recv(responder, 0, PAGE);
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_SEND, .length = 100);
	EQUAL(wait_for_wc(responder).byte_len, GRH_SIZE + 100);
	CHECK(filled(responder->buffer + GRH_SIZE, 100, 4));
}
