// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * A program with a mistake: it sends the numbers 1 to 4 to itself from one buffer, and does not wait
 * for a send's completion before it writes the next. That works, whenever the NIC is quick enough.
 *
 *   ferry run --check --share build/samples -- ./reused_buffer
 */

#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>

enum {
	COUNT = 4,
	QKEY = 1
};

static struct {
	int out;
	struct {
		char header[40];
		int number;
	} in[COUNT];
} memory;

#define MUST(condition) ((condition) ? (void)0 : err(1, "%s", #condition))

static struct ibv_qp *open_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init = { .send_cq = cq,
					 .recv_cq = cq,
					 .cap = { COUNT, COUNT, 1, 1, 0 },
					 .qp_type = IBV_QPT_UD,
					 .sq_sig_all = 1 };
	struct ibv_qp_attr attr = { IBV_QPS_INIT, .port_num = 1, .qkey = QKEY };
	struct ibv_qp *qp;

	MUST(qp = ibv_create_qp(pd, &init));
	MUST(!ibv_modify_qp(qp, &attr,
			    IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
	attr.qp_state = IBV_QPS_RTR;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
	attr.qp_state = IBV_QPS_RTS;
	MUST(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
	return qp;
}

int main(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_ah_attr self = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 };
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_qp *qp;
	struct ibv_wc wc;

	MUST(devices && *devices && (context = ibv_open_device(*devices)));
	MUST((pd = ibv_alloc_pd(context)) &&
	     (cq = ibv_create_cq(context, 2 * COUNT, NULL, NULL, 0)));
	MUST(mr = ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE));
	MUST(!ibv_query_gid(context, 1, 0, &self.grh.dgid) && (ah = ibv_create_ah(pd, &self)));
	qp = open_qp(pd, cq);

	for (int i = 0; i < COUNT; i++) {
		struct ibv_sge in = { (uintptr_t)&memory.in[i], sizeof(*memory.in), mr->lkey };
		struct ibv_sge out = { (uintptr_t)&memory.out, sizeof(memory.out), mr->lkey };
		struct ibv_recv_wr receive = { .sg_list = &in, .num_sge = 1 }, *bad_receive;
		struct ibv_send_wr *bad_send, send = { .wr_id = i + 1,
						       .sg_list = &out,
						       .num_sge = 1,
						       .opcode = IBV_WR_SEND,
						       .wr.ud = { ah, qp->qp_num, QKEY } };

		MUST(!ibv_post_recv(qp, &receive, &bad_receive));
		memory.out = i + 1; /* The mistake: the last send may not have been read yet. */
		MUST(!ibv_post_send(qp, &send, &bad_send));
	}
	for (int done = 0; done < 2 * COUNT;)
		done += ibv_poll_cq(cq, 1, &wc) > 0;
	for (int i = 0; i < COUNT; i++)
		printf("%d%c", memory.in[i].number, i + 1 < COUNT ? ' ' : '\n');
	return 0;
}
