// SPDX-License-Identifier: GPL-2.0
/* The cases that are over when the module has loaded. */

#include "kverbs.h"

#include <linux/scatterlist.h>

#define UD_HEADROOM 40
#define KEY_GENERATION_ONE BIT(EFA_MR_GEN_SHIFT)

/* Clients that were built against Amazon's header have these offsets after their ib_send_wr. */
#define AFTER_WR(type, field) (offsetof(struct type, field) - sizeof(struct ib_send_wr))
static_assert(AFTER_WR(ib_srd_wr, ah) == 0);
static_assert(AFTER_WR(ib_srd_wr, remote_qpn) == 8);
static_assert(AFTER_WR(ib_srd_wr, remote_qkey) == 12);
static_assert(AFTER_WR(ib_srd_rdma_wr, remote_addr) == 16);
static_assert(AFTER_WR(ib_srd_rdma_wr, rkey) == 24);
static_assert(EFA_MR_GEN_MASK == 0xf00000 && EFA_VERBS_VERSION == 1);

enum {
	VENDOR_FLUSHED = 1,
	VENDOR_BAD_LKEY = 5,
	VENDOR_BAD_RKEY = 7
};

static int ud_message(enum cq_kind kind)
{
	const struct request *recv = &rig.requests[1];
	const struct ib_send_wr *bad;
	struct request *send;

	TRY(open_cq(kind, 64));
	TRY(open_qp(0, IB_QPT_UD, 4, 4));
	TRY(open_qp(1, IB_QPT_UD, 4, 4));
	TRY(post_recvs(rig.qp[1], 1, 1));
	send = prepare_send(0, rig.qp[1], kind + 7);
	TRY(post_send(rig.qp[0], &send->send.wr, &bad));
	TRY(wait_for(0, 2, TIMEOUT));

	CHECK_EQ(send->wc.status, IB_WC_SUCCESS);
	CHECK_EQ(recv->wc.status, IB_WC_SUCCESS);
	CHECK(send->wc.qp == rig.qp[0] && recv->wc.qp == rig.qp[1]);
	CHECK_EQ(recv->wc.src_qp, rig.qp[0]->qp_num);
	CHECK_EQ(recv->wc.byte_len, UD_HEADROOM + MESSAGE_SIZE);
	CHECK(recv->wc.wc_flags & IB_WC_WITH_IMM);
	CHECK_EQ(be32_to_cpu(recv->wc.ex.imm_data), kind + 7);
	CHECK(matches(recv->bytes + UD_HEADROOM, MESSAGE_SIZE, kind + 7));
	CHECK(mem_is_zero(recv->bytes + recv->wc.byte_len, SLOT_SIZE - recv->wc.byte_len));
	close_qp(0);
	close_qp(1);
	close_cq();
	return 0;
}

int case_ud(void)
{
	return ud_message(CQ_SOFTIRQ) ?: ud_message(CQ_DIRECT);
}

static int send_refused(struct ib_send_wr *wr, int errno)
{
	const struct ib_send_wr *bad;

	CHECK_EQ(post_send(rig.qp[0], wr, &bad), errno);
	CHECK(bad == wr);
	return 0;
}

static int recv_refused(struct ib_recv_wr *wr, int errno)
{
	const struct ib_recv_wr *bad;

	CHECK_EQ(post_recv(rig.qp[0], wr, &bad), errno);
	CHECK(bad == wr);
	return 0;
}

/* Runs a request that belongs to the first of the rig's. */
static int ends_with(struct ib_send_wr *wr, enum ib_wc_status status, u32 vendor_err)
{
	TRY(run_request(rig.qp[0], wr, status));
	CHECK_EQ(rig.requests[0].wc.vendor_err, vendor_err);
	return 0;
}

static struct ib_send_wr *message(int index)
{
	return &prepare_send(index, rig.qp[0], index)->send.wr;
}

static int unsupported_objects(void)
{
	struct ib_ah *ah = rdma_create_ah(rig.pd, &rig.ah_attr, 0);

	if (!IS_ERR(ah))
		rdma_destroy_ah(ah, RDMA_DESTROY_AH_SLEEPABLE);
	CHECK_EQ(PTR_ERR_OR_ZERO(ah), -EOPNOTSUPP);
	rig.qp[0] = create_qp(IB_QPT_RC, 4, 4);
	CHECK_EQ(PTR_ERR_OR_ZERO(rig.qp[0]), -EOPNOTSUPP);
	return 0;
}

static int bad_posts(void)
{
	const struct ib_send_wr *bad;
	struct ib_send_wr *wr, *good;
	struct ib_recv_wr *recv;

	rig.qp[0] = create_qp(rig.reliable, 4, 4);
	TRY(PTR_ERR_OR_ZERO(rig.qp[0]));
	TRY(send_refused(message(0), -EINVAL));
	TRY(recv_refused(&prepare_recv(0)->recv, -EINVAL));
	TRY(move_qp(rig.qp[0], IB_QPS_INIT));
	TRY(send_refused(message(0), -EINVAL));
	TRY(start_qp(rig.qp[0]));

	wr = message(0);
	wr->num_sge = on_efa() ? 3 : ARRAY_SIZE(rig.requests->sge);
	TRY(send_refused(wr, -EINVAL));
	recv = &prepare_recv(0)->recv;
	recv->num_sge = on_efa() ? 4 : ARRAY_SIZE(rig.requests->sge);
	TRY(recv_refused(recv, -EINVAL));

	/* What comes before the bad request is posted, and what comes after it is not. */
	TRY(post_recvs(rig.qp[0], 0, 1));
	good = message(1);
	wr = message(2);
	good->next = wr;
	if (on_efa())
		wr->send_flags = 0;
	else
		wr->opcode = IB_WR_LSO;
	wr->next = message(3);
	CHECK_EQ(post_send(rig.qp[0], good, &bad), -EINVAL);
	CHECK(bad == wr);
	TRY(wait_for(0, 2, TIMEOUT));
	CHECK(matches(rig.requests[0].bytes, MESSAGE_SIZE, 1));
	return 0;
}

static int bad_keys(void)
{
	struct request *request = &rig.requests[0];
	struct ib_reg_wr reg = {
		.wr.wr_cqe = &request->cqe,
		.wr.opcode = IB_WR_REG_MR,
		.wr.send_flags = IB_SEND_SIGNALED,
		.mr = rig.mr,
		.key = rig.mr->rkey ^ 1,
		.access = IB_ACCESS_REMOTE_READ,
	};
	struct ib_send_wr invalidate = reg.wr, *wr;
	struct scatterlist sg;

	sg_init_table(&sg, 1);
	sg_dma_address(&sg) = rig.requests[1].dma;
	sg_dma_len(&sg) = SLOT_SIZE;
	CHECK_EQ(ib_map_mr_sg(rig.mr, &sg, 1, NULL, PAGE_SIZE), 1);
	TRY(send_refused(&reg.wr, -EINVAL));
	efa_inc_fast_reg_key_gen(rig.mr);
	reg.key = rig.mr->rkey;
	TRY(ends_with(&reg.wr, IB_WC_SUCCESS, 0));
	CHECK_EQ(request->wc.opcode, IB_WC_REG_MR);

	fill(rig.requests[1].bytes, SLOT_SIZE, 99);
	wr = message(0);
	wr->opcode = IB_WR_RDMA_READ;
	wr->num_sge = 1;
	request->send.srd_rdma.remote_addr = rig.mr->iova;
	request->send.srd_rdma.rkey = reg.key;
	CHECK(srd_wr(wr) == &request->send.srd && srd_rdma_wr(wr) == &request->send.srd_rdma);
	TRY(ends_with(wr, IB_WC_SUCCESS, 0));
	CHECK(matches(request->bytes, request->sge[0].length, 99));

	invalidate.opcode = IB_WR_LOCAL_INV;
	invalidate.ex.invalidate_rkey = reg.key;
	TRY(ends_with(&invalidate, IB_WC_SUCCESS, 0));
	CHECK_EQ(request->wc.opcode, IB_WC_LOCAL_INV);
	TRY(ends_with(wr, IB_WC_REM_ACCESS_ERR, VENDOR_BAD_RKEY));

	/* Last, since a local error may stop the QP. */
	wr = message(0);
	request->sge[1].lkey ^= KEY_GENERATION_ONE;
	TRY(ends_with(wr, IB_WC_LOC_PROT_ERR, VENDOR_BAD_LKEY));
	return 0;
}

static int key_generations(void)
{
	struct ib_mr mr = { .lkey = 0x01e00042, .rkey = 0x02e00042 };

	efa_inc_fast_reg_key_gen(&mr);
	CHECK(mr.lkey == 0x01f00042 && mr.rkey == 0x02f00042);
	/* The generation wraps without a carry into the rest of the key. */
	efa_inc_fast_reg_key_gen(&mr);
	CHECK(mr.lkey == 0x01000042 && mr.rkey == 0x02000042);
	return 0;
}

static int full_queues(void)
{
	struct ib_qp_init_attr init;
	struct ib_qp_attr attr;

	TRY(open_qp(0, rig.reliable, 5, 5));
	TRY(ib_query_qp(rig.qp[0], &attr, IB_QP_CAP, &init));
	CHECK(in_range(attr.cap.max_send_wr, 5, MAX_CHAIN));
	CHECK(in_range(attr.cap.max_recv_wr, 5, MAX_CHAIN));

	/* Nothing is polled here, so no request gives its place back. */
	TRY(post_sends(rig.qp[0], 1, attr.cap.max_send_wr, 0));
	TRY(send_refused(message(0), -ENOMEM));
	TRY(post_recvs(rig.qp[0], FIRST_SPARE, attr.cap.max_recv_wr));
	TRY(recv_refused(&prepare_recv(0)->recv, -ENOMEM));
	TRY(move_qp(rig.qp[0], IB_QPS_ERR));
	TRY(wait_for(0, REQUESTS, TIMEOUT));
	return 0;
}

int case_errors(void)
{
	TRY(open_cq(CQ_DIRECT, REQUESTS));
	if (on_efa())
		TRY(unsupported_objects());
	TRY(bad_posts());
	if (on_efa())
		TRY(bad_keys() ?: key_generations());
	close_qp(0);
	return full_queues();
}

int case_chain(void)
{
	TRY(open_cq(CQ_SOFTIRQ, 128));
	TRY(open_qp(0, rig.reliable, 64, 64));
	for (unsigned int i = 0; i < (rounds ?: 1); i++)
		TRY(exchange(rig.qp[0], 32));
	return 0;
}

int case_packed(void)
{
	rig.packs = true;
	return case_chain();
}

static int drain_once(enum cq_kind kind)
{
	const int count = 12;
	const struct ib_send_wr *bad;

	TRY(open_cq(kind, 128));
	TRY(open_qp(0, rig.reliable, 16, 16));
	/* This one never gets a receive. */
	TRY(open_qp(1, rig.reliable, 16, 16));
	TRY(join_qps());
	for (int i = 0; i < count; i++)
		TRY(post_send(rig.qp[0], &prepare_send(i, rig.qp[1], i)->send.wr, &bad));
	TRY(post_recvs(rig.qp[0], count, count));
	CHECK_EQ(wait_for(0, count, HZ / 20), -ETIMEDOUT);
	CHECK_EQ(pending(0, 2 * count), 2 * count);

	ib_drain_qp(rig.qp[0]);
	CHECK_EQ(pending(0, 2 * count), 0);
	for (int i = 0; i < 2 * count; i++) {
		CHECK_EQ(rig.requests[i].wc.status, IB_WC_WR_FLUSH_ERR);
		CHECK(!on_efa() || rig.requests[i].wc.vendor_err == VENDOR_FLUSHED);
	}
	/* A second drain brings out whatever would complete twice. */
	ib_drain_qp(rig.qp[0]);
	close_qp(0);
	close_qp(1);
	close_cq();
	return 0;
}

int case_drain(void)
{
	for (unsigned int i = 0; i < (rounds ?: 1); i++)
		for (enum cq_kind kind = CQ_SOFTIRQ; kind <= CQ_DIRECT; kind++)
			TRY(drain_once(kind));
	return 0;
}

/* Leaves completions in the CQ that must never come out. */
static int litter(struct ib_qp *qp)
{
	u32 seed = rig.sequence++;

	TRY(post_recvs(qp, FIRST_SPARE, 1));
	TRY(post_sends(qp, FIRST_SPARE + 1, 1, seed));
	TRY(wait_for_data(FIRST_SPARE, seed));
	forget(FIRST_SPARE, 2);
	return 0;
}

int case_stale(void)
{
	/* More than the device has QPs, so that old entries bear the numbers of new QPs. */
	const unsigned int unpolled = 300;
	static DECLARE_BITMAP(numbers, U16_MAX + 1);
	unsigned int reused = 0;

	TRY(open_cq(CQ_MANUAL, 4096));
	for (unsigned int i = 0; i < max(rounds, unpolled + 20); i++) {
		TRY(open_qp(0, rig.reliable, 4, 4));
		reused += __test_and_set_bit((u16)rig.qp[0]->qp_num, numbers);
		if (i >= unpolled) {
			TRY(exchange(rig.qp[0], 4));
			TRY(litter(rig.qp[0]));
			TRY(move_qp(rig.qp[0], IB_QPS_RESET));
			TRY(start_qp(rig.qp[0]));
			TRY(exchange(rig.qp[0], 4));
		}
		TRY(litter(rig.qp[0]));
		close_qp(0);
	}
	CHECK(reused > 0);
	return 0;
}

int case_wrap(void)
{
	TRY(open_cq(CQ_SOFTIRQ, 123));
	TRY(open_qp(0, rig.reliable, 61, 61));
	while (rig.sequence <= max(rounds, 70000U))
		TRY(exchange(rig.qp[0], 61));
	return 0;
}

int case_storm(void)
{
	static const enum cq_kind kinds[] = { CQ_HANDLER, CQ_SOFTIRQ, CQ_WORKQUEUE };

	for (unsigned int i = 0; i < (rounds ?: 60); i++) {
		long before = atomic_long_read(&rig.completed);

		TRY(open_cq(kinds[i % ARRAY_SIZE(kinds)], REQUESTS));
		for (int qp = 0; qp < 2; qp++) {
			TRY(open_qp(qp, rig.reliable, MAX_CHAIN, MAX_CHAIN));
			TRY(post_recvs(rig.qp[qp], FIRST_SPARE + qp * MAX_CHAIN, MAX_CHAIN));
		}
		TRY(post_sends(rig.qp[0], 0, MAX_CHAIN / 2, i));
		CHECK(wait_event_timeout(rig.wait, atomic_long_read(&rig.completed) > before,
					 TIMEOUT));
		TRY(post_sends(rig.qp[0], MAX_CHAIN / 2, MAX_CHAIN / 2, i));
		TRY(post_sends(rig.qp[1], MAX_CHAIN, MAX_CHAIN, i));
		close_qp(1);
		close_qp(0);
		close_cq();
		forget(0, REQUESTS);
		/* Time for a late event to show. */
		usleep_range(200, 400);
	}
	return 0;
}
