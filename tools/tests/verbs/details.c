// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What tools are told of the RoCE device, and the moderation of its events. */

#include "endpoint.h"

#define SYSFS "/sys/class/infiniband/ferry_0/"

TEST(firmware_and_description)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr attr;

	EQUAL(ibv_query_device(context, &attr), 0);
	EQUAL(shell("grep -cx '%s' " SYSFS "fw_ver", attr.fw_ver), 1);
	EQUAL(shell("rdma dev | grep -c ' fw %s '", attr.fw_ver), 1);
	EQUAL(shell("grep -cx 'Ferry RoCE' " SYSFS "node_desc"), 1);
	EQUAL(shell("printf %%0100d 0 >" SYSFS "node_desc; wc -c <" SYSFS "node_desc"), 65);
	write_file(SYSFS "node_desc", "Ferry RoCE");
	EQUAL(shell("grep -cx 'Ferry RoCE' " SYSFS "node_desc"), 1);
}

TEST(details_of_resources)
{
	struct endpoint *pinned = OPEN(.depth = 32), *paged = OPEN(.srq = true, .on_demand = true);
	const char *kinds[] = { "cq", "srq" };

	EQUAL(shell("rdma -dd resource show qp lqpn %u | grep -c 'sq_depth 32 drv_rq_depth 32'",
		    pinned->qp->qp_num),
	      1);
	EQUAL(shell("rdma -dd resource show mr lkey %u | grep -c 'memory pinned'",
		    pinned->mr->lkey),
	      1);
	EQUAL(shell("rdma -dd resource show mr lkey %u | grep -c 'memory on-demand'",
		    paged->mr->lkey),
	      1);
	for (size_t i = 0; i < COUNT(kinds); i++) {
		long long number =
			shell("rdma -dd resource show %s pid %d | grep -m1 -o 'drv_.*n [0-9]*'",
			      kinds[i], getpid());

		EQUAL(shell("ferry ctl objects --guest 0 | grep -c '^guest0 %s %#llx '", kinds[i],
			    number),
		      1);
	}
	/* More than one message holds, so that some are cut off and asked for again. */
	for (int i = 0; i < 500; i++)
		MADE(ibv_reg_mr(pinned->pd, pinned->buffer, 1, 0));
	EQUAL(shell("rdma -dd resource show mr pid %d | grep -c 'memory pinned'", getpid()), 501);
}

/* The seconds from the first of so many writes to the CQ's event. */
static double time_to_event(int writes)
{
	double start = seconds();

	EQUAL(ibv_req_notify_cq(near->cq, 0), 0);
	ibv_wr_start(ibv_qp_to_qp_ex(near->qp));
	for (int i = 0; i < writes; i++)
		add_request(near, (struct request){ IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far) });
	EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(near->qp)), 0);
	CHECK(is_notified(near, 30));
	start = seconds() - start;
	while (writes--)
		COMPLETES(near, IBV_WC_SUCCESS);
	return start;
}

TEST(cq_moderation)
{
	struct ibv_modify_cq_attr attr = { IBV_CQ_ATTR_MODERATE,
					   { .cq_count = 4, .cq_period = 60000 } };
	struct ibv_device_attr_ex device;

	OPEN_PAIR(.channel = true);
	EQUAL(ibv_query_device_ex(near->context, NULL, &device), 0);
	CHECK(device.cq_mod_caps.max_cq_count >= 4 && device.cq_mod_caps.max_cq_period >= 60000);
	EQUAL(ibv_modify_cq(near->cq, &attr), 0);
	CHECK(time_to_event(3) >= 0.055);
	EVENTUALLY(time_to_event(4) < 0.05);
	attr.moderate.cq_period = 0;
	EQUAL(ibv_modify_cq(near->cq, &attr), 0);
	EVENTUALLY(time_to_event(1) < 0.05);
}
