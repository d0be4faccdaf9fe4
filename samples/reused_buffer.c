// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * A program with a deliberate mistake, for ferry run --check to find.
 *
 *   ferry run --check --share build/samples -- ./reused_buffer
 *
 * A UD QP sends the numbers 1 to 4 to itself, all from one buffer. The program writes the next
 * number without waiting for the previous send to complete. That goes unnoticed whenever the NIC is
 * quick enough to have read the buffer already. The mistake is marked in main().
 */

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>

enum {
	NUM_MESSAGES = 4,
	/* Each message completes once as a send and once as a receive. */
	NUM_COMPLETIONS = 2 * NUM_MESSAGES,
	PORT_NUM = 1,
	GID_INDEX = 0,
	QKEY = 1,
	/* Every UD receive buffer starts with room for a global routing header. */
	GRH_SIZE = 40,
};

/* All the memory that the device uses. One MR covers it. */
static struct {
	int send_buffer;
	struct {
		char grh[GRH_SIZE];
		int number;
	} recv_buffers[NUM_MESSAGES];
} memory;

/* Exits if a verb has failed. Most verbs return an error number, and leave errno alone. */
static void exit_on_error(int error, const char *action)
{
	if (error) {
		errno = error;
		err(1, "%s", action);
	}
}

static struct ibv_context *open_first_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	if (!devices)
		err(1, "ibv_get_device_list");
	if (!devices[0])
		errx(1, "there is no RDMA device");
	context = ibv_open_device(devices[0]);
	if (!context)
		err(1, "ibv_open_device");
	ibv_free_device_list(devices);
	return context;
}

/* Creates a UD QP, and takes it to RTS. */
static struct ibv_qp *create_ud_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY;
	struct ibv_qp_init_attr init_attr = {
		.qp_type = IBV_QPT_UD,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = NUM_MESSAGES,
		.cap.max_recv_wr = NUM_MESSAGES,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.sq_sig_all = 1,
	};
	struct ibv_qp_attr attr = { .port_num = PORT_NUM, .qkey = QKEY };
	struct ibv_qp *qp = ibv_create_qp(pd, &init_attr);
	int error;

	if (!qp)
		err(1, "ibv_create_qp");

	attr.qp_state = IBV_QPS_INIT;
	error = ibv_modify_qp(qp, &attr, init_mask);
	exit_on_error(error, "to INIT");

	attr.qp_state = IBV_QPS_RTR;
	error = ibv_modify_qp(qp, &attr, IBV_QP_STATE);
	exit_on_error(error, "to RTR");

	attr.qp_state = IBV_QPS_RTS;
	error = ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN);
	exit_on_error(error, "to RTS");
	return qp;
}

/* Creates an AH whose destination is the local port. */
static struct ibv_ah *create_loopback_ah(struct ibv_pd *pd)
{
	struct ibv_ah_attr ah_attr = { .is_global = 1, .grh.hop_limit = 1, .port_num = PORT_NUM };
	struct ibv_ah *ah;

	if (ibv_query_gid(pd->context, PORT_NUM, GID_INDEX, &ah_attr.grh.dgid))
		err(1, "ibv_query_gid");
	ah = ibv_create_ah(pd, &ah_attr);
	if (!ah)
		err(1, "ibv_create_ah");
	return ah;
}

static void post_recv(struct ibv_qp *qp, struct ibv_mr *mr, int buffer_index)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)&memory.recv_buffers[buffer_index],
		.length = sizeof(memory.recv_buffers[buffer_index]),
		.lkey = mr->lkey,
	};
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_wr;
	int error;

	error = ibv_post_recv(qp, &wr, &bad_wr);
	exit_on_error(error, "ibv_post_recv");
}

static void wait_for_completions(struct ibv_cq *cq, int count)
{
	struct ibv_wc wc;

	while (count > 0)
		if (ibv_poll_cq(cq, 1, &wc) > 0)
			count--;
}

static void print_received_numbers(void)
{
	for (int i = 0; i < NUM_MESSAGES; i++) {
		if (i > 0)
			putchar(' ');
		printf("%d", memory.recv_buffers[i].number);
	}
	putchar('\n');
}

int main(void)
{
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	struct ibv_ah *ah;
	struct ibv_qp *qp;

	pd = ibv_alloc_pd(context);
	if (!pd)
		err(1, "ibv_alloc_pd");

	cq = ibv_create_cq(context, NUM_COMPLETIONS, NULL, NULL, 0);
	if (!cq)
		err(1, "ibv_create_cq");

	mr = ibv_reg_mr(pd, &memory, sizeof(memory), IBV_ACCESS_LOCAL_WRITE);
	if (!mr)
		err(1, "ibv_reg_mr");

	ah = create_loopback_ah(pd);
	qp = create_ud_qp(pd, cq);

	for (int i = 0; i < NUM_MESSAGES; i++) {
		int number = i + 1;
		struct ibv_sge sge = {
			.addr = (uintptr_t)&memory.send_buffer,
			.length = sizeof(memory.send_buffer),
			.lkey = mr->lkey,
		};
		struct ibv_send_wr wr = {
			.wr_id = number,
			.sg_list = &sge,
			.num_sge = 1,
			.opcode = IBV_WR_SEND,
			.wr.ud = { .ah = ah, .remote_qpn = qp->qp_num, .remote_qkey = QKEY },
		};
		struct ibv_send_wr *bad_wr;
		int error;

		post_recv(qp, mr, i);

		/* The mistake: the NIC may not yet have read the buffer for the previous send. */
		memory.send_buffer = number;

		error = ibv_post_send(qp, &wr, &bad_wr);
		exit_on_error(error, "ibv_post_send");
	}

	wait_for_completions(cq, NUM_COMPLETIONS);
	print_received_numbers();
	return 0;
}
