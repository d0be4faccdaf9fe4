// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that check how Ferry's driver treats objects when the device refuses an admin command,
 * answers it late, or stops answering. faults.sh, roce_faults.sh and reboot.sh in tools/tests/guest
 * run them.
 *
 * The tools need `ferry run --set admin-timeout-ms=1500`, an admin timeout of 1.5 s.
 *
 * Admin commands are the driver's requests to the device, such as to create or destroy an object.
 * They go through the admin queue, and the admin timeout is how long the driver waits for an
 * answer.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which one of the
 * scripts above starts in a guest. announce() prints "ready", for which the tool's caller waits.
 * post_recv() takes an offset in the buffer, which is also the wr_id, and a length. The last
 * argument of transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated
 * device's objects of one kind. inject() and `ferry ctl fault` make the device misbehave.
 */

#include "endpoint.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>

/*
 * The fault that has the device execute an admin command, but answer it only after 2.5 s, which is
 * beyond the admin timeout.
 */
#define LATE_COMMAND(command) "admin-delay,ms=2500,op=" command

/* Has the device refuse to destroy an SRQ, an MW and an XRCD, which EFA does not have. */
static void refuse_destroys_on_roce(struct endpoint *ep)
{
	struct ibv_mw *mw = MADE(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
	struct ibv_xrcd *xrcd = MADE(create_private_xrcd(ep->context));

	shell("ferry ctl fault admin-fail,op=destroy-srq admin-fail,op=dealloc-mw "
	      "admin-fail,op=dealloc-xrcd");
	EQUAL(ibv_destroy_srq(ep->srq), EINVAL);
	EQUAL(ibv_dealloc_mw(mw), EINVAL);
	/* ib_core cannot handle an XRCD that fails to be freed, so the driver reports success. */
	EQUAL(ibv_close_xrcd(xrcd), 0);
	EQUAL(ibv_dealloc_mw(mw), 0);
}

/* An object that the device has refused to destroy still works, and can be destroyed later. */
TOOL(refused_destroys_leave_objects_whole)
{
	struct endpoint *ep = OPEN_ENDPOINT(.comp_channel = true, .srq = device_kind == ROCE);

	inject("admin-fail,op=destroy-qp");
	EQUAL(ibv_destroy_qp(ep->qp), EINVAL);
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	inject("admin-fail,op=destroy-cq");
	EQUAL(ibv_destroy_cq(ep->cq), EINVAL);
	if (device_kind == EFA) {
		inject("admin-fail,op=destroy-ah");
		EQUAL(ibv_destroy_ah(ep->ah), EINVAL);
	} else {
		refuse_destroys_on_roce(ep);
	}

	/* A new QP uses the CQ, and the AH or SRQ, that were not destroyed. */
	ep->qp = MADE(create_qp(ep));
	set_destination(ep, ep);
	EQUAL(move_to_rts(ep), 0);
	EQUAL(ibv_req_notify_cq(ep->cq, ANY_COMPLETION), 0);
	post_recv(ep, PAGE, 8);
	EXPECT_WR_SUCCESS(ep, IBV_WR_SEND, .length = 8);
	CHECK(get_cq_event(ep, TIMEOUT_SECONDS));
	close_endpoint(ep);
}

/* If the device creates an object after the verb has timed out, the driver destroys the object. */
TOOL(late_create_is_undone)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	long long mrs_before = live("mr");

	inject(LATE_COMMAND("reg-mr"));
	EQUAL(ERRNO(ibv_reg_mr(ep->pd, ep->buffer, ep->options.buffer_size, READ_WRITE_ACCESS)),
	      ETIME);
	EVENTUALLY(live("mr") == mrs_before);
	EXPECT_NO_EVENT(ep);
	close_endpoint(ep);
}

/*
 * After a destroy has timed out, the device may give the CQ's number to a new CQ while the process
 * still holds the old one. Nothing that is done with the old CQ may then affect the new one.
 */
TOOL(late_destroy_spares_the_next_owner)
{
	struct endpoint *old_ep = OPEN_ENDPOINT(.comp_channel = true);
	struct endpoint *new_ep;

	EQUAL(ibv_destroy_qp(old_ep->qp), 0);
	inject(LATE_COMMAND("destroy-cq"));
	EQUAL(ibv_destroy_cq(old_ep->cq), ETIME);

	new_ep = OPEN_ENDPOINT(.comp_channel = true);
	EQUAL(ERRNO(create_qp(old_ep)), ENOENT);
	EVENTUALLY(ibv_destroy_cq(old_ep->cq) == 0);

	EQUAL(ibv_req_notify_cq(new_ep->cq, ANY_COMPLETION), 0);
	EXPECT_WR_SUCCESS(new_ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(new_ep));
	CHECK(get_cq_event(new_ep, TIMEOUT_SECONDS));
	close_endpoint(new_ep);
}

static uint32_t query_srq_max_wr(struct ibv_srq *srq)
{
	struct ibv_srq_attr attr;

	EQUAL(ibv_query_srq(srq, &attr), 0);
	return attr.max_wr;
}

/* If the device resizes an SRQ after the verb has timed out, the driver adopts the new size. */
TOOL(late_resize_is_applied)
{
	struct endpoint *ep = OPEN_ENDPOINT(.srq = true);
	/* Any size above the SRQ's present one will do. */
	struct ibv_srq_attr attr = { .max_wr = 256 };

	inject(LATE_COMMAND("modify-srq"));
	EQUAL(ibv_modify_srq(ep->srq, &attr, IBV_SRQ_MAX_WR), ETIME);
	EVENTUALLY(query_srq_max_wr(ep->srq) == 256);
	close_endpoint(ep);
}

/*
 * admin_queue_is_lost FAULT
 *
 * The fault must make the admin queue unusable. Verbs then fail, but the driver puts off the reset
 * of the device, so traffic goes on until the last active QP is destroyed.
 */
TOOL(admin_queue_is_lost)
{
	int error;

	OPEN_PAIR();
	inject(argument(0));
	/* Verbs time out until the driver gives up on the admin queue. */
	do {
		error = ERRNO(ibv_alloc_pd(requester->context));
	} while (error == ETIME);
	EQUAL(error, ENODEV);
	EXPECT_EVENT(requester, NULL, IBV_EVENT_DEVICE_FATAL);

	/* Remove any fault that is still armed, and give a premature reset 1 s to happen. */
	inject("clear");
	sleep(1);
	EQUAL(ibv_dereg_mr(responder->mr), ENODEV);
	CHECK(transfer_and_verify(requester, responder, 1));
	EQUAL(ibv_destroy_qp(requester->qp), ENODEV);

	/*
	 * The responder's QP is the last active one, so destroying it makes the driver reset the
	 * device. After the reset, destroying an object succeeds.
	 */
	EQUAL(ibv_destroy_qp(responder->qp), 0);
	EQUAL(ibv_dereg_mr(responder->mr), 0);
}

/*
 * Keeps the device open until killed, with QPs that move no data: in ERR, RESET and INIT. Such QPs
 * are not active, so they must not make the driver put off a reset of the device.
 */
TOOL(stay_idle)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_qp *qp_in_init;

	EQUAL(set_qp_state(ep->qp, IBV_QPS_ERR), 0);
	/* This QP stays in RESET. */
	MADE(create_qp(ep));
	qp_in_init = MADE(create_qp(ep));
	EQUAL(move_qp(ep, qp_in_init, IBV_QPS_INIT), 0);
	announce();
	pause();
}

/*
 * Makes the admin queue unusable, and then exits with an active QP and pinned pages. faults.sh
 * checks that the driver then resets the device and unpins the pages.
 */
TOOL(end_without_admin_queue)
{
	struct endpoint *ep = OPEN_ENDPOINT();

	/* The next command's completion gets a bad checksum. */
	inject("admin-corrupt,op=alloc-pd");
	EQUAL(ERRNO(ibv_alloc_pd(ep->context)), ETIME);
}

/* A page whose faults go to `userfault_fd`, where they are never resolved. */
static uint8_t *missing_page;
static int userfault_fd;

/*
 * Thread 0 blocks in ibv_reg_mr() on the missing page. Thread 1 waits for that page fault, and then
 * announces to reboot.sh that the verb is blocked.
 */
static void block_in_reg_mr_or_watch(int thread)
{
	struct uffd_msg page_fault;

	if (thread == 0) {
		ibv_reg_mr(requester->pd, missing_page, PAGE, READ_WRITE_ACCESS);
		fail(__FILE__, __LINE__, "the registration has returned");
	}
	EQUAL(read(userfault_fd, &page_fault, sizeof(page_fault)), sizeof(page_fault));
	announce();
}

/*
 * Blocks inside a verb until the process is killed. Meanwhile ib_core cannot finish removing the
 * device.
 */
TOOL(stay_in_a_verb)
{
	struct uffdio_register registration = { .mode = UFFDIO_REGISTER_MODE_MISSING };
	struct uffdio_api api = { .api = UFFD_API };

	requester = OPEN_ENDPOINT();
	missing_page = fresh_memory(PAGE);
	registration.range.start = (uintptr_t)missing_page;
	registration.range.len = PAGE;
	userfault_fd = syscall(SYS_userfaultfd, 0);
	EQUAL(ioctl(userfault_fd, UFFDIO_API, &api), 0);
	EQUAL(ioctl(userfault_fd, UFFDIO_REGISTER, &registration), 0);
	in_threads(2, block_in_reg_mr_or_watch);
}

/*
 * deregister_during_removal PID
 *
 * While the device's removal is held up, the device still moves data, so an ibv_dereg_mr() that
 * succeeds must really revoke the rkey. PID is the stay_in_a_verb process that holds the removal
 * up, which this tool kills at its end.
 */
TOOL(deregister_during_removal)
{
	pid_t blocking_process = atoi(argument(0));
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_mr *mr = MADE(ibv_reg_mr(ep->pd, ep->buffer, PAGE, READ_WRITE_ACCESS));
	uint64_t remote_addr = (uintptr_t)ep->buffer;
	uint32_t rkey = mr->rkey;
	struct ibv_port_attr port_attr;
	struct ibv_wc wc;

	announce();
	/* ib_core fails verbs with EIO once the removal has begun. */
	EVENTUALLY(ibv_query_port(ep->context, PORT_NUM, &port_attr) == EIO);
	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .length = 8, .remote_addr = remote_addr,
			  .rkey = rkey);

	EQUAL(ibv_dereg_mr(mr), 0);
	wc = RUN_WR(ep, IBV_WR_RDMA_WRITE, .length = 8, .remote_addr = remote_addr, .rkey = rkey);
	CHECK(wc.status != IBV_WC_SUCCESS);
	EQUAL(kill(blocking_process, SIGKILL), 0);
}

/*
 * The driver tells the device how many asynchronous events it has consumed. That count has 32 bits,
 * so events must go on past 2^16.
 */
TOOL(more_events_than_16_bits_count)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD, .en_sqd_async_notify = 1 };
	struct endpoint *ep = OPEN_ENDPOINT();

	for (int i = 0; i < (1 << 16) + 100; i++) {
		trying("event %d", i);
		EQUAL(ibv_modify_qp(ep->qp, &attr, IBV_QP_STATE | IBV_QP_EN_SQD_ASYNC_NOTIFY), 0);
		EXPECT_EVENT(ep, ep->qp, IBV_EVENT_SQ_DRAINED);
		EQUAL(set_qp_state(ep->qp, IBV_QPS_RTS), 0);
	}
}

/*
 * If the device refuses to unmap the pages of an on-demand MR, the driver must reset the device at
 * once. The program then gets two events, in either order.
 */
TOOL(reset_takes_the_port_down)
{
	struct endpoint *ep = OPEN_ENDPOINT(.implicit_odp = true);
	int event_bits = 0;

	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));
	inject("admin-fail,op=unmap-pages");
	EQUAL(madvise(ep->buffer, PAGE, MADV_DONTNEED), 0);

	for (int i = 0; i < 2; i++) {
		int event = get_async_event(ep->context, NULL, TIMEOUT_SECONDS);

		CHECK(event != NO_EVENT);
		event_bits |= 1 << event;
	}
	EQUAL(event_bits, (1 << IBV_EVENT_PORT_ERR) | (1 << IBV_EVENT_DEVICE_FATAL));
}
