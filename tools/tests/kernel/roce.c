// SPDX-License-Identifier: GPL-2.0
/* The cases for what only the RoCE device has. */

#include "kverbs.h"

#include <linux/scatterlist.h>
#include <rdma/ib_mad.h>

static int open_pair(void)
{
	TRY(open_cq(CQ_SOFTIRQ, REQUESTS));
	TRY(open_qp(0, IB_QPT_RC, 4, 4));
	TRY(open_qp(1, IB_QPT_RC, 4, 4));
	return join_qps();
}

/* Lets the second QP's peer at the whole of the rig's memory, under a new key. */
static int register_memory(void)
{
	struct ib_reg_wr reg = {
		.wr.wr_cqe = &rig.requests[0].cqe,
		.wr.opcode = IB_WR_REG_MR,
		.wr.send_flags = IB_SEND_SIGNALED,
		.mr = rig.mr,
		.access = IB_ACCESS_LOCAL_WRITE | REMOTE_ACCESS,
	};
	struct scatterlist sg;

	sg_init_table(&sg, 1);
	sg_dma_address(&sg) = rig.dma;
	sg_dma_len(&sg) = MEMORY_SIZE;
	CHECK_EQ(ib_map_mr_sg(rig.mr, &sg, 1, NULL, PAGE_SIZE), 1);
	ib_update_fast_reg_key(rig.mr, ib_inc_rkey(rig.mr->rkey));
	reg.key = rig.mr->rkey;
	TRY(run_request(rig.qp[1], &reg.wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.requests[0].wc.opcode, IB_WC_REG_MR);
	return 0;
}

/* The request of `index`, as a read or a write of the last slot. */
static struct ib_rdma_wr transfer(int index, enum ib_wr_opcode opcode, u32 rkey, u32 seed)
{
	struct ib_rdma_wr wr = {
		.wr = prepare_send(index, rig.qp[1], seed)->send.wr,
		.remote_addr = rig.requests[REQUESTS - 1].dma,
		.rkey = rkey,
	};

	wr.wr.opcode = opcode;
	return wr;
}

static int key_works(u32 rkey)
{
	struct ib_rdma_wr wr = transfer(0, IB_WR_RDMA_WRITE, rkey, rkey);

	TRY(run_request(rig.qp[0], &wr.wr, IB_WC_SUCCESS));
	CHECK(matches(rig.requests[REQUESTS - 1].bytes, MESSAGE_SIZE, rkey));
	wr = transfer(0, IB_WR_RDMA_READ, rkey, 0);
	TRY(run_request(rig.qp[0], &wr.wr, IB_WC_SUCCESS));
	CHECK(matches(rig.requests[0].bytes, MESSAGE_SIZE, rkey));
	return 0;
}

static int key_is_refused(u32 rkey)
{
	struct ib_rdma_wr wr = transfer(0, IB_WR_RDMA_READ, rkey, 0);

	TRY(run_request(rig.qp[0], &wr.wr, IB_WC_REM_ACCESS_ERR));
	return join_qps();
}

int case_registration(void)
{
	const struct ib_wc *received = &rig.requests[1].wc;
	struct ib_send_wr *wr;
	u32 first;

	TRY(open_pair());
	TRY(key_is_refused(rig.mr->rkey));
	TRY(register_memory());
	first = rig.mr->rkey;
	TRY(key_works(first));

	wr = &prepare_send(0, rig.qp[1], 0)->send.wr;
	wr->opcode = IB_WR_SEND_WITH_INV;
	wr->ex.invalidate_rkey = first;
	TRY(post_recvs(rig.qp[1], 1, 1));
	TRY(run_request(rig.qp[0], wr, IB_WC_SUCCESS));
	TRY(wait_for(1, 1, TIMEOUT));
	CHECK(received->wc_flags & IB_WC_WITH_INVALIDATE && received->ex.invalidate_rkey == first);
	TRY(key_is_refused(first));

	TRY(register_memory());
	TRY(key_is_refused(first));
	TRY(key_works(rig.mr->rkey));
	wr->opcode = IB_WR_LOCAL_INV;
	wr->num_sge = 0;
	wr->ex.invalidate_rkey = rig.mr->rkey;
	TRY(run_request(rig.qp[1], wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.requests[0].wc.opcode, IB_WC_LOCAL_INV);
	return key_is_refused(rig.mr->rkey);
}

int case_atomics(void)
{
	u64 *word = (u64 *)rig.requests[1].bytes, *found = (u64 *)rig.requests[0].bytes;
	struct ib_atomic_wr wr = { .remote_addr = rig.requests[1].dma, .compare_add = 2 };

	TRY(open_pair());
	TRY(register_memory());
	*word = U32_MAX;
	wr.wr = prepare_send(0, rig.qp[1], 0)->send.wr;
	wr.wr.opcode = IB_WR_ATOMIC_FETCH_AND_ADD;
	wr.wr.num_sge = 1;
	wr.wr.sg_list->length = sizeof(*found);
	wr.rkey = rig.mr->rkey;
	TRY(run_request(rig.qp[0], &wr.wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.requests[0].wc.opcode, IB_WC_FETCH_ADD);
	CHECK(*found == U32_MAX && *word == 0x100000001);

	wr.wr.opcode = IB_WR_ATOMIC_CMP_AND_SWP;
	wr.compare_add = *word;
	wr.swap = 5;
	TRY(run_request(rig.qp[0], &wr.wr, IB_WC_SUCCESS));
	CHECK_EQ(rig.requests[0].wc.opcode, IB_WC_COMP_SWAP);
	CHECK(*found == 0x100000001 && *word == 5);
	return 0;
}

int case_masked_atomics(void)
{
	static const struct {
		bool adds;
		u64 old, first, first_mask, swap, swap_mask, new;
	} rows[] = {
		{ true, 0xffff00ff, 0x00010001, 0, 0, 0, 0x100000100 },
		{ true, 0xffff00ff, 0x00010001, 0x80000080, 0, 0, 0 },
		{ true, U64_MAX, 0x0101, 0x8080, 0, 0, U64_MAX << 16 },
		{ false, 0x1234, 0x1234, U64_MAX, 7, U64_MAX, 7 },
		{ false, 0x1234, 0xff34, 0x00ff, 0xabcd, 0xf00f, 0xa23d },
		{ false, 0x1234, 0x1235, 0x00ff, 0xabcd, 0xf00f, 0x1234 },
	};
	u64 *word = (u64 *)rig.requests[1].bytes, *found = (u64 *)rig.requests[0].bytes;

	CHECK_EQ(rig.device->attrs.masked_atomic_cap, IB_ATOMIC_HCA);
	TRY(open_pair());
	TRY(register_memory());
	for (typeof(*rows) *row = rows; row < rows + ARRAY_SIZE(rows); row++) {
		struct ib_atomic_wr wr = {
			.wr = prepare_send(0, rig.qp[1], 0)->send.wr,
			.remote_addr = rig.requests[1].dma,
			.compare_add = row->first,
			.compare_add_mask = row->first_mask,
			.swap = row->swap,
			.swap_mask = row->swap_mask,
			.rkey = rig.mr->rkey,
		};

		*word = row->old;
		wr.wr.opcode = row->adds ? IB_WR_MASKED_ATOMIC_FETCH_AND_ADD :
					   IB_WR_MASKED_ATOMIC_CMP_AND_SWP;
		wr.wr.num_sge = 1;
		wr.wr.sg_list->length = sizeof(*found);
		TRY(run_request(rig.qp[0], &wr.wr, IB_WC_SUCCESS));
		CHECK_EQ(rig.requests[0].wc.opcode,
			 row->adds ? IB_WC_MASKED_FETCH_ADD : IB_WC_MASKED_COMP_SWAP);
		CHECK_EQ(*found, row->old);
		CHECK_EQ(*word, row->new);
	}
	return 0;
}

int case_query_ah(void)
{
	const struct ib_global_route *made = rdma_ah_read_grh(&rig.ah_attr);
	struct rdma_ah_attr attr;

	memset(&attr, 0xff, sizeof(attr));
	TRY(rdma_query_ah(rig.ah, &attr));
	CHECK(attr.type == RDMA_AH_ATTR_TYPE_ROCE && attr.port_num == 1 &&
	      attr.ah_flags == IB_AH_GRH);
	CHECK(!memcmp(&attr.grh.dgid, &made->dgid, sizeof(made->dgid)));
	CHECK(attr.grh.sgid_index == made->sgid_index && attr.grh.hop_limit == made->hop_limit);
	return 0;
}

int case_unsignalled(void)
{
	struct ib_rdma_wr write, read;

	TRY(open_pair());
	TRY(register_memory());
	/* Several times the queue's depth. A completion of a write would count as one too many. */
	for (u32 seed = 1; seed <= 20; seed++) {
		write = transfer(1, IB_WR_RDMA_WRITE, rig.mr->rkey, seed);
		write.wr.send_flags = 0;
		TRY(ib_post_send(rig.qp[0], &write.wr, NULL));
		read = transfer(0, IB_WR_RDMA_READ, rig.mr->rkey, 0);
		TRY(run_request(rig.qp[0], &read.wr, IB_WC_SUCCESS));
		CHECK(matches(rig.requests[0].bytes, MESSAGE_SIZE, seed));
	}
	/* One that has succeeded is not flushed either. */
	write = transfer(1, IB_WR_RDMA_WRITE, rig.mr->rkey, 0);
	write.wr.send_flags = 0;
	TRY(ib_post_send(rig.qp[0], &write.wr, NULL));
	TRY(wait_for_data(REQUESTS - 1, 0));
	ib_drain_qp(rig.qp[0]);

	TRY(join_qps());
	write.rkey ^= 1;
	return run_request(rig.qp[0], &write.wr, IB_WC_REM_ACCESS_ERR);
}

static atomic_t limit_events;

static void count_limit_event(struct ib_event *event, void *context)
{
	if (event->event == IB_EVENT_SRQ_LIMIT_REACHED)
		atomic_inc(&limit_events);
	wake_up(&rig.wait);
}

int case_srq(void)
{
	struct ib_srq_init_attr init = { .event_handler = count_limit_event, .attr = { 8, 3 } };
	struct ib_srq_attr attr = { .max_wr = 32, .srq_limit = 2 };
	struct ib_srq *srq = ib_create_srq(rig.pd, &init);

	TRY(PTR_ERR_OR_ZERO(srq));
	rig.srq = srq;
	TRY(open_pair());
	TRY(post_recvs(rig.qp[1], FIRST_SPARE, 8));
	CHECK_EQ(post_recvs(rig.qp[1], FIRST_SPARE + 8, 1), -ENOMEM);
	TRY(ib_modify_srq(srq, &attr, IB_SRQ_MAX_WR | IB_SRQ_LIMIT));
	TRY(ib_query_srq(srq, &attr));
	CHECK(attr.max_wr == 32 && attr.srq_limit == 2);
	TRY(post_recvs(rig.qp[1], FIRST_SPARE + 8, 12));

	/* Each QP sends to the other in turn. */
	for (int i = 0; i < 19; i++) {
		const struct request *recv = &rig.requests[FIRST_SPARE + i];

		CHECK_EQ(atomic_read(&limit_events), 0);
		TRY(post_sends(rig.qp[i % 2], 0, 1, i));
		TRY(wait_for(0, 1, TIMEOUT) ?: wait_for(FIRST_SPARE + i, 1, TIMEOUT));
		CHECK(recv->wc.qp == rig.qp[!(i % 2)] && matches(recv->bytes, MESSAGE_SIZE, i));
	}
	CHECK(wait_event_timeout(rig.wait, atomic_read(&limit_events) == 1, TIMEOUT));

	/* The core would wait a minute for an event that says the QP takes no more receives. */
	unsigned long deadline = jiffies + TIMEOUT;

	ib_drain_qp(rig.qp[1]);
	CHECK(time_before(jiffies, deadline));
	CHECK_EQ(pending(FIRST_SPARE, 20), 1);
	return 0;
}

static int change_port(u32 set, u32 clear)
{
	struct ib_port_modify change = { .set_port_cap_mask = set, .clr_port_cap_mask = clear };
	struct ib_port_attr port;

	TRY(ib_modify_port(rig.device, 1, 0, &change));
	TRY(ib_query_port(rig.device, 1, &port));
	CHECK_EQ(port.port_cap_flags & (set | clear), set);
	return 0;
}

int case_port(void)
{
	return change_port(IB_PORT_VENDOR_CLASS_SUP, 0) ?: change_port(0, IB_PORT_VENDOR_CLASS_SUP);
}
