// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* Small sends between two EFAs of a guest, alone and while a third writes to a fourth without a pause. */
#include "verbs.h"

#include <infiniband/efadv.h>

enum {
	NICS = 4,
	QKEY = 1,
	DEPTH = 16,
	SMALL = 64,
	SENDS = 20000,
	BULK = 16 << 20
};

struct end {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct end *peer;
};

static void open_end(struct end *end, struct ibv_device *its_device, size_t length)
{
	struct ibv_context *own = MADE(ibv_open_device(its_device));
	struct efadv_qp_init_attr srd = { .driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD };
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_DRIVER,
		.cap = { DEPTH, DEPTH, 1, 1, 0 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE,
		.pd = MADE(ibv_alloc_pd(own)),
	};

	attr.send_cq = attr.recv_cq = end->cq = MADE(ibv_create_cq(own, 2 * DEPTH, NULL, NULL, 0));
	end->qp = MADE(efadv_create_qp_ex(own, &attr, &srd, sizeof(srd)));
	end->mr = MADE(ibv_reg_mr(attr.pd, touched(length), length, ACCESS));
	make_ready(end->qp, QKEY);
}

static void introduce(struct end *end, struct end *peer)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = 1 };

	DONE(ibv_query_gid(peer->qp->context, 1, 0, &attr.grh.dgid));
	end->ah = MADE(ibv_create_ah(end->qp->pd, &attr));
	end->peer = peer;
}

/* Sends or writes all of its region. */
static void post(struct end *end, int is_write)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(end->qp);

	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	if (is_write)
		ibv_wr_rdma_write(qp, end->peer->mr->rkey, (uintptr_t)end->peer->mr->addr);
	else
		ibv_wr_send(qp);
	ibv_wr_set_sge(qp, end->mr->lkey, (uintptr_t)end->mr->addr, end->mr->length);
	ibv_wr_set_ud_addr(qp, end->ah, end->peer->qp->qp_num, QKEY);
	DONE(ibv_wr_complete(qp));
}

static int has_completion(struct end *end)
{
	struct ibv_wc wc;
	int count = ibv_poll_cq(end->cq, 1, &wc);

	DONE(count < 0 || (count && wc.status));
	return count;
}

/* The median from a post to its receive's completion. `bulk` may be NULL. */
static double time_sends(struct end *from, struct end *bulk)
{
	struct ibv_mr *mr = from->peer->mr;
	struct ibv_sge sge = { (uintptr_t)mr->addr, SMALL, mr->lkey };
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 }, *bad;
	static double times[SENDS];

	for (int i = 0; i < SENDS; i++) {
		double start;

		DONE(ibv_post_recv(from->peer->qp, &wr, &bad));
		start = microseconds();
		post(from, 0);
		while (!has_completion(from->peer))
			;
		times[i] = microseconds() - start;
		while (!has_completion(from))
			;
		while (bulk && has_completion(bulk))
			post(bulk, 1);
	}
	return median(times, SENDS);
}

void neighbours(void)
{
	struct ibv_device **devices = MADE(ibv_get_device_list(NULL));
	struct end ends[NICS];

	for (int i = 0; i < NICS; i++)
		open_end(&ends[i], MADE(devices[i]), i < 2 ? SMALL : BULK);
	for (int i = 0; i < NICS; i++)
		introduce(&ends[i], &ends[i ^ 1]);
	printf("alone %f\n", time_sends(&ends[0], NULL));
	for (int i = 0; i < DEPTH; i++)
		post(&ends[2], 1);
	printf("beside %f\n", time_sends(&ends[0], &ends[2]));
}
