// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of objects that are shared on the RoCE device: by XRC, by importing, or by a parent domain.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated device's
 * objects of one kind.
 */

#include "mappings.h"

#include <fcntl.h>

/* Processes that open an XRCD by the same file get the same XRCD. */
#define XRCD_FILE "/tmp/xrc-domain"

enum {
	LENGTH = 100
};

/*
 * Opens an RC endpoint, and adds the XRCD of XRCD_FILE and an SRQ in that XRCD. `oflags` is
 * O_CREAT, or 0 if the XRCD must exist already.
 */
static struct endpoint *open_endpoint_in_shared_xrcd(int oflags)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	int fd = open(XRCD_FILE, O_CREAT, 0600);

	ep->xrcd = MADE(open_xrcd(ep->context, fd, oflags));
	ep->srq = MADE(create_srq(ep));
	return ep;
}

/*
 * The memory that the test xrc_target_outlives_its_creator shares with the child that creates the
 * QP.
 */
static volatile struct {
	uint32_t srq_num;
	/* The child sets qp_num last, when it is ready to receive. */
	uint32_t qp_num;
	/* The parent sets may_exit when it has sent its message. */
	bool may_exit;
} *creator;

/* Creates an XRC receive QP for the parent's requester, and receives one message through it. */
static void create_xrc_recv_qp_and_receive(void)
{
	struct endpoint *ep = open_endpoint_in_shared_xrcd(0);
	uint32_t srq_num;
	struct ibv_wc wc;

	ep->xrc_recv_qp = MADE(create_xrc_recv_qp(ep));
	set_destination(ep, requester);
	EQUAL(move_qp(ep, ep->xrc_recv_qp, IBV_QPS_INIT), 0);
	EQUAL(move_qp(ep, ep->xrc_recv_qp, IBV_QPS_RTR), 0);
	post_recv(ep, 0, PAGE);
	EQUAL(ibv_get_srq_num(ep->srq, &srq_num), 0);
	creator->srq_num = srq_num;
	creator->qp_num = ep->xrc_recv_qp->qp_num;

	wc = EXPECT_WC(ep, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, LENGTH);
	CHECK(filled(ep->buffer, LENGTH, 1));
	EVENTUALLY(creator->may_exit);
}

static struct ibv_qp *open_xrc_recv_qp(struct endpoint *ep, uint32_t qp_num)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = qp_num,
		.xrcd = ep->xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};

	return ibv_open_qp(ep->context, &attr);
}

/* An XRC receive QP belongs to its XRCD, and lives for as long as any process has it open. */
TEST(xrc_target_outlives_its_creator)
{
	long long qps_before;
	pid_t creator_pid;

	creator = map_shared_page();
	requester = OPEN_ENDPOINT(.xrc = true);
	responder = open_endpoint_in_shared_xrcd(O_CREAT);
	qps_before = live("qp");
	creator_pid = spawn(create_xrc_recv_qp_and_receive);
	EVENTUALLY(creator->qp_num != 0);

	/* The requester is in another XRCD, so only the responder can open the QP. */
	CHECK(open_xrc_recv_qp(requester, creator->qp_num) == NULL);
	responder->xrc_recv_qp = MADE(open_xrc_recv_qp(responder, creator->qp_num));

	/* The one connection reaches the SRQs of both processes. */
	set_destination(requester, responder);
	EQUAL(reset_and_move_to_rts(requester), 0);
	CHECK(transfer_and_verify(requester, responder, 2));
	requester->remote_srqn = creator->srq_num;
	fill(requester->buffer, LENGTH, 1);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = LENGTH);

	/* The QP must still work after its creator has exited. */
	creator->may_exit = true;
	await(creator_pid);
	set_destination(requester, responder);
	CHECK(transfer_and_verify(requester, responder, 3));
	EQUAL(query_qp_state(responder->xrc_recv_qp), IBV_QPS_RTR);
	EQUAL(live("qp"), qps_before + 1);
	EQUAL(ibv_destroy_qp(responder->xrc_recv_qp), 0);
	EQUAL(live("qp"), qps_before);
}

/*
 * A send cannot reach an SRQ of another XRCD than its receive QP's. An XRCD ends with its last
 * user.
 */
TEST(xrc_domains_keep_apart)
{
	struct endpoint *other = open_endpoint_in_shared_xrcd(O_CREAT);
	int fd = open(XRCD_FILE, O_RDONLY);

	OPEN_PAIR(.xrc = true);
	EQUAL(ERRNO(open_xrcd(responder->context, fd, O_CREAT | O_EXCL)), EINVAL);

	post_recv(other, 0, 8);
	EQUAL(ibv_get_srq_num(other->srq, &requester->remote_srqn), 0);
	EXPECT_WR_STATUS(requester, IBV_WC_REM_INV_REQ_ERR, IBV_WR_SEND);
	CHECK(cq_stays_empty(other));

	/*
	 * The XRCD cannot be closed while it has an SRQ, nor opened without O_CREAT once it is
	 * gone.
	 */
	EQUAL(ibv_close_xrcd(other->xrcd), EBUSY);
	close_endpoint(other);
	EQUAL(ERRNO(open_xrcd(responder->context, fd, 0)), EAGAIN);
}

/* Runs in a child: imports the responder's PD and MR, and reads and writes the MR by a new QP. */
static void use_imported_objects(void)
{
	struct endpoint ep = { .options = responder->options, .attr = responder->attr };
	int cmd_fd = dup(responder->context->cmd_fd);
	struct ibv_mr *imported_mr;

	ep.context = MADE(ibv_import_device(cmd_fd));
	ep.pd = MADE(ibv_import_pd(ep.context, responder->pd->handle));
	imported_mr = MADE(ibv_import_mr(ep.pd, responder->mr->handle));
	EQUAL(imported_mr->rkey, responder->mr->rkey);
	EQUAL(imported_mr->length, responder->mr->length);

	ep.buffer = fresh_memory(PAGE);
	ep.mr = MADE(ibv_reg_mr(ep.pd, ep.buffer, PAGE, READ_WRITE_ACCESS));
	ep.cq = MADE(ibv_create_cq(ep.context, 4, NULL, NULL, 0));
	ep.qp = MADE(create_qp(&ep));
	connect_endpoints(&ep, &ep);

	EXPECT_WR_SUCCESS(&ep, IBV_WR_RDMA_READ, .length = LENGTH, REMOTE_BUFFER(responder));
	CHECK(filled(ep.buffer, LENGTH, 1));
	fill(ep.buffer, LENGTH, 2);
	EXPECT_WR_SUCCESS(&ep, IBV_WR_RDMA_WRITE, .length = LENGTH, REMOTE_BUFFER(responder));

	EQUAL(ibv_destroy_qp(ep.qp), 0);
	EQUAL(ibv_destroy_cq(ep.cq), 0);
	EQUAL(ibv_dereg_mr(ep.mr), 0);
	ibv_unimport_mr(imported_mr);
	ibv_unimport_pd(ep.pd);
}

/* Another process can use an imported PD and MR, which still work for their owner afterwards. */
TEST(imported_pd_and_mr)
{
	OPEN_PAIR();
	fill(responder->buffer, LENGTH, 1);
	await(spawn(use_imported_objects));
	CHECK(filled(responder->buffer, LENGTH, 2));
	CHECK(transfer_and_verify(requester, responder, 3));
	close_pair();
}

/*
 * A QP in a parent domain, with a thread domain, can use the MRs of the PD that the domain wraps.
 */
TEST(parent_domain)
{
	const uint32_t unknown_comp_mask = 1 << 30;
	struct ibv_parent_domain_init_attr init_attr = {};
	struct ibv_td_init_attr td_init_attr = {};

	OPEN_PAIR();
	init_attr.pd = responder->pd;
	/*
	 * A later libibverbs may define further bits of comp_mask, so an unknown bit gives
	 * EOPNOTSUPP and not EINVAL.
	 */
	init_attr.comp_mask = unknown_comp_mask;
	EQUAL(ERRNO(ibv_alloc_parent_domain(responder->context, &init_attr)), EOPNOTSUPP);

	init_attr.comp_mask = 0;
	init_attr.td = MADE(ibv_alloc_td(responder->context, &td_init_attr));
	responder->pd = MADE(ibv_alloc_parent_domain(responder->context, &init_attr));
	EQUAL(ibv_destroy_qp(responder->qp), 0);
	responder->qp = MADE(create_qp(responder));
	connect_endpoints(requester, responder);
	CHECK(transfer_and_verify(requester, responder, 1));
	CHECK(transfer_and_verify(responder, requester, 2));

	EQUAL(ibv_destroy_qp(responder->qp), 0);
	EQUAL(ibv_dealloc_pd(responder->pd), 0);
	EQUAL(ibv_dealloc_td(init_attr.td), 0);
}
