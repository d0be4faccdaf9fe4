// SPDX-License-Identifier: GPL-2.0
/*
 * The test rig of the module ferry_kverbs_test: the one set of verbs objects that all test cases
 * work on, and an array of slots. A slot holds one WR, that WR's data buffer, and its completion,
 * so the rig can tell if a WR completes twice or never. kverbs.h documents the public functions.
 */

#include "kverbs.h"

#include <rdma/ib_cache.h>

/* Three SGEs of this length have room for a message and a GRH. */
#define RECV_SGE_LENGTH 50

struct rig rig;

/* The latest CQ has been destroyed, so its completion handler must not be called again. */
static bool cq_is_destroyed;

/* The top byte of a multiplicative hash, so that shifted data or another seed does not match. */
static u8 pattern_byte(u32 seed, u32 offset)
{
	/* About 2^32 divided by the golden ratio. */
	const u32 hash_multiplier = 2654435761U;

	return ((seed * SLOT_SIZE + offset + 1) * hash_multiplier) >> 24;
}

void fill_pattern(u8 *data, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		data[i] = pattern_byte(seed, i);
}

bool has_pattern(const u8 *data, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		if (READ_ONCE(data[i]) != pattern_byte(seed, i))
			return false;
	return true;
}

static struct wr_slot *slot_of_cqe(struct ib_cqe *cqe)
{
	return container_of(cqe, struct wr_slot, cqe);
}

/* The completion callback of every WR. */
static void slot_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct wr_slot *slot = slot_of_cqe(wc->wr_cqe);

	if (!READ_ONCE(slot->outstanding)) {
		atomic_inc(&rig.num_unexpected);
		return;
	}
	slot->wc = *wc;
	atomic_long_inc(&rig.num_completions);
	/* Pairs with count_outstanding(), whose caller goes on to read slot->wc. */
	smp_store_release(&slot->outstanding, false);
	wake_up(&rig.wait_queue);
}

/* Makes rig.ah_attr the path from the port's first GID to itself. */
static int init_loopback_ah_attr(void)
{
	const struct ib_gid_attr *gid_attr = rdma_get_gid_attr(rig.device, PORT_NUM, 0);
	u8 hop_limit = on_efa() ? 0 : 1;
	union ib_gid dgid;
	int err = 0;

	CHECK_OK(PTR_ERR_OR_ZERO(gid_attr));
	dgid = gid_attr->gid;
	rig.ah_attr.type = rdma_ah_find_type(rig.device, PORT_NUM);
	rdma_ah_set_port_num(&rig.ah_attr, PORT_NUM);
	/* The flow label, the SGID index and the traffic class are 0. */
	rdma_ah_set_grh(&rig.ah_attr, &dgid, 0, 0, hop_limit, 0);
	/* ib_core resolves the destination's MAC address only for processes, so it is set here. */
	if (!on_efa())
		err = rdma_read_gid_l2_fields(gid_attr, NULL, rig.ah_attr.roce.dmac);
	rdma_put_gid_attr(gid_attr);
	return err;
}

static int alloc_slots(void)
{
	rig.slots = kvcalloc(NUM_SLOTS, sizeof(*rig.slots), GFP_KERNEL);
	CHECK(rig.slots);
	rig.memory =
		dma_alloc_coherent(rig.device->dma_device, MEMORY_SIZE, &rig.dma_addr, GFP_KERNEL);
	CHECK(rig.memory);

	for (int i = 0; i < NUM_SLOTS; i++) {
		rig.slots[i].cqe.done = slot_done;
		rig.slots[i].data = rig.memory + i * SLOT_SIZE;
		rig.slots[i].dma_addr = rig.dma_addr + i * SLOT_SIZE;
	}
	return 0;
}

int rig_open(struct ib_device *device)
{
	rig.device = device;
	rig.reliable_qp_type = device->ops.driver_id == RDMA_DRIVER_EFA ? EFA_QPT_SRD : IB_QPT_RC;
	init_waitqueue_head(&rig.wait_queue);
	CHECK_OK(alloc_slots());

	rig.pd = ib_alloc_pd(device, 0);
	CHECK_OK(PTR_ERR_OR_ZERO(rig.pd));
	/* The MR has room for all of rig.memory, and a page to spare. */
	rig.mr = ib_alloc_mr(rig.pd, IB_MR_TYPE_MEM_REG, MEMORY_SIZE / PAGE_SIZE + 1);
	CHECK_OK(PTR_ERR_OR_ZERO(rig.mr));
	CHECK_OK(init_loopback_ah_attr());
	rig.ah = rdma_create_ah(rig.pd, &rig.ah_attr, RDMA_CREATE_AH_SLEEPABLE);
	CHECK_OK(PTR_ERR_OR_ZERO(rig.ah));
	return 0;
}

void rig_close(void)
{
	close_qp(0);
	close_qp(1);
	close_cq();
	if (rig.srq)
		ib_destroy_srq(rig.srq);
	if (!IS_ERR_OR_NULL(rig.ah))
		rdma_destroy_ah(rig.ah, RDMA_DESTROY_AH_SLEEPABLE);
	if (!IS_ERR_OR_NULL(rig.mr))
		ib_dereg_mr(rig.mr);
	if (!IS_ERR_OR_NULL(rig.pd))
		ib_dealloc_pd(rig.pd);
	if (rig.memory)
		dma_free_coherent(rig.device->dma_device, MEMORY_SIZE, rig.memory, rig.dma_addr);
	kvfree(rig.slots);

	rig.srq = NULL;
	rig.ah = NULL;
	rig.mr = NULL;
	rig.pd = NULL;
	rig.memory = NULL;
	rig.slots = NULL;
}

/*
 * Empties a CQ from ib_create_cq(), and calls each WR's callback as ib_core does for its own CQs.
 */
static void poll_and_dispatch(struct ib_cq *cq)
{
	struct ib_wc wc;

	while (ib_poll_cq(cq, 1, &wc) > 0)
		wc.wr_cqe->done(cq, &wc);
}

static void cq_comp_handler(struct ib_cq *cq, void *cq_context)
{
	int has_missed_events;

	if (READ_ONCE(cq_is_destroyed)) {
		atomic_inc(&rig.num_unexpected);
		return;
	}
	do {
		poll_and_dispatch(cq);
		has_missed_events =
			ib_req_notify_cq(cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS);
	} while (has_missed_events > 0);
}

static bool is_from_ib_create_cq(enum cq_kind kind)
{
	return kind == CQ_MANUAL || kind == CQ_HANDLER;
}

int open_cq(enum cq_kind kind, int cqe)
{
	static const enum ib_poll_context poll_contexts[] = {
		[CQ_SOFTIRQ] = IB_POLL_SOFTIRQ,
		[CQ_WORKQUEUE] = IB_POLL_WORKQUEUE,
		[CQ_DIRECT] = IB_POLL_DIRECT,
	};
	struct ib_cq_init_attr init_attr = { .cqe = cqe };
	struct ib_cq *cq;

	if (is_from_ib_create_cq(kind))
		cq = ib_create_cq(rig.device, cq_comp_handler, NULL, NULL, &init_attr);
	else
		cq = ib_alloc_cq(rig.device, NULL, cqe, 0, poll_contexts[kind]);
	CHECK_OK(PTR_ERR_OR_ZERO(cq));

	rig.cq = cq;
	rig.cq_kind = kind;
	if (kind == CQ_HANDLER) {
		WRITE_ONCE(cq_is_destroyed, false);
		CHECK_OK(ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	}
	return 0;
}

void close_cq(void)
{
	if (!rig.cq)
		return;
	if (is_from_ib_create_cq(rig.cq_kind))
		ib_destroy_cq(rig.cq);
	else
		ib_free_cq(rig.cq);
	WRITE_ONCE(cq_is_destroyed, true);
	rig.cq = NULL;
}

struct ib_qp *create_qp(enum ib_qp_type type, u32 depth)
{
	struct ib_qp_init_attr init_attr = {
		.qp_type = type,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.send_cq = rig.cq,
		.recv_cq = rig.cq,
		.srq = rig.srq,
		.cap.max_send_wr = depth,
		.cap.max_recv_wr = depth,
		.cap.max_send_sge = SEND_SGES,
		.cap.max_recv_sge = RECV_SGES,
		.cap.max_inline_data = 32,
	};

	return ib_create_qp(rig.pd, &init_attr);
}

static int move_rc_qp(struct ib_qp *qp, enum ib_qp_state state, const struct ib_qp *peer)
{
	static const int masks[IB_QPS_ERR + 1] = {
		[IB_QPS_INIT] = IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_ACCESS_FLAGS,
		[IB_QPS_RTR] = IB_QP_AV | IB_QP_PATH_MTU | IB_QP_DEST_QPN | IB_QP_RQ_PSN |
			       IB_QP_MAX_DEST_RD_ATOMIC | IB_QP_MIN_RNR_TIMER,
		[IB_QPS_RTS] = IB_QP_SQ_PSN | IB_QP_TIMEOUT | IB_QP_RETRY_CNT | IB_QP_RNR_RETRY |
			       IB_QP_MAX_QP_RD_ATOMIC,
	};
	struct ib_qp_attr attr = {
		.qp_state = state,
		.port_num = PORT_NUM,
		.qp_access_flags = REMOTE_ACCESS,
		.ah_attr = rig.ah_attr,
		.path_mtu = IB_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = IB_RNR_TIMER_000_64,
		.timeout = 14, /* 67 ms */
		.retry_cnt = 7,
		.rnr_retry = 7, /* A send waits for its receive for ever. */
	};

	return ib_modify_qp(qp, &attr, IB_QP_STATE | masks[state]);
}

static int move_datagram_qp(struct ib_qp *qp, enum ib_qp_state state)
{
	struct ib_qp_attr attr = { .qp_state = state, .port_num = PORT_NUM, .qkey = QKEY };
	int mask = IB_QP_STATE;

	if (state == IB_QPS_INIT)
		mask |= IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY;
	if (state == IB_QPS_RTS)
		mask |= IB_QP_SQ_PSN;
	return ib_modify_qp(qp, &attr, mask);
}

int move_qp(struct ib_qp *qp, enum ib_qp_state state)
{
	if (qp->qp_type == IB_QPT_RC)
		return move_rc_qp(qp, state, qp);
	return move_datagram_qp(qp, state);
}

int move_to_rts(struct ib_qp *qp)
{
	for (enum ib_qp_state state = IB_QPS_INIT; state <= IB_QPS_RTS; state++)
		CHECK_OK(move_qp(qp, state));
	return 0;
}

static int reconnect_rc_qp(struct ib_qp *qp, const struct ib_qp *peer)
{
	for (enum ib_qp_state state = IB_QPS_RESET; state <= IB_QPS_RTS; state++)
		CHECK_OK(move_rc_qp(qp, state, peer));
	return 0;
}

int connect_qps(void)
{
	if (on_efa())
		return 0;
	CHECK_OK(reconnect_rc_qp(rig.qp[0], rig.qp[1]));
	return reconnect_rc_qp(rig.qp[1], rig.qp[0]);
}

int open_qp(int index, enum ib_qp_type type, u32 depth)
{
	rig.qp[index] = create_qp(type, depth);
	if (IS_ERR(rig.qp[index]))
		return PTR_ERR(rig.qp[index]);
	return move_to_rts(rig.qp[index]);
}

void close_qp(int index)
{
	if (!IS_ERR_OR_NULL(rig.qp[index]))
		ib_destroy_qp(rig.qp[index]);
	rig.qp[index] = NULL;
}

/* Covers the start of a slot's data with consecutive SGEs of equal length. */
static void init_sges(struct wr_slot *slot, int num_sge, u32 length)
{
	for (int i = 0; i < num_sge; i++) {
		slot->sge[i].addr = slot->dma_addr + i * length;
		slot->sge[i].length = length;
		slot->sge[i].lkey = rig.pd->local_dma_lkey;
	}
}

struct ib_send_wr *prepare_send(int slot_index, struct ib_qp *dest_qp, u32 seed)
{
	struct wr_slot *slot = &rig.slots[slot_index];

	fill_pattern(slot->data, MESSAGE_SIZE, seed);
	init_sges(slot, SEND_SGES, MESSAGE_SIZE / SEND_SGES);
	memset(&slot->send, 0, sizeof(slot->send));
	slot->send.wr = (struct ib_send_wr){
		.wr_cqe = &slot->cqe,
		.opcode = IB_WR_SEND_WITH_IMM,
		.send_flags = IB_SEND_SIGNALED,
		.ex.imm_data = cpu_to_be32(seed),
		.sg_list = slot->sge,
		.num_sge = SEND_SGES,
	};

	/* An RC QP ignores the destination. */
	if (dest_qp->qp_type == EFA_QPT_SRD) {
		slot->send.srd.ah = rig.ah;
		slot->send.srd.remote_qpn = dest_qp->qp_num;
		slot->send.srd.remote_qkey = QKEY;
	} else {
		slot->send.ud.ah = rig.ah;
		slot->send.ud.remote_qpn = dest_qp->qp_num;
		slot->send.ud.remote_qkey = QKEY;
	}
	return &slot->send.wr;
}

struct ib_recv_wr *prepare_recv(int slot_index)
{
	struct wr_slot *slot = &rig.slots[slot_index];

	memset(slot->data, 0, SLOT_SIZE);
	/*
	 * On EFA each SGE takes one entry of the receive ring, so receives of three SGEs sometimes
	 * straddle the end of the ring.
	 */
	init_sges(slot, RECV_SGES, RECV_SGE_LENGTH);
	slot->recv = (struct ib_recv_wr){
		.wr_cqe = &slot->cqe,
		.sg_list = slot->sge,
		.num_sge = RECV_SGES,
	};
	return &slot->recv;
}

static void set_outstanding(struct ib_cqe *cqe, bool outstanding)
{
	WRITE_ONCE(slot_of_cqe(cqe)->outstanding, outstanding);
}

/*
 * A WR may complete before ib_post_send() returns, so its slot is marked as outstanding first, and
 * unmarked if the WR is refused.
 */
int post_send(struct ib_qp *qp, struct ib_send_wr *wr, const struct ib_send_wr **bad_wr)
{
	int err;

	for (const struct ib_send_wr *listed = wr; listed; listed = listed->next)
		set_outstanding(listed->wr_cqe, true);
	*bad_wr = NULL;
	err = ib_post_send(qp, wr, bad_wr);
	for (const struct ib_send_wr *refused = *bad_wr; refused; refused = refused->next)
		set_outstanding(refused->wr_cqe, false);
	return err;
}

int post_recv(struct ib_qp *qp, struct ib_recv_wr *wr, const struct ib_recv_wr **bad_wr)
{
	int err;

	for (const struct ib_recv_wr *listed = wr; listed; listed = listed->next)
		set_outstanding(listed->wr_cqe, true);
	*bad_wr = NULL;
	if (qp->srq)
		err = ib_post_srq_recv(qp->srq, wr, bad_wr);
	else
		err = ib_post_recv(qp, wr, bad_wr);
	for (const struct ib_recv_wr *refused = *bad_wr; refused; refused = refused->next)
		set_outstanding(refused->wr_cqe, false);
	return err;
}

/* Copies a slot's SGEs to an odd address, and returns the copy. */
static void *unaligned_sges(struct wr_slot *slot)
{
	return memcpy(slot->unaligned.sge, slot->sge, sizeof(slot->sge));
}

static struct ib_send_wr *unaligned_send_wr(struct wr_slot *slot)
{
	slot->unaligned.send = slot->send;
	slot->unaligned.send.wr.sg_list = unaligned_sges(slot);
	return &slot->unaligned.send.wr;
}

static struct ib_recv_wr *unaligned_recv_wr(struct wr_slot *slot)
{
	slot->unaligned.recv = slot->recv;
	slot->unaligned.recv.sg_list = unaligned_sges(slot);
	return &slot->unaligned.recv;
}

int post_sends(struct ib_qp *qp, int first_slot, int count, u32 first_seed)
{
	struct ib_send_wr *list = NULL;
	const struct ib_send_wr *bad_wr;

	/* The list is built from its end. */
	for (int i = count - 1; i >= 0; i--) {
		struct ib_send_wr *wr = prepare_send(first_slot + i, qp, first_seed + i);

		if (rig.post_unaligned)
			wr = unaligned_send_wr(&rig.slots[first_slot + i]);
		wr->next = list;
		list = wr;
	}
	return post_send(qp, list, &bad_wr);
}

int post_recvs(struct ib_qp *qp, int first_slot, int count)
{
	struct ib_recv_wr *list = NULL;
	const struct ib_recv_wr *bad_wr;

	for (int i = count - 1; i >= 0; i--) {
		struct ib_recv_wr *wr = prepare_recv(first_slot + i);

		if (rig.post_unaligned)
			wr = unaligned_recv_wr(&rig.slots[first_slot + i]);
		wr->next = list;
		list = wr;
	}
	return post_recv(qp, list, &bad_wr);
}

int count_outstanding(int first_slot, int count)
{
	int num_outstanding = 0;

	for (int i = first_slot; i < first_slot + count; i++) {
		/* Pairs with slot_done(). */
		if (smp_load_acquire(&rig.slots[i].outstanding))
			num_outstanding++;
	}
	return num_outstanding;
}

void abandon_slots(int first_slot, int count)
{
	for (int i = first_slot; i < first_slot + count; i++)
		WRITE_ONCE(rig.slots[i].outstanding, false);
}

int wait_for_slots(int first_slot, int count, long timeout)
{
	unsigned long deadline = jiffies + timeout;

	while (count_outstanding(first_slot, count)) {
		if (READ_ONCE(rig.stopping))
			return -ECANCELED;
		if (time_after(jiffies, deadline))
			return -ETIMEDOUT;
		if (rig.cq_kind == CQ_DIRECT)
			ib_process_cq_direct(rig.cq, -1);
		else if (rig.cq_kind == CQ_MANUAL)
			poll_and_dispatch(rig.cq);
		/*
		 * Nothing wakes this thread if the CQ is CQ_DIRECT or CQ_MANUAL, so the thread
		 * sleeps for only one jiffy.
		 */
		wait_event_timeout(rig.wait_queue, !count_outstanding(first_slot, count), 1);
	}
	return 0;
}

int wait_for_data(int slot_index, u32 seed)
{
	unsigned long deadline = jiffies + TIMEOUT;

	while (!has_pattern(rig.slots[slot_index].data, MESSAGE_SIZE, seed)) {
		CHECK(time_before(jiffies, deadline));
		usleep_range(50, 100);
	}
	return 0;
}

int run_wr(struct ib_qp *qp, struct ib_send_wr *wr, enum ib_wc_status status)
{
	struct wr_slot *slot = slot_of_cqe(wr->wr_cqe);
	const struct ib_send_wr *bad_wr;

	CHECK_OK(post_send(qp, wr, &bad_wr));
	CHECK_OK(wait_for_slots(slot - rig.slots, 1, TIMEOUT));
	CHECK_EQ(slot->wc.status, status);
	return 0;
}

/* Waits for the slots' WRs, and returns -EIO unless all of them have succeeded. */
static int wait_for_success(int first_slot, int count)
{
	int err = wait_for_slots(first_slot, count, TIMEOUT);

	if (err)
		return err;
	for (int i = first_slot; i < first_slot + count; i++)
		if (rig.slots[i].wc.status != IB_WC_SUCCESS)
			return -EIO;
	return 0;
}

int send_and_verify(struct ib_qp *qp, int count)
{
	/* The sends have the slots from 0, and the receives those that follow. */
	const int first_recv_slot = count;
	DECLARE_BITMAP(has_arrived, MAX_CHAIN) = {};
	u32 first_seed = rig.next_seed;
	int err;

	rig.next_seed += count;
	CHECK_OK(post_recvs(qp, first_recv_slot, count));
	CHECK_OK(post_sends(qp, 0, count, first_seed));

	/*
	 * The sends are awaited first, because a failed send leaves a receive that never completes.
	 */
	err = wait_for_success(0, count);
	if (err)
		return err;
	err = wait_for_success(first_recv_slot, count);
	if (err)
		return err;

	for (int i = 0; i < count; i++) {
		const struct wr_slot *send = &rig.slots[i];
		const struct wr_slot *recv = &rig.slots[first_recv_slot + i];
		/* SRD keeps no order, so only the immediate data tells which message this is. */
		u32 seed = be32_to_cpu(recv->wc.ex.imm_data);
		u32 message_index = seed - first_seed;

		CHECK_EQ(send->wc.opcode, IB_WC_SEND);
		CHECK(send->wc.qp == qp);
		CHECK_EQ(recv->wc.opcode, IB_WC_RECV);
		CHECK(recv->wc.qp == qp);
		CHECK_EQ(recv->wc.byte_len, MESSAGE_SIZE);
		CHECK(message_index < count);
		CHECK(!test_bit(message_index, has_arrived));
		__set_bit(message_index, has_arrived);
		CHECK(has_pattern(recv->data, MESSAGE_SIZE, seed));
	}
	return 0;
}
