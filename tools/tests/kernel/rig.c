// SPDX-License-Identifier: GPL-2.0
/* Objects on one device, and requests whose every completion is accounted for. */

#include "kverbs.h"

#include <rdma/ib_cache.h>

struct rig rig;

static bool cq_destroyed;

static u8 pattern(u32 seed, u32 offset)
{
	return ((seed * SLOT_SIZE + offset + 1) * 2654435761U) >> 24;
}

void fill(u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(seed, i);
}

bool matches(const u8 *bytes, size_t length, u32 seed)
{
	for (size_t i = 0; i < length; i++)
		if (READ_ONCE(bytes[i]) != pattern(seed, i))
			return false;
	return true;
}

static struct request *request_of(struct ib_cqe *cqe)
{
	return container_of(cqe, struct request, cqe);
}

static void request_done(struct ib_cq *cq, struct ib_wc *wc)
{
	struct request *request = request_of(wc->wr_cqe);

	if (!READ_ONCE(request->pending)) {
		atomic_inc(&rig.surplus);
		return;
	}
	request->wc = *wc;
	atomic_long_inc(&rig.completed);
	/* Pairs with pending(), whose caller goes on to read the completion. */
	smp_store_release(&request->pending, false);
	wake_up(&rig.wait);
}

static int address_own_port(void)
{
	const struct ib_gid_attr *own = rdma_get_gid_attr(rig.device, 1, 0);
	union ib_gid gid;
	int err = 0;

	TRY(PTR_ERR_OR_ZERO(own));
	gid = own->gid;
	rig.ah_attr.type = rdma_ah_find_type(rig.device, 1);
	rdma_ah_set_port_num(&rig.ah_attr, 1);
	rdma_ah_set_grh(&rig.ah_attr, &gid, 0, 0, !on_efa(), 0);
	/* The core looks the next hop up only for processes. */
	if (!on_efa())
		err = rdma_read_gid_l2_fields(own, NULL, rig.ah_attr.roce.dmac);
	rdma_put_gid_attr(own);
	return err;
}

int rig_open(struct ib_device *device)
{
	rig.device = device;
	rig.reliable = device->ops.driver_id == RDMA_DRIVER_EFA ? EFA_QPT_SRD : IB_QPT_RC;
	init_waitqueue_head(&rig.wait);
	rig.requests = kvcalloc(REQUESTS, sizeof(*rig.requests), GFP_KERNEL);
	rig.memory = dma_alloc_coherent(device->dma_device, MEMORY_SIZE, &rig.dma, GFP_KERNEL);
	CHECK(rig.requests && rig.memory);
	for (int i = 0; i < REQUESTS; i++) {
		rig.requests[i].cqe.done = request_done;
		rig.requests[i].bytes = rig.memory + i * SLOT_SIZE;
		rig.requests[i].dma = rig.dma + i * SLOT_SIZE;
	}

	rig.pd = ib_alloc_pd(device, 0);
	TRY(PTR_ERR_OR_ZERO(rig.pd));
	rig.mr = ib_alloc_mr(rig.pd, IB_MR_TYPE_MEM_REG, MEMORY_SIZE / PAGE_SIZE + 1);
	TRY(PTR_ERR_OR_ZERO(rig.mr));
	TRY(address_own_port());
	rig.ah = rdma_create_ah(rig.pd, &rig.ah_attr, RDMA_CREATE_AH_SLEEPABLE);
	TRY(PTR_ERR_OR_ZERO(rig.ah));
	return 0;
}

/* It may be called again, and after a rig_open() that failed. */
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
		dma_free_coherent(rig.device->dma_device, MEMORY_SIZE, rig.memory, rig.dma);
	kvfree(rig.requests);
	rig.srq = NULL;
	rig.ah = NULL;
	rig.mr = NULL;
	rig.pd = NULL;
	rig.memory = NULL;
	rig.requests = NULL;
}

static void poll_by_hand(struct ib_cq *cq)
{
	struct ib_wc wc;

	while (ib_poll_cq(cq, 1, &wc) > 0)
		wc.wr_cqe->done(cq, &wc);
}

static void cq_handler(struct ib_cq *cq, void *context)
{
	if (READ_ONCE(cq_destroyed)) {
		atomic_inc(&rig.surplus);
		return;
	}
	do {
		poll_by_hand(cq);
	} while (ib_req_notify_cq(cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS) > 0);
}

int open_cq(enum cq_kind kind, int depth)
{
	static const enum ib_poll_context contexts[] = {
		[CQ_SOFTIRQ] = IB_POLL_SOFTIRQ,
		[CQ_WORKQUEUE] = IB_POLL_WORKQUEUE,
		[CQ_DIRECT] = IB_POLL_DIRECT,
	};
	struct ib_cq_init_attr attr = { .cqe = depth };
	struct ib_cq *cq;

	if (kind < CQ_MANUAL)
		cq = ib_alloc_cq(rig.device, NULL, depth, 0, contexts[kind]);
	else
		cq = ib_create_cq(rig.device, cq_handler, NULL, NULL, &attr);
	TRY(PTR_ERR_OR_ZERO(cq));
	rig.cq = cq;
	rig.cq_kind = kind;
	if (kind == CQ_HANDLER) {
		WRITE_ONCE(cq_destroyed, false);
		TRY(ib_req_notify_cq(cq, IB_CQ_NEXT_COMP));
	}
	return 0;
}

void close_cq(void)
{
	if (!rig.cq)
		return;
	if (rig.cq_kind < CQ_MANUAL)
		ib_free_cq(rig.cq);
	else
		ib_destroy_cq(rig.cq);
	WRITE_ONCE(cq_destroyed, true);
	rig.cq = NULL;
}

struct ib_qp *create_qp(enum ib_qp_type type, u32 sends, u32 receives)
{
	struct ib_qp_init_attr init = {
		.qp_type = type,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.send_cq = rig.cq,
		.recv_cq = rig.cq,
		.srq = rig.srq,
		.cap.max_send_wr = sends,
		.cap.max_recv_wr = receives,
		.cap.max_send_sge = 2,
		.cap.max_recv_sge = 3,
		.cap.max_inline_data = 32,
	};

	return ib_create_qp(rig.pd, &init);
}

static int move_connected(struct ib_qp *qp, enum ib_qp_state state, const struct ib_qp *peer)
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
		.port_num = 1,
		.qp_access_flags = REMOTE_ACCESS,
		.ah_attr = rig.ah_attr,
		.path_mtu = IB_MTU_1024,
		.dest_qp_num = peer->qp_num,
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = IB_RNR_TIMER_000_64,
		.timeout = 14,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	return ib_modify_qp(qp, &attr, IB_QP_STATE | masks[state]);
}

/* A connected QP gets itself as its peer. */
int move_qp(struct ib_qp *qp, enum ib_qp_state state)
{
	struct ib_qp_attr attr = { .qp_state = state, .port_num = 1, .qkey = QKEY };
	int mask = IB_QP_STATE;

	if (qp->qp_type == IB_QPT_RC)
		return move_connected(qp, state, qp);
	if (state == IB_QPS_INIT)
		mask |= IB_QP_PKEY_INDEX | IB_QP_PORT | IB_QP_QKEY;
	if (state == IB_QPS_RTS)
		mask |= IB_QP_SQ_PSN;
	return ib_modify_qp(qp, &attr, mask);
}

int start_qp(struct ib_qp *qp)
{
	return move_qp(qp, IB_QPS_INIT) ?: move_qp(qp, IB_QPS_RTR) ?: move_qp(qp, IB_QPS_RTS);
}

/* Resets the rig's two QPs and connects them to each other. SRD needs no such thing. */
int join_qps(void)
{
	for (int i = 0; i < 2 && !on_efa(); i++)
		for (enum ib_qp_state state = IB_QPS_RESET; state <= IB_QPS_RTS; state++)
			TRY(move_connected(rig.qp[i], state, rig.qp[!i]));
	return 0;
}

int open_qp(int index, enum ib_qp_type type, u32 sends, u32 receives)
{
	rig.qp[index] = create_qp(type, sends, receives);
	return PTR_ERR_OR_ZERO(rig.qp[index]) ?: start_qp(rig.qp[index]);
}

void close_qp(int index)
{
	if (!IS_ERR_OR_NULL(rig.qp[index]))
		ib_destroy_qp(rig.qp[index]);
	rig.qp[index] = NULL;
}

/* Cuts the start of a request's slot into equal buffers. */
static void split(struct request *request, int count, u32 length)
{
	for (int i = 0; i < count; i++) {
		request->sge[i].addr = request->dma + i * length;
		request->sge[i].length = length;
		request->sge[i].lkey = rig.pd->local_dma_lkey;
	}
}

/* A message in two buffers, whose immediate data is the seed of its pattern. */
struct request *prepare_send(int index, struct ib_qp *to, u32 seed)
{
	struct request *request = &rig.requests[index];

	fill(request->bytes, MESSAGE_SIZE, seed);
	split(request, 2, MESSAGE_SIZE / 2);
	memset(&request->send, 0, sizeof(request->send));
	request->send.wr = (struct ib_send_wr){
		.wr_cqe = &request->cqe,
		.opcode = IB_WR_SEND_WITH_IMM,
		.send_flags = IB_SEND_SIGNALED,
		.ex.imm_data = cpu_to_be32(seed),
		.sg_list = request->sge,
		.num_sge = 2,
	};
	if (to->qp_type == EFA_QPT_SRD) {
		request->send.srd.ah = rig.ah;
		request->send.srd.remote_qpn = to->qp_num;
		request->send.srd.remote_qkey = QKEY;
	} else {
		request->send.ud.ah = rig.ah;
		request->send.ud.remote_qpn = to->qp_num;
		request->send.ud.remote_qkey = QKEY;
	}
	return request;
}

/* Three buffers, so that receives straddle the end of the ring. */
struct request *prepare_recv(int index)
{
	struct request *request = &rig.requests[index];

	memset(request->bytes, 0, SLOT_SIZE);
	split(request, 3, 50);
	request->recv = (struct ib_recv_wr){
		.wr_cqe = &request->cqe,
		.sg_list = request->sge,
		.num_sge = 3,
	};
	return request;
}

int post_send(struct ib_qp *qp, struct ib_send_wr *wr, const struct ib_send_wr **bad)
{
	const struct ib_send_wr *each;
	int err;

	for (each = wr; each; each = each->next)
		WRITE_ONCE(request_of(each->wr_cqe)->pending, true);
	*bad = NULL;
	err = ib_post_send(qp, wr, bad);
	for (each = *bad; each; each = each->next)
		WRITE_ONCE(request_of(each->wr_cqe)->pending, false);
	return err;
}

int post_recv(struct ib_qp *qp, struct ib_recv_wr *wr, const struct ib_recv_wr **bad)
{
	const struct ib_recv_wr *each;
	int err;

	for (each = wr; each; each = each->next)
		WRITE_ONCE(request_of(each->wr_cqe)->pending, true);
	*bad = NULL;
	err = qp->srq ? ib_post_srq_recv(qp->srq, wr, bad) : ib_post_recv(qp, wr, bad);
	for (each = *bad; each; each = each->next)
		WRITE_ONCE(request_of(each->wr_cqe)->pending, false);
	return err;
}

static struct ib_send_wr *packed_send(struct request *request)
{
	request->packed.send = request->send;
	request->packed.send.wr.sg_list =
		memcpy(request->packed.sge, request->sge, sizeof(request->sge));
	return &request->packed.send.wr;
}

static struct ib_recv_wr *packed_recv(struct request *request)
{
	request->packed.recv = request->recv;
	request->packed.recv.sg_list =
		memcpy(request->packed.sge, request->sge, sizeof(request->sge));
	return &request->packed.recv;
}

/* Posts one chain of messages from a QP to itself, with seeds from @seed on. */
int post_sends(struct ib_qp *qp, int first, int count, u32 seed)
{
	struct ib_send_wr *head = NULL;
	const struct ib_send_wr *bad;

	while (count--) {
		struct request *request = prepare_send(first + count, qp, seed + count);
		struct ib_send_wr *wr = rig.packs ? packed_send(request) : &request->send.wr;

		wr->next = head;
		head = wr;
	}
	return post_send(qp, head, &bad);
}

int post_recvs(struct ib_qp *qp, int first, int count)
{
	struct ib_recv_wr *head = NULL;
	const struct ib_recv_wr *bad;

	while (count--) {
		struct request *request = prepare_recv(first + count);
		struct ib_recv_wr *wr = rig.packs ? packed_recv(request) : &request->recv;

		wr->next = head;
		head = wr;
	}
	return post_recv(qp, head, &bad);
}

int pending(int first, int count)
{
	int sum = 0;

	for (int i = first; i < first + count; i++)
		/* Pairs with request_done(). */
		sum += smp_load_acquire(&rig.requests[i].pending);
	return sum;
}

/* From now on, a completion of one of these requests is one too many. */
void forget(int first, int count)
{
	for (int i = first; i < first + count; i++)
		WRITE_ONCE(rig.requests[i].pending, false);
}

int wait_for(int first, int count, long timeout)
{
	unsigned long deadline = jiffies + timeout;

	while (pending(first, count)) {
		if (READ_ONCE(rig.stopping))
			return -ECANCELED;
		if (time_after(jiffies, deadline))
			return -ETIMEDOUT;
		if (rig.cq_kind == CQ_DIRECT)
			ib_process_cq_direct(rig.cq, -1);
		else if (rig.cq_kind == CQ_MANUAL)
			poll_by_hand(rig.cq);
		wait_event_timeout(rig.wait, !pending(first, count), 1);
	}
	return 0;
}

/* Waits for a message to reach a request's slot, whether or not anything completes. */
int wait_for_data(int index, u32 seed)
{
	unsigned long deadline = jiffies + TIMEOUT;

	while (!matches(rig.requests[index].bytes, MESSAGE_SIZE, seed)) {
		CHECK(time_before(jiffies, deadline));
		usleep_range(50, 100);
	}
	return 0;
}

/* Posts one request, which must end with this status. */
int run_request(struct ib_qp *qp, struct ib_send_wr *wr, enum ib_wc_status status)
{
	struct request *request = request_of(wr->wr_cqe);
	const struct ib_send_wr *bad;

	TRY(post_send(qp, wr, &bad));
	TRY(wait_for(request - rig.requests, 1, TIMEOUT));
	CHECK_EQ(request->wc.status, status);
	return 0;
}

/*
 * Sends a chain of messages from a reliable QP to itself, and checks that each arrives once.
 * -EIO stands for an error completion, and -EINVAL for wrong data.
 */
int exchange(struct ib_qp *qp, int count)
{
	DECLARE_BITMAP(seen, MAX_CHAIN) = {};
	u32 base = rig.sequence;
	int err;

	rig.sequence += count;
	TRY(post_recvs(qp, count, count));
	TRY(post_sends(qp, 0, count, base));
	/* The sends first: one that fails leaves a receive waiting. */
	for (int first = 0; first <= count; first += count) {
		err = wait_for(first, count, TIMEOUT);
		if (err)
			return err;
		for (int i = first; i < first + count; i++)
			if (rig.requests[i].wc.status != IB_WC_SUCCESS)
				return -EIO;
	}

	for (int i = 0; i < count; i++) {
		const struct request *recv = &rig.requests[count + i];
		u32 seed = be32_to_cpu(recv->wc.ex.imm_data);

		CHECK(rig.requests[i].wc.opcode == IB_WC_SEND && rig.requests[i].wc.qp == qp);
		CHECK(recv->wc.opcode == IB_WC_RECV && recv->wc.qp == qp);
		CHECK_EQ(recv->wc.byte_len, MESSAGE_SIZE);
		CHECK(seed - base < count && !__test_and_set_bit(seed - base, seen));
		CHECK(matches(recv->bytes, MESSAGE_SIZE, seed));
	}
	return 0;
}
