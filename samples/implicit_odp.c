// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Moves data between the heap, the stack and fresh mappings with one memory registration, and
 * checks every byte.
 *
 *   ferry run --device roce --share build/samples -- ./implicit_odp
 *
 * The registration is implicit: it covers the whole address space, present and future, and pins
 * nothing. The device asks for pages as it meets them. The QP is connected to itself.
 */

#include <err.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
	/* Not whole pages, so that transfers end inside one. */
	LENGTH = 100000,
	MAPPINGS = 16,
	ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE
};

struct endpoint {
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	unsigned int transfers;
};

static void *must(void *object, const char *what)
{
	if (!object)
		err(1, "%s", what);
	return object;
}

/* Verbs return the error number. */
static void check(int error, const char *what)
{
	errno = error;
	if (error)
		err(1, "%s", what);
}

static uint8_t byte_of(uint32_t transfer, uint32_t offset)
{
	return transfer * 31 + offset + (offset >> 8);
}

static void connect_to_self(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ACCESS,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = qp->qp_num,
		.ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 },
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
	int to_rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
		     IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	int to_rts = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		     IBV_QP_MAX_QP_RD_ATOMIC;

	if (ibv_query_gid(qp->context, 1, 0, &attr.ah_attr.grh.dgid))
		err(1, "ibv_query_gid");
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_init), "to INIT");
	attr.qp_state = IBV_QPS_RTR;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rtr), "to RTR");
	attr.qp_state = IBV_QPS_RTS;
	check(ibv_modify_qp(qp, &attr, IBV_QP_STATE | to_rts), "to RTS");
}

static void open_endpoint(struct endpoint *ep)
{
	struct ibv_device **devices = must(ibv_get_device_list(NULL), "ibv_get_device_list");
	struct ibv_qp_init_attr init = {
		.qp_type = IBV_QPT_RC,
		.sq_sig_all = 1,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_device_attr_ex device;
	struct ibv_context *context;
	struct ibv_pd *pd;

	if (!devices[0])
		errx(1, "there is no RDMA device");
	context = must(ibv_open_device(devices[0]), "ibv_open_device");
	ibv_free_device_list(devices);
	check(ibv_query_device_ex(context, NULL, &device), "ibv_query_device_ex");
	if (!(device.odp_caps.general_caps & IBV_ODP_SUPPORT_IMPLICIT))
		errx(1, "the device has no implicit on-demand paging; use --device roce");

	pd = must(ibv_alloc_pd(context), "ibv_alloc_pd");
	ep->mr = must(ibv_reg_mr(pd, NULL, SIZE_MAX, ACCESS | IBV_ACCESS_ON_DEMAND), "ibv_reg_mr");
	ep->cq = must(ibv_create_cq(context, 2, NULL, NULL, 0), "ibv_create_cq");
	init.send_cq = init.recv_cq = ep->cq;
	ep->qp = must(ibv_create_qp(pd, &init), "ibv_create_qp");
	connect_to_self(ep->qp);
}

static void complete(struct endpoint *ep)
{
	struct ibv_wc wc;
	int count;

	while (!(count = ibv_poll_cq(ep->cq, 1, &wc)))
		;
	if (count < 0)
		errx(1, "ibv_poll_cq failed");
	if (wc.status != IBV_WC_SUCCESS)
		errx(1, "transfer %u: %s", ep->transfers, ibv_wc_status_str(wc.status));
}

static void transfer(struct endpoint *ep, enum ibv_wr_opcode opcode, uint8_t *from, uint8_t *to)
{
	struct ibv_sge source = { (uintptr_t)from, LENGTH, ep->mr->lkey };
	struct ibv_sge sink = { (uintptr_t)to, LENGTH, ep->mr->lkey };
	struct ibv_recv_wr receive = { .sg_list = &sink, .num_sge = 1 }, *bad_receive;
	struct ibv_send_wr *bad;
	struct ibv_send_wr wr = {
		.sg_list = opcode == IBV_WR_RDMA_READ ? &sink : &source,
		.num_sge = 1,
		.opcode = opcode,
		.wr.rdma = { .remote_addr = opcode == IBV_WR_RDMA_READ ? source.addr : sink.addr,
			     .rkey = ep->mr->rkey },
	};

	for (uint32_t offset = 0; offset < LENGTH; offset++)
		from[offset] = byte_of(ep->transfers, offset);
	if (opcode == IBV_WR_SEND)
		check(ibv_post_recv(ep->qp, &receive, &bad_receive), "ibv_post_recv");
	check(ibv_post_send(ep->qp, &wr, &bad), "ibv_post_send");
	complete(ep);
	if (opcode == IBV_WR_SEND)
		complete(ep);

	for (uint32_t offset = 0; offset < LENGTH; offset++)
		if (to[offset] != byte_of(ep->transfers, offset))
			errx(1, "byte %u of transfer %u is wrong", offset, ep->transfers);
	ep->transfers++;
}

int main(void)
{
	static const enum ibv_wr_opcode opcodes[] = { IBV_WR_SEND, IBV_WR_RDMA_WRITE,
						      IBV_WR_RDMA_READ };
	struct endpoint ep = {};
	uint8_t stack[LENGTH], *heap;

	open_endpoint(&ep);
	heap = must(malloc(LENGTH), "malloc");
	for (int round = 0; round < MAPPINGS; round++) {
		enum ibv_wr_opcode opcode = opcodes[round % 3];
		/* It tends to get the last one's address, whose pages the device must have let go. */
		uint8_t *fresh = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE,
				      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (fresh == MAP_FAILED)
			err(1, "mmap");
		transfer(&ep, opcode, heap, stack);
		transfer(&ep, opcode, stack, fresh);
		transfer(&ep, opcode, fresh, heap);
		munmap(fresh, LENGTH);
	}
	printf("verified %u transfers between heap, stack and %d fresh mappings, with one registration\n",
	       ep.transfers, MAPPINGS);
	free(heap);
	return 0;
}
