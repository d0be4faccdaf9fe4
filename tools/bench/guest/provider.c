// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* The first touch of on-demand memory, on an RC QP that is its own peer. */
#include "verbs.h"

#include <unistd.h>

#define SIZE (256 * MIB)

static struct ibv_qp *connect_to_itself(void)
{
	struct ibv_qp *qp = make_qp(IBV_QPT_RC);
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ACCESS,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.sgid_index = 1 },
	};

	DONE(ibv_query_gid(context, 1, 1, &attr.ah_attr.grh.dgid));
	DONE(ibv_modify_qp(qp, &attr,
			   IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(qp, &attr,
			   IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				   IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	DONE(ibv_modify_qp(qp, &attr,
			   IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
	return qp;
}

/* The milliseconds for registering `source`, or else all memory on demand, and writing it. */
static double time_transfer(struct ibv_qp *qp, struct ibv_send_wr *wr, char *source, int on_demand)
{
	double start = microseconds(), end;
	struct ibv_mr *mr =
		MADE(on_demand ? ibv_reg_mr(pd, NULL, SIZE_MAX, ACCESS | IBV_ACCESS_ON_DEMAND) :
				 ibv_reg_mr(pd, source, SIZE, ACCESS));
	struct ibv_send_wr *bad;
	struct ibv_wc wc;

	*wr->sg_list = (struct ibv_sge){ (uintptr_t)source, SIZE, mr->lkey };
	DONE(ibv_post_send(qp, wr, &bad));
	/* Spinning would take a core from the driver or the device. */
	while (!ibv_poll_cq(cq, 1, &wc))
		usleep(1000);
	end = microseconds();
	DONE(wc.status || ibv_dereg_mr(mr));
	return (end - start) / 1000;
}

void provider(void)
{
	struct ibv_qp *qp = connect_to_itself();
	char *source = touched(SIZE), *target = touched(SIZE);
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, target, SIZE, ACCESS));
	struct ibv_sge sge = {};
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { (uintptr_t)target, mr->rkey },
	};

	/* This has the device's process map both, which is no part of either figure. */
	time_transfer(qp, &wr, source, 0);
	printf("pinned %f\n", time_transfer(qp, &wr, source, 0));
	source[SIZE - 1] = 1;
	printf("odp %f\n", time_transfer(qp, &wr, source, 1));
	DONE(target[SIZE - 1] != 1);
}
