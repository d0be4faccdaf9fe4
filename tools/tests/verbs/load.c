// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Traffic and churn, for faults to strike. */

#include "endpoint.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/wait.h>

static volatile sig_atomic_t stopping;

static void stop(int signal)
{
	stopping = signal;
}

/* Verified traffic that must not fail, until SIGTERM. */
TOOL(steady_traffic)
{
	uint32_t round = 0;

	signal(SIGTERM, stop);
	OPEN_PAIR(.channel = true);
	announce();
	while (!stopping)
		CHECK(exchange(near, far, round++));
	CHECK(round > 0);
}

static void hold_what_only_roce_has(void)
{
	struct endpoint *ep = OPEN(.ud = true, .srq = true, .on_demand = true);

	MADE(open_xrcd(ep->context, -1, O_CREAT));
	MADE(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1));
	EQUAL(ibv_attach_mcast(ep->qp, &(union ibv_gid){ .raw = { 0xff, 0x0e } }, 0), 0);
	post_receive(ep, PAGE, PAGE);
	SUCCEEDS(ep, IBV_WR_SEND, .length = 8);
}

/* Keeps the device busy with its memory even while it is stopped, until it is killed. */
TOOL(leave_work_behind)
{
	struct endpoint *ep = OPEN(.channel = true, .size = 1 << 20);

	/* Each retry writes again, since there is never a receive for the immediate data. */
	for (int i = 0; i < 8; i++)
		POST(ep, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 1 << 20, REMOTE(ep));
	EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
	if (device_kind == ROCE)
		hold_what_only_roce_has();
	announce();
	pause();
}

/* Traffic until the device goes. Then there must be an event, and errors. */
TOOL(traffic_until_fatal)
{
	OPEN_PAIR(.channel = true);
	CHECK(exchange(near, far, 0));
	announce();
	for (uint32_t round = 1; exchange(near, far, round); round++)
		;
	EXPECT_EVENT(near, NULL, IBV_EVENT_DEVICE_FATAL);
	CHECK(!ibv_alloc_pd(near->context) && (errno == EIO || errno == ENODEV));
	/* The file stays open until the script has seen that the unbind did not wait for it. */
	signal(SIGTERM, stop);
	announce();
	while (!stopping)
		usleep(10000);
}

/* Forks with mappings in place, and kills children that are making and using objects. */
TOOL(fork_and_kill)
{
	OPEN();
	announce();
	for (unsigned int seed = 1;; seed++) {
		pid_t child = fork();

		if (!child) {
			struct endpoint *ep = try_endpoint((struct wishes){
				.channel = true, .on_demand = device_kind == ROCE && seed % 2 });

			while (ep && !post(ep, (struct request){ IBV_WR_RDMA_WRITE, .length = PAGE,
								 REMOTE(ep) }))
				poll_for(ep, &(struct ibv_wc){}, 0.01);
			_exit(0);
		}
		usleep(seed * 7919 % 200000);
		kill(child, SIGKILL);
		waitpid(child, NULL, 0);
	}
}

static void destroy_busy_queues(int thread)
{
	int vector = thread % 2;
	struct endpoint *ep = OPEN(.channel = true, .vector = vector);

	for (int round = 0; round < rounds(25, 250); round++) {
		ep->cq = MADE(ibv_create_cq(ep->context, 128, NULL, ep->channel, vector));
		ep->qp = MADE(create_qp(ep));
		aim(ep, ep);
		EQUAL(start_qp(ep), 0);
		for (int i = 0; i < 32; i++) {
			EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
			POST(ep, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE(ep));
			/* On RC, one late request would hold back the others and their events. */
			if (device_kind == ROCE && i < 8)
				COMPLETES(ep, IBV_WC_SUCCESS);
		}
		EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
		EQUAL(ibv_destroy_qp(ep->qp) ?: ibv_destroy_cq(ep->cq), 0);
	}
}

TEST(destroy_during_interrupt_storm)
{
	long long events = counter("cq_events"), struck = counter("injected_faults");

	/* Some completions then come as the queues are being destroyed. */
	inject("delay,ms=3,percent=30");
	in_threads(4, destroy_busy_queues);
	inject("clear");
	CHECK(counter("cq_events") > events + 500 && counter("injected_faults") > struck);
}

TEST(counters_wrap)
{
	enum {
		BATCH = 7
	};

	/* EFA's doorbells have counts of 16 bits. */
	OPEN_PAIR(.depth = BATCH, .channel = true);
	for (int done = 0; done < rounds(1, 3) * 66000; done += BATCH) {
		uint32_t seen = 0;

		ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
		for (int i = 0; i < BATCH; i++) {
			uint32_t *number = (uint32_t *)near->buffer + i;

			*number = done + i;
			post_receive(far, 4 * i, 4);
			add_request(near,
				    (struct request){ IBV_WR_SEND, .address = (uintptr_t)number,
						      .length = 4 });
		}
		EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
		for (int i = 0; i < BATCH; i++) {
			COMPLETES(near, IBV_WC_SUCCESS);
			seen |= 1u << (*(uint32_t *)(far->buffer + next_completion(far).wr_id) -
				       done) % 32;
		}
		EQUAL(seen, (1 << BATCH) - 1);
	}
	CHECK(exchange(near, far, 1));
}

/*
 * Makes objects and uses them once, on a device that may be lying or dead. Exits with 0 if all
 * worked and with 3 if something was refused.
 */
TOOL(try_once)
{
	struct endpoint *ep =
		try_endpoint((struct wishes){ .channel = true, .xrc = device_kind == ROCE });
	struct ibv_wc wc;

	if (!ep ||
	    ibv_query_qp(ep->qp, &(struct ibv_qp_attr){}, IBV_QP_STATE,
			 &(struct ibv_qp_init_attr){}) ||
	    post(ep, (struct request){ IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep) }) ||
	    !poll_for(ep, &wc, 0.3) || wc.status)
		exit(3);
}

/*
 * Makes endpoints, moves verified data and starts over, until SIGTERM. Any verb may fail. Prints
 * how many exchanges worked.
 */
TOOL(churn)
{
	unsigned int seed = atoi(argument(0));
	long exchanges = 0;

	signal(SIGTERM, stop);
	announce();
	while (!stopping) {
		/* In a child, whose end releases whatever a failure leaves behind. */
		int status, count = 1 + rand_r(&seed) % 100;
		pid_t child = fork();

		if (!child) {
			struct wishes wishes = { .channel = count % 2,
						 .depth = 1 + count,
						 .size = (1 + count) * PAGE };
			struct endpoint *one = try_endpoint(wishes), *other = try_endpoint(wishes);
			int done = 0;

			if (one && other && !try_join(one, other))
				while (done < count && exchange(one, other, seed + done))
					done++;
			_exit(2 + done);
		}
		CHECK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child);
		CHECK(WIFEXITED(status) && WEXITSTATUS(status) >= 2);
		exchanges += WEXITSTATUS(status) - 2;
	}
	printf("%ld exchanges verified\n", exchanges);
	CHECK(exchanges > 0);
}
