// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Programs that keep the device busy with traffic, or with creating and destroying objects. Most
 * are tools that run while a script injects faults, kills processes or unbinds the driver.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which a script or
 * the test runner (tools/tests/src) starts in a guest. announce() tells its starter that the tool
 * is ready. post_recv() takes an offset in the buffer, which is also the wr_id, and a length. The
 * last argument of transfer_and_verify() is an arbitrary seed for the data. counter() reads a
 * statistic of the emulated device. inject() makes the device misbehave. rounds(N, M) is N, or M
 * under `make stress`.
 */

#include "endpoint.h"

#include <signal.h>
#include <sys/wait.h>

static volatile sig_atomic_t got_sigterm;

static void handle_sigterm(__attribute__((unused)) int signal_number)
{
	got_sigterm = true;
}

/* Runs verified traffic until SIGTERM. No WR may fail. */
TOOL(steady_traffic)
{
	uint32_t round = 0;

	signal(SIGTERM, handle_sigterm);
	OPEN_PAIR(.comp_channel = true);
	announce();
	while (!got_sigterm) {
		CHECK(transfer_and_verify(requester, responder, round));
		round++;
	}
	CHECK(round > 0);
}

/*
 * Creates an SRQ, an on-demand MR with pages, an XRCD, an MW and a multicast attachment, which the
 * driver has to destroy when the process is killed.
 */
static void create_roce_only_objects(void)
{
	struct endpoint *ep = OPEN_ENDPOINT(.ud = true, .srq = true, .on_demand = true);

	MADE(create_private_xrcd(ep->context));
	MADE(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
	EQUAL(ibv_attach_mcast(ep->qp, &ANY_MULTICAST_GID, 0), 0);
	post_recv(ep, PAGE, PAGE);
	EXPECT_WR_SUCCESS(ep, IBV_WR_SEND, .length = 8);
}

/*
 * Has the device write to this process's memory again and again, without further verbs, until the
 * process is killed.
 */
TOOL(leave_work_behind)
{
	const uint32_t length = 1 << 20;
	struct endpoint *ep = OPEN_ENDPOINT(.comp_channel = true, .buffer_size = length);

	/*
	 * There is never a receive for the immediate data, so each RNR retry writes the data again.
	 */
	for (int i = 0; i < 8; i++)
		POST_WR(ep, IBV_WR_RDMA_WRITE_WITH_IMM, .length = length, REMOTE_BUFFER(ep));
	EQUAL(ibv_req_notify_cq(ep->cq, ANY_COMPLETION), 0);
	if (device_kind == ROCE)
		create_roce_only_objects();
	announce();
	pause();
}

/*
 * Runs traffic until remove_under_load in tools/tests/guest/lib.sh removes the device or makes it
 * fail. The program must then get a fatal event, and its verbs must fail. Prints "ready" once
 * before the removal and once after it, and exits at SIGTERM.
 */
TOOL(traffic_until_fatal)
{
	uint32_t round = 1;
	int event;
	int error;

	OPEN_PAIR(.comp_channel = true);
	CHECK(transfer_and_verify(requester, responder, 0));
	announce();
	while (transfer_and_verify(requester, responder, round))
		round++;

	/* A reset also takes the RoCE device's port down, and the two events come in either order. */
	event = get_async_event(requester->context, NULL, TIMEOUT_SECONDS);
	if (device_kind == ROCE && event == IBV_EVENT_PORT_ERR)
		event = get_async_event(requester->context, NULL, TIMEOUT_SECONDS);
	EQUAL(event, IBV_EVENT_DEVICE_FATAL);
	error = ERRNO(ibv_alloc_pd(requester->context));
	CHECK(error == EIO || error == ENODEV);

	/*
	 * The device file stays open until SIGTERM, so the script can see that the removal did not
	 * wait for the file to be closed.
	 */
	signal(SIGTERM, handle_sigterm);
	announce();
	while (!got_sigterm)
		usleep(10000);
}

/* Opens an endpoint and posts RDMA writes for as long as that works. */
static void write_until_error(bool on_demand)
{
	struct endpoint *ep = TRY_OPEN_ENDPOINT(.comp_channel = true, .on_demand = on_demand);
	struct ibv_wc wc;

	if (!ep)
		return;
	while (post_wr(ep, WR(IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE_BUFFER(ep))) == 0)
		/* Polling only makes room in the send queue. The result does not matter. */
		poll_cq_within(ep, &wc, 0.01);
}

/*
 * Forks children for ever, and kills each at some point while it creates or uses objects. The
 * parent has an endpoint too, so that each fork copies mappings of the device.
 */
TOOL(fork_and_kill)
{
	const unsigned int max_lifetime_us = 200000;
	/* A prime step spreads the children's lifetimes over the whole range. */
	const unsigned int lifetime_step_us = 7919;

	OPEN_ENDPOINT();
	announce();
	for (unsigned int round = 1;; round++) {
		bool on_demand = device_kind == ROCE && round % 2 == 1;
		pid_t child = fork();

		CHECK(child >= 0);
		if (child == 0) {
			write_until_error(on_demand);
			_exit(0);
		}
		usleep(round * lifetime_step_us % max_lifetime_us);
		kill(child, SIGKILL);
		waitpid(child, NULL, 0);
	}
}

/* Again and again creates a QP and a CQ, and destroys them while their WRs still raise events. */
static void destroy_busy_queues(int thread)
{
	const int num_writes = 32;
	const int num_awaited_on_rc = 8;
	int comp_vector = thread % 2;
	struct endpoint *ep = OPEN_ENDPOINT(.comp_channel = true, .comp_vector = comp_vector);

	for (int round = 0; round < rounds(25, 250); round++) {
		ep->cq = MADE(ibv_create_cq(ep->context, 128, NULL, ep->channel, comp_vector));
		ep->qp = MADE(create_qp(ep));
		set_destination(ep, ep);
		EQUAL(move_to_rts(ep), 0);
		for (int i = 0; i < num_writes; i++) {
			EQUAL(ibv_req_notify_cq(ep->cq, ANY_COMPLETION), 0);
			POST_WR(ep, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE_BUFFER(ep));
			/*
			 * On RC, one WR that the test's fault delays would hold back all later ones
			 * and their events, so the first few WRs are awaited.
			 */
			if (device_kind == ROCE && i < num_awaited_on_rc)
				EXPECT_WC(ep, IBV_WC_SUCCESS);
		}
		EQUAL(ibv_req_notify_cq(ep->cq, ANY_COMPLETION), 0);
		EQUAL(ibv_destroy_qp(ep->qp), 0);
		EQUAL(ibv_destroy_cq(ep->cq), 0);
	}
}

/* Destroying a CQ is safe while interrupts for it are arriving. */
TEST(destroy_during_interrupt_storm)
{
	/* This many events show that there was a storm of interrupts. The number is arbitrary. */
	long long events_wanted = counter("cq_events") + 500;
	/* Each pass opens the device four times, and the fault tests allow 24 contexts. */
	const int max_passes = 4;
	long long faults_before = counter("injected_faults");

	/* With this delay, some completions come just as their queues are being destroyed. */
	inject("delay,ms=3,percent=30");
	/* On a busy host the device completes WRs in batches, and a pass raises fewer events. */
	for (int pass = 0; pass < max_passes && counter("cq_events") <= events_wanted; pass++)
		in_threads(4, destroy_busy_queues);
	inject("clear");
	CHECK(counter("cq_events") > events_wanted);
	CHECK(counter("injected_faults") > faults_before);
}

enum {
	/* The batch size is no power of two, so that batches straddle the ends of the queues. */
	BATCH_SIZE = 7
};

/* Sends BATCH_SIZE consecutive numbers, and checks that each arrives once, in whatever order. */
static void send_batch_of_numbers(uint32_t first_number)
{
	uint32_t *numbers = (uint32_t *)requester->buffer;
	bool has_arrived[BATCH_SIZE] = {};

	ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
	for (int i = 0; i < BATCH_SIZE; i++) {
		numbers[i] = first_number + i;
		post_recv(responder, i * sizeof(uint32_t), sizeof(uint32_t));
		add_wr(requester,
		       WR(IBV_WR_SEND, .addr = (uintptr_t)&numbers[i], .length = sizeof(uint32_t)));
	}
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

	for (int i = 0; i < BATCH_SIZE; i++) {
		struct ibv_wc recv_wc;
		uint32_t index;

		EXPECT_WC(requester, IBV_WC_SUCCESS);
		recv_wc = wait_for_wc(responder);
		index = *(uint32_t *)(responder->buffer + recv_wc.wr_id) - first_number;
		CHECK(index < BATCH_SIZE);
		CHECK(!has_arrived[index]);
		has_arrived[index] = true;
	}
}

/*
 * The queues go on working when their running counts of posted WQEs wrap. EFA's doorbells have
 * counts of only 16 bits, so the test posts more than 2^16 WRs to each queue.
 */
TEST(counters_wrap)
{
	const int more_than_16_bits = 66000;

	OPEN_PAIR(.depth = BATCH_SIZE, .comp_channel = true);
	for (int sent = 0; sent < rounds(1, 3) * more_than_16_bits; sent += BATCH_SIZE)
		send_batch_of_numbers(sent);
	CHECK(transfer_and_verify(requester, responder, 1));
}

static bool can_create_and_use_objects(void)
{
	struct endpoint *ep = TRY_OPEN_ENDPOINT(.comp_channel = true, .xrc = device_kind == ROCE);
	struct ibv_qp_init_attr init_attr = {};
	struct ibv_qp_attr attr = {};
	struct ibv_wc wc;

	if (!ep)
		return false;
	if (ibv_query_qp(ep->qp, &attr, IBV_QP_STATE, &init_attr) != 0)
		return false;
	if (post_wr(ep, WR(IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep))) != 0)
		return false;
	/* A dead device never completes the WR, so the wait is kept short: 0.3 s. */
	if (!poll_cq_within(ep, &wc, 0.3))
		return false;
	return wc.status == IBV_WC_SUCCESS;
}

/*
 * Creates objects and uses them once, on a device that may be dead or give corrupt answers. Exits
 * with 0 if everything worked, and with 3 if a verb failed, or the WR failed or was late.
 */
TOOL(try_once)
{
	if (!can_create_and_use_objects())
		exit(3);
}

/* Opens a pair and runs up to `count` transfers. Any verb may fail. Returns how many worked. */
static int try_transfers(int count, unsigned int seed)
{
	/* The queues' depth and the buffer's size also vary with `count`. */
	struct endpoint_options options = {
		.comp_channel = count % 2 == 1,
		.depth = 1 + count,
		.buffer_size = (1 + count) * PAGE,
	};
	struct endpoint *sender = try_open_endpoint(options);
	struct endpoint *peer = try_open_endpoint(options);

	if (!sender || !peer)
		return 0;
	if (try_connect_endpoints(sender, peer) != 0)
		return 0;
	for (int done = 0; done < count; done++)
		if (!transfer_and_verify(sender, peer, seed + done))
			return done;
	return count;
}

/* Runs try_transfers() in a child, whose exit releases whatever a failed verb leaves behind. */
static int try_transfers_in_child(int count, unsigned int seed)
{
	/* The child's exit status is its result plus this offset, since 1 means a failed check. */
	const int status_offset = 2;
	pid_t child = fork();
	int status;

	if (child == 0)
		_exit(status_offset + try_transfers(count, seed));
	EQUAL(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)), child);
	CHECK(WIFEXITED(status));
	CHECK(WEXITSTATUS(status) >= status_offset);
	return WEXITSTATUS(status) - status_offset;
}

/*
 * churn SEED
 *
 * Opens endpoints, moves verified data and starts over, until SIGTERM. Verbs may fail, but no data
 * may be wrong, and some transfers must work. Prints how many did.
 */
TOOL(churn)
{
	unsigned int seed = atoi(argument(0));
	long num_verified = 0;

	signal(SIGTERM, handle_sigterm);
	announce();
	while (!got_sigterm) {
		/* The limit keeps the number of transfers within what an exit status can carry. */
		int count = 1 + rand_r(&seed) % 100;

		num_verified += try_transfers_in_child(count, seed);
	}
	printf("%ld exchanges verified\n", num_verified);
	CHECK(num_verified > 0);
}
