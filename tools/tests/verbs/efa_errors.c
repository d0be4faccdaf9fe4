// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of each way in which a WR fails on EFA's SRD transport, and of the verbs that EFA refuses.
 * They run under Ferry's driver and, except for peer_is_reset and misuse_kernel_keys_on_efa, under
 * the kernel's own efa driver. A test named err_N_* causes the vendor_err N, which efa.h names. The
 * tools peer_*() cause 8 and 13, and efa_hardware.c has the test for 18. The file also tests
 * injected faults, whether a send overtakes a write (count_overtaking), and the limit on MRs' pages
 * (reach_page_budget).
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which this file
 * or a script in tools/tests/guest starts in a guest. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of transfer_and_verify() is an arbitrary
 * seed for the data. inject() and `ferry ctl fault` make the device misbehave. ferry-rsh runs a
 * command in another guest.
 */

#include "efa.h"
#include "mappings.h"

#include <infiniband/ferrydv.h>

/* Opens a pair whose requester has the given options, and whose responder has the default ones. */
static void open_pair_with_requester(struct endpoint_options options)
{
	requester = open_endpoint(options);
	responder = OPEN_ENDPOINT();
	connect_endpoints(requester, responder);
}

/* Moving a QP to ERR flushes its receive, and its send that was waiting for the peer's receive. */
TEST(err_1_flushed)
{
	OPEN_PAIR();
	post_recv(requester, 0, 8);
	POST_WR(requester, IBV_WR_SEND);
	EQUAL(set_qp_state(requester->qp, IBV_QPS_ERR), 0);
	EXPECT_EFA_WC(requester, IBV_WC_WR_FLUSH_ERR, EFA_ERR_FLUSHED);
	EXPECT_EFA_WC(requester, IBV_WC_WR_FLUSH_ERR, EFA_ERR_FLUSHED);
}

/* Destroying an AH flushes the outstanding sends that use it. */
TEST(err_1_ah_destroyed)
{
	OPEN_PAIR();
	POST_WR(requester, IBV_WR_SEND);
	EQUAL(ibv_destroy_ah(requester->ah), 0);
	EXPECT_EFA_WC(requester, IBV_WC_WR_FLUSH_ERR, EFA_ERR_FLUSHED);
}

/* An RDMA write cannot have inline data, unless its QP has EFADV_QP_FLAGS_INLINE_WRITE. */
TEST(err_2_inline_write)
{
	struct ibv_qp_ex *qp;

	OPEN_PAIR();
	qp = ibv_qp_to_qp_ex(requester->qp);
	ibv_wr_start(qp);
	add_wr(requester, WR(IBV_WR_RDMA_WRITE, REMOTE_BUFFER(responder)));
	ibv_wr_set_inline_data(qp, requester->buffer, 8);
	EQUAL(ibv_wr_complete(qp), 0);
	EXPECT_EFA_WC(requester, IBV_WC_LOC_QP_OP_ERR, EFA_ERR_MALFORMED_WQE);
}

/* The control field of a send WQE. drivers/infiniband/hw/ferry/abi has the whole layout. */
enum {
	WQE_OPCODE_FAST_REG = 3,
	WQE_OPCODE_INVALIDATE = 4,
	WQE_OPCODE_UNDEFINED = 9,
	WQE_RESERVED_BIT = 1 << 6,
	/* The WQE has metadata, and is both the first and the last of its WR. */
	WQE_REQUIRED_BITS = 1 << 7 | 1 << 10 | 1 << 11,
	WQE_SIGNALED = 1 << 12,
};

/* A send WQE, seen as a fast registration or as the 64-bit words in which it is written. */
union efa_send_wqe {
	struct {
		uint16_t req_id;
		uint16_t control;
		uint8_t addressing[28];
		/* An invalidation has only the key. */
		uint32_t key;
		uint8_t access;
		uint8_t page_shift;
		uint16_t reserved;
		uint64_t iova;
		uint64_t length;
		uint64_t page_address;
	};
	uint64_t words[8];
};

/*
 * Runs a WQE that libefa cannot make, by writing it into the send queue, and returns its
 * vendor_err. `control` has the opcode and any further bits. `key` is the key to register or
 * invalidate, or 0 if the opcode needs none. The endpoint must be the only one of the process, and
 * must have run no other WR.
 */
static uint32_t run_raw_wqe(struct endpoint *ep, uint16_t control, uint32_t key)
{
	/* The index of the next WQE in the send queue. No test runs enough WQEs to wrap it. */
	static uint32_t wqe_index;
	const union efa_send_wqe wqe = {
		.control = WQE_REQUIRED_BITS | WQE_SIGNALED | control,
		.key = key,
		.access = READ_WRITE_ACCESS,
		.page_shift = PAGE_SHIFT,
		.length = PAGE,
	};
	struct mapping mappings[NUM_EFA_MAPPINGS];
	volatile union efa_send_wqe *send_queue;

	EQUAL(list_mappings(mappings, COUNT(mappings)), NUM_EFA_MAPPINGS);
	send_queue = (volatile union efa_send_wqe *)mappings[EFA_SQ_RING].start;

	/*
	 * libefa accepts a CQE only for a WR that it has posted, so a real WR is posted. While the
	 * QP is in SQD, the device leaves that WR's WQE alone, and the WQE can be overwritten.
	 */
	EQUAL(set_qp_state(ep->qp, IBV_QPS_SQD), 0);
	POST_WR(ep, IBV_WR_SEND);
	for (size_t i = 0; i < COUNT(wqe.words); i++)
		send_queue[wqe_index].words[i] = wqe.words[i];
	wqe_index++;
	EQUAL(set_qp_state(ep->qp, IBV_QPS_RTS), 0);
	return wait_for_wc(ep).vendor_err;
}

TEST(err_3_unknown_operation)
{
	struct endpoint *ep = OPEN_ENDPOINT();

	EQUAL(run_raw_wqe(ep, WQE_OPCODE_UNDEFINED, 0), EFA_ERR_UNSUPPORTED_OPCODE);
}

/*
 * misuse_kernel_keys_on_efa DMA_LKEY FAST_REG_KEY CANARY_ADDRESS
 *
 * A process must not be able to use a kernel client's keys, nor to register physical memory. The
 * arguments come from the case "key" of tools/tests/kernel/main.c: that test module's DMA lkey, the
 * key of its MR for fast registration, and the DMA address of its canary, a buffer that the module
 * afterwards checks to be unchanged.
 */
TOOL(misuse_kernel_keys_on_efa)
{
	uint32_t kernel_keys[] = { strtoul(argument(0), NULL, 0), strtoul(argument(1), NULL, 0) };
	uint64_t canary = strtoull(argument(2), NULL, 0);
	struct endpoint *ep = OPEN_ENDPOINT();

	/* This WQE uses no key. It checks that the device refuses a reserved control bit. */
	EQUAL(run_raw_wqe(ep, WQE_RESERVED_BIT, 0), EFA_ERR_MALFORMED_WQE);
	EQUAL(run_raw_wqe(ep, WQE_OPCODE_FAST_REG, ep->mr->lkey), EFA_ERR_BAD_LKEY);
	EQUAL(run_raw_wqe(ep, WQE_OPCODE_INVALIDATE, ep->mr->lkey), EFA_ERR_BAD_LKEY);
	for (size_t i = 0; i < COUNT(kernel_keys); i++) {
		EQUAL(run_raw_wqe(ep, WQE_OPCODE_FAST_REG, kernel_keys[i]), EFA_ERR_BAD_LKEY);
		EQUAL(run_raw_wqe(ep, WQE_OPCODE_INVALIDATE, kernel_keys[i]), EFA_ERR_BAD_LKEY);
	}

	for (size_t i = 0; i < COUNT(kernel_keys); i++) {
		EXPECT_VENDOR_ERR(ep, EFA_ERR_BAD_LKEY, IBV_WR_RDMA_READ, .length = 8,
				  .addr = canary, .lkey = kernel_keys[i], REMOTE_BUFFER(ep));
		EXPECT_VENDOR_ERR(ep, EFA_ERR_BAD_LKEY, IBV_WR_RDMA_WRITE, .length = 8,
				  .addr = canary, .lkey = kernel_keys[i], REMOTE_BUFFER(ep));
		EXPECT_VENDOR_ERR(ep, EFA_ERR_BAD_RKEY, IBV_WR_RDMA_WRITE, .length = 8,
				  .remote_addr = canary, .rkey = kernel_keys[i]);
	}
}

TEST(err_4_ah_of_another_pd)
{
	OPEN_PAIR();
	requester->ah = responder->ah;
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_LOC_QP_OP_ERR, EFA_ERR_BAD_AH);
}

/* The lkey belongs to another PD. */
TEST(err_5_bad_lkey)
{
	OPEN_PAIR();
	POST_WR(requester, IBV_WR_SEND, .length = 8, .lkey = responder->mr->lkey);
	EXPECT_EFA_WC(requester, IBV_WC_LOC_PROT_ERR, EFA_ERR_BAD_LKEY);
}

/* A send one byte longer than max_msg_sz fails, and one of exactly that length works. */
TEST(err_6_too_long)
{
	OPEN_PAIR();
	POST_WR(requester, IBV_WR_SEND, .length = EFA_MAX_SEND_LENGTH + 1);
	EXPECT_EFA_WC(requester, IBV_WC_LOC_LEN_ERR, EFA_ERR_BAD_LENGTH);
	post_recv(responder, 0, EFA_MAX_SEND_LENGTH);
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_SEND, .length = EFA_MAX_SEND_LENGTH);
}

/* The rkey belongs to another PD than the responder's. Unlike RC, SRD survives the error. */
TEST(err_7_bad_rkey)
{
	OPEN_PAIR();
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(requester));
	EXPECT_EFA_WC(requester, IBV_WC_REM_ACCESS_ERR, EFA_ERR_BAD_RKEY);
	CHECK(transfer_and_verify(requester, responder, 1));
}

/* The destination QP is first in the error state, and then destroyed. */
TEST(err_9_no_such_qp)
{
	OPEN_PAIR();
	EQUAL(set_qp_state(responder->qp, IBV_QPS_ERR), 0);
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_REM_INV_RD_REQ_ERR, EFA_ERR_BAD_DEST_QP);

	close_endpoint(responder);
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_REM_INV_RD_REQ_ERR, EFA_ERR_BAD_DEST_QP);
}

TEST(err_10_receiver_not_ready)
{
	open_pair_with_requester(
		(struct endpoint_options){ .set_rnr_retry = true, .rnr_retry = 2 });
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_RNR_RETRY_EXC_ERR, EFA_ERR_RNR);
	CHECK(transfer_and_verify(requester, responder, 1));
}

TEST(err_11_receive_too_short)
{
	OPEN_PAIR();
	post_recv(responder, 0, 8);
	POST_WR(requester, IBV_WR_SEND, .length = 9);
	EXPECT_EFA_WC(requester, IBV_WC_REM_INV_REQ_ERR, EFA_ERR_PEER_RECV_TOO_SHORT);
	EXPECT_EFA_WC(responder, IBV_WC_LOC_LEN_ERR, EFA_ERR_BAD_LENGTH);
}

/* The receive's SGE lies just beyond the end of its MR. */
TEST(err_12_bad_receive)
{
	OPEN_PAIR();
	post_recv(responder, responder->options.buffer_size, 8);
	POST_WR(requester, IBV_WR_SEND, .length = 8);
	EXPECT_EFA_WC(requester, IBV_WC_BAD_RESP_ERR, EFA_ERR_PEER_RECV_FAULTY);
	EXPECT_EFA_WC(responder, IBV_WC_LOC_PROT_ERR, EFA_ERR_BAD_LKEY);
}

/* EFA serves an RDMA write only if the responder has an AH for the requester. */
TEST(err_14_until_the_peer_makes_an_ah)
{
	requester = OPEN_ENDPOINT();
	responder = OPEN_ENDPOINT(.no_ah = true);
	connect_endpoints(requester, responder);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
	EXPECT_EFA_WC(requester, IBV_WC_REM_OP_ERR, EFA_ERR_PEER_HAS_NO_AH);

	MADE(create_ah(responder->pd, requester->gid));
	CHECK(transfer_and_verify(requester, responder, 1));
}

/*
 * The link is down from before the first send, which must time out within seconds. The endpoint
 * sends to itself: link-down stops even the traffic within one device.
 */
TEST(err_15_never_answered)
{
	double start = seconds();

	requester = OPEN_ENDPOINT();
	inject("link-down");
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_RESP_TIMEOUT_ERR, EFA_ERR_PEER_NEVER_ANSWERED);
	inject("link-up");
	/* The device gives up after 1 s by default. The bound leaves room for a slow host. */
	CHECK(seconds() - start < 10);
}

/*
 * Runs on guest1, the second guest, until killed. Prints its PID and QP number, and receives one
 * message.
 */
TOOL(be_a_peer)
{
	responder = OPEN_ENDPOINT();
	post_recv(responder, 0, 8);
	printf("%d %u\n", getpid(), responder->qp->qp_num);
	fflush(stdout);
	pause();
}

/*
 * Starts be_a_peer on guest1, and returns its PID there. Opens `requester`, and leaves it with one
 * send that the peer has answered, and a second send that waits for a receive.
 */
static int stall_send_at_guest1(void)
{
	FILE *peer_output = MADE(popen("ferry-rsh guest1 exec build/tests/verbs be_a_peer", "r"));
	int peer_pid;

	requester = OPEN_ENDPOINT();
	requester->ah = MADE(create_ah(requester->pd, efa_gid_of_guest(requester, 1)));
	EQUAL(fscanf(peer_output, "%d %u", &peer_pid, &requester->dest_qp_num), 2);
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_SEND);
	POST_WR(requester, IBV_WR_SEND);
	CHECK(cq_stays_empty(requester));
	return peer_pid;
}

/*
 * A waiting send is aborted if the peer's device is reset. `ferry run --set peer-timeout-ms`, the
 * time after which a silent peer is given up, must be longer than that device needs to come back.
 */
TOOL(peer_is_reset)
{
	int peer_pid = stall_send_at_guest1();

	/*
	 * Stop guest1's device. The shell function `rebind` of lib.sh then unbinds and binds its
	 * driver, which resets the device.
	 */
	shell("ferry ctl fault fatal,guest=1");
	shell("ferry-rsh guest1 'kill %d; . tools/tests/guest/lib.sh; rebind'", peer_pid);
	EXPECT_EFA_WC(requester, IBV_WC_REM_ABORT_ERR, EFA_ERR_PEER_WAS_RESET);
}

/*
 * A waiting send fails in one way if the peer's process dies, and in another if the peer's guest
 * dies.
 */
TOOL(peer_dies_then_its_machine)
{
	/* Just below the 1 s after which the device by default gives up on a silent peer. */
	const double peer_timeout_seconds = 0.9;
	int peer_pid = stall_send_at_guest1();
	double start;

	shell("ferry-rsh guest1 kill -9 %d", peer_pid);
	EXPECT_EFA_WC(requester, IBV_WC_REM_INV_RD_REQ_ERR, EFA_ERR_BAD_DEST_QP);

	stall_send_at_guest1();
	/* Reboot guest1 abruptly. The delay lets the remote shell return first. */
	shell("ferry-rsh guest1 '(sleep 0.5; echo b >/proc/sysrq-trigger) >/dev/null 2>&1 &'");
	EXPECT_EFA_WC(requester, IBV_WC_RESP_TIMEOUT_ERR, EFA_ERR_PEER_STOPPED_ANSWERING);

	/* Destroying a QP does not wait for its sends to the dead guest to time out. */
	POST_WR(requester, IBV_WR_SEND);
	start = seconds();
	EQUAL(ibv_destroy_qp(requester->qp), 0);
	EQUAL(ibv_close_device(requester->context), 0);
	CHECK(seconds() - start < peer_timeout_seconds);
}

/* A waiting send times out if the path to the peer is cut, and local traffic is not affected. */
TOOL(peer_is_unreachable)
{
	int peer_pid = stall_send_at_guest1();

	inject("unreachable,peer=1");
	EXPECT_EFA_WC(requester, IBV_WC_RESP_TIMEOUT_ERR, EFA_ERR_PEER_STOPPED_ANSWERING);
	expect_working_device();

	/*
	 * With the path restored, guest1's device answers again, and reports that the QP is gone.
	 */
	inject("link-up");
	shell("ferry-rsh guest1 kill %d", peer_pid);
	POST_WR(requester, IBV_WR_SEND);
	EXPECT_EFA_WC(requester, IBV_WC_REM_INV_RD_REQ_ERR, EFA_ERR_BAD_DEST_QP);
}

/*
 * Prints how often, in 16 tries, a small send arrives before a large write that was posted first.
 */
TOOL(count_overtaking)
{
	const uint32_t write_length = 1 << 20;
	int num_overtaken = 0;

	OPEN_PAIR(.buffer_size = write_length);
	for (int i = 0; i < 16; i++) {
		struct ibv_wc first_arrival;

		post_recv(responder, 0, 8);
		post_recv(responder, 0, 8);
		ibv_wr_start(ibv_qp_to_qp_ex(requester->qp));
		add_wr(requester, WR(IBV_WR_RDMA_WRITE_WITH_IMM, .length = write_length,
				     REMOTE_BUFFER(responder)));
		add_wr(requester, WR(IBV_WR_SEND, .length = 8));
		EQUAL(ibv_wr_complete(ibv_qp_to_qp_ex(requester->qp)), 0);

		first_arrival = wait_for_wc(responder);
		if (first_arrival.opcode == IBV_WC_RECV)
			num_overtaken++;
		EXPECT_EFA_WC(responder, IBV_WC_SUCCESS, EFA_OK);
		EXPECT_EFA_WC(requester, IBV_WC_SUCCESS, EFA_OK);
		EXPECT_EFA_WC(requester, IBV_WC_SUCCESS, EFA_OK);
	}
	printf("%d\n", num_overtaken);
}

/*
 * The device limits the pages of all MRs together to its page budget, and a huge page counts as
 * one. The test needs `ferry run --set page-budget=1024`.
 */
TOOL(reach_page_budget)
{
	/* One MR of this length fits in the budget, and two do not. */
	const size_t length = 600 * PAGE;
	struct ibv_context *context = MADE(open_device());
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	uint8_t *memory = map_aliased_huge_pages(8 * length);
	/* An iova that is one page off the address keeps the driver from using huge pages. */
	uint64_t iova = (uintptr_t)memory + PAGE;
	struct ibv_mr *first_mr = MADE(ibv_reg_mr_iova(pd, memory, length, iova, 0));

	EQUAL(ERRNO(ibv_reg_mr_iova(pd, memory, length, iova, 0)), ENOMEM);
	EQUAL(ibv_dereg_mr(first_mr), 0);
	MADE(ibv_reg_mr_iova(pd, memory, length, iova, 0));
	/* A much longer MR still fits if it can use huge pages. */
	MADE(ibv_reg_mr(pd, memory, 8 * length, 0));
}

TEST(no_srq_and_no_rc)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_srq_init_attr srq_init_attr = { .attr = { .max_wr = 1, .max_sge = 1 } };
	struct ibv_qp_init_attr rc_init_attr = {
		.qp_type = IBV_QPT_RC,
		.send_cq = ep->cq,
		.recv_cq = ep->cq,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_device_attr device_attr;

	EQUAL(ibv_query_device(ep->context, &device_attr), 0);
	EQUAL(device_attr.max_srq, 0);
	EQUAL(ERRNO(ibv_create_srq(ep->pd, &srq_init_attr)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_create_qp(ep->pd, &rc_init_attr)), EOPNOTSUPP);
}

/* The faults request-fail, rnr, delay, ud-loss and link-down have their documented effects. */
TEST(injected_request_faults)
{
	struct endpoint *ud_endpoint = OPEN_ENDPOINT(.ud = true);
	struct ibv_wc wc;
	double start;

	open_pair_with_requester(
		(struct endpoint_options){ .set_rnr_retry = true, .rnr_retry = 0 });
	/* The second send WR from now fails with the vendor_err 8, EFA_ERR_PEER_WAS_RESET. */
	inject("request-fail,err=8,nth=2");
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_RDMA_WRITE);
	POST_WR(requester, IBV_WR_RDMA_WRITE);
	EXPECT_EFA_WC(requester, IBV_WC_REM_ABORT_ERR, EFA_ERR_PEER_WAS_RESET);

	/* The next message gets an RNR NAK although a receive is posted, and rnr_retry is 0. */
	inject("rnr");
	post_recv(responder, 0, 8);
	EXPECT_VENDOR_ERR(requester, EFA_ERR_RNR, IBV_WR_SEND);

	/*
	 * The next send WR is delayed by 0.3 s, and takes the receive that the refused send has
	 * left. The check allows for some inaccuracy.
	 */
	inject("delay,ms=300");
	start = seconds();
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_SEND);
	CHECK(seconds() - start > 0.25);

	/* The next UD message is lost. */
	inject("ud-loss");
	post_recv(ud_endpoint, 0, 100);
	EXPECT_VENDOR_ERR(ud_endpoint, EFA_OK, IBV_WR_SEND);
	CHECK(!poll_cq_within(ud_endpoint, &wc, 2 * QUIET_SECONDS));

	inject("link-down");
	EXPECT_VENDOR_ERR(requester, EFA_ERR_PEER_STOPPED_ANSWERING, IBV_WR_RDMA_WRITE);
	inject("link-up");
	EXPECT_VENDOR_ERR(requester, EFA_OK, IBV_WR_RDMA_WRITE);
}

/*
 * Ferry's driver serves both devices. On EFA it neither advertises nor accepts what only RoCE has.
 */
TEST(no_verbs_of_roce)
{
	struct endpoint *ep = OPEN_ENDPOINT(.ud = true);
	struct ibv_device_attr_ex attr;

	EQUAL(ibv_query_device_ex(ep->context, NULL, &attr), 0);
	EQUAL(attr.orig_attr.max_mw, 0);
	EQUAL(attr.orig_attr.max_mcast_grp, 0);
	EQUAL(attr.orig_attr.device_cap_flags & IBV_DEVICE_XRC, 0);
	EQUAL(attr.orig_attr.atomic_cap, IBV_ATOMIC_NONE);
	EQUAL(attr.odp_caps.general_caps, 0);

	EQUAL(ibv_resize_cq(ep->cq, 512), EOPNOTSUPP);
	EQUAL(ibv_attach_mcast(ep->qp, &ANY_MULTICAST_GID, 0), EOPNOTSUPP);
	EQUAL(ibv_detach_mcast(ep->qp, &ANY_MULTICAST_GID, 0), EOPNOTSUPP);
	EQUAL(ERRNO(create_private_xrcd(ep->context)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_create_srq_ex(ep->context, &(struct ibv_srq_init_attr_ex){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_open_qp(ep->context, &(struct ibv_qp_open_attr){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_alloc_mw(ep->pd, IBV_MW_TYPE_1)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_reg_mr(ep->pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND)), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_alloc_td(ep->context, &(struct ibv_td_init_attr){})), EOPNOTSUPP);
	EQUAL(ERRNO(ibv_import_pd(ep->context, ep->pd->handle)), EOPNOTSUPP);
	EQUAL(ibv_advise_mr(ep->pd, IBV_ADVISE_MR_ADVICE_PREFETCH, 0, NULL, 0), EOPNOTSUPP);
	CHECK(ibv_rereg_mr(ep->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) != 0);
	EQUAL(errno, EOPNOTSUPP);

	/*
	 * create_qp() takes the QP's type from the options, so it then asks for an XRC QP. no_rdma
	 * and depth make the rest of the request valid, so that only the type can be refused.
	 */
	ep->options = (struct endpoint_options){ .xrc = true, .no_rdma = true, .depth = 1 };
	EQUAL(ERRNO(create_qp(ep)), EOPNOTSUPP);
}

/*
 * libferry is the RoCE device's provider. Those of its direct verbs, ferrydv_*(), that check their
 * arguments must refuse objects of EFA's provider, libefa.
 */
TEST(no_direct_verbs_of_roce)
{
	struct endpoint *ep = OPEN_ENDPOINT(.ud = true);
	struct ibv_device_attr device_attr;
	enum ibv_qp_state state;

	EQUAL(ferrydv_query_device(ep->context, &device_attr), EOPNOTSUPP);
	EQUAL(ferrydv_get_qp_state(ep->qp, &state), EOPNOTSUPP);
	EQUAL(ferrydv_modify_qp(ep->qp, &ep->attr, IBV_QP_STATE), EOPNOTSUPP);
}
