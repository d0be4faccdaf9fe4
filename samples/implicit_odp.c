// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Moves data between the heap, the stack and fresh mappings with one MR, and checks every byte.
 *
 *   ferry run --device roce --share build/samples -- ./implicit_odp
 *
 * The MR uses implicit on-demand paging (ODP): it covers the whole address space, including what is
 * mapped later, and pins nothing. The device faults pages in as it needs them. One RC QP is
 * connected to itself, so it is both requester and responder.
 *
 * `ferry run` starts QEMU machines with emulated NICs, called guests. --share shows them the host
 * directory that has the program.
 */

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
	/* This is no multiple of the page size, so that transfers end inside a page. */
	TRANSFER_SIZE = 100000,
	NUM_MAPPINGS = 16,
	PORT_NUM = 1,
	GID_INDEX = 0,
	/* A send and its receive are the most that are outstanding at once. */
	CQ_SIZE = 2,
	ACCESS_FLAGS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
};

struct endpoint {
	struct ibv_mr *mr;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	/* The number of transfers that have been verified. */
	unsigned int num_transfers;
};

/* Exits if a verb has failed. Most verbs return an error number, and leave errno alone. */
static void exit_on_error(int error, const char *action)
{
	if (error) {
		errno = error;
		err(1, "%s", action);
	}
}

/*
 * The test pattern. It differs between transfers, and between offsets within one. The factor is
 * arbitrary.
 */
static uint8_t pattern_byte(uint32_t transfer_num, uint32_t offset)
{
	return transfer_num * 31 + offset + (offset >> 8);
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

static void require_implicit_odp(struct ibv_context *context)
{
	struct ibv_device_attr_ex device_attr;
	int error;

	error = ibv_query_device_ex(context, NULL, &device_attr);
	exit_on_error(error, "ibv_query_device_ex");
	if (!(device_attr.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT))
		errx(1, "the device has no implicit on-demand paging; use --device roce");
}

static struct ibv_qp *create_rc_qp(struct ibv_pd *pd, struct ibv_cq *cq)
{
	struct ibv_qp_init_attr init_attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = cq,
		.recv_cq = cq,
		.cap.max_send_wr = 1,
		.cap.max_recv_wr = 1,
		.cap.max_send_sge = 1,
		.cap.max_recv_sge = 1,
		.sq_sig_all = 1,
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init_attr);

	if (!qp)
		err(1, "ibv_create_qp");
	return qp;
}

/* Takes the QP from RESET to RTS, with its own GID and number as the destination. */
static void connect_qp_to_itself(struct ibv_qp *qp)
{
	const int init_mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	const int rtr_mask = IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	const int rts_mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	struct ibv_qp_attr attr = {
		.port_num = PORT_NUM,
		.qp_access_flags = ACCESS_FLAGS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr.port_num = PORT_NUM,
		.ah_attr.is_global = 1,
		.ah_attr.grh.sgid_index = GID_INDEX,
		.ah_attr.grh.hop_limit = 1,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12, /* 0.64 ms */
		.timeout = 18, /* 4.096 us * 2^18, about 1 s */
		.retry_cnt = 7,
		.rnr_retry = 7, /* Retry for as long as the responder is not ready. */
	};
	int error;

	if (ibv_query_gid(qp->context, PORT_NUM, GID_INDEX, &attr.ah_attr.grh.dgid))
		err(1, "ibv_query_gid");

	attr.qp_state = IBV_QPS_INIT;
	error = ibv_modify_qp(qp, &attr, init_mask);
	exit_on_error(error, "to INIT");

	attr.qp_state = IBV_QPS_RTR;
	error = ibv_modify_qp(qp, &attr, rtr_mask);
	exit_on_error(error, "to RTR");

	attr.qp_state = IBV_QPS_RTS;
	error = ibv_modify_qp(qp, &attr, rts_mask);
	exit_on_error(error, "to RTS");
}

static void open_endpoint(struct endpoint *ep)
{
	struct ibv_context *context = open_first_device();
	struct ibv_pd *pd;

	require_implicit_odp(context);

	pd = ibv_alloc_pd(context);
	if (!pd)
		err(1, "ibv_alloc_pd");

	/* An address of NULL with a length of SIZE_MAX asks for an implicit MR. */
	ep->mr = ibv_reg_mr(pd, NULL, SIZE_MAX, ACCESS_FLAGS | IBV_ACCESS_ON_DEMAND);
	if (!ep->mr)
		err(1, "ibv_reg_mr");

	ep->cq = ibv_create_cq(context, CQ_SIZE, NULL, NULL, 0);
	if (!ep->cq)
		err(1, "ibv_create_cq");

	ep->qp = create_rc_qp(pd, ep->cq);
	connect_qp_to_itself(ep->qp);
}

/* Polls until there is a completion, and exits unless it is a success. */
static void wait_for_completion(struct endpoint *ep)
{
	struct ibv_wc wc;
	int num_polled;

	do {
		num_polled = ibv_poll_cq(ep->cq, 1, &wc);
	} while (num_polled == 0);

	if (num_polled < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "transfer %u: %s", ep->num_transfers, ibv_wc_status_str(wc.status));
}

static void post_recv(struct endpoint *ep, uint8_t *buffer)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)buffer,
		.length = TRANSFER_SIZE,
		.lkey = ep->mr->lkey,
	};
	struct ibv_recv_wr wr = { .sg_list = &sge, .num_sge = 1 };
	struct ibv_recv_wr *bad_wr;
	int error;

	error = ibv_post_recv(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ibv_post_recv");
}

/* Posts a send WR. The one MR's keys serve any address. IBV_WR_SEND ignores remote_buffer. */
static void post_send(struct endpoint *ep, enum ibv_wr_opcode opcode, uint8_t *local_buffer,
		      uint8_t *remote_buffer)
{
	struct ibv_sge sge = {
		.addr = (uintptr_t)local_buffer,
		.length = TRANSFER_SIZE,
		.lkey = ep->mr->lkey,
	};
	struct ibv_send_wr wr = {
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = opcode,
		.wr.rdma.remote_addr = (uintptr_t)remote_buffer,
		.wr.rdma.rkey = ep->mr->rkey,
	};
	struct ibv_send_wr *bad_wr;
	int error;

	error = ibv_post_send(ep->qp, &wr, &bad_wr);
	exit_on_error(error, "ibv_post_send");
}

/* Fills the source, has the device copy it by a send, a write or a read, and checks the copy. */
static void transfer(struct endpoint *ep, enum ibv_wr_opcode opcode, uint8_t *source,
		     uint8_t *destination)
{
	for (uint32_t offset = 0; offset < TRANSFER_SIZE; offset++)
		source[offset] = pattern_byte(ep->num_transfers, offset);

	if (opcode == IBV_WR_SEND) {
		post_recv(ep, destination);
		post_send(ep, opcode, source, NULL);
		/* The send and the receive each complete. */
		wait_for_completion(ep);
		wait_for_completion(ep);
	} else if (opcode == IBV_WR_RDMA_WRITE) {
		post_send(ep, opcode, source, destination);
		wait_for_completion(ep);
	} else {
		/* In an RDMA read, the local buffer is the destination. */
		post_send(ep, opcode, destination, source);
		wait_for_completion(ep);
	}

	for (uint32_t offset = 0; offset < TRANSFER_SIZE; offset++)
		if (destination[offset] != pattern_byte(ep->num_transfers, offset))
			errx(1, "byte %u of transfer %u is wrong", offset, ep->num_transfers);
	ep->num_transfers++;
}

int main(void)
{
	const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE, IBV_WR_RDMA_READ };
	const int num_opcodes = sizeof(opcodes) / sizeof(opcodes[0]);
	struct endpoint ep = {};
	uint8_t stack_buffer[TRANSFER_SIZE];
	uint8_t *heap_buffer;

	open_endpoint(&ep);

	heap_buffer = malloc(TRANSFER_SIZE);
	if (!heap_buffer)
		err(1, "malloc");

	for (int i = 0; i < NUM_MAPPINGS; i++) {
		enum ibv_wr_opcode opcode = opcodes[i % num_opcodes];
		/*
		 * A new mapping usually gets the address of the one that was just unmapped. The
		 * data is then right only if the device has dropped the old mapping's pages.
		 */
		uint8_t *mapping = mmap(NULL, TRANSFER_SIZE, PROT_READ | PROT_WRITE,
					MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (mapping == MAP_FAILED)
			err(1, "mmap");
		transfer(&ep, opcode, heap_buffer, stack_buffer);
		transfer(&ep, opcode, stack_buffer, mapping);
		transfer(&ep, opcode, mapping, heap_buffer);
		munmap(mapping, TRANSFER_SIZE);
	}
	printf("verified %u transfers between heap, stack and %d fresh mappings, with one registration\n",
	       ep.num_transfers, NUM_MAPPINGS);
	free(heap_buffer);
	return 0;
}
