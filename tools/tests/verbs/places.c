// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Programs for `ferry run --check` in which one mistake could hide another. The test suppresses the
 * functions and the processes whose names start with "known".
 */

/* As in a debug build, all posts go through one copy of each inline function of verbs.h. */
#pragma GCC optimize("O0", "no-omit-frame-pointer")

#include "endpoint.h"

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#define TEN_TIMES(act) act, act, act, act, act, act, act, act, act, act
#define HUNDRED_TIMES(act) TEN_TIMES((TEN_TIMES(act)))

static struct ibv_sge sge;
static struct ibv_send_wr send_wr, *bad_send;
static struct ibv_recv_wr receive_wr = { .sg_list = &sge, .num_sge = 1 }, *bad_receive;

/* These are macros so that each use is a place of its own. */
#define SEND() EQUAL(ibv_post_send(near->qp, &send_wr, &bad_send), 0)
#define LOSE_MESSAGE() (SEND(), (void)next_completion(near))
#define RECEIVE() EQUAL(ibv_post_recv(near->qp, &receive_wr, &bad_receive), 0)

/* No receive is posted, so a datagram is lost, and a reliable message stays outstanding. */
static void prepare_send(struct wishes wishes)
{
	open_pair(wishes);
	send_wr = classic_request(near, (struct request){ IBV_WR_SEND, .length = 8 }, &sge);
}

static void replace_buffer(struct endpoint *ep)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE;

	CHECK(mmap(ep->buffer, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED);
}

static void churn_regions(int count)
{
	while (count--)
		EQUAL(ibv_dereg_mr(MADE(ibv_reg_mr(near->pd, near->buffer, PAGE, ALL_ACCESS))), 0);
}

static void known_losses(int count)
{
	while (count--)
		LOSE_MESSAGE();
}

/* There are more posts after the one mistake than a journal's ring holds. */
TOOL(amid_known)
{
	prepare_send((struct wishes){ .ud = true });
	known_losses(20);
	LOSE_MESSAGE();
	known_losses(17000);
}

static void lose_in_process(void)
{
	prepare_send((struct wishes){ .ud = true });
	LOSE_MESSAGE();
}

TOOL(two_processes)
{
	prctl(PR_SET_NAME, "known");
	await(spawn(lose_in_process));
	prctl(PR_SET_NAME, "other");
	await(spawn(lose_in_process));
}

static void known_places(void)
{
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
}

TOOL(many_places)
{
	prepare_send((struct wishes){ .ud = true });
	known_places();
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
}

TOOL(many_stale_places)
{
	near = OPEN(.depth = 128);
	sge = (struct ibv_sge){ (uintptr_t)near->buffer, 8, near->mr->lkey };
	replace_buffer(near);
	HUNDRED_TIMES(RECEIVE());
}

static uint32_t known_registration(void)
{
	return MADE(ibv_reg_mr(near->pd, near->buffer, PAGE, ALL_ACCESS))->lkey;
}

TOOL(two_stale_regions)
{
	uint32_t keys[2];

	near = OPEN();
	keys[0] = known_registration();
	keys[1] = near->mr->lkey;
	replace_buffer(near);
	for (size_t i = 0; i < COUNT(keys); i++) {
		sge = (struct ibv_sge){ (uintptr_t)near->buffer, 8, keys[i] };
		RECEIVE();
	}
}

static void known_send(void)
{
	SEND();
}

TOOL(two_users)
{
	prepare_send((struct wishes){});
	known_send();
	SEND();
	EQUAL(ibv_dereg_mr(near->mr), 0);
}

/* There are more calls after the registration than a journal's ring holds. */
TOOL(old_region)
{
	OPEN_PAIR();
	churn_regions(2100);
	replace_buffer(far);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
}

TOOL(old_receive)
{
	OPEN_PAIR();
	post_receive(far, 0, PAGE);
	ibv_dereg_mr(far->mr);
	churn_regions(100);
	STATUS(near, IBV_WR_SEND, .length = 8);
}

/* The limit leaves no room for a journal, so only their QPs tell these two mistakes apart. */
TOOL(no_journal)
{
	EQUAL(setrlimit(RLIMIT_FSIZE, &(struct rlimit){ PAGE, PAGE }), 0);
	lose_in_process();
	lose_in_process();
}

/* These two make no mistake. They end, or are killed, with a request outstanding. */
TOOL(ends)
{
	prepare_send((struct wishes){ .on_demand = device_kind == ROCE });
	/* The kernel destroys the newest objects first, so this region and the AH before the QP. */
	sge.lkey = MADE(ibv_reg_mr(near->pd, near->buffer, PAGE,
				   near->wishes.on_demand ? IBV_ACCESS_ON_DEMAND : 0))
			   ->lkey;
	SEND();
	EQUAL(ibv_destroy_ah(far->ah), 0);
}

static int posted[2];

static void linger(void)
{
	prepare_send((struct wishes){});
	sge.lkey = MADE(ibv_reg_mr(near->pd, near->buffer, PAGE, 0))->lkey;
	SEND();
	EQUAL(write(posted[1], "", 1), 1);
	/* The round does not end while its output is open. */
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	pause();
}

TOOL(lingers)
{
	char byte;

	EQUAL(pipe(posted), 0);
	spawn(linger);
	close(posted[1]);
	EQUAL(read(posted[0], &byte, 1), 1);
}
