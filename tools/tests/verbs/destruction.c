// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Refused and late commands under our driver. The device's admin timeout must be 1.5 s. */

#include "endpoint.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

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

/* Takes faults that lose the admin queue. Traffic goes on for as long as a QP is active. */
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
	EQUAL(ibv_dereg_mr(far->mr), ENODEV);
	CHECK(exchange(near, far, 1));
	EQUAL(ibv_destroy_qp(near->qp), ENODEV);
	/* That leaves one QP active. The device is reset for its destroy, which so succeeds. */
	EQUAL(ibv_destroy_qp(far->qp), 0);
	EQUAL(ibv_dereg_mr(far->mr), 0);
}

/* Keeps the device open, with QPs in each state that moves no data, until it is killed. */
TOOL(stay_idle)
{
	struct endpoint *ep = OPEN();

	EQUAL(set_state(ep->qp, IBV_QPS_ERR), 0);
	MADE(create_qp(ep));
	EQUAL(step_qp(ep, MADE(create_qp(ep)), IBV_QPS_INIT), 0);
	announce();
	pause();
}

/* Loses the admin queue, and ends with an active QP and pinned pages. */
TOOL(end_without_admin_queue)
{
	struct endpoint *ep = OPEN();

	inject("admin-corrupt,op=alloc-pd");
	EQUAL(ERRNO(ibv_alloc_pd(ep->context)), ETIME);
}

static uint8_t *missing_page;
static int page_faults;

static void register_or_announce(int thread)
{
	struct uffd_msg fault;

	if (thread == 0) {
		ibv_reg_mr(near->pd, missing_page, PAGE, ALL_ACCESS);
		fail(__FILE__, __LINE__, "the registration has returned");
	}
	EQUAL(read(page_faults, &fault, sizeof(fault)), sizeof(fault));
	announce();
}

/* Stays in a verb, waiting for a page that never comes. The core cannot remove the device then. */
TOOL(stay_in_a_verb)
{
	struct uffdio_register missing = { .mode = UFFDIO_REGISTER_MODE_MISSING };

	near = OPEN();
	missing_page = fresh_memory(PAGE);
	missing.range = (struct uffdio_range){ (uintptr_t)missing_page, PAGE };
	page_faults = syscall(SYS_userfaultfd, 0);
	EQUAL(ioctl(page_faults, UFFDIO_API, &(struct uffdio_api){ .api = UFFD_API }), 0);
	EQUAL(ioctl(page_faults, UFFDIO_REGISTER, &missing), 0);
	in_threads(2, register_or_announce);
}

/* Takes a process that holds up the device's removal, and ends that process when it is done. */
TOOL(deregister_during_removal)
{
	struct endpoint *ep = OPEN();
	struct ibv_mr *mr = MADE(ibv_reg_mr(ep->pd, ep->buffer, PAGE, ALL_ACCESS));
	uint32_t rkey = mr->rkey;

	announce();
	EVENTUALLY(ibv_query_port(ep->context, 1, &(struct ibv_port_attr){}) == EIO);
	SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .length = 8, .remote = (uintptr_t)ep->buffer, .rkey = rkey);
	EQUAL(ibv_dereg_mr(mr), 0);
	POST(ep, IBV_WR_RDMA_WRITE, .length = 8, .remote = (uintptr_t)ep->buffer, .rkey = rkey);
	CHECK(next_completion(ep).status != IBV_WC_SUCCESS);
	EQUAL(kill(atoi(argument(0)), SIGKILL), 0);
}

/* The doorbell of the asynchronous event queue has a count of 32 bits. */
TOOL(more_events_than_16_bits_count)
{
	struct ibv_qp_attr drain = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	struct endpoint *ep = OPEN();

	for (int i = 0; i < (1 << 16) + 100; i++) {
		trying("event %d", i);
		EQUAL(ibv_modify_qp(ep->qp, &drain, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
		EXPECT_EVENT(ep, ep->qp, IBV_EVENT_SQ_DRAINED);
		EQUAL(set_state(ep->qp, IBV_QPS_RTS), 0);
	}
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
