// SPDX-License-Identifier: GPL-2.0
/*
 * The test cases of the module ferry_kverbs_test that run on both EFA and Ferry's RoCE device.
 * `rounds` is the module parameter that lengthens some of the cases, or 0 for their default.
 *
 * `rig` (kverbs.h) is the one set of verbs objects that the cases share: a PD, an MR, an AH, a CQ
 * and two QPs. It also has an array of slots, each of which holds one WR, that WR's data buffer,
 * and its completion.
 *
 * open_cq() takes the CQ's kind and size. open_qp() takes an index into rig.qp, the QP's type, and
 * the depth of its queues. Unless a comment says otherwise, those sizes only need to be large
 * enough. prepare_send() and prepare_recv() take a slot's index. post_sends(), post_recvs() and
 * wait_for_slots() take the first of a range of slots, and their number. send_and_verify() takes a
 * number of messages. prepare_send() and post_sends() take a seed last. A seed picks a message's
 * data, and its value is arbitrary.
 */

#include "kverbs.h"

#include <linux/scatterlist.h>

/* Every UD receive buffer starts with room for a global routing header. */
#define GRH_SIZE 40
/*
 * The lowest bit of the generation, the field of an lkey or rkey on EFA that changes when an MR is
 * registered again.
 */
#define KEY_GENERATION_BIT BIT(EFA_MR_GEN_SHIFT)

/* Clients that were built against Amazon's efa_verbs.h rely on these offsets and values. */
#define OFFSET_AFTER_WR(type, field) (offsetof(struct type, field) - sizeof(struct ib_send_wr))
static_assert(OFFSET_AFTER_WR(ib_srd_wr, ah) == 0);
static_assert(OFFSET_AFTER_WR(ib_srd_wr, remote_qpn) == 8);
static_assert(OFFSET_AFTER_WR(ib_srd_wr, remote_qkey) == 12);
static_assert(OFFSET_AFTER_WR(ib_srd_rdma_wr, remote_addr) == 16);
static_assert(OFFSET_AFTER_WR(ib_srd_rdma_wr, rkey) == 24);
static_assert(EFA_MR_GEN_MASK == 0xf00000);
static_assert(EFA_VERBS_VERSION == 1);

/* Values of a work completion's vendor_err on EFA. */
enum {
	EFA_OK = 0,
	EFA_ERR_FLUSHED = 1,
	EFA_ERR_BAD_LKEY = 5,
	EFA_ERR_BAD_RKEY = 7,
};

static int check_ud_message(enum cq_kind kind, u32 seed)
{
	const struct wr_slot *send = &rig.slots[0];
	const struct wr_slot *recv = &rig.slots[1];
	const struct ib_send_wr *bad_wr;

	CHECK_OK(open_cq(kind, 64));
	CHECK_OK(open_qp(0, IB_QPT_UD, 4));
	CHECK_OK(open_qp(1, IB_QPT_UD, 4));
	CHECK_OK(post_recvs(rig.qp[1], 1, 1));
	CHECK_OK(post_send(rig.qp[0], prepare_send(0, rig.qp[1], seed), &bad_wr));
	CHECK_OK(wait_for_slots(0, 2, TIMEOUT));

	CHECK_EQ(send->wc.status, IB_WC_SUCCESS);
	CHECK_EQ(recv->wc.status, IB_WC_SUCCESS);
	CHECK(send->wc.qp == rig.qp[0]);
	CHECK(recv->wc.qp == rig.qp[1]);
	CHECK_EQ(recv->wc.src_qp, rig.qp[0]->qp_num);
	CHECK_EQ(recv->wc.byte_len, GRH_SIZE + MESSAGE_SIZE);
	CHECK(recv->wc.wc_flags & IB_WC_WITH_IMM);
	CHECK_EQ(be32_to_cpu(recv->wc.ex.imm_data), seed);
	CHECK(has_pattern(recv->data + GRH_SIZE, MESSAGE_SIZE, seed));
	CHECK(mem_is_zero(recv->data + recv->wc.byte_len, SLOT_SIZE - recv->wc.byte_len));

	close_qp(0);
	close_qp(1);
	close_cq();
	return 0;
}

/* A UD message arrives with the right data and work completion, whoever polls the CQ. */
int case_ud(void)
{
	/* 7 and 9 are seeds. */
	CHECK_OK(check_ud_message(CQ_SOFTIRQ, 7));
	return check_ud_message(CQ_DIRECT, 9);
}

/* Checks that rig.qp[0] refuses a send WR with the given error, and names it in bad_wr. */
static int expect_send_refused(struct ib_send_wr *wr, int expected_err)
{
	const struct ib_send_wr *bad_wr;

	CHECK_EQ(post_send(rig.qp[0], wr, &bad_wr), expected_err);
	CHECK(bad_wr == wr);
	return 0;
}

static int expect_recv_refused(struct ib_recv_wr *wr, int expected_err)
{
	const struct ib_recv_wr *bad_wr;

	CHECK_EQ(post_recv(rig.qp[0], wr, &bad_wr), expected_err);
	CHECK(bad_wr == wr);
	return 0;
}

/* Runs a WR of slot 0 on rig.qp[0]. The WR must complete with the given status and vendor_err. */
static int run_efa_wr(struct ib_send_wr *wr, enum ib_wc_status status, u32 vendor_err)
{
	CHECK_OK(run_wr(rig.qp[0], wr, status));
	CHECK_EQ(rig.slots[0].wc.vendor_err, vendor_err);
	return 0;
}

/* Prepares a send from rig.qp[0] to itself. The slot's index is also the seed. */
static struct ib_send_wr *prepare_loopback_send(int slot_index)
{
	return prepare_send(slot_index, rig.qp[0], slot_index);
}

/* EFA has no RC, and cannot create an AH without sleeping. */
static int check_objects_that_efa_lacks(void)
{
	struct ib_ah *ah = rdma_create_ah(rig.pd, &rig.ah_attr, 0);

	if (!IS_ERR(ah))
		rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE);
	CHECK_EQ(PTR_ERR_OR_ZERO(ah), -EOPNOTSUPP);

	rig.qp[0] = create_qp(IB_QPT_RC, 4);
	CHECK_EQ(PTR_ERR_OR_ZERO(rig.qp[0]), -EOPNOTSUPP);
	return 0;
}

/* Creates rig.qp[0] and takes it to RTS. On the way, checks what the earlier states refuse. */
static int check_posts_before_rts(void)
{
	rig.qp[0] = create_qp(rig.reliable_qp_type, 4);
	CHECK_OK(PTR_ERR_OR_ZERO(rig.qp[0]));
	CHECK_OK(expect_send_refused(prepare_loopback_send(0), -EINVAL));
	CHECK_OK(expect_recv_refused(prepare_recv(0), -EINVAL));

	CHECK_OK(move_qp(rig.qp[0], IB_QPS_INIT));
	CHECK_OK(expect_send_refused(prepare_loopback_send(0), -EINVAL));
	return move_to_rts(rig.qp[0]);
}

/*
 * A WR with too many SGEs is refused. On EFA one more than the QP has asked for is too many. The
 * RoCE device may give a QP a few more, so there the WR has SLOT_SGES.
 */
static int check_too_many_sges(void)
{
	struct ib_send_wr *send_wr;
	struct ib_recv_wr *recv_wr;

	send_wr = prepare_loopback_send(0);
	send_wr->num_sge = on_efa() ? SEND_SGES + 1 : SLOT_SGES;
	CHECK_OK(expect_send_refused(send_wr, -EINVAL));

	recv_wr = prepare_recv(0);
	recv_wr->num_sge = on_efa() ? RECV_SGES + 1 : SLOT_SGES;
	return expect_recv_refused(recv_wr, -EINVAL);
}

/* In a list with a bad WR, the WR before the bad one is posted, and the WR after it is not. */
static int check_list_with_bad_wr(void)
{
	const struct ib_send_wr *bad_wr;
	struct ib_send_wr *first_wr;
	struct ib_send_wr *invalid_wr;

	CHECK_OK(post_recvs(rig.qp[0], 0, 1));
	first_wr = prepare_loopback_send(1);
	invalid_wr = prepare_loopback_send(2);
	first_wr->next = invalid_wr;
	invalid_wr->next = prepare_loopback_send(3);
	/* EFA refuses a WR that is not signaled, and the RoCE device has no LSO. */
	if (on_efa())
		invalid_wr->send_flags = 0;
	else
		invalid_wr->opcode = IB_WR_LSO;

	CHECK_EQ(post_send(rig.qp[0], first_wr, &bad_wr), -EINVAL);
	CHECK(bad_wr == invalid_wr);
	/* The receive in slot 0 gets the message of slot 1, whose seed is 1. */
	CHECK_OK(wait_for_slots(0, 2, TIMEOUT));
	CHECK(has_pattern(rig.slots[0].data, MESSAGE_SIZE, 1));
	return 0;
}

/* Fast-registers slot 1's data for remote reads. First checks that a bad rkey is refused. */
static int register_slot_on_efa(void)
{
	struct ib_reg_wr reg_wr = {
		.wr.wr_cqe = &rig.slots[0].cqe,
		.wr.opcode = IB_WR_REG_MR,
		.wr.send_flags = IB_SEND_SIGNALED,
		.mr = rig.mr,
		.access = IB_ACCESS_REMOTE_READ,
	};
	struct scatterlist sg;

	sg_init_table(&sg, 1);
	sg_dma_address(&sg) = rig.slots[1].dma_addr;
	sg_dma_len(&sg) = SLOT_SIZE;
	CHECK_EQ(ib_map_mr_sg(rig.mr, &sg, 1, NULL, PAGE_SIZE), 1);

	/* On EFA a key's low byte is part of the MR's number, and so cannot be changed. */
	reg_wr.key = rig.mr->rkey ^ 1;
	CHECK_OK(expect_send_refused(&reg_wr.wr, -EINVAL));

	efa_inc_fast_reg_key_gen(rig.mr);
	reg_wr.key = rig.mr->rkey;
	CHECK_OK(run_efa_wr(&reg_wr.wr, IB_WC_SUCCESS, EFA_OK));
	CHECK_EQ(rig.slots[0].wc.opcode, IB_WC_REG_MR);
	return 0;
}

/* On EFA, a fast-registered rkey works until it is invalidated, and a wrong generation fails. */
static int check_keys_on_efa(void)
{
	const u32 seed = 99;
	struct wr_slot *slot = &rig.slots[0];
	struct ib_send_wr invalidate_wr = {
		.wr_cqe = &slot->cqe,
		.opcode = IB_WR_LOCAL_INV,
		.send_flags = IB_SEND_SIGNALED,
	};
	struct ib_send_wr *read_wr;
	struct ib_send_wr *send_wr;

	CHECK_OK(register_slot_on_efa());
	fill_pattern(rig.slots[1].data, SLOT_SIZE, seed);

	read_wr = prepare_loopback_send(0);
	read_wr->opcode = IB_WR_RDMA_READ;
	read_wr->num_sge = 1;
	slot->send.srd_rdma.remote_addr = rig.mr->iova;
	slot->send.srd_rdma.rkey = rig.mr->rkey;
	CHECK(srd_wr(read_wr) == &slot->send.srd);
	CHECK(srd_rdma_wr(read_wr) == &slot->send.srd_rdma);
	CHECK_OK(run_efa_wr(read_wr, IB_WC_SUCCESS, EFA_OK));
	CHECK(has_pattern(slot->data, slot->sge[0].length, seed));

	invalidate_wr.ex.invalidate_rkey = rig.mr->rkey;
	CHECK_OK(run_efa_wr(&invalidate_wr, IB_WC_SUCCESS, EFA_OK));
	CHECK_EQ(slot->wc.opcode, IB_WC_LOCAL_INV);
	CHECK_OK(run_efa_wr(read_wr, IB_WC_REM_ACCESS_ERR, EFA_ERR_BAD_RKEY));

	/* This check comes last, since a local error may stop the QP. */
	send_wr = prepare_loopback_send(0);
	slot->sge[1].lkey ^= KEY_GENERATION_BIT;
	return run_efa_wr(send_wr, IB_WC_LOC_PROT_ERR, EFA_ERR_BAD_LKEY);
}

/* The generation, in bits 23:20 of a key, wraps without a carry into the other bits. */
static int check_key_generation_wraps(void)
{
	/* The generation is the hex digit that goes from e to f to 0. The others are arbitrary. */
	struct ib_mr mr = { .lkey = 0x01e00042, .rkey = 0x02e00042 };

	efa_inc_fast_reg_key_gen(&mr);
	CHECK_EQ(mr.lkey, 0x01f00042);
	CHECK_EQ(mr.rkey, 0x02f00042);
	efa_inc_fast_reg_key_gen(&mr);
	CHECK_EQ(mr.lkey, 0x01000042);
	CHECK_EQ(mr.rkey, 0x02000042);
	return 0;
}

/*
 * Each queue takes exactly as many WRs as ib_query_qp() reports, and refuses the next with -ENOMEM.
 */
static int check_full_queues(void)
{
	const u32 depth = 5;
	struct ib_qp_init_attr init_attr;
	struct ib_qp_attr attr;

	CHECK_OK(open_qp(0, rig.reliable_qp_type, depth));
	CHECK_OK(ib_query_qp(rig.qp[0], &attr, IB_QP_CAP, &init_attr));
	CHECK(attr.cap.max_send_wr >= depth && attr.cap.max_send_wr <= MAX_CHAIN);
	CHECK(attr.cap.max_recv_wr >= depth && attr.cap.max_recv_wr <= MAX_CHAIN);

	/* The CQ is not polled meanwhile, so no WR frees its place in a queue. */
	CHECK_OK(post_sends(rig.qp[0], 1, attr.cap.max_send_wr, 0));
	CHECK_OK(expect_send_refused(prepare_loopback_send(0), -ENOMEM));
	CHECK_OK(post_recvs(rig.qp[0], FIRST_SPARE_SLOT, attr.cap.max_recv_wr));
	CHECK_OK(expect_recv_refused(prepare_recv(0), -ENOMEM));

	CHECK_OK(move_qp(rig.qp[0], IB_QPS_ERR));
	return wait_for_slots(0, NUM_SLOTS, TIMEOUT);
}

/* The driver refuses bad objects and bad WRs, and the EFA device refuses bad lkeys and rkeys. */
int case_errors(void)
{
	CHECK_OK(open_cq(CQ_DIRECT, NUM_SLOTS));
	if (on_efa())
		CHECK_OK(check_objects_that_efa_lacks());
	CHECK_OK(check_posts_before_rts());
	CHECK_OK(check_too_many_sges());
	CHECK_OK(check_list_with_bad_wr());
	if (on_efa()) {
		CHECK_OK(check_keys_on_efa());
		CHECK_OK(check_key_generation_wraps());
	}
	close_qp(0);
	return check_full_queues();
}

/* One call can post a list of many WRs. */
int case_chain(void)
{
	unsigned int num_rounds = rounds ?: 1;

	CHECK_OK(open_cq(CQ_SOFTIRQ, 128));
	CHECK_OK(open_qp(0, rig.reliable_qp_type, 64));
	for (unsigned int i = 0; i < num_rounds; i++)
		CHECK_OK(send_and_verify(rig.qp[0], 32));
	return 0;
}

/* The driver reads WRs and SGEs correctly even if they are not aligned. */
int case_packed(void)
{
	rig.post_unaligned = true;
	return case_chain();
}

static int check_drain(enum cq_kind kind)
{
	/* The sends have the first slots, and the receives those that follow. */
	const int wrs_per_queue = 12;
	const int num_wrs = 2 * wrs_per_queue;
	const struct ib_send_wr *bad_wr;

	CHECK_OK(open_cq(kind, 128));
	CHECK_OK(open_qp(0, rig.reliable_qp_type, 16));
	CHECK_OK(open_qp(1, rig.reliable_qp_type, 16));
	CHECK_OK(connect_qps());

	/* rig.qp[1] neither receives nor sends, so none of these WRs can complete. */
	for (int i = 0; i < wrs_per_queue; i++)
		CHECK_OK(post_send(rig.qp[0], prepare_send(i, rig.qp[1], i), &bad_wr));
	CHECK_OK(post_recvs(rig.qp[0], wrs_per_queue, wrs_per_queue));
	/* Wait 50 ms to see that no send completes. */
	CHECK_EQ(wait_for_slots(0, wrs_per_queue, HZ / 20), -ETIMEDOUT);
	CHECK_EQ(count_outstanding(0, num_wrs), num_wrs);

	ib_drain_qp(rig.qp[0]);
	CHECK_EQ(count_outstanding(0, num_wrs), 0);
	for (int i = 0; i < num_wrs; i++) {
		CHECK_EQ(rig.slots[i].wc.status, IB_WC_WR_FLUSH_ERR);
		if (on_efa())
			CHECK_EQ(rig.slots[i].wc.vendor_err, EFA_ERR_FLUSHED);
	}

	/*
	 * A second drain would deliver any second completion of a WR. The rig counts such a
	 * completion in rig.num_unexpected, which fails the case.
	 */
	ib_drain_qp(rig.qp[0]);
	close_qp(0);
	close_qp(1);
	close_cq();
	return 0;
}

/* When ib_drain_qp() returns, every WR has been flushed exactly once, whoever polls the CQ. */
int case_drain(void)
{
	unsigned int num_rounds = rounds ?: 1;

	for (unsigned int i = 0; i < num_rounds; i++) {
		CHECK_OK(check_drain(CQ_SOFTIRQ));
		CHECK_OK(check_drain(CQ_WORKQUEUE));
		CHECK_OK(check_drain(CQ_DIRECT));
	}
	return 0;
}

/*
 * Runs a send and its receive, and leaves their CQEs unpolled in the CQ. The caller then destroys
 * or resets the QP, which makes the CQEs stale: they must never be delivered.
 */
static int leave_stale_cqes(struct ib_qp *qp)
{
	const int recv_slot = FIRST_SPARE_SLOT;
	const int send_slot = FIRST_SPARE_SLOT + 1;
	u32 seed = rig.next_seed;

	rig.next_seed++;
	CHECK_OK(post_recvs(qp, recv_slot, 1));
	CHECK_OK(post_sends(qp, send_slot, 1, seed));
	CHECK_OK(wait_for_data(recv_slot, seed));
	abandon_slots(recv_slot, 2);
	return 0;
}

/* Polls past the stale CQEs of earlier QPs, and past those of this QP from before a reset. */
static int poll_past_stale_cqes(struct ib_qp *qp)
{
	CHECK_OK(send_and_verify(qp, 4));
	CHECK_OK(leave_stale_cqes(qp));
	CHECK_OK(move_qp(qp, IB_QPS_RESET));
	CHECK_OK(move_to_rts(qp));
	return send_and_verify(qp, 4);
}

/*
 * The CQEs of a QP that was destroyed or reset are dropped, even if a new QP has the same number.
 */
int case_stale(void)
{
	/*
	 * If one QP is created after another, the emulated devices repeat a QP number after at most
	 * 256 QPs (on EFA, with the default max-qp). There are more rounds than that, so that old
	 * CQEs bear the numbers of new QPs.
	 */
	const unsigned int rounds_without_polling = 300;
	unsigned int num_rounds = max(rounds, rounds_without_polling + 20);
	bool qp_num_was_reused = false;
	u32 first_qp_num = 0;

	/* The CQ must hold the two stale CQEs of every round that does not poll. */
	CHECK_OK(open_cq(CQ_MANUAL, 4096));
	for (unsigned int i = 0; i < num_rounds; i++) {
		CHECK_OK(open_qp(0, rig.reliable_qp_type, 4));
		if (i == 0)
			first_qp_num = rig.qp[0]->qp_num;
		else if (rig.qp[0]->qp_num == first_qp_num)
			qp_num_was_reused = true;

		if (i >= rounds_without_polling)
			CHECK_OK(poll_past_stale_cqes(rig.qp[0]));
		CHECK_OK(leave_stale_cqes(rig.qp[0]));
		close_qp(0);
	}
	CHECK(qp_num_was_reused);
	return 0;
}

/* The queues go on working when their 16-bit running counts of posted WQEs wrap. */
int case_wrap(void)
{
	/* The depth is no power of two, so that lists of WRs straddle the ends of the queues. */
	const int depth = 61;
	/* The minimum is a little more than 2^16. */
	unsigned int num_messages = max(rounds, 70000U);

	CHECK_OK(open_cq(CQ_SOFTIRQ, 2 * depth + 1));
	CHECK_OK(open_qp(0, rig.reliable_qp_type, depth));
	/* Each message takes one seed, so next_seed counts the messages. */
	while (rig.next_seed <= num_messages)
		CHECK_OK(send_and_verify(rig.qp[0], depth));
	return 0;
}

/* Starts traffic on two QPs, and destroys them and their CQ while completions are arriving. */
static int destroy_busy_queues(enum cq_kind kind, u32 seed)
{
	const int half_chain = MAX_CHAIN / 2;
	long completions_before = atomic_long_read(&rig.num_completions);

	CHECK_OK(open_cq(kind, NUM_SLOTS));
	for (int i = 0; i < ARRAY_SIZE(rig.qp); i++) {
		CHECK_OK(open_qp(i, rig.reliable_qp_type, MAX_CHAIN));
		CHECK_OK(post_recvs(rig.qp[i], FIRST_SPARE_SLOT + i * MAX_CHAIN, MAX_CHAIN));
	}

	CHECK_OK(post_sends(rig.qp[0], 0, half_chain, seed));
	CHECK(wait_event_timeout(rig.wait_queue,
				 atomic_long_read(&rig.num_completions) > completions_before,
				 TIMEOUT));
	CHECK_OK(post_sends(rig.qp[0], half_chain, half_chain, seed));
	CHECK_OK(post_sends(rig.qp[1], MAX_CHAIN, MAX_CHAIN, seed));
	close_qp(1);
	close_qp(0);
	close_cq();

	/*
	 * A completion or an event that comes during this pause of 200 to 400 us is counted in
	 * rig.num_unexpected, which fails the case.
	 */
	abandon_slots(0, NUM_SLOTS);
	usleep_range(200, 400);
	return 0;
}

/* No callback runs after its CQ has been destroyed, even amid a storm of interrupts. */
int case_storm(void)
{
	static const enum cq_kind kinds[] = { CQ_HANDLER, CQ_SOFTIRQ, CQ_WORKQUEUE };
	unsigned int num_rounds = rounds ?: 60;

	for (unsigned int i = 0; i < num_rounds; i++)
		CHECK_OK(destroy_busy_queues(kinds[i % ARRAY_SIZE(kinds)], i));
	return 0;
}
