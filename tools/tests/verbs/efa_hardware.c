// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests that the emulated EFA refuses what real EFA refuses, and takes the load that real EFA
 * takes. Neither a refusal nor the load may harm a program, under Ferry's driver or the kernel's C
 * driver. None of this has run on hardware; Documentation/reference/efa-device.rst tells what is
 * known of real EFA and what is assumed.
 *
 * Admin commands are the driver's requests to the device, such as to create or destroy an object.
 * They go through the admin queue.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated device's
 * objects of one kind. counter() reads a statistic of the emulated device. inject() makes the
 * device misbehave.
 */

#include "efa.h"

#include <signal.h>
#include <sys/wait.h>

#define PCI_DEVICE_DIR "/sys/class/infiniband/efa_0/device"

/*
 * Fills the send queues of `num_qps` QPs with WRs of one opcode, and checks that an admin command
 * is still answered in time. The callers' numbers of QPs are arbitrary.
 */
static void check_admin_command_under_load(int num_qps, enum ibv_wr_opcode opcode)
{
	/* The deepest send queue that the device has. */
	const int depth = 4096;
	/*
	 * The longest admin timeout that a device can ask for in its CAPS register. By default the
	 * emulated device asks for none, and the drivers wait for 30 s or more.
	 */
	const double admin_timeout_seconds = 1.5;
	struct endpoint *target = OPEN_ENDPOINT();
	struct endpoint *senders[num_qps];
	double start;

	for (int i = 0; i < num_qps; i++) {
		senders[i] = OPEN_ENDPOINT(.depth = depth, .cqe = depth);
		set_destination(senders[i], target);
	}
	for (int i = 0; i < num_qps; i++)
		for (int posted = 0; posted < depth; posted++)
			POST_WR(senders[i], opcode, .length = 8, REMOTE_BUFFER(target));

	start = seconds();
	MADE(ibv_reg_mr(target->pd, target->buffer, PAGE, READ_WRITE_ACCESS));
	CHECK(seconds() - start < admin_timeout_seconds);
	expect_working_device();
}

/* A backlog of RDMA writes does not starve the admin queue. */
TEST(backlog)
{
	check_admin_command_under_load(32, IBV_WR_RDMA_WRITE);
}

/* Sends that find no receive, and so are retried for ever, do not starve the admin queue. */
TEST(rnr_storm)
{
	check_admin_command_under_load(8, IBV_WR_SEND);
}

/* EFA refuses to deregister an MR that a posted receive uses, and the MR goes on working. */
TEST(busy_region)
{
	OPEN_PAIR();
	post_recv(responder, 0, 64);
	EQUAL(ibv_dereg_mr(responder->mr), EINVAL);

	fill(requester->buffer, 8, 1);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	EXPECT_WC(responder, IBV_WC_SUCCESS);
	CHECK(filled(responder->buffer, 8, 1));

	/* Destroying the QP removes the receive, and then the MR can be deregistered. */
	post_recv(responder, 0, 64);
	close_pair();
}

/*
 * ib_core destroys a dead process's objects from the newest to the oldest. This function's MR is
 * newer than its QP, so ib_core first tries to deregister the MR while a receive still uses it.
 */
static void die_with_mr_in_use(void)
{
	struct endpoint *ep = OPEN_ENDPOINT();

	ep->mr = MADE(ibv_reg_mr(ep->pd, ep->buffer, PAGE, READ_WRITE_ACCESS));
	post_recv(ep, 0, 64);
	raise(SIGKILL);
}

/* An MR that the device first refuses to deregister at a process's exit is freed all the same. */
TEST(exit_with_a_busy_region)
{
	long long failures_before = counter("admin_failures");
	long long mrs_before;
	pid_t child;

	OPEN_PAIR();
	mrs_before = live("mr");
	child = spawn(die_with_mr_in_use);
	EQUAL(waitpid(child, NULL, 0), child);

	EQUAL(live("mr"), mrs_before);
	/* A failed admin command shows that the device did refuse the first deregistration. */
	CHECK(counter("admin_failures") > failures_before);
	CHECK(transfer_and_verify(requester, responder, 1));
	EXPECT_NO_EVENT(requester);
}

/* An MR and a QP that the device has refused to destroy still work, and can be destroyed later. */
TEST(refused_destroy)
{
	OPEN_PAIR();
	inject("admin-fail,op=dereg-mr");
	EQUAL(ibv_dereg_mr(responder->mr), EINVAL);
	inject("admin-fail,op=destroy-qp");
	EQUAL(ibv_destroy_qp(responder->qp), EINVAL);
	CHECK(transfer_and_verify(requester, responder, 1));
	close_pair();
}

/* EFA refuses an AH for a GID that no device has. */
TEST(address_of_no_device)
{
	const int missing_guest = 999;
	struct endpoint *ep = OPEN_ENDPOINT();

	EQUAL(ERRNO(create_ah(ep->pd, efa_gid_of_guest(ep, missing_guest))), EINVAL);
}

/* EFA checks the lkey of an RDMA write even if the SGE has no bytes. This lkey is another PD's. */
TEST(empty_write_needs_its_lkey)
{
	OPEN_PAIR();
	EXPECT_VENDOR_ERR(requester, EFA_ERR_BAD_LKEY, IBV_WR_RDMA_WRITE,
			  .lkey = responder->mr->lkey, REMOTE_BUFFER(responder));
}

/* A write with immediate data fails if only one of the two QPs allows unsolicited writes. */
TEST(err_18_unsolicited_at_one_end)
{
	requester = OPEN_ENDPOINT();
	responder = OPEN_ENDPOINT(.unsolicited_write_recv = true);
	connect_endpoints(requester, responder);
	EXPECT_VENDOR_ERR(requester, EFA_ERR_FEATURE_MISMATCH, IBV_WR_RDMA_WRITE_WITH_IMM,
			  .length = 8, REMOTE_BUFFER(responder));
}

/* The device is a PCI Express function with function-level reset, at 16 GT/s on 16 lanes. */
TEST(pci_express)
{
	shell("grep -q flr " PCI_DEVICE_DIR "/reset_method");
	EQUAL(shell("cut -d. -f1 " PCI_DEVICE_DIR "/current_link_speed"), 16);
	EQUAL(shell("cat " PCI_DEVICE_DIR "/max_link_width"), 16);
}
