// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What real EFA refuses, and load that it takes. Neither may harm a program, under either driver. */

#include "endpoint.h"

#include <signal.h>
#include <sys/wait.h>

/* Fills the send queues of so many QPs, and then has a command wait behind all their doorbells. */
static void command_behind(int count, enum ibv_wr_opcode opcode)
{
	enum {
		DEPTH = 4096
	};
	struct endpoint *target = OPEN(), *senders[count];
	double start;

	for (int i = 0; i < count; i++) {
		senders[i] = OPEN(.depth = DEPTH, .cqe = DEPTH);
		aim(senders[i], target);
	}
	for (int i = 0; i < count * DEPTH; i++)
		POST(senders[i / DEPTH], opcode, .length = 8, REMOTE(target));
	start = seconds();
	MADE(ibv_reg_mr(target->pd, target->buffer, PAGE, ALL_ACCESS));
	/* The shortest timeout that a run has unless it sets one. */
	CHECK(seconds() - start < 1.5);
	expect_working_device();
}

TEST(backlog)
{
	command_behind(32, IBV_WR_RDMA_WRITE);
}

TEST(rnr_storm)
{
	command_behind(8, IBV_WR_SEND);
}

TEST(busy_region)
{
	OPEN_PAIR();
	post_receive(far, 0, 64);
	EQUAL(ibv_dereg_mr(far->mr), EINVAL);
	fill(near->buffer, 8, 1);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	COMPLETES(far, IBV_WC_SUCCESS);
	CHECK(filled(far->buffer, 8, 1));
	post_receive(far, 0, 64);
	close_pair();
}

/* The core destroys what a process leaves in the reverse order, so this region before its QP. */
static void die_with_a_busy_region(void)
{
	struct endpoint *ep = OPEN();

	ep->mr = MADE(ibv_reg_mr(ep->pd, ep->buffer, PAGE, ALL_ACCESS));
	post_receive(ep, 0, 64);
	raise(SIGKILL);
}

TEST(exit_with_a_busy_region)
{
	long long refused = counter("admin_failures"), regions;

	OPEN_PAIR();
	regions = live("mr");
	CHECK(waitpid(spawn(die_with_a_busy_region), NULL, 0) > 0);
	EQUAL(live("mr"), regions);
	CHECK(counter("admin_failures") > refused && exchange(near, far, 1));
	EXPECT_EVENT(near, NULL, NO_EVENT);
}

TEST(refused_destroy)
{
	OPEN_PAIR();
	inject("admin-fail,op=dereg-mr");
	EQUAL(ibv_dereg_mr(far->mr), EINVAL);
	inject("admin-fail,op=destroy-qp");
	EQUAL(ibv_destroy_qp(far->qp), EINVAL);
	CHECK(exchange(near, far, 1));
	close_pair();
}

TEST(address_of_no_device)
{
	struct endpoint *ep = OPEN();

	EQUAL(ERRNO(create_ah(ep->pd, gid_of(ep, 999))), EINVAL);
}

TEST(empty_write_needs_its_lkey)
{
	OPEN_PAIR();
	EQUAL(OUTCOME(near, IBV_WR_RDMA_WRITE, .lkey = far->mr->lkey, REMOTE(far)), 5);
}

TEST(err_18_unsolicited_at_one_end)
{
	struct endpoint *from = OPEN(), *to = OPEN(.unsolicited = true);

	join(from, to);
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE_WITH_IMM, .length = 8, REMOTE(to)), 18);
}

TEST(pci_express)
{
	shell("cd /sys/class/infiniband/efa_0/device && grep -q flr reset_method");
	EQUAL(shell("cut -d. -f1 /sys/class/infiniband/efa_0/device/current_link_speed"), 16);
	EQUAL(shell("cat /sys/class/infiniband/efa_0/device/max_link_width"), 16);
}
