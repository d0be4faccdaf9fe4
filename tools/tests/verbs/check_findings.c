// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Programs for the checker (`ferry run --check`), which reports a program's RDMA mistakes as
 * findings. In each program but `ends` and `lingers`, which make no mistake, one mistake could hide
 * another: because findings are suppressed, merged or limited, or because the journal has
 * overflowed. The journal is a file in which the checker's preloaded library (tools/guest/preload)
 * records a process's last 16384 posts and last 4096 other verbs, with their call sites. An MR is
 * stale if the process has unmapped or replaced its pages.
 *
 * tools/tests/src/check/call_sites.rs runs each program as one round of `ferry run --repeat`. It
 * suppresses the findings of all functions and processes whose names start with "known", and counts
 * the findings that remain.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a program that runs in a guest as
 * `verbs NAME`. post_recv() takes an offset in the buffer, which is also the wr_id, and a length.
 */

/*
 * Without optimization, all posts go through one copy of each inline function of verbs.h, as in a
 * debug build. The checker must still tell their callers apart.
 */
#pragma GCC optimize("O0", "no-omit-frame-pointer")

#include "mappings.h"

#include <sys/prctl.h>
#include <sys/resource.h>

/* The one SGE of both WRs. */
static struct ibv_sge sge;
static struct ibv_send_wr send_wr;
static struct ibv_send_wr *bad_send_wr;
static struct ibv_recv_wr recv_wr = { .sg_list = &sge, .num_sge = 1 };
static struct ibv_recv_wr *bad_recv_wr;

/*
 * The checker tells mistakes apart by their call sites. These are macros so that each use of one is
 * a separate call site.
 */
#define POST_SEND() EQUAL(ibv_post_send(requester->qp, &send_wr, &bad_send_wr), 0)
#define POST_RECV() EQUAL(ibv_post_recv(requester->qp, &recv_wr, &bad_recv_wr), 0)
#define LOSE_MESSAGE() (POST_SEND(), (void)wait_for_wc(requester))

#define TEN_TIMES(call) call, call, call, call, call, call, call, call, call, call
#define HUNDRED_TIMES(call) TEN_TIMES((TEN_TIMES(call)))

/*
 * Opens a pair and prepares `send_wr`. The responder has no receive, so on UD the message is lost,
 * which is a mistake. On a reliable transport the WR stays outstanding.
 */
static void prepare_send(struct endpoint_options options)
{
	open_pair(options);
	send_wr = build_send_wr(requester, WR(IBV_WR_SEND, .length = 8), &sge);
}

/* Fills the journal with entries that are of no interest. */
static void register_and_deregister(int count)
{
	for (int i = 0; i < count; i++) {
		struct ibv_mr *mr =
			MADE(ibv_reg_mr(requester->pd, requester->buffer, PAGE, READ_WRITE_ACCESS));

		EQUAL(ibv_dereg_mr(mr), 0);
	}
}

/* Loses `count` messages. This function's name makes call_sites.rs suppress the findings. */
static void known_losses(int count)
{
	for (int i = 0; i < count; i++)
		LOSE_MESSAGE();
}

/* One mistake is found among suppressed ones, although more posts follow than the journal holds. */
TOOL(amid_known)
{
	prepare_send((struct endpoint_options){ .ud = true });
	/* 20 is arbitrary. 17000 exceeds the journal's 16384 posts. */
	known_losses(20);
	LOSE_MESSAGE();
	known_losses(17000);
}

static void open_pair_and_lose_message(void)
{
	prepare_send((struct endpoint_options){ .ud = true });
	LOSE_MESSAGE();
}

/*
 * A suppressed process does not hide the same mistake, at the same call site, in another process.
 */
TOOL(two_processes)
{
	prctl(PR_SET_NAME, "known");
	await(spawn(open_pair_and_lose_message));
	prctl(PR_SET_NAME, "other");
	await(spawn(open_pair_and_lose_message));
}

static void known_call_sites(void)
{
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
}

/* After 200 suppressed call sites, each of 300 others gets a finding of its own. */
TOOL(many_places)
{
	prepare_send((struct endpoint_options){ .ud = true });
	known_call_sites();
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
	HUNDRED_TIMES(LOSE_MESSAGE());
}

/* Each of 100 call sites that use the same stale MR gets a finding of its own. */
TOOL(many_stale_places)
{
	/* The receive queue must have room for all 100 receives. */
	requester = OPEN_ENDPOINT(.depth = 128);
	sge = buffer_sge(requester, 0, 8);
	replace_page(requester->buffer);
	HUNDRED_TIMES(POST_RECV());
}

static struct ibv_mr *known_registration(void)
{
	return MADE(ibv_reg_mr(requester->pd, requester->buffer, PAGE, READ_WRITE_ACCESS));
}

/*
 * One call site uses two stale MRs. The suppressed finding for the MR from known_registration()
 * must not hide the finding for the other MR.
 */
TOOL(two_stale_regions)
{
	struct ibv_mr *mrs[2];

	requester = OPEN_ENDPOINT();
	mrs[0] = known_registration();
	mrs[1] = requester->mr;
	replace_page(requester->buffer);
	sge = buffer_sge(requester, 0, 8);
	for (size_t i = 0; i < COUNT(mrs); i++) {
		sge.lkey = mrs[i]->lkey;
		POST_RECV();
	}
}

/* An MR is still checked after the device has refused to deregister it. */
TOOL(refused_deregistration)
{
	requester = OPEN_ENDPOINT();
	inject("admin-fail,op=dereg-mr");
	CHECK(ibv_dereg_mr(requester->mr) != 0);
	replace_page(requester->buffer);
	sge = buffer_sge(requester, 0, 8);
	POST_RECV();
}

static void known_send(void)
{
	POST_SEND();
}

/* An MR is deregistered while two sends use it. The suppressed send does not hide the other. */
TOOL(two_users)
{
	prepare_send((struct endpoint_options){});
	known_send();
	POST_SEND();
	EQUAL(ibv_dereg_mr(requester->mr), 0);
}

/* A stale MR is found although more verbs have followed its registration than the journal holds. */
TOOL(old_region)
{
	OPEN_PAIR();
	/* 2100 registrations and deregistrations are 4200 verbs, and the journal holds 4096. */
	register_and_deregister(2100);
	replace_page(responder->buffer);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
}

/* A receive whose MR was deregistered is found although many other MRs have come and gone since. */
TOOL(old_receive)
{
	OPEN_PAIR();
	post_recv(responder, 0, PAGE);
	/* The result is ignored: EFA refuses the call and the RoCE device does not. */
	ibv_dereg_mr(responder->mr);
	register_and_deregister(100);
	RUN_WR(requester, IBV_WR_SEND, .length = 8);
}

/*
 * The limit on file sizes leaves no room for a journal, so the checker knows no call sites. It must
 * still report the two lost messages separately, because their QPs differ.
 */
TOOL(no_journal)
{
	const struct rlimit limit = { .rlim_cur = PAGE, .rlim_max = PAGE };

	EQUAL(setrlimit(RLIMIT_FSIZE, &limit), 0);
	open_pair_and_lose_message();
	open_pair_and_lose_message();
}

/*
 * Posts a send that stays outstanding, from an MR that is newer than the QP. When the process ends,
 * ib_core destroys the newest objects first, and so deregisters the MR under the send.
 */
static void post_send_from_new_mr(int access)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr(requester->pd, requester->buffer, PAGE, access));

	sge.lkey = mr->lkey;
	POST_SEND();
}

/* It is no mistake to exit with a WR outstanding, or to destroy an AH that the WR does not use. */
TOOL(ends)
{
	bool on_demand = device_kind == ROCE;

	prepare_send((struct endpoint_options){ .on_demand = on_demand });
	post_send_from_new_mr(on_demand ? IBV_ACCESS_ON_DEMAND : 0);
	EQUAL(ibv_destroy_ah(responder->ah), 0);
}

/* The child writes a byte to this pipe when it has posted its send. */
static int posted_pipe[2];

/* Runs in the child of the tool "lingers". */
static void post_and_wait_to_be_killed(void)
{
	prepare_send((struct endpoint_options){});
	post_send_from_new_mr(0);
	EQUAL(write(posted_pipe[1], "", 1), 1);
	/* Ferry would not end the round while a process holds its output open. */
	close(STDOUT_FILENO);
	close(STDERR_FILENO);
	pause();
}

/* It is no mistake to leave a process with a WR outstanding, which Ferry kills after the round. */
TOOL(lingers)
{
	char byte;

	EQUAL(pipe(posted_pipe), 0);
	spawn(post_and_wait_to_be_killed);
	close(posted_pipe[1]);
	EQUAL(read(posted_pipe[0], &byte, 1), 1);
}
