// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/*
 * Measures on-demand paging (ODP). It times registering a large buffer and sending it by one RDMA
 * write: once with a pinned MR, and once with an implicit ODP MR, whose every page faults.
 */
#include "bench.h"

#include <unistd.h>

#define BUFFER_LENGTH (256 * MIB)
/* The index of the GID that holds the interface's IPv4 address. */
#define GID_INDEX 1

enum registration {
	PINNED,
	IMPLICIT_ODP,
};

/* Returns an RC QP in RTS that is connected to itself. */
static struct ibv_qp *create_loopback_qp(void)
{
	int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	int rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
		       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int rts_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
		       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	struct ibv_qp *qp = create_qp(IBV_QPT_RC);
	struct ibv_qp_attr attr = {
		.port_num = PORT_NUM,
		.qp_access_flags = MR_ACCESS,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = PORT_NUM, .grh.sgid_index = GID_INDEX },
	};

	CHECK_ZERO(ibv_query_gid(context, PORT_NUM, GID_INDEX, &attr.ah_attr.grh.dgid));
	attr.qp_state = IBV_QPS_INIT;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, init_mask));
	attr.qp_state = IBV_QPS_RTR;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, rtr_mask));
	attr.qp_state = IBV_QPS_RTS;
	CHECK_ZERO(ibv_modify_qp(qp, &attr, rts_mask));
	return qp;
}

static struct ibv_mr *register_source(char *source, enum registration registration)
{
	if (registration == IMPLICIT_ODP)
		return CHECK_PTR(ibv_reg_mr(pd, NULL, SIZE_MAX, MR_ACCESS | IBV_ACCESS_ON_DEMAND));
	return CHECK_PTR(ibv_reg_mr(pd, source, BUFFER_LENGTH, MR_ACCESS));
}

/* Returns the milliseconds for registering @source and writing all of it to @target_mr. */
static double time_write(struct ibv_qp *qp, char *source, enum registration registration,
			 struct ibv_mr *target_mr)
{
	double start = now_us();
	struct ibv_mr *source_mr = register_source(source, registration);
	struct ibv_sge sge = {
		.addr = (uintptr_t)source,
		.length = BUFFER_LENGTH,
		.lkey = source_mr->lkey,
	};
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = IBV_WR_RDMA_WRITE,
		.send_flags = IBV_SEND_SIGNALED,
		.wr.rdma.remote_addr = (uintptr_t)target_mr->addr,
		.wr.rdma.rkey = target_mr->rkey,
	};
	struct ibv_send_wr *bad_wr;
	struct ibv_wc wc;
	double elapsed_us;

	CHECK_ZERO(ibv_post_send(qp, &wr, &bad_wr));
	/* Spinning would take a core away from the driver's page faults, or from the device. */
	while (ibv_poll_cq(cq, 1, &wc) == 0)
		usleep(1000);
	elapsed_us = now_us() - start;

	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "the RDMA write failed: %s", ibv_wc_status_str(wc.status));
	CHECK_ZERO(ibv_dereg_mr(source_mr));
	return elapsed_us / 1000;
}

void measure_odp(void)
{
	struct ibv_qp *qp = create_loopback_qp();
	char *source = alloc_populated(BUFFER_LENGTH);
	char *target = alloc_populated(BUFFER_LENGTH);
	struct ibv_mr *target_mr = CHECK_PTR(ibv_reg_mr(pd, target, BUFFER_LENGTH, MR_ACCESS));

	/* The first write makes the host map both buffers into the emulator, and is not counted. */
	time_write(qp, source, PINNED, target_mr);
	printf("pinned %f\n", time_write(qp, source, PINNED, target_mr));

	/* Both buffers are all zeros so far. This byte shows whether the next write arrives. */
	source[BUFFER_LENGTH - 1] = 1;
	printf("odp %f\n", time_write(qp, source, IMPLICIT_ODP, target_mr));
	if (target[BUFFER_LENGTH - 1] != 1)
		errx(1, "the write from the ODP MR did not arrive");
}
