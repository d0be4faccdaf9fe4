// SPDX-License-Identifier: GPL-2.0
/*
 * The test cases of the module ferry_kverbs_test for what only Ferry's RoCE device has. In most of
 * them rig.qp[0] is the requester and rig.qp[1] the responder.
 *
 * `rig` (kverbs.h) is the one set of verbs objects that the cases share: a PD, an MR, an AH, a CQ
 * and two QPs. It also has an array of slots, each of which holds one WR, that WR's data buffer,
 * and its completion.
 *
 * prepare_send() and prepare_rdma() take a slot's index first, and last a seed, which picks the
 * data and is 0 where the data does not matter. post_sends(), post_recvs() and wait_for_slots()
 * take the first of a range of slots, and their number. post_sends() also takes a seed last.
 */

#include "kverbs.h"

#include <linux/scatterlist.h>
#include <rdma/ib_mad.h>

/* RDMA reads and writes go to the data of the last slot. */
#define REMOTE_SLOT (NUM_SLOTS - 1)
/* Atomics work on the first 64-bit word of this slot, and fetch its old value into slot 0. */
#define ATOMIC_SLOT 1
/* The max_send_wr and max_recv_wr of both QPs. */
#define QUEUE_DEPTH 4

/* Creates the CQ, rig.qp[0] and rig.qp[1], and connects the two QPs to each other. */
static int open_connected_qps(void)
{
	CHECK_OK(open_cq(CQ_SOFTIRQ, NUM_SLOTS));
	CHECK_OK(open_qp(0, IB_QPT_RC, QUEUE_DEPTH));
	CHECK_OK(open_qp(1, IB_QPT_RC, QUEUE_DEPTH));
	return connect_qps();
}

/* Has the responder fast-register all the rig's memory for remote access, with a new rkey. */
static int register_memory(void)
{
	struct ib_reg_wr reg_wr = {
		.wr.wr_cqe = &rig.slots[0].cqe,
		.wr.opcode = IB_WR_REG_MR,
		.wr.send_flags = IB_SEND_SIGNALED,
		.mr = rig.mr,
		.access = IB_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
	};
	struct scatterlist sg;

	sg_init_table(&sg, 1);
	sg_dma_address(&sg) = rig.dma_addr;
	sg_dma_len(&sg) = MEMORY_SIZE;
	CHECK_EQ(ib_map_mr_sg(rig.mr, &sg, 1, NULL, PAGE_SIZE), 1);

	ib_update_fast_reg_key(rig.mr, ib_inc_rkey(rig.mr->rkey));
	reg_wr.key = rig.mr->rkey;
	CHECK_OK(run_wr(rig.qp[1], &reg_wr.wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.slots[0].wc.opcode, IB_WC_REG_MR);
	return 0;
}

/*
 * Fills a slot with a pattern, and returns an RDMA read or write between that slot and REMOTE_SLOT.
 */
static struct ib_rdma_wr prepare_rdma(int slot_index, enum ib_wr_opcode opcode, u32 rkey, u32 seed)
{
	struct ib_rdma_wr rdma_wr = {
		.wr = *prepare_send(slot_index, rig.qp[1], seed),
		.remote_addr = rig.slots[REMOTE_SLOT].dma_addr,
		.rkey = rkey,
	};

	rdma_wr.wr.opcode = opcode;
	return rdma_wr;
}

/* Reads REMOTE_SLOT into slot 0, and checks that it holds the pattern of `seed`. */
static int read_and_verify(u32 rkey, u32 seed)
{
	struct ib_rdma_wr read_wr = prepare_rdma(0, IB_WR_RDMA_READ, rkey, 0);

	CHECK_OK(run_wr(rig.qp[0], &read_wr.wr, IB_WC_SUCCESS));
	CHECK(has_pattern(rig.slots[0].data, MESSAGE_SIZE, seed));
	return 0;
}

static int expect_rkey_works(u32 rkey)
{
	u32 seed = rkey;
	struct ib_rdma_wr write_wr = prepare_rdma(0, IB_WR_RDMA_WRITE, rkey, seed);

	CHECK_OK(run_wr(rig.qp[0], &write_wr.wr, IB_WC_SUCCESS));
	CHECK(has_pattern(rig.slots[REMOTE_SLOT].data, MESSAGE_SIZE, seed));
	return read_and_verify(rkey, seed);
}

/* Checks that a read with the rkey fails. The error stops both QPs, so they are connected again. */
static int expect_rkey_refused(u32 rkey)
{
	struct ib_rdma_wr read_wr = prepare_rdma(0, IB_WR_RDMA_READ, rkey, 0);

	CHECK_OK(run_wr(rig.qp[0], &read_wr.wr, IB_WC_REM_ACCESS_ERR));
	return connect_qps();
}

static int invalidate_by_send(u32 rkey)
{
	const int recv_slot = 1;
	const struct ib_wc *recv_wc = &rig.slots[recv_slot].wc;
	struct ib_send_wr *wr = prepare_send(0, rig.qp[1], 0);

	wr->opcode = IB_WR_SEND_WITH_INV;
	wr->ex.invalidate_rkey = rkey;
	CHECK_OK(post_recvs(rig.qp[1], recv_slot, 1));
	CHECK_OK(run_wr(rig.qp[0], wr, IB_WC_SUCCESS));
	CHECK_OK(wait_for_slots(recv_slot, 1, TIMEOUT));
	CHECK(recv_wc->wc_flags & IB_WC_WITH_INVALIDATE);
	CHECK_EQ(recv_wc->ex.invalidate_rkey, rkey);
	return 0;
}

static int invalidate_locally(u32 rkey)
{
	struct ib_send_wr wr = {
		.wr_cqe = &rig.slots[0].cqe,
		.opcode = IB_WR_LOCAL_INV,
		.send_flags = IB_SEND_SIGNALED,
		.ex.invalidate_rkey = rkey,
	};

	CHECK_OK(run_wr(rig.qp[1], &wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.slots[0].wc.opcode, IB_WC_LOCAL_INV);
	return 0;
}

/* An rkey works from its fast registration until a peer's send or a local WR invalidates it. */
int case_registration(void)
{
	u32 first_rkey;
	u32 second_rkey;

	CHECK_OK(open_connected_qps());
	CHECK_OK(expect_rkey_refused(rig.mr->rkey));

	CHECK_OK(register_memory());
	first_rkey = rig.mr->rkey;
	CHECK_OK(expect_rkey_works(first_rkey));
	CHECK_OK(invalidate_by_send(first_rkey));
	CHECK_OK(expect_rkey_refused(first_rkey));

	CHECK_OK(register_memory());
	second_rkey = rig.mr->rkey;
	CHECK_OK(expect_rkey_refused(first_rkey));
	CHECK_OK(expect_rkey_works(second_rkey));
	CHECK_OK(invalidate_locally(second_rkey));
	return expect_rkey_refused(second_rkey);
}

/* One atomic operation, with the remote word's value before and after it. */
struct atomic_test {
	enum ib_wr_opcode opcode;
	enum ib_wc_opcode wc_opcode;
	u64 old_value;
	u64 compare_add;
	u64 compare_add_mask;
	u64 swap;
	u64 swap_mask;
	u64 new_value;
};

static int check_atomic(const struct atomic_test *test)
{
	u64 *remote_word = (u64 *)rig.slots[ATOMIC_SLOT].data;
	u64 *fetched = (u64 *)rig.slots[0].data;
	struct ib_atomic_wr atomic_wr = {
		.wr = *prepare_send(0, rig.qp[1], 0),
		.remote_addr = rig.slots[ATOMIC_SLOT].dma_addr,
		.rkey = rig.mr->rkey,
		.compare_add = test->compare_add,
		.compare_add_mask = test->compare_add_mask,
		.swap = test->swap,
		.swap_mask = test->swap_mask,
	};

	*remote_word = test->old_value;
	atomic_wr.wr.opcode = test->opcode;
	atomic_wr.wr.num_sge = 1;
	atomic_wr.wr.sg_list->length = sizeof(*fetched);
	CHECK_OK(run_wr(rig.qp[0], &atomic_wr.wr, IB_WC_SUCCESS));

	CHECK_EQ(rig.slots[0].wc.opcode, test->wc_opcode);
	CHECK_EQ(*fetched, test->old_value);
	CHECK_EQ(*remote_word, test->new_value);
	return 0;
}

static int check_atomics(const struct atomic_test *tests, int count)
{
	CHECK_OK(open_connected_qps());
	CHECK_OK(register_memory());
	for (int i = 0; i < count; i++)
		CHECK_OK(check_atomic(&tests[i]));
	return 0;
}

/* Fetch-and-add and compare-and-swap work on all 64 bits. */
int case_atomics(void)
{
	static const struct atomic_test tests[] = {
		{ IB_WR_ATOMIC_FETCH_AND_ADD, IB_WC_FETCH_ADD, .old_value = U32_MAX,
		  .compare_add = 2, .new_value = 0x100000001 },
		{ IB_WR_ATOMIC_CMP_AND_SWP, IB_WC_COMP_SWAP, .old_value = 0x100000001,
		  .compare_add = 0x100000001, .swap = 5, .new_value = 5 },
	};

	return check_atomics(tests, ARRAY_SIZE(tests));
}

#define MASKED_ADD .opcode = IB_WR_MASKED_ATOMIC_FETCH_AND_ADD, .wc_opcode = IB_WC_MASKED_FETCH_ADD
#define MASKED_SWAP .opcode = IB_WR_MASKED_ATOMIC_CMP_AND_SWP, .wc_opcode = IB_WC_MASKED_COMP_SWAP

/*
 * In a masked addition, nothing carries out of a bit that is set in compare_add_mask. A masked swap
 * compares only the bits of compare_add_mask, and replaces only those of swap_mask.
 */
int case_masked_atomics(void)
{
	static const struct atomic_test tests[] = {
		{ MASKED_ADD, .old_value = 0xffff00ff, .compare_add = 0x00010001,
		  .compare_add_mask = 0, .new_value = 0x100000100 },
		{ MASKED_ADD, .old_value = 0xffff00ff, .compare_add = 0x00010001,
		  .compare_add_mask = 0x80000080, .new_value = 0 },
		{ MASKED_ADD, .old_value = U64_MAX, .compare_add = 0x0101,
		  .compare_add_mask = 0x8080, .new_value = U64_MAX << 16 },
		{ MASKED_SWAP, .old_value = 0x1234, .compare_add = 0x1234,
		  .compare_add_mask = U64_MAX, .swap = 7, .swap_mask = U64_MAX, .new_value = 7 },
		{ MASKED_SWAP, .old_value = 0x1234, .compare_add = 0xff34,
		  .compare_add_mask = 0x00ff, .swap = 0xabcd, .swap_mask = 0xf00f,
		  .new_value = 0xa23d },
		{ MASKED_SWAP, .old_value = 0x1234, .compare_add = 0x1235,
		  .compare_add_mask = 0x00ff, .swap = 0xabcd, .swap_mask = 0xf00f,
		  .new_value = 0x1234 },
	};

	CHECK_EQ(rig.device->attrs.masked_atomic_cap, IB_ATOMIC_HCA);
	return check_atomics(tests, ARRAY_SIZE(tests));
}

/* rdma_query_ah() returns the attributes with which the AH was created. */
int case_query_ah(void)
{
	const struct ib_global_route *original = rdma_ah_read_grh(&rig.ah_attr);
	struct rdma_ah_attr attr;

	/* Fill attr with ones, so that a field that the query does not write cannot pass for 0. */
	memset(&attr, 0xff, sizeof(attr));
	CHECK_OK(rdma_query_ah(rig.ah, &attr));
	CHECK_EQ(attr.type, RDMA_AH_ATTR_TYPE_ROCE);
	CHECK_EQ(attr.port_num, PORT_NUM);
	CHECK_EQ(attr.ah_flags, IB_AH_GRH);
	CHECK_EQ(memcmp(&attr.grh.dgid, &original->dgid, sizeof(original->dgid)), 0);
	CHECK_EQ(attr.grh.sgid_index, original->sgid_index);
	CHECK_EQ(attr.grh.hop_limit, original->hop_limit);
	return 0;
}

/* A kernel client can register the calling process's memory, as RDS does, but only with ODP. */
int case_user_mr(void)
{
	/* An on-demand MR needs no mapping yet, so any address of a process will do. */
	const u64 address = 16 * PAGE_SIZE;
	struct ib_mr *mr;

	mr = ib_reg_user_mr(rig.pd, address, PAGE_SIZE, address, IB_ACCESS_ON_DEMAND);
	CHECK_OK(PTR_ERR_OR_ZERO(mr));
	CHECK_OK(ib_dereg_mr(mr));

	mr = ib_reg_user_mr(rig.pd, address, PAGE_SIZE, address, 0);
	CHECK_EQ(PTR_ERR_OR_ZERO(mr), -EINVAL);
	return 0;
}

static struct ib_rdma_wr prepare_unsignaled_write(u32 rkey, u32 seed)
{
	struct ib_rdma_wr write_wr = prepare_rdma(1, IB_WR_RDMA_WRITE, rkey, seed);

	write_wr.wr.send_flags = 0;
	return write_wr;
}

/*
 * An unsignaled WR completes only if it fails. The writes that must not complete are posted by
 * ib_post_send() and not by the rig's post_send(), so their slot is not marked as outstanding. The
 * rig would count a completion for that slot as unexpected, which fails the case.
 */
int case_unsignalled(void)
{
	struct ib_rdma_wr write_wr;

	CHECK_OK(open_connected_qps());
	CHECK_OK(register_memory());

	/*
	 * The loop posts several times as many WRs as the send queue holds. That works only if the
	 * completion of each read also frees the queue entry of the unsignaled write before the
	 * read.
	 */
	for (u32 seed = 1; seed <= 5 * QUEUE_DEPTH; seed++) {
		write_wr = prepare_unsignaled_write(rig.mr->rkey, seed);
		CHECK_OK(ib_post_send(rig.qp[0], &write_wr.wr, NULL));
		CHECK_OK(read_and_verify(rig.mr->rkey, seed));
	}

	/*
	 * An unsignaled write that has succeeded must not be flushed by a later drain, although no
	 * signaled WR has completed after the write.
	 */
	write_wr = prepare_unsignaled_write(rig.mr->rkey, 0);
	CHECK_OK(ib_post_send(rig.qp[0], &write_wr.wr, NULL));
	CHECK_OK(wait_for_data(REMOTE_SLOT, 0));
	ib_drain_qp(rig.qp[0]);

	/* With a wrong rkey the unsignaled write fails, and so must complete. */
	CHECK_OK(connect_qps());
	write_wr.rkey ^= 1;
	return run_wr(rig.qp[0], &write_wr.wr, IB_WC_REM_ACCESS_ERR);
}

static atomic_t num_limit_events;

static void handle_srq_event(struct ib_event *event, void *srq_context)
{
	if (event->event == IB_EVENT_SRQ_LIMIT_REACHED)
		atomic_inc(&num_limit_events);
	wake_up(&rig.wait_queue);
}

/*
 * Sends the message with this index, which is also its seed. The message must take the SRQ's next
 * receive. The two QPs alternate as the sender.
 */
static int send_to_srq(int index)
{
	struct ib_qp *sender = rig.qp[index % 2];
	struct ib_qp *receiver = rig.qp[(index + 1) % 2];
	int recv_slot = FIRST_SPARE_SLOT + index;

	CHECK_OK(post_sends(sender, 0, 1, index));
	CHECK_OK(wait_for_slots(0, 1, TIMEOUT));
	CHECK_OK(wait_for_slots(recv_slot, 1, TIMEOUT));
	CHECK(rig.slots[recv_slot].wc.qp == receiver);
	CHECK(has_pattern(rig.slots[recv_slot].data, MESSAGE_SIZE, index));
	return 0;
}

/*
 * An SRQ serves two QPs, can grow, reports its limit, and keeps its receives when a QP is drained.
 */
int case_srq(void)
{
	const u32 first_size = 8;
	const u32 second_size = 32;
	const u32 srq_limit = 2;
	const int num_recvs = 20;
	struct ib_srq_init_attr init_attr = {
		.event_handler = handle_srq_event,
		.attr = { .max_wr = first_size, .max_sge = RECV_SGES },
	};
	struct ib_srq_attr attr = { .max_wr = second_size, .srq_limit = srq_limit };
	struct ib_srq *srq = ib_create_srq(rig.pd, &init_attr);
	unsigned long deadline;

	CHECK_OK(PTR_ERR_OR_ZERO(srq));
	rig.srq = srq;
	CHECK_OK(open_connected_qps());
	CHECK_OK(post_recvs(rig.qp[1], FIRST_SPARE_SLOT, first_size));
	CHECK_EQ(post_recvs(rig.qp[1], FIRST_SPARE_SLOT + first_size, 1), -ENOMEM);

	CHECK_OK(ib_modify_srq(srq, &attr, IB_SRQ_MAX_WR | IB_SRQ_LIMIT));
	CHECK_OK(ib_query_srq(srq, &attr));
	CHECK_EQ(attr.max_wr, second_size);
	CHECK_EQ(attr.srq_limit, srq_limit);
	CHECK_OK(post_recvs(rig.qp[1], FIRST_SPARE_SLOT + first_size, num_recvs - first_size));

	/* Only the last message leaves fewer receives than the limit. */
	for (int i = 0; i < num_recvs - 1; i++) {
		CHECK_EQ(atomic_read(&num_limit_events), 0);
		CHECK_OK(send_to_srq(i));
	}
	CHECK(wait_event_timeout(rig.wait_queue, atomic_read(&num_limit_events) == 1, TIMEOUT));

	/* Without IB_EVENT_QP_LAST_WQE_REACHED from the driver, the drain would take a minute. */
	deadline = jiffies + TIMEOUT;
	ib_drain_qp(rig.qp[1]);
	CHECK(time_before(jiffies, deadline));
	/* The one unused receive belongs to the SRQ, so the drain has not flushed it. */
	CHECK_EQ(count_outstanding(FIRST_SPARE_SLOT, num_recvs), 1);
	return 0;
}

static int change_port_caps(u32 caps_to_set, u32 caps_to_clear)
{
	struct ib_port_modify port_modify = {
		.set_port_cap_mask = caps_to_set,
		.clr_port_cap_mask = caps_to_clear,
	};
	struct ib_port_attr port_attr;

	CHECK_OK(ib_modify_port(rig.device, PORT_NUM, 0, &port_modify));
	CHECK_OK(ib_query_port(rig.device, PORT_NUM, &port_attr));
	CHECK_EQ(port_attr.port_cap_flags & (caps_to_set | caps_to_clear), caps_to_set);
	return 0;
}

/* ib_modify_port() sets and clears a capability flag of the port. */
int case_port(void)
{
	CHECK_OK(change_port_caps(IB_PORT_VENDOR_CLASS_SUP, 0));
	return change_port_caps(0, IB_PORT_VENDOR_CLASS_SUP);
}
