// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Objects that several processes use: those of XRC, and imported ones. */

#include "endpoint.h"

#include <fcntl.h>
#include <sys/mman.h>

#define DOMAIN_FILE "/tmp/xrc-domain"

/* What a child tells its parent. */
static volatile struct {
	uint32_t number;
	bool may_end;
} *note;

static void share_note(void)
{
	note = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
}

/* An endpoint whose SRQ is in the file's domain. */
static struct endpoint *open_in_domain(int flags)
{
	struct endpoint *ep = OPEN();

	ep->xrcd = MADE(open_xrcd(ep->context, open(DOMAIN_FILE, O_CREAT, 0600), flags));
	ep->srq = MADE(create_srq(ep));
	return ep;
}

static void make_target_and_end(void)
{
	struct endpoint *ep = open_in_domain(0);
	uint32_t srq;

	ep->target = MADE(create_target(ep));
	aim(ep, near);
	EQUAL(step_qp(ep, ep->target, IBV_QPS_INIT) ?: step_qp(ep, ep->target, IBV_QPS_RTR), 0);
	post_receive(ep, 0, PAGE);
	EQUAL(ibv_get_srq_num(ep->srq, &srq), 0);
	note[1].number = srq;
	note[0].number = ep->target->qp_num;
	EQUAL(COMPLETES(ep, IBV_WC_SUCCESS).byte_len, 100);
	CHECK(filled(ep->buffer, 100, 1));
	EVENTUALLY(note->may_end);
}

static struct ibv_qp *open_target(struct endpoint *ep, uint32_t number)
{
	struct ibv_qp_open_attr attr = {
		.comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
		.qp_num = number,
		.xrcd = ep->xrcd,
		.qp_type = IBV_QPT_XRC_RECV,
	};

	return ibv_open_qp(ep->context, &attr);
}

TEST(xrc_target_outlives_its_creator)
{
	long long qps;
	pid_t creator;

	share_note();
	near = OPEN(.xrc = true);
	far = open_in_domain(O_CREAT);
	qps = live("qp");
	creator = spawn(make_target_and_end);
	EVENTUALLY(note->number);
	CHECK(!open_target(near, note->number));
	far->target = MADE(open_target(far, note->number));

	/* One connection reaches the SRQs of both processes. */
	aim(near, far);
	EQUAL(restart_qp(near), 0);
	CHECK(exchange(near, far, 2));
	near->peer_srq = note[1].number;
	fill(near->buffer, 100, 1);
	SUCCEEDS(near, IBV_WR_SEND, .length = 100);

	note->may_end = true;
	await(creator);
	aim(near, far);
	CHECK(exchange(near, far, 3));
	EQUAL(state_of(far->target), IBV_QPS_RTR);
	EQUAL(live("qp"), qps + 1);
	EQUAL(ibv_destroy_qp(far->target), 0);
	EQUAL(live("qp"), qps);
}

TEST(xrc_domains_keep_apart)
{
	struct endpoint *owner = open_in_domain(O_CREAT);
	int file = open(DOMAIN_FILE, O_RDONLY);

	OPEN_PAIR(.xrc = true);
	EQUAL(ERRNO(open_xrcd(far->context, file, O_CREAT | O_EXCL)), EINVAL);
	post_receive(owner, 0, 8);
	EQUAL(ibv_get_srq_num(owner->srq, &near->peer_srq), 0);
	EQUAL(STATUS(near, IBV_WR_SEND), IBV_WC_REM_INV_REQ_ERR);
	CHECK(stays_quiet(owner));

	EQUAL(ibv_close_xrcd(owner->xrcd), EBUSY);
	close_endpoint(owner);
	EQUAL(ERRNO(open_xrcd(far->context, file, 0)), EAGAIN);
}

/* Reads the parent's region with a QP in the parent's PD. */
static void use_imported_objects(void)
{
	struct endpoint own = { .wishes = far->wishes, .attr = far->attr };
	struct ibv_mr *imported;

	own.context = MADE(ibv_import_device(dup(far->context->cmd_fd)));
	own.pd = MADE(ibv_import_pd(own.context, far->pd->handle));
	imported = MADE(ibv_import_mr(own.pd, far->mr->handle));
	CHECK(imported->rkey == far->mr->rkey && imported->length == far->mr->length);
	own.buffer = fresh_memory(PAGE);
	own.mr = MADE(ibv_reg_mr(own.pd, own.buffer, PAGE, ALL_ACCESS));
	own.cq = MADE(ibv_create_cq(own.context, 4, NULL, NULL, 0));
	own.qp = MADE(create_qp(&own));
	join(&own, &own);

	SUCCEEDS(&own, IBV_WR_RDMA_READ, .length = 100, REMOTE(far));
	CHECK(filled(own.buffer, 100, 1));
	fill(own.buffer, 100, 2);
	SUCCEEDS(&own, IBV_WR_RDMA_WRITE, .length = 100, REMOTE(far));
	EQUAL(ibv_destroy_qp(own.qp) ?: ibv_destroy_cq(own.cq) ?: ibv_dereg_mr(own.mr), 0);
	ibv_unimport_mr(imported);
	ibv_unimport_pd(own.pd);
}

TEST(imported_pd_and_mr)
{
	OPEN_PAIR();
	fill(far->buffer, 100, 1);
	await(spawn(use_imported_objects));
	CHECK(filled(far->buffer, 100, 2) && exchange(near, far, 3));
	close_pair();
}

TEST(parent_domain)
{
	struct ibv_parent_domain_init_attr init = {};

	OPEN_PAIR();
	init.pd = far->pd;
	/* What a later release asks for is unsupported, and not invalid. */
	init.comp_mask = 1 << 30;
	EQUAL(ERRNO(ibv_alloc_parent_domain(far->context, &init)), EOPNOTSUPP);
	init.comp_mask = 0;
	init.td = MADE(ibv_alloc_td(far->context, &(struct ibv_td_init_attr){}));
	far->pd = MADE(ibv_alloc_parent_domain(far->context, &init));
	EQUAL(ibv_destroy_qp(far->qp), 0);
	far->qp = MADE(create_qp(far));
	/* The region is still the inner PD's. */
	join(near, far);
	CHECK(exchange(near, far, 1) && exchange(far, near, 2));
	EQUAL(ibv_destroy_qp(far->qp) ?: ibv_dealloc_pd(far->pd) ?: ibv_dealloc_td(init.td), 0);
}
