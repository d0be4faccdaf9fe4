// SPDX-License-Identifier: GPL-2.0
/* Traffic and churn, for faults to strike. */

#include "endpoint.h"

#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>

static volatile sig_atomic_t stopping;

static void stop(int signal)
{
	stopping = signal;
}

static void open_pair(struct endpoint *pair[2], struct wishes wishes)
{
	pair[0] = open_endpoint(wishes);
	pair[1] = open_endpoint(wishes);
	join(pair[0], pair[1]);
}

/* Verified traffic that must not fail, until SIGTERM. */
TOOL(steady_traffic)
{
	struct endpoint *pair[2];
	uint32_t round = 0;

	signal(SIGTERM, stop);
	open_pair(pair, (struct wishes){ .channel = true });
	announce();
	while (!stopping)
		CHECK(exchange(pair[0], pair[1], round++));
	CHECK(round > 0);
}

/* Keeps the device busy with its memory even while it is stopped, until it is killed. */
TOOL(leave_work_behind)
{
	struct endpoint *ep = OPEN(.channel = true, .size = 1 << 20);

	/* Each retry writes again, since there is never a receive for the immediate data. */
	for (int i = 0; i < 8; i++)
		POST(ep, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 1 << 20, REMOTE(ep));
	EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
	announce();
	pause();
}

/* Traffic until the device goes. Then there must be an event, and errors. */
TOOL(traffic_until_fatal)
{
	struct endpoint *pair[2];

	open_pair(pair, (struct wishes){ .channel = true });
	CHECK(exchange(pair[0], pair[1], 0));
	announce();
	for (uint32_t round = 1; exchange(pair[0], pair[1], round); round++)
		;
	expect_fatal_event(pair[0]->context);
	CHECK(!ibv_alloc_pd(pair[0]->context) && (errno == EIO || errno == ENODEV));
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
			struct endpoint *ep = try_endpoint((struct wishes){ .channel = true });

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

static void *destroy_busy_queues(void *vector)
{
	struct endpoint *ep = OPEN(.channel = true, .vector = (intptr_t)vector);

	for (int round = 0; round < rounds(25, 600); round++) {
		ep->cq = MADE(ibv_create_cq(ep->context, 128, NULL, ep->channel, (intptr_t)vector));
		ep->qp = MADE(create_qp(ep));
		ep->peer_qpn = ep->qp->qp_num;
		EQUAL(start_qp(ep->qp, ep->wishes), 0);
		for (int i = 0; i < 32; i++) {
			EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
			POST(ep, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE(ep));
		}
		EQUAL(ibv_req_notify_cq(ep->cq, 0), 0);
		EQUAL(ibv_destroy_qp(ep->qp) ?: ibv_destroy_cq(ep->cq), 0);
	}
	return NULL;
}

TEST(destroy_during_interrupt_storm)
{
	long long events = counter("cq_events");
	pthread_t threads[4];

	/* Some completions then come as the queues are being destroyed. */
	inject("delay,ms=3,percent=30");
	for (intptr_t i = 0; i < 4; i++)
		EQUAL(pthread_create(&threads[i], NULL, destroy_busy_queues, (void *)(i % 2)), 0);
	for (int i = 0; i < 4; i++)
		pthread_join(threads[i], NULL);
	inject("clear");
	CHECK(counter("cq_events") > events + 500);
}

static void *scribble(void *list)
{
	struct mapping *maps = list;
	unsigned int seed = 1;

	for (unsigned int count = 1; !stopping; count++) {
		struct mapping *map = &maps[rand_r(&seed) % ENDPOINT_MAPPINGS];
		bool doorbell = map->length == PAGE;
		size_t word = rand_r(&seed) % (doorbell ? 16 : map->length / 4);

		/* A doorbell mostly gets counts that could be true, so that the rings are read. */
		if (map->writable)
			((volatile uint32_t *)map->start)[word] =
				rand_r(&seed) % (doorbell && word % 3 ? 300 : RAND_MAX);
		/* QEMU queues posted writes without bound. A read waits for them, as on PCIe. */
		if (doorbell && map->writable && count % 16 == 0)
			(void)*(volatile uint32_t *)map->start;
	}
	return NULL;
}

TOOL(scribble_on_own_rings)
{
	struct endpoint *ep = OPEN(.depth = 256);
	struct mapping maps[ENDPOINT_MAPPINGS];
	long long failed = counter("failed_wrs");
	double end = seconds() + rounds(4, 40);
	pthread_t thread;

	EQUAL(list_mappings(maps, COUNT(maps)), ENDPOINT_MAPPINGS);
	EQUAL(pthread_create(&thread, NULL, scribble, maps), 0);
	/* It does not poll: libefa trusts the ids that come back. */
	while (seconds() < end) {
		EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
		if (start_qp(ep->qp, ep->wishes))
			continue;
		for (int i = 0; i < 100; i++) {
			post_receive(ep, 0, PAGE);
			POST(ep, IBV_WR_SEND, .length = 64);
		}
	}
	stopping = true;
	pthread_join(thread, NULL);
	CHECK(counter("failed_wrs") > failed);
	close_endpoint(ep);
}

TEST(counters_wrap)
{
	enum {
		BATCH = 7
	};
	struct endpoint *pair[2];

	/* The doorbells' counts have 16 bits. */
	open_pair(pair, (struct wishes){ .depth = BATCH, .channel = true });
	for (int done = 0; done < rounds(1, 3) * 66000; done += BATCH) {
		uint32_t seen = 0;

		ibv_wr_start(ibv_qp_to_qp_ex(pair[0]->qp));
		for (int i = 0; i < BATCH; i++) {
			uint32_t *number = (uint32_t *)pair[0]->buffer + i;

			*number = done + i;
			post_receive(pair[1], 4 * i, 4);
			add_request(pair[0],
				    (struct request){ IBV_WR_SEND, .address = (uintptr_t)number,
						      .length = 4 });
		}
		EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(pair[0]->qp)), 0);
		for (int i = 0; i < BATCH; i++) {
			EQUAL(next_completion(pair[0]).vendor_err, 0);
			seen |= 1u << (*(uint32_t *)(pair[1]->buffer +
						     next_completion(pair[1]).wr_id) -
				       done) % 32;
		}
		EQUAL(seen, (1 << BATCH) - 1);
	}
	CHECK(exchange(pair[0], pair[1], 1));
}

/*
 * Makes objects and uses them once, on a device that may be lying or dead. Exits with 0 if all
 * worked and with 3 if something was refused.
 */
TOOL(try_once)
{
	struct endpoint *ep = try_endpoint((struct wishes){ .channel = true });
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

			if (one && other)
				for (join(one, other);
				     done < count && exchange(one, other, seed + done); done++)
					;
			_exit(2 + done);
		}
		CHECK(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child);
		CHECK(WIFEXITED(status) && WEXITSTATUS(status) >= 2);
		exchanges += WEXITSTATUS(status) - 2;
	}
	printf("%ld exchanges verified\n", exchanges);
	CHECK(exchanges > 0);
}
