// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What only libefa can ask for, each checked by its effect. */

#include "endpoint.h"

#include <arpa/inet.h>

TEST(device_queries)
{
	struct endpoint *ep = OPEN();
	struct ibv_device_attr_ex device;
	struct efadv_device_attr efa;
	struct ibv_port_attr port;
	__be16 pkey;

	EQUAL(ibv_query_device_ex(ep->context, NULL, &device), 0);
	EQUAL(device.orig_attr.vendor_id, 0x1d0f);
	EQUAL(device.orig_attr.max_qp, 256);
	EQUAL(ibv_get_device_guid(ep->context->device), ep->gid.global.interface_id);
	CHECK(!strcmp(ibv_get_device_name(ep->context->device), "efa_0"));
	CHECK(!strcmp(ibv_node_type_str(ep->context->device->node_type), "unspecified"));
	EQUAL(ibv_query_port(ep->context, 1, &port), 0);
	CHECK(!strcmp(ibv_port_state_str(port.state), "active"));
	EQUAL(port.max_msg_sz, 8928);
	EQUAL(ibv_query_pkey(ep->context, 1, 0, &pkey), 0);
	EQUAL(pkey, 0xffff);
	EQUAL(efadv_query_device(ep->context, &efa, sizeof(efa)), 0);
	EQUAL(efa.inline_buf_size, 32);
	EQUAL(efa.max_rdma_size, 1 << 30);
	/* Later releases of libefa know of more. */
	EQUAL(efa.device_caps & 0x1f,
	      EFADV_DEVICE_ATTR_CAPS_RDMA_READ | EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE |
		      EFADV_DEVICE_ATTR_CAPS_RNR_RETRY | EFADV_DEVICE_ATTR_CAPS_CQ_WITH_SGID |
		      EFADV_DEVICE_ATTR_CAPS_UNSOLICITED_WRITE_RECV);
}

TEST(query_qp)
{
	struct endpoint *ep = OPEN(.limit_rnr = true, .rnr_retry = 3);
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(ep->qp, &attr,
			   IBV_QP_STATE | IBV_QP_QKEY | IBV_QP_RNR_RETRY | IBV_QP_CAP, &init),
	      0);
	EQUAL(attr.qp_state, IBV_QPS_RTS);
	EQUAL(attr.qkey, QKEY);
	EQUAL(attr.rnr_retry, 3);
	EQUAL(attr.cap.max_send_wr, 64);
	EQUAL(init.cap.max_recv_sge, 3);
}

TEST(driver_qp)
{
	struct ibv_qp_init_attr init = { .cap = { 4, 4, 1, 1, 0 }, .qp_type = IBV_QPT_DRIVER };

	OPEN_PAIR();
	init.send_cq = init.recv_cq = far->cq;
	far->qp = MADE(efadv_create_driver_qp(far->pd, &init, EFADV_QP_DRIVER_TYPE_SRD));
	EQUAL(start_qp(far), 0);
	join(near, far);
	CHECK(exchange(near, far, 1));
}

TEST(query_mr)
{
	struct efadv_mr_attr attr;

	memset(&attr, 0xff, sizeof(attr));
	EQUAL(efadv_query_mr(OPEN()->mr, &attr, sizeof(attr)), 0);
	EQUAL(attr.ic_id_validity, 7);
	EQUAL(attr.recv_ic_id | attr.rdma_read_ic_id | attr.rdma_recv_ic_id, 0);
}

TEST(inline_and_scattered)
{
	struct endpoint *from = OPEN(), *to = OPEN();
	uint8_t message[32];
	struct ibv_sge gather[] = { { (uintptr_t)message, 20, 0 },
				    { (uintptr_t)message + 20, 12, 0 } };
	struct ibv_sge scatter[3];
	struct ibv_recv_wr recv = { .sg_list = scatter, .num_sge = 3 }, *bad_recv;
	struct ibv_send_wr *bad_send;
	struct ibv_send_wr send = {
		.sg_list = gather,
		.num_sge = 2,
		.opcode = IBV_WR_SEND,
		.send_flags = IBV_SEND_INLINE,
		.wr.ud = { from->ah, to->qp->qp_num, QKEY },
	};

	fill(message, sizeof(message), 1);
	EQUAL(ibv_post_send(from->qp, &send, &bad_send), 0);
	memset(message, 0, sizeof(message));
	for (int i = 0; i < 3; i++)
		scatter[i] = (struct ibv_sge){ (uintptr_t)to->buffer + 100 * i, 11, to->mr->lkey };
	EQUAL(ibv_post_recv(to->qp, &recv, &bad_recv), 0);
	EQUAL(next_completion(to).byte_len, 32);
	for (int i = 0; i < 32; i++)
		message[i] = to->buffer[i / 11 * 100 + i % 11];
	CHECK(filled(message, sizeof(message), 1) && !to->buffer[11] && !to->buffer[210]);
}

static struct efadv_cq *start_efa_poll(struct endpoint *ep)
{
	start_poll(ep);
	return efadv_cq_from_ibv_cq_ex(ep->cq_ex);
}

TEST(unsolicited_write)
{
	struct endpoint *from = OPEN(.unsolicited = true), *to = OPEN(.unsolicited = true);

	join(from, to);
	fill(from->buffer, 100, 3);
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 100, .immediate = 7, REMOTE(to)),
	      0);
	CHECK(efadv_wc_is_unsolicited(start_efa_poll(to)));
	CHECK(ntohl(ibv_wc_read_imm_data(to->cq_ex)) == 7 && filled(to->buffer, 100, 3));
}

TEST(source_gid_and_ah_number)
{
	struct endpoint *from = OPEN(), *to = OPEN(.no_ah = true);
	struct efadv_ah_attr ah;
	union ibv_gid gid;

	join(from, to);
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 0);
	EQUAL(efadv_wc_read_sgid(start_efa_poll(to), &gid), 0);
	CHECK(!memcmp(&gid, &from->gid, sizeof(gid)) && ibv_wc_read_slid(to->cq_ex) == 0xffff);
	ibv_end_poll(to->cq_ex);

	EQUAL(efadv_query_ah(MADE(create_ah(to->pd, gid)), &ah, sizeof(ah)), 0);
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 0);
	EQUAL(next_completion(to).slid, ah.ahn);
}

TEST(ah_cache)
{
	struct endpoint *ep = OPEN();
	struct ibv_ah *first = ep->ah;

	ep->ah = MADE(create_ah(ep->pd, ep->gid));
	EQUAL(live("ah"), 1);
	EQUAL(ibv_destroy_ah(first), 0);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep)), 0);
	MADE(create_ah(MADE(ibv_alloc_pd(ep->context)), ep->gid));
	EQUAL(live("ah"), 2);
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	EQUAL(live("ah"), 1);
}

TEST(ud_leaves_headroom_and_drops)
{
	struct endpoint *from = OPEN(.ud = true), *to = OPEN(.ud = true);
	long long drops = counter("rx_drops");

	join(from, to);
	fill(from->buffer, 100, 4);
	EQUAL(OUTCOME(from, IBV_WR_SEND, .length = 50), 0);
	EQUAL(counter("rx_drops"), drops + 1);
	post_receive(to, 0, PAGE);
	EQUAL(OUTCOME(from, IBV_WR_SEND, .length = 100), 0);
	EQUAL(next_completion(to).byte_len, UD_HEADROOM + 100);
	CHECK(filled(to->buffer + UD_HEADROOM, 100, 4));
}
