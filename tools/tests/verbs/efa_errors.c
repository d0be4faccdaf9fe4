// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Each way in which an SRD request fails, and what EFA's users have run into. */

#include "mappings.h"

#include <fcntl.h>
#include <infiniband/ferrydv.h>
#include <sys/mman.h>

/* The next completion has this status and `vendor_err`. */
#define ENDS(ep, expected, code)                         \
	do {                                             \
		struct ibv_wc wc_ = next_completion(ep); \
		EQUAL(wc_.vendor_err, code);             \
		EQUAL(wc_.status, IBV_WC_##expected);    \
	} while (0)

static struct endpoint *from, *to;

static void open_ends(struct wishes sender)
{
	from = open_endpoint(sender);
	to = OPEN();
	join(from, to);
}

TEST(err_1_flushed)
{
	open_ends((struct wishes){});
	post_receive(from, 0, 8);
	POST(from, IBV_WR_SEND);
	EQUAL(set_state(from->qp, IBV_QPS_ERR), 0);
	ENDS(from, WR_FLUSH_ERR, 1);
	ENDS(from, WR_FLUSH_ERR, 1);
}

TEST(err_1_ah_destroyed)
{
	open_ends((struct wishes){});
	POST(from, IBV_WR_SEND);
	EQUAL(ibv_destroy_ah(from->ah), 0);
	ENDS(from, WR_FLUSH_ERR, 1);
}

TEST(err_2_inline_write)
{
	struct ibv_qp_ex *qp;

	open_ends((struct wishes){});
	qp = ibv_qp_to_qp_ex(from->qp);
	ibv_wr_start(qp);
	add_request(from, (struct request){ IBV_WR_RDMA_WRITE, REMOTE(to) });
	ibv_wr_set_inline_data(qp, from->buffer, 8);
	EQUAL(ibv_wr_complete(qp), 0);
	ENDS(from, LOC_QP_OP_ERR, 2);
}

/* Writes a descriptor that libefa cannot make, and gives its `vendor_err`. */
static uint32_t forge(struct endpoint *ep, uint16_t control, uint32_t key)
{
	static uint32_t posted;
	struct mapping maps[ENDPOINT_MAPPINGS];
	uint64_t descriptor[8] = {
		(uint64_t)(0x1c80 | control) << 16, [4] = key | 7ull << 32 | 12ull << 40, [6] = PAGE
	};
	volatile uint64_t *ring;

	/* A real request first, since libefa has to have one to complete. */
	EQUAL(list_mappings(maps, COUNT(maps)), ENDPOINT_MAPPINGS);
	EQUAL(set_state(ep->qp, IBV_QPS_SQD), 0);
	POST(ep, IBV_WR_SEND);
	ring = (volatile uint64_t *)maps[SQ_RING].start + 8 * posted++;
	for (int i = 0; i < 8; i++)
		ring[i] = descriptor[i];
	EQUAL(set_state(ep->qp, IBV_QPS_RTS), 0);
	return next_completion(ep).vendor_err;
}

TEST(err_3_unknown_operation)
{
	EQUAL(forge(OPEN(), 9, 0), 3);
}

/* Takes the kernel's DMA key, its fast-registration key, and the address of a canary. */
TOOL(misuse_kernel_keys_on_efa)
{
	enum {
		REGISTER = 3,
		INVALIDATE = 4,
		RESERVED = 1 << 6
	};
	uint32_t keys[] = { strtoul(argument(0), NULL, 0), strtoul(argument(1), NULL, 0) };
	uint64_t canary = strtoull(argument(2), NULL, 0);
	struct endpoint *ep = OPEN();

	EQUAL(forge(ep, RESERVED, 0), 2);
	EQUAL(forge(ep, REGISTER, ep->mr->lkey), 5);
	EQUAL(forge(ep, INVALIDATE, ep->mr->lkey), 5);
	for (size_t i = 0; i < COUNT(keys); i++) {
		EQUAL(forge(ep, REGISTER, keys[i]), 5);
		EQUAL(forge(ep, INVALIDATE, keys[i]), 5);
	}
	for (size_t i = 0; i < COUNT(keys); i++) {
		EQUAL(OUTCOME(ep, IBV_WR_RDMA_READ, .length = 8, .address = canary, .lkey = keys[i],
			      REMOTE(ep)),
		      5);
		EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = 8, .address = canary,
			      .lkey = keys[i], REMOTE(ep)),
		      5);
		EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = 8, .remote = canary,
			      .rkey = keys[i]),
		      7);
	}
}

TEST(err_4_ah_of_another_pd)
{
	open_ends((struct wishes){});
	from->ah = to->ah;
	POST(from, IBV_WR_SEND);
	ENDS(from, LOC_QP_OP_ERR, 4);
}

TEST(err_5_bad_lkey)
{
	open_ends((struct wishes){});
	POST(from, IBV_WR_SEND, .length = 8, .lkey = to->mr->lkey);
	ENDS(from, LOC_PROT_ERR, 5);
}

TEST(err_6_too_long)
{
	open_ends((struct wishes){});
	POST(from, IBV_WR_SEND, .length = 8929);
	ENDS(from, LOC_LEN_ERR, 6);
	post_receive(to, 0, 8928);
	EQUAL(OUTCOME(from, IBV_WR_SEND, .length = 8928), 0);
}

TEST(err_7_bad_rkey)
{
	open_ends((struct wishes){});
	POST(from, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(from));
	ENDS(from, REM_ACCESS_ERR, 7);
	CHECK(exchange(from, to, 1));
}

TEST(err_9_no_such_qp)
{
	open_ends((struct wishes){});
	EQUAL(set_state(to->qp, IBV_QPS_ERR), 0);
	POST(from, IBV_WR_SEND);
	ENDS(from, REM_INV_RD_REQ_ERR, 9);
	close_endpoint(to);
	POST(from, IBV_WR_SEND);
	ENDS(from, REM_INV_RD_REQ_ERR, 9);
}

TEST(err_10_receiver_not_ready)
{
	open_ends((struct wishes){ .limit_rnr = true, .rnr_retry = 2 });
	POST(from, IBV_WR_SEND);
	ENDS(from, RNR_RETRY_EXC_ERR, 10);
	CHECK(exchange(from, to, 1));
}

TEST(err_11_receive_too_short)
{
	open_ends((struct wishes){});
	post_receive(to, 0, 8);
	POST(from, IBV_WR_SEND, .length = 9);
	ENDS(from, REM_INV_REQ_ERR, 11);
	ENDS(to, LOC_LEN_ERR, 6);
}

TEST(err_12_bad_receive)
{
	open_ends((struct wishes){});
	post_receive(to, to->wishes.size, 8);
	POST(from, IBV_WR_SEND, .length = 8);
	ENDS(from, BAD_RESP_ERR, 12);
	ENDS(to, LOC_PROT_ERR, 5);
}

TEST(err_14_until_the_peer_makes_an_ah)
{
	from = OPEN();
	to = OPEN(.no_ah = true);
	join(from, to);
	POST(from, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(to));
	ENDS(from, REM_OP_ERR, 14);
	MADE(create_ah(to->pd, from->gid));
	CHECK(exchange(from, to, 1));
}

TEST(err_15_never_answered)
{
	double start = seconds();

	from = OPEN();
	inject("link-down");
	POST(from, IBV_WR_SEND);
	ENDS(from, RESP_TIMEOUT_ERR, 15);
	inject("link-up");
	CHECK(seconds() - start < 10);
}

/* Prints its process and QP numbers, takes one message and then no more. */
TOOL(be_a_peer)
{
	to = OPEN();
	post_receive(to, 0, 8);
	printf("%d %u\n", getpid(), to->qp->qp_num);
	fflush(stdout);
	pause();
}

/* Leaves `from` with a send pending at a peer on guest1 that has answered, and gives its pid. */
static int stall_at_guest1(void)
{
	FILE *peer = MADE(popen("ferry-rsh guest1 exec build/tests/verbs be_a_peer", "r"));
	struct ibv_wc wc;
	int pid;

	from = OPEN();
	from->ah = MADE(create_ah(from->pd, gid_of(from, 1)));
	EQUAL(fscanf(peer, "%d %u", &pid, &from->peer_qpn), 2);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 0);
	POST(from, IBV_WR_SEND);
	CHECK(!poll_for(from, &wc, 0.1));
	return pid;
}

/* The peer's device must come back within peer-timeout-ms. */
TOOL(peer_is_reset)
{
	int pid = stall_at_guest1();

	shell("ferry ctl fault fatal,guest=1");
	shell("ferry-rsh guest1 'kill %d; . tools/tests/guest/lib.sh; rebind'", pid);
	ENDS(from, REM_ABORT_ERR, 8);
}

TOOL(peer_dies_then_its_machine)
{
	double start;

	shell("ferry-rsh guest1 kill -9 %d", stall_at_guest1());
	ENDS(from, REM_INV_RD_REQ_ERR, 9);

	stall_at_guest1();
	shell("ferry-rsh guest1 '(sleep 0.5; echo b >/proc/sysrq-trigger) >/dev/null 2>&1 &'");
	ENDS(from, RESP_TIMEOUT_ERR, 13);

	POST(from, IBV_WR_SEND);
	start = seconds();
	EQUAL(ibv_destroy_qp(from->qp) ?: ibv_close_device(from->context), 0);
	CHECK(seconds() - start < 0.9);
}

/* Prints how often, in 16 tries, a small message arrives before the 1 MiB write posted ahead of it. */
TOOL(count_overtaking)
{
	int overtaken = 0;

	from = OPEN(.size = 1 << 20);
	to = OPEN(.size = 1 << 20);
	join(from, to);
	for (int i = 0; i < 16; i++) {
		post_receive(to, 0, 8);
		post_receive(to, 0, 8);
		ibv_wr_start(ibv_qp_to_qp_ex(from->qp));
		add_request(from, (struct request){ IBV_WR_RDMA_WRITE_WITH_IMM, .length = 1 << 20,
						    REMOTE(to) });
		add_request(from, (struct request){ IBV_WR_SEND, .length = 8 });
		EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(from->qp)), 0);
		overtaken += next_completion(to).opcode == IBV_WC_RECV;
		ENDS(to, SUCCESS, 0);
		ENDS(from, SUCCESS, 0);
		ENDS(from, SUCCESS, 0);
	}
	printf("%d\n", overtaken);
}

/* Needs a page-budget of 1024. */
TOOL(reach_page_budget)
{
	enum {
		SIZE = 600 * PAGE,
		APART = PAGE
	};
	struct ibv_pd *pd = MADE(ibv_alloc_pd(MADE(open_device())));
	uint8_t *memory = alias_huge_pages(8 * SIZE);
	/* An iova that is a page off keeps the driver from using larger pages. */
	uint64_t iova = (uintptr_t)memory + APART;
	struct ibv_mr *first = MADE(ibv_reg_mr_iova(pd, memory, SIZE, iova, 0));

	EQUAL(ERRNO(ibv_reg_mr_iova(pd, memory, SIZE, iova, 0)), ENOMEM);
	EQUAL(ibv_dereg_mr(first), 0);
	MADE(ibv_reg_mr_iova(pd, memory, SIZE, iova, 0));
	MADE(ibv_reg_mr(pd, memory, 8 * SIZE, 0));
}

TEST(no_srq_and_no_rc)
{
	struct endpoint *ep = OPEN();
	struct ibv_qp_init_attr rc = { .send_cq = ep->cq,
				       .recv_cq = ep->cq,
				       .cap = { 1, 1, 1, 1, 0 },
				       .qp_type = IBV_QPT_RC };
	struct ibv_device_attr device;

	EQUAL(ibv_query_device(ep->context, &device), 0);
	EQUAL(device.max_srq, 0);
	EQUAL(ERRNO(ibv_create_srq(ep->pd, &(struct ibv_srq_init_attr){ .attr = { 1, 1, 0 } })),
	      EOPNOTSUPP);
	EQUAL(ERRNO(ibv_create_qp(ep->pd, &rc)), EOPNOTSUPP);
}

TEST(injected_request_faults)
{
	struct endpoint *datagram = OPEN(.ud = true);
	struct ibv_wc wc;
	double start;

	open_ends((struct wishes){ .limit_rnr = true });
	inject("request-fail,err=8,nth=2");
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE), 0);
	POST(from, IBV_WR_RDMA_WRITE);
	ENDS(from, REM_ABORT_ERR, 8);

	inject("rnr");
	post_receive(to, 0, 8);
	EQUAL(OUTCOME(from, IBV_WR_SEND), 10);

	inject("delay,ms=300");
	start = seconds();
	CHECK(OUTCOME(from, IBV_WR_SEND) == 0 && seconds() - start > 0.25);

	inject("ud-loss");
	post_receive(datagram, 0, 100);
	CHECK(OUTCOME(datagram, IBV_WR_SEND) == 0 && !poll_for(datagram, &wc, 0.2));

	inject("link-down");
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE), 13);
	inject("link-up");
	EQUAL(OUTCOME(from, IBV_WR_RDMA_WRITE), 0);
}

TOOL(peer_is_unreachable)
{
	int pid = stall_at_guest1();

	inject("unreachable,peer=1");
	ENDS(from, RESP_TIMEOUT_ERR, 13);
	expect_working_device();
	inject("link-up");
	shell("ferry-rsh guest1 kill %d", pid);
	POST(from, IBV_WR_SEND);
	ENDS(from, REM_INV_RD_REQ_ERR, 9);
}

TEST(no_verbs_of_roce)
{
	struct endpoint *ep = OPEN(.ud = true);
	struct ibv_device_attr_ex device;

	EQUAL(ibv_query_device_ex(ep->context, NULL, &device), 0);
	EQUAL(device.orig_attr.max_mw | device.orig_attr.max_mcast_grp, 0);
	EQUAL(device.orig_attr.device_cap_flags & IBV_DEVICE_XRC, 0);
	EQUAL(device.orig_attr.atomic_cap | device.odp_caps.general_caps, 0);
	EQUAL(ibv_resize_cq(ep->cq, 512), EOPNOTSUPP);
	EQUAL(ibv_attach_mcast(ep->qp, &(union ibv_gid){ .raw = { 0xff, 0x0e } }, 0), EOPNOTSUPP);
	EQUAL(ibv_detach_mcast(ep->qp, &(union ibv_gid){ .raw = { 0xff, 0x0e } }, 0), EOPNOTSUPP);
	EQUAL(ERRNO(open_xrcd(ep->context, -1, O_CREAT)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_create_srq_ex(ep->context, &(struct ibv_srq_init_attr_ex){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_open_qp(ep->context, &(struct ibv_qp_open_attr){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_reg_mr(ep->pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_alloc_td(ep->context, &(struct ibv_td_init_attr){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_import_pd(ep->context, ep->pd->handle)), EOPNOTSUPP);
	EQUAL(ibv_advise_mr(ep->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, NULL, 0), EOPNOTSUPP);
	CHECK(ibv_rereg_mr(ep->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0));
	EQUAL(errno, EOPNOTSUPP);
	ep->wishes = (struct wishes){ .xrc = true, .no_rdma = true, .depth = 1 };
	EQUAL(ERRNO(create_qp(ep)), EOPNOTSUPP);
}

TEST(no_direct_verbs_of_roce)
{
	struct endpoint *ep = OPEN(.ud = true);

	EQUAL(ferrydv_query_device(ep->context, &(struct ibv_device_attr){ 0 }), EOPNOTSUPP);
	EQUAL(ferrydv_get_qp_state(ep->qp, &(enum ibv_qp_state){ 0 }), EOPNOTSUPP);
	EQUAL(ferrydv_modify_qp(ep->qp, &ep->attr, IBV_QP_STATE), EOPNOTSUPP);
}
