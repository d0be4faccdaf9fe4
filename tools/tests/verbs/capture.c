// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Traffic with every opcode, and what Wireshark should then see of it. */

#include "endpoint.h"

#include <inttypes.h>

enum {
	MTU = 1024,
	LONG = 2 * MTU + 8,
	IMMEDIATE = 0x11223344,
	XRC = 0xa0
};

static int service;
static uint32_t psn;

/* Of XRC's packets, Wireshark reads only the base transport header. */
#define FIELDS(...) (service == XRC ? 0 : printf(__VA_ARGS__))

/* Starts the line of a packet. Its fields follow, by Wireshark's names. */
static void packet(int opcode, uint32_t to, uint32_t number)
{
	printf("\nbth.opcode=%d bth.destqp=%u bth.psn=%u", service | opcode, to, number & 0xffffff);
}

static void print_target(const struct request *request)
{
	FIELDS(" reth.va=%" PRIu64 " reth.r_key=%u", request->remote, request->rkey);
}

/* Sends or writes one packet or three. The opcodes are of the first, the last and the only one. */
static void transfer(struct request request, int first, int last, int only)
{
	bool writes = first == 0x06;
	/* A process has no key that an XRC target could invalidate. */
	bool is_refused = service == XRC && request.opcode == IBV_WR_SEND_WITH_INV;
	int count = request.length == LONG ? 3 : 1;

	post_receive(far, PAGE, PAGE);
	EQUAL(post(near, request), 0);
	COMPLETES(near, is_refused ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
	if (request.opcode != IBV_WR_RDMA_WRITE)
		COMPLETES(far, is_refused ? IBV_WC_MW_BIND_ERR : IBV_WC_SUCCESS);
	for (int i = 0; i < count; i++) {
		packet(count == 1 ? only : (int[]){ first, first + 1, last }[i], near->peer_qpn,
		       psn++);
		if (near->wishes.ud)
			FIELDS(" deth.q_key=%u deth.srcqp=%u", QKEY, near->qp->qp_num);
		if (writes && i == 0) {
			print_target(&request);
			FIELDS(" reth.dmalen=%u", request.length);
		}
	}
	if (request.immediate)
		FIELDS(" %s=%u", request.opcode == IBV_WR_SEND_WITH_INV ? "ieth" : "immdt",
		       request.immediate);
	if (!near->wishes.ud && !near->wishes.uc) {
		packet(0x11, near->qp->qp_num, psn - 1);
		FIELDS(" aeth.syndrome=31");
	}
	if (is_refused) {
		near->attr.sq_psn = far->attr.rq_psn = psn & 0xffffff;
		join(near, far);
	}
}

static void send_and_write(uint32_t length)
{
	struct request request = { IBV_WR_SEND, .length = length, REMOTE(far) };

	transfer(request, 0x00, 0x02, 0x04);
	request.opcode = IBV_WR_RDMA_WRITE;
	if (!near->wishes.ud)
		transfer(request, 0x06, 0x08, 0x0a);
	request.immediate = IMMEDIATE;
	request.opcode = IBV_WR_SEND_WITH_IMM;
	transfer(request, 0x00, 0x03, 0x05);
	request.opcode = IBV_WR_RDMA_WRITE_WITH_IMM;
	if (!near->wishes.ud)
		transfer(request, 0x06, 0x09, 0x0b);
}

static void invalidate(uint32_t length)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr(far->pd, far->buffer, PAGE, IBV_ACCESS_MW_BIND));
	struct ibv_mw *mw = MADE(ibv_alloc_mw(far->pd, IBV_MW_TYPE_2));
	uint32_t key = ibv_inc_rkey(mw->rkey);

	SUCCEEDS(far, IBV_WR_BIND_MW, .window = mw, .rkey = key,
		 .binding = { mr, (uintptr_t)far->buffer, PAGE, IBV_ACCESS_REMOTE_READ });
	transfer((struct request){ IBV_WR_SEND_WITH_INV, .length = length, .immediate = key }, 0x00,
		 0x16, 0x17);
	EQUAL(ibv_dealloc_mw(mw) ?: ibv_dereg_mr(mr), 0);
}

static void read_back(uint32_t length)
{
	struct request request = { IBV_WR_RDMA_READ, .length = length, REMOTE(far) };

	EQUAL(post(near, request), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	packet(0x0c, near->peer_qpn, psn);
	print_target(&request);
	FIELDS(" reth.dmalen=%u", length);
	for (int opcode = length == LONG ? 0x0d : 0x10; opcode <= (length == LONG ? 0x0f : 0x10);
	     opcode++)
		packet(opcode, near->qp->qp_num, psn++);
}

static void atomic(enum ibv_wr_opcode operation, int opcode)
{
	struct request request = { operation, .length = 8, .operand = 0x0102030405060708,
				   .compare = 77, REMOTE(far) };

	*(uint64_t *)far->buffer = 0x1112131415161718;
	EQUAL(post(near, request), 0);
	COMPLETES(near, IBV_WC_SUCCESS);
	packet(opcode, near->peer_qpn, psn);
	print_target(&request);
	FIELDS(" atomiceth.swapdt=%" PRIu64, request.operand);
	if (operation == IBV_WR_ATOMIC_CMP_AND_SWP)
		FIELDS(" atomiceth.cmpdt=77");
	packet(0x12, near->qp->qp_num, psn++);
	FIELDS(" atomicacketh.origremdt=%" PRIu64, UINT64_C(0x1112131415161718));
}

static void flush_and_write_atomically(void)
{
	struct request request = { IBV_WR_FLUSH, .length = 24, REMOTE(far) };

	SUCCEEDS(near, IBV_WR_FLUSH, .length = 24, REMOTE(far));
	packet(0x1c, near->peer_qpn, psn++);
	print_target(&request);
	FIELDS(" reth.dmalen=24 feth.sel=0 feth.plt=1");
	SUCCEEDS(near, IBV_WR_ATOMIC_WRITE, .operand = 1, REMOTE(far));
	packet(0x1d, near->peer_qpn, psn++);
	print_target(&request);
	FIELDS(" reth.dmalen=8");
}

static void use_address(struct endpoint *ep, int index)
{
	struct ibv_ah_attr *path = &ep->attr.ah_attr;

	path->grh.sgid_index = index;
	EQUAL(ibv_query_gid(ep->context, 1, index, &path->grh.dgid), 0);
	EQUAL(ibv_destroy_ah(ep->ah), 0);
	ep->ah = MADE(ibv_create_ah(ep->pd, path));
	/* The packets of the other address have other numbers. */
	psn = ep->attr.sq_psn = ep->attr.rq_psn = 0xfffffe - 1000 * index;
	EQUAL(restart_qp(ep), 0);
}

TOOL(every_opcode)
{
	static const struct wishes transports[] = {
		{}, { .uc = true }, { .ud = true }, { .xrc = true }
	};

	/* The first GID is an IPv6 address, and the second an IPv4 one. */
	for (size_t i = 0; i < 2 * COUNT(transports); i++) {
		service = (int[]){ 0x00, 0x20, 0x60, XRC }[i / 2];
		open_pair(transports[i / 2]);
		use_address(near, i % 2);
		use_address(far, i % 2);
		send_and_write(64);
		if (!near->wishes.ud)
			send_and_write(LONG);
		if (service == 0x00 || service == XRC) {
			read_back(64);
			read_back(LONG);
			atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x13);
			atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 0x14);
			flush_and_write_atomically();
			invalidate(64);
			invalidate(LONG);
		}
		close_pair();
	}
}
