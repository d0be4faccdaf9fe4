// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that measure how a program is affected by trouble that it has not caused: a failed admin
 * command of another process, or a stall of the host process that emulates the device.
 *
 * Admin commands are the driver's requests to the device, such as to create or destroy an object.
 * The C driver is the kernel's own efa driver, which Ferry's driver can replace.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/src/isolation.rs or tools/tests/guest/isolation.sh starts in a guest. announce()
 * prints "ready", for which the tool's caller waits. The last argument of transfer_and_verify() is
 * an arbitrary seed for the data. counter() reads a statistic of the emulated device. inject()
 * makes the device misbehave.
 */

#include "endpoint.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

enum {
	/*
	 * How long to wait for verbs that meet a fault, or for a WR on a stalled device. It exceeds
	 * the time for which either driver by default waits for an admin command.
	 */
	SLOW_COMMAND_SECONDS = 60,
	/*
	 * The pause of 1.5 s after the fault, which leaves time for a late answer from the device,
	 * and for any recovery that the driver starts.
	 */
	SETTLE_US = 1500000,
	/* How long outlast_stall waits for input before each round. */
	ROUND_PAUSE_MS = 10,
};

/* The child closes its end of this pipe when it has run all its verbs. */
static int done_pipe[2];

/* Reading a hardware counter in sysfs makes the driver issue an admin command. */
static void read_hw_counter(void)
{
	int fd = open("/sys/class/infiniband/efa_0/ports/1/hw_counters/tx_bytes", O_RDONLY);
	char text[32];

	if (read(fd, text, sizeof(text)) < 0)
		perror("reading a counter");
}

/* Unlike close_endpoint(), this stops at the first verb that fails, and does not fail the test. */
static void try_close_endpoint(struct endpoint *ep)
{
	if (ibv_destroy_qp(ep->qp))
		return;
	if (ibv_destroy_cq(ep->cq))
		return;
	if (ibv_destroy_ah(ep->ah))
		return;
	if (ibv_dereg_mr(ep->mr))
		return;
	if (ibv_dealloc_pd(ep->pd))
		return;
	ibv_destroy_comp_channel(ep->channel);
	ibv_close_device(ep->context);
}

/* Causes each admin command that a program can cause, so that one of them meets the fault. */
static void cause_each_admin_command(void)
{
	struct endpoint *ep = TRY_OPEN_ENDPOINT(.comp_channel = true);
	struct ibv_qp_init_attr init_attr = {};
	struct ibv_qp_attr attr = {};

	if (ep) {
		read_hw_counter();
		ibv_query_qp(ep->qp, &attr, IBV_QP_STATE, &init_attr);
		try_close_endpoint(ep);
	}
	close(done_pipe[1]);
	/*
	 * Wait for the parent's SIGKILL, which comes after the parent has printed its result. Under
	 * the C driver, this process's exit may make ib_core warn, and a kernel warning would end
	 * `ferry run` before the result is printed.
	 */
	pause();
}

static bool can_alloc_and_dealloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = ibv_alloc_pd(context);

	if (!pd)
		return false;
	return ibv_dealloc_pd(pd) == 0;
}

/*
 * bystander FAULT
 *
 * Injects FAULT, a fault of one admin command, which a child process then meets, and prints whether
 * the parent's traffic and verbs still work.
 */
TOOL(bystander)
{
	const char *fault = argument(0);
	long long faults_before = counter("injected_faults");
	struct pollfd child_done = { .events = POLLIN };
	bool traffic_works;
	bool verbs_work;
	pid_t child;

	OPEN_PAIR();
	inject(fault);
	EQUAL(pipe(done_pipe), 0);
	child = spawn(cause_each_admin_command);
	close(done_pipe[1]);
	child_done.fd = done_pipe[0];
	EQUAL(poll(&child_done, 1, SLOW_COMMAND_SECONDS * 1000), 1);
	EQUAL(counter("injected_faults"), faults_before + 1);
	usleep(SETTLE_US);

	traffic_works = transfer_and_verify(requester, responder, 1);
	verbs_work = can_alloc_and_dealloc_pd(requester->context);
	printf("%s traffic=%d verbs=%d\n", fault, traffic_works, verbs_work);
	fflush(stdout);

	kill(child, SIGKILL);
	waitpid(child, NULL, 0);
}

/*
 * Runs rounds of traffic and admin commands, none of which may fail, until standard input becomes
 * readable. Meanwhile tools/tests/src/isolation.rs stalls the device. Prints how many seconds the
 * longest round took.
 *
 * A round's time includes the pause before it, because the whole guest can stop during that pause
 * if its kernel accesses the stalled device.
 */
TOOL(outlast_stall)
{
	struct pollfd input = { .fd = STDIN_FILENO, .events = POLLIN };
	struct endpoint *ep = OPEN_ENDPOINT();
	double round_start = seconds();
	double longest_round = 0;

	announce();
	while (poll(&input, 1, ROUND_PAUSE_MS) == 0) {
		struct ibv_pd *pd;
		struct ibv_wc wc;
		double round_end;

		POST_WR(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));
		pd = MADE(ibv_alloc_pd(ep->context));
		EQUAL(ibv_dealloc_pd(pd), 0);
		CHECK(poll_cq_within(ep, &wc, SLOW_COMMAND_SECONDS));
		EQUAL(wc.status, IBV_WC_SUCCESS);

		round_end = seconds();
		if (round_end - round_start > longest_round)
			longest_round = round_end - round_start;
		round_start = round_end;
	}
	EXPECT_NO_EVENT(ep);
	expect_working_device();
	printf("%.0f\n", longest_round);
}
