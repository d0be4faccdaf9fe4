// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What libefa has gained up to rdma-core 65. */

#include "../verbs/endpoint.h"

#include <sys/mman.h>

enum {
	WIDE_INLINE = 80,
	LOCAL = IBV_QP_ATTACH_COMP_CNTR_OP_SEND | IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_READ |
		IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
	REMOTE_OPERATIONS = IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ |
			    IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE
};

static struct efadv_device_attr limits_of(struct ibv_context *context)
{
	struct efadv_device_attr efa;

	EQUAL(efadv_query_device(context, &efa, sizeof(efa)), 0);
	return efa;
}

static struct ibv_comp_cntr *create_counter(struct endpoint *ep)
{
	return ibv_create_comp_cntr(ep->context, &(struct ibv_comp_cntr_init_attr){});
}

static int attach(struct endpoint *ep, struct ibv_comp_cntr *cntr, uint32_t operations)
{
	return ibv_qp_attach_comp_cntr(
		ep->qp, cntr, &(struct ibv_qp_attach_comp_cntr_attr){ .op_mask = operations });
}

/* Attaches a new counter to a QP that has been started. */
static struct ibv_comp_cntr *count(struct endpoint *ep, struct ibv_comp_cntr *cntr,
				   uint32_t operations)
{
	EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
	EQUAL(attach(ep, MADE(cntr), operations) ?: start_qp(ep), 0);
	return cntr;
}

static bool reads(struct ibv_comp_cntr *cntr, uint64_t completions, uint64_t errors)
{
	uint64_t good, bad;

	EQUAL(ibv_read_comp_cntr(cntr, &good) ?: ibv_read_err_comp_cntr(cntr, &bad), 0);
	return good == completions && bad == errors;
}

TEST(counters_count_each_operation)
{
	struct ibv_comp_cntr *local, *received, *served;

	OPEN_PAIR();
	local = count(near, create_counter(near), LOCAL);
	received = count(far, create_counter(far), IBV_QP_ATTACH_COMP_CNTR_OP_RECV);
	served = count(far, create_counter(far), REMOTE_OPERATIONS);
	post_receive(far, 0, 8);
	post_receive(far, 8, 8);
	SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	SUCCEEDS(near, IBV_WR_RDMA_READ, .length = 9000, REMOTE(far));
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 9000, REMOTE(far));
	EQUAL(STATUS(near, IBV_WR_RDMA_WRITE, .length = 8, .rkey = 1), IBV_WC_REM_ACCESS_ERR);
	EQUAL(set_state(far->qp, IBV_QPS_ERR), 0);
	EVENTUALLY(reads(local, 3, 1) && reads(received, 1, 1) && reads(served, 2, 0));

	EQUAL(ibv_destroy_comp_cntr(local), EBUSY);
	EQUAL(ibv_destroy_qp(near->qp) ?: ibv_destroy_comp_cntr(local), 0);
	EQUAL(live("counter"), 4);
}

TEST(counters_are_changed_and_wrap)
{
	struct endpoint *ep = OPEN();
	struct ibv_comp_cntr *cntr = count(ep, create_counter(ep), LOCAL);
	struct ibv_comp_cntr_caps caps;

	EQUAL(ibv_query_comp_cntr_caps(ep->context, &caps), 0);
	EQUAL(caps.supported_qp_attach_ops, 0x3f);
	EQUAL(ibv_set_comp_cntr(cntr, caps.max_value - 3) ?: ibv_inc_comp_cntr(cntr, 3), 0);
	EQUAL(ibv_set_err_comp_cntr(cntr, 5) ?: ibv_inc_err_comp_cntr(cntr, 2), 0);
	EVENTUALLY(reads(cntr, caps.max_value, 7));
	SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep));
	EVENTUALLY(reads(cntr, 0, 7));

	for (uint32_t made = 1; made < caps.max_counters; made++)
		MADE(create_counter(ep));
	EQUAL(ERRNO(create_counter(ep)), ENOMEM);
}

TEST(counters_refuse_bad_attachments)
{
	struct endpoint *ep = OPEN();
	struct ibv_comp_cntr *cntr = MADE(create_counter(ep));

	EQUAL(attach(ep, cntr, LOCAL), EINVAL);
	EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
	EQUAL(attach(ep, cntr, 0), EINVAL);
	/* The first half is undone if the second fails. */
	inject("admin-fail,op=attach-counter,nth=2");
	CHECK(attach(ep, cntr, LOCAL) != 0);
	EQUAL(attach(ep, cntr, LOCAL), 0);
	EQUAL(attach(ep, MADE(create_counter(ep)), IBV_QP_ATTACH_COMP_CNTR_OP_SEND), EBUSY);
	inject("admin-fail,op=create-counter,nth=2");
	CHECK(!create_counter(ep));
	EQUAL(live("counter"), 4);
}

TEST(counters_in_own_memory)
{
	struct endpoint *ep = OPEN();
	uint8_t *view, *page = fresh_memory(PAGE);
	struct efadv_comp_cntr_init_attr efa = {
		.flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM |
			 EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM,
		.comp_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_DMABUF,
				       .dmabuf = { PAGE + 24,
						   make_dma_buf(2 * PAGE, false, &view) } },
		.err_cntr_ext_mem = { .type = EFADV_MEMORY_LOCATION_VA, .ptr = page + PAGE - 8 },
	};
	struct ibv_comp_cntr_init_attr init = {};

	count(ep, efadv_create_comp_cntr(ep->context, &init, &efa, sizeof(efa)), LOCAL);
	SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep));
	EQUAL(STATUS(ep, IBV_WR_RDMA_WRITE, .length = 8, .rkey = 1), IBV_WC_REM_ACCESS_ERR);
	EVENTUALLY(view[PAGE + 24] == 1 && page[PAGE - 8] == 1);

	efa.err_cntr_ext_mem.ptr = page + 4;
	EQUAL(ERRNO(efadv_create_comp_cntr(ep->context, &init, &efa, sizeof(efa))), EINVAL);
	efa.err_cntr_ext_mem.ptr = page;
	CHECK(!mprotect(page, PAGE, PROT_READ));
	EQUAL(ERRNO(efadv_create_comp_cntr(ep->context, &init, &efa, sizeof(efa))), EFAULT);
	EQUAL(live("counter"), 2);
}

/* Replaces the endpoint's CQ by one in a dma-buf. Returns the errno. */
static int move_cq(struct endpoint *ep, int entries, int fd, uint8_t *view, size_t offset,
		   size_t length)
{
	struct ibv_cq_init_attr_ex init = { .cqe = entries, .wc_flags = IBV_WC_STANDARD_FLAGS };
	struct efadv_cq_init_attr efa = { .flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
					  .ext_mem_dmabuf = { view + offset, length, offset, fd } };
	struct ibv_cq_ex *cq = efadv_create_cq(ep->context, &init, &efa, sizeof(efa));

	if (!cq)
		return errno;
	EQUAL(ibv_destroy_qp(ep->qp) ?: ibv_destroy_cq(ep->cq), 0);
	ep->cq = ibv_cq_ex_to_cq(ep->cq_ex = cq);
	ep->qp = MADE(create_qp(ep));
	aim(ep, ep);
	return start_qp(ep);
}

TEST(cq_in_a_dma_buf)
{
	struct endpoint *ep = OPEN(.no_rdma = true);
	uint8_t *view;
	int fd;

	write_file("/proc/sys/vm/nr_hugepages", "2");
	fd = make_dma_buf(HUGE_PAGE, true, &view);
	EQUAL(move_cq(ep, 256, fd, view, 0, PAGE), EINVAL);
	EQUAL(move_cq(ep, 256, fd, view, HUGE_PAGE, 4 * PAGE), EINVAL);
	EQUAL(move_cq(ep, 256, 999, view, 0, 4 * PAGE), EBADF);
	EQUAL(move_cq(ep, 256, fd, view, 4 * PAGE, 4 * PAGE), 0);
	close(fd);
	for (int i = 0; i < 300; i++) {
		post_receive(ep, 0, 8);
		POST(ep, IBV_WR_SEND, .length = 8);
		EQUAL(next_completion(ep).status | next_completion(ep).status, IBV_WC_SUCCESS);
	}
	CHECK(all_are(view, 4 * PAGE, 0) && !all_are(view + 4 * PAGE, 4 * PAGE, 0));
	CHECK(all_are(view + 8 * PAGE, HUGE_PAGE - 8 * PAGE, 0));
	/* More than the largest block of ordinary pages cannot be in one piece. */
	fd = make_dma_buf(32 << 20, false, &view);
	EQUAL(move_cq(ep, 256, fd, view, 0, 32 << 20), EINVAL);
}

TEST(wide_descriptors)
{
	OPEN_PAIR(.inline_bytes = WIDE_INLINE, .efa_flags = EFADV_QP_FLAGS_INLINE_WRITE,
		  .depth = 16);
	EQUAL(limits_of(near->context).inline_buf_size_ex, WIDE_INLINE);
	for (uint32_t length = 0; length <= WIDE_INLINE; length++) {
		trying("%u bytes", length);
		fill(near->buffer, length, length);
		post_receive(far, PAGE, WIDE_INLINE);
		SUCCEEDS(near, IBV_WR_SEND, .length = length, .flags = IBV_SEND_INLINE);
		EQUAL(next_completion(far).byte_len, length);
		SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = length, .flags = IBV_SEND_INLINE,
			 REMOTE(far));
		CHECK(filled(far->buffer + PAGE, length, length) &&
		      filled(far->buffer, length, length) && !far->buffer[length]);
	}
	CHECK(exchange(near, far, 1));
	EQUAL(ERRNO(try_endpoint((struct wishes){ .inline_bytes = WIDE_INLINE + 1 })), EINVAL);
}

static bool has_wide_ids(struct endpoint *ep)
{
	struct efadv_wq_attr send, recv;

	EQUAL(efadv_query_qp_wqs(ep->qp, &send, &recv, sizeof(send)), 0);
	return send.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID;
}

TEST(wide_ids)
{
	const uint64_t id = 0xfedcba9876543210;
	struct endpoint *ep = OPEN();

	CHECK(has_wide_ids(ep));
	EQUAL(SUCCEEDS(ep, IBV_WR_RDMA_WRITE, .id = id, .length = 8, REMOTE(ep)).wr_id, id);
	POST(ep, IBV_WR_RDMA_READ, .id = ~id, .length = 8, .rkey = 1);
	EQUAL(COMPLETES(ep, IBV_WC_REM_ACCESS_ERR).wr_id, ~id);
}

static bool is_in_order(struct endpoint *ep)
{
	return ibv_query_qp_data_in_order(ep->qp, IBV_WR_RDMA_WRITE,
					  IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS) &
	       IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES;
}

/* As NCCL's LL128 does: a block's last word says that it has come, and is cleared at once. */
TEST(blocks_of_128_bytes_in_order)
{
	enum {
		WORDS = 16,
		BLOCKS = 256
	};

	OPEN_PAIR();
	CHECK(is_in_order(near));
	for (uint64_t round = 1; round <= 600; round++) {
		volatile uint64_t *block = (uint64_t *)far->buffer;

		for (int i = 0; i < WORDS * BLOCKS; i++)
			((uint64_t *)near->buffer)[i] = round;
		POST(near, IBV_WR_RDMA_WRITE, .length = 8 * WORDS * BLOCKS, REMOTE(far));
		for (int i = 0; i < BLOCKS; i++, block += WORDS) {
			for (double end = seconds() + 30; block[WORDS - 1] != round;)
				CHECK(seconds() < end);
			for (int word = 0; word < WORDS; word++) {
				EQUAL(block[word], round);
				block[word] = 0;
			}
		}
		COMPLETES(near, IBV_WC_SUCCESS);
		CHECK(all_are(far->buffer, 8 * WORDS * BLOCKS, 0));
	}
}

/* Prints which of these the device offers, and how it answers a program that asks regardless. */
TOOL(offers)
{
	struct endpoint *ep = OPEN(.no_rdma = true);
	struct efadv_device_attr efa = limits_of(ep->context);
	struct wishes wide = { .no_rdma = true, .efa_flags = EFADV_QP_FLAGS_INLINE_WRITE };
	struct ibv_comp_cntr_caps caps;

	EQUAL(ibv_query_comp_cntr_caps(ep->context, &caps), 0);
	printf("caps=%#x inline=%u in_order=%d wide_ids=%d counters=%u", efa.device_caps,
	       efa.inline_buf_size_ex, is_in_order(ep), has_wide_ids(ep), caps.max_counters);
	printf(" create_counter=%s", strerrorname_np(ERRNO(create_counter(ep))));
	printf(" inline_write=%s\n", strerrorname_np(ERRNO(try_endpoint(wide))));
}
