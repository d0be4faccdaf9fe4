// SPDX-License-Identifier: GPL-2.0
/* Refused and late commands under our driver. The device's admin timeout must be 1.5 s. */

#include "endpoint.h"

#include <fcntl.h>
#include <sys/mman.h>

#define LATE "admin-delay,ms=2500,op="

TOOL(refused_destroys_leave_objects_whole)
{
	struct endpoint *ep = OPEN(.channel = true, .srq = device_kind == ROCE);

	inject("admin-fail,op=destroy-qp");
	EQUAL(ibv_destroy_qp(ep->qp), EINVAL);
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	inject("admin-fail,op=destroy-cq");
	EQUAL(ibv_destroy_cq(ep->cq), EINVAL);
	if (device_kind == EFA) {
		inject("admin-fail,op=destroy-ah");
		EQUAL(ibv_destroy_ah(ep->ah), EINVAL);
	} else {
		struct ibv_mw *window = MADE(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
		struct ibv_xrcd *domain = MADE(open_xrcd(ep->context, -1, O_CREAT));

		shell("ferry ctl fault admin-fail,op=destroy-srq admin-fail,op=dealloc-mw "
		      "admin-fail,op=dealloc-xrcd");
		EQUAL(ibv_destroy_srq(ep->srq), EINVAL);
		EQUAL(ibv_dealloc_mw(window), EINVAL);
		/* The core cannot take a refusal of this one, so it is parked. */
		EQUAL(ibv_close_xrcd(domain), 0);
		EQUAL(ibv_dealloc_mw(window), 0);
	}
	ep->qp = MADE(create_qp(ep));
	aim(ep, ep);
	EQUAL(start_qp(ep) ?: ibv_req_notify_cq(ep->cq, 0), 0);
	post_receive(ep, PAGE, 8);
	SUCCEEDS(ep, IBV_WR_SEND, .length = 8);
	CHECK(is_notified(ep, 30));
	close_endpoint(ep);
}

TOOL(late_create_is_undone)
{
	struct endpoint *ep = OPEN();
	long long regions = live("mr");

	inject(LATE "reg-mr");
	EQUAL(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, ep->wishes.size, ALL_ACCESS)), ETIME);
	EVENTUALLY(live("mr") == regions);
	EXPECT_EVENT(ep, NULL, NO_EVENT);
	close_endpoint(ep);
}

/* The device hands the CQ's number out again, while the process still has the old CQ. */
TOOL(late_destroy_spares_the_next_owner)
{
	struct endpoint *first = OPEN(.channel = true), *next;

	EQUAL(ibv_destroy_qp(first->qp), 0);
	inject(LATE "destroy-cq");
	EQUAL(ibv_destroy_cq(first->cq), ETIME);
	next = OPEN(.channel = true);
	EQUAL(ERRNO(create_qp(first)), ENOENT);
	EVENTUALLY(!ibv_destroy_cq(first->cq));
	EQUAL(ibv_req_notify_cq(next->cq, 0), 0);
	SUCCEEDS(next, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(next));
	CHECK(is_notified(next, 30));
	close_endpoint(next);
}

static int depth_of(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	EQUAL(ibv_query_srq(srq, &attr), 0);
	return attr.max_wr;
}

TOOL(late_resize_is_applied)
{
	struct endpoint *ep = OPEN(.srq = true);

	inject(LATE "modify-srq");
	EQUAL(ibv_modify_srq(ep->srq, &(struct ibv_srq_attr){ .max_wr = 256 }, IBV_SRQ_MAX_WR),
	      ETIME);
	EVENTUALLY(depth_of(ep->srq) == 256);
	close_endpoint(ep);
}

/* Takes faults that lose the admin queue. Traffic goes on for as long as a process is left. */
TOOL(admin_queue_is_lost)
{
	int error;

	OPEN_PAIR();
	inject(argument(0));
	while ((error = ERRNO(ibv_alloc_pd(near->context))) == ETIME)
		;
	EQUAL(error, ENODEV);
	EXPECT_EVENT(near, NULL, IBV_EVENT_DEVICE_FATAL);
	inject("clear");
	sleep(1);
	CHECK(exchange(near, far, 1));
	close_pair();
}

/* An unmap that the device refuses is a reason to fence it at once. */
TOOL(fence_takes_the_port_down)
{
	struct endpoint *ep = OPEN(.implicit = true);
	int events = 0;

	SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep));
	inject("admin-fail,op=unmap-pages");
	EQUAL(madvise(ep->buffer, PAGE, MADV_DONTNEED), 0);
	for (int i = 0; i < 2; i++)
		events |= 1 << event_within(ep->context, NULL, 30);
	EQUAL(events, 1 << IBV_EVENT_PORT_ERR | 1 << IBV_EVENT_DEVICE_FATAL);
}
