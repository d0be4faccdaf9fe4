// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of what libefa has gained since Debian's rdma-core, up to release 65: completion counters,
 * CQs in a dma-buf, wide WQEs, 64-bit wr_ids, and in-order delivery of 128-byte blocks. They are
 * built with conda-forge's rdma-core, and use the harness of tools/tests/verbs.
 * tools/tests/src/conda.rs lists them by name, and runs them with
 * `--set in-order-128=on --set wide-ids=on`. In this file a counter is a completion counter (struct
 * ibv_comp_cntr), and not a statistic.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which conda.rs
 * starts in a guest. post_recv() takes an offset in the buffer, which is also the wr_id, and a
 * length. The last argument of fill(), filled() and transfer_and_verify() is an arbitrary seed for
 * the data. live() counts the emulated device's objects of one kind. inject() makes the device
 * misbehave.
 */

#include "../verbs/endpoint.h"

#include <sys/mman.h>

enum {
	/* The inline data that a wide WQE, of 128 bytes, has room for. */
	WIDE_INLINE_SIZE = 80,
	/* The operations that a QP posts to its send queue, and those that it serves for a peer. */
	SEND_QUEUE_OPS = IBV_QP_ATTACH_COMP_CNTR_OP_SEND | IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_READ |
			 IBV_QP_ATTACH_COMP_CNTR_OP_RDMA_WRITE,
	REMOTE_OPS = IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_READ |
		     IBV_QP_ATTACH_COMP_CNTR_OP_REMOTE_RDMA_WRITE,
	/* A verbs counter is two of the device's: one for successes, and one for errors. */
	DEVICE_COUNTERS_PER_CNTR = 2,
	/* No MR has this rkey. */
	BAD_RKEY = 1,
};

static struct efadv_device_attr query_efa_attr(struct ibv_context *context)
{
	struct efadv_device_attr efa_attr;

	EQUAL(efadv_query_device(context, &efa_attr, sizeof(efa_attr)), 0);
	return efa_attr;
}

static struct ibv_comp_cntr *create_cntr(struct endpoint *ep)
{
	struct ibv_comp_cntr_init_attr init_attr = {};

	return ibv_create_comp_cntr(ep->context, &init_attr);
}

static int attach_cntr(struct endpoint *ep, struct ibv_comp_cntr *cntr, uint32_t op_mask)
{
	struct ibv_qp_attach_comp_cntr_attr attr = { .op_mask = op_mask };

	return ibv_qp_attach_comp_cntr(ep->qp, cntr, &attr);
}

/* Attaches a counter to a QP that is in RTS, by taking the QP through RESET. */
static void attach_cntr_through_reset(struct endpoint *ep, struct ibv_comp_cntr *cntr,
				      uint32_t op_mask)
{
	EQUAL(set_qp_state(ep->qp, IBV_QPS_RESET), 0);
	EQUAL(attach_cntr(ep, cntr, op_mask), 0);
	EQUAL(move_to_rts(ep), 0);
}

static struct ibv_comp_cntr *create_attached_cntr(struct endpoint *ep, uint32_t op_mask)
{
	struct ibv_comp_cntr *cntr = MADE(create_cntr(ep));

	attach_cntr_through_reset(ep, cntr, op_mask);
	return cntr;
}

/* Returns whether a counter has the given numbers of successes and of errors. */
static bool cntr_has_values(struct ibv_comp_cntr *cntr, uint64_t expected_successes,
			    uint64_t expected_errors)
{
	uint64_t successes;
	uint64_t errors;

	EQUAL(ibv_read_comp_cntr(cntr, &successes), 0);
	EQUAL(ibv_read_err_comp_cntr(cntr, &errors), 0);
	return successes == expected_successes && errors == expected_errors;
}

/* A counter counts the successes and the errors of the operations that it is attached for. */
TEST(counters_count_each_operation)
{
	struct ibv_comp_cntr *send_cntr;
	struct ibv_comp_cntr *recv_cntr;
	struct ibv_comp_cntr *remote_cntr;

	OPEN_PAIR();
	send_cntr = create_attached_cntr(requester, SEND_QUEUE_OPS);
	recv_cntr = create_attached_cntr(responder, IBV_QP_ATTACH_COMP_CNTR_OP_RECV);
	remote_cntr = create_attached_cntr(responder, REMOTE_OPS);

	/*
	 * The send takes one receive, and the other is flushed. At 9000 bytes, the read and the
	 * write are two packets each, but must count once.
	 */
	post_recv(responder, 0, 8);
	post_recv(responder, 8, 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .length = 9000, REMOTE_BUFFER(responder));
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 9000, REMOTE_BUFFER(responder));
	EXPECT_WR_STATUS(requester, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8,
			 .rkey = BAD_RKEY);
	EQUAL(set_qp_state(responder->qp, IBV_QPS_ERR), 0);
	/* Each pair of numbers is a counter's successes, and then its errors. */
	EVENTUALLY(cntr_has_values(send_cntr, 3, 1) && cntr_has_values(recv_cntr, 1, 1) &&
		   cntr_has_values(remote_cntr, 2, 0));

	/* A counter can be destroyed only after its QP. */
	EQUAL(ibv_destroy_comp_cntr(send_cntr), EBUSY);
	EQUAL(ibv_destroy_qp(requester->qp), 0);
	EQUAL(ibv_destroy_comp_cntr(send_cntr), 0);
	/* recv_cntr and remote_cntr are left. */
	EQUAL(live("counter"), 2 * DEVICE_COUNTERS_PER_CNTR);
}

/*
 * A program can set and add to a counter, which wraps after max_value. No more than max_counters
 * can be created.
 */
TEST(counters_are_changed_and_wrap)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_comp_cntr *cntr = create_attached_cntr(ep, SEND_QUEUE_OPS);
	struct ibv_comp_cntr_caps caps;

	EQUAL(ibv_query_comp_cntr_caps(ep->context, &caps), 0);
	EQUAL(caps.supported_qp_attach_ops,
	      SEND_QUEUE_OPS | IBV_QP_ATTACH_COMP_CNTR_OP_RECV | REMOTE_OPS);

	/* Bring the successes to their maximum, and the errors to an arbitrary 7. */
	EQUAL(ibv_set_comp_cntr(cntr, caps.max_value - 3), 0);
	EQUAL(ibv_inc_comp_cntr(cntr, 3), 0);
	EQUAL(ibv_set_err_comp_cntr(cntr, 5), 0);
	EQUAL(ibv_inc_err_comp_cntr(cntr, 2), 0);
	EVENTUALLY(cntr_has_values(cntr, caps.max_value, 7));
	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));
	EVENTUALLY(cntr_has_values(cntr, 0, 7));

	for (uint32_t count = 1; count < caps.max_counters; count++)
		MADE(create_cntr(ep));
	EQUAL(ERRNO(create_cntr(ep)), ENOMEM);
}

TEST(counters_refuse_bad_attachments)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_comp_cntr *cntr = MADE(create_cntr(ep));
	struct ibv_comp_cntr *second_cntr;

	/* The QP must not be in RTS, and the counter must count something. */
	EQUAL(attach_cntr(ep, cntr, SEND_QUEUE_OPS), EINVAL);
	EQUAL(set_qp_state(ep->qp, IBV_QPS_RESET), 0);
	EQUAL(attach_cntr(ep, cntr, 0), EINVAL);

	/*
	 * An attachment takes two admin commands. If the second command fails, the driver undoes
	 * the first.
	 */
	inject("admin-fail,op=attach-counter,nth=2");
	CHECK(attach_cntr(ep, cntr, SEND_QUEUE_OPS) != 0);
	EQUAL(attach_cntr(ep, cntr, SEND_QUEUE_OPS), 0);

	/* An operation can have only one counter. */
	second_cntr = MADE(create_cntr(ep));
	EQUAL(attach_cntr(ep, second_cntr, IBV_QP_ATTACH_COMP_CNTR_OP_SEND), EBUSY);

	/*
	 * Creating a counter also takes two admin commands, and leaks nothing if the second fails.
	 */
	inject("admin-fail,op=create-counter,nth=2");
	CHECK(create_cntr(ep) == NULL);
	EQUAL(live("counter"), 2 * DEVICE_COUNTERS_PER_CNTR);
}

static struct ibv_comp_cntr *create_efa_cntr(struct endpoint *ep,
					     struct efadv_comp_cntr_init_attr *efa_attr)
{
	struct ibv_comp_cntr_init_attr init_attr = {};

	return efadv_create_comp_cntr(ep->context, &init_attr, efa_attr, sizeof(*efa_attr));
}

/* A counter's values can lie in a dma-buf or in the program's memory, if aligned and writable. */
TEST(counters_in_own_memory)
{
	/* The offsets are arbitrary multiples of 8. */
	const size_t successes_offset = PAGE + 24;
	const size_t errors_offset = PAGE - 8;
	struct endpoint *ep = OPEN_ENDPOINT();
	uint8_t *page = fresh_memory(PAGE);
	uint8_t *dma_buf_view;
	int dma_buf_fd = make_dma_buf(2 * PAGE, /* huge */ false, &dma_buf_view);
	struct efadv_comp_cntr_init_attr efa_attr = {
		.flags = EFADV_COMP_CNTR_INIT_WITH_COMP_EXTERNAL_MEM |
			 EFADV_COMP_CNTR_INIT_WITH_ERR_EXTERNAL_MEM,
		.comp_cntr_ext_mem.type = EFADV_MEMORY_LOCATION_DMABUF,
		.comp_cntr_ext_mem.dmabuf = { .offset = successes_offset, .fd = dma_buf_fd },
		.err_cntr_ext_mem.type = EFADV_MEMORY_LOCATION_VA,
		.err_cntr_ext_mem.ptr = page + errors_offset,
	};
	struct ibv_comp_cntr *cntr = MADE(create_efa_cntr(ep, &efa_attr));

	attach_cntr_through_reset(ep, cntr, SEND_QUEUE_OPS);
	EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));
	EXPECT_WR_STATUS(ep, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8,
			 .rkey = BAD_RKEY);
	EVENTUALLY(dma_buf_view[successes_offset] == 1 && page[errors_offset] == 1);

	/* A value must be aligned to 8 bytes, and writable. */
	efa_attr.err_cntr_ext_mem.ptr = page + 4;
	EQUAL(ERRNO(create_efa_cntr(ep, &efa_attr)), EINVAL);
	efa_attr.err_cntr_ext_mem.ptr = page;
	EQUAL(mprotect(page, PAGE, PROT_READ), 0);
	EQUAL(ERRNO(create_efa_cntr(ep, &efa_attr)), EFAULT);
	EQUAL(live("counter"), DEVICE_COUNTERS_PER_CNTR);
}

enum {
	/* A CQ of this size needs more than one page, and fits in four. */
	DMA_BUF_CQ_SIZE = 256
};

/*
 * Replaces the endpoint's CQ by one that takes `length` bytes at `offset` in a dma-buf, and
 * replaces the QP by one that uses the new CQ. Returns 0 or an errno.
 */
static int use_cq_in_dma_buf(struct endpoint *ep, int fd, uint8_t *view, size_t offset,
			     size_t length)
{
	struct ibv_cq_init_attr_ex init_attr = {
		.cqe = DMA_BUF_CQ_SIZE,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
	};
	struct efadv_cq_init_attr efa_attr = {
		.flags = EFADV_CQ_INIT_FLAGS_EXT_MEM_DMABUF,
		.ext_mem_dmabuf.buffer = view + offset,
		.ext_mem_dmabuf.length = length,
		.ext_mem_dmabuf.offset = offset,
		.ext_mem_dmabuf.fd = fd,
	};
	struct ibv_cq_ex *cq =
		efadv_create_cq(ep->context, &init_attr, &efa_attr, sizeof(efa_attr));

	if (!cq)
		return errno;
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	EQUAL(ibv_destroy_cq(ep->cq), 0);
	ep->cq_ex = cq;
	ep->cq = ibv_cq_ex_to_cq(cq);
	ep->qp = MADE(create_qp(ep));
	set_destination(ep, ep);
	return move_to_rts(ep);
}

/* A CQ can lie in a contiguous part of a dma-buf, and the device writes to no other part. */
TEST(cq_in_a_dma_buf)
{
	const size_t cq_offset = 4 * PAGE;
	const size_t cq_length = 4 * PAGE;
	const size_t cq_end = cq_offset + cq_length;
	/* The kernel has no contiguous block of ordinary pages that is this large. */
	const size_t scattered_length = 32 << 20;
	struct endpoint *ep = OPEN_ENDPOINT(.no_rdma = true);
	uint8_t *view;
	int fd;

	/* Reserve huge pages, which make the first dma-buf contiguous. */
	write_file("/proc/sys/vm/nr_hugepages", "2");
	fd = make_dma_buf(HUGE_PAGE, /* huge */ true, &view);
	/*
	 * The part must be long enough, lie inside the dma-buf, and have a valid file descriptor.
	 */
	EQUAL(use_cq_in_dma_buf(ep, fd, view, 0, PAGE), EINVAL);
	EQUAL(use_cq_in_dma_buf(ep, fd, view, HUGE_PAGE, cq_length), EINVAL);
	EQUAL(use_cq_in_dma_buf(ep, UNUSED_FD, view, 0, cq_length), EBADF);
	EQUAL(use_cq_in_dma_buf(ep, fd, view, cq_offset, cq_length), 0);
	close(fd);

	/* The 600 completions make the CQ, of DMA_BUF_CQ_SIZE entries, wrap. */
	for (int i = 0; i < 300; i++) {
		post_recv(ep, 0, 8);
		POST_WR(ep, IBV_WR_SEND, .length = 8);
		EXPECT_WC(ep, IBV_WC_SUCCESS);
		EXPECT_WC(ep, IBV_WC_SUCCESS);
	}
	CHECK(all_are(view, cq_offset, 0));
	CHECK(!all_are(view + cq_offset, cq_length, 0));
	CHECK(all_are(view + cq_end, HUGE_PAGE - cq_end, 0));

	fd = make_dma_buf(scattered_length, /* huge */ false, &view);
	EQUAL(use_cq_in_dma_buf(ep, fd, view, 0, scattered_length), EINVAL);
}

/* With wide WQEs, sends and RDMA writes carry inline data of every length up to the limit. */
TEST(wide_descriptors)
{
	OPEN_PAIR(.max_inline_data = WIDE_INLINE_SIZE, .efa_qp_flags = EFADV_QP_FLAGS_INLINE_WRITE,
		  .depth = 16);
	EQUAL(query_efa_attr(requester->context).inline_buf_size_ex, WIDE_INLINE_SIZE);
	for (uint32_t length = 0; length <= WIDE_INLINE_SIZE; length++) {
		uint32_t seed = length;

		trying("%u bytes", length);
		fill(requester->buffer, length, seed);
		post_recv(responder, PAGE, WIDE_INLINE_SIZE);
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = length,
				  .send_flags = IBV_SEND_INLINE);
		EQUAL(wait_for_wc(responder).byte_len, length);
		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = length,
				  .send_flags = IBV_SEND_INLINE, REMOTE_BUFFER(responder));

		CHECK(filled(responder->buffer + PAGE, length, seed));
		CHECK(filled(responder->buffer, length, seed));
		EQUAL(responder->buffer[length], 0);
	}
	CHECK(transfer_and_verify(requester, responder, 1));
	EQUAL(ERRNO(TRY_OPEN_ENDPOINT(.max_inline_data = WIDE_INLINE_SIZE + 1)), EINVAL);
}

static bool has_64_bit_req_ids(struct endpoint *ep)
{
	struct efadv_wq_attr sq_attr;
	struct efadv_wq_attr rq_attr;

	EQUAL(efadv_query_qp_wqs(ep->qp, &sq_attr, &rq_attr, sizeof(sq_attr)), 0);
	return sq_attr.caps & EFADV_WQ_CAPS_64_BIT_REQ_ID;
}

/* The device carries all 64 bits of a wr_id from the WQE to the CQE, also for a WR that fails. */
TEST(wide_ids)
{
	const uint64_t wr_id = 0xfedcba9876543210;
	struct endpoint *ep = OPEN_ENDPOINT();
	struct ibv_wc wc;

	CHECK(has_64_bit_req_ids(ep));
	wc = EXPECT_WR_SUCCESS(ep, IBV_WR_RDMA_WRITE, .wr_id = wr_id, .length = 8,
			       REMOTE_BUFFER(ep));
	EQUAL(wc.wr_id, wr_id);
	wc = EXPECT_WR_STATUS(ep, IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .wr_id = ~wr_id,
			      .length = 8, .rkey = BAD_RKEY);
	EQUAL(wc.wr_id, ~wr_id);
}

static bool writes_128_bytes_in_order(struct endpoint *ep)
{
	int caps = ibv_query_qp_data_in_order(ep->qp, IBV_WR_RDMA_WRITE,
					      IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS);

	return caps & IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES;
}

enum {
	WORDS_PER_BLOCK = 128 / sizeof(uint64_t),
	NUM_BLOCKS = 256,
	NUM_WORDS = NUM_BLOCKS * WORDS_PER_BLOCK,
};

/*
 * Waits until a block's last word has the value, checks that all its words have, and clears them.
 */
static void consume_block(volatile uint64_t *block, uint64_t value)
{
	double deadline = seconds() + TIMEOUT_SECONDS;

	while (block[WORDS_PER_BLOCK - 1] != value)
		CHECK(seconds() < deadline);
	for (int i = 0; i < WORDS_PER_BLOCK; i++) {
		EQUAL(block[i], value);
		block[i] = 0;
	}
}

/*
 * NCCL's LL128 protocol takes the last word of a 128-byte block to mean that the block has arrived,
 * and then reuses the block at once. So the device must place that word last, and no block twice.
 */
TEST(blocks_of_128_bytes_in_order)
{
	const uint32_t length = NUM_WORDS * sizeof(uint64_t);

	OPEN_PAIR();
	CHECK(writes_128_bytes_in_order(requester));
	for (uint64_t round = 1; round <= 600; round++) {
		uint64_t *source = (uint64_t *)requester->buffer;
		volatile uint64_t *destination = (uint64_t *)responder->buffer;

		for (int i = 0; i < NUM_WORDS; i++)
			source[i] = round;
		POST_WR(requester, IBV_WR_RDMA_WRITE, .length = length, REMOTE_BUFFER(responder));
		for (int i = 0; i < NUM_BLOCKS; i++)
			consume_block(destination + i * WORDS_PER_BLOCK, round);
		EXPECT_WC(requester, IBV_WC_SUCCESS);
		CHECK(all_are(responder->buffer, length, 0));
	}
}

/*
 * Prints the device's capabilities, inline size, 128-byte ordering, 64-bit wr_ids and number of
 * counters, and the errno that a program gets when it creates a counter, or a QP with inline
 * writes.
 */
TOOL(offers)
{
	struct endpoint *ep = OPEN_ENDPOINT(.no_rdma = true);
	struct efadv_device_attr efa_attr = query_efa_attr(ep->context);
	struct ibv_comp_cntr_caps caps;
	int error;

	EQUAL(ibv_query_comp_cntr_caps(ep->context, &caps), 0);
	printf("caps=%#x inline=%u in_order=%d wide_ids=%d counters=%u", efa_attr.device_caps,
	       efa_attr.inline_buf_size_ex, writes_128_bytes_in_order(ep), has_64_bit_req_ids(ep),
	       caps.max_counters);

	error = ERRNO(create_cntr(ep));
	printf(" create_counter=%s", strerrorname_np(error));

	error = ERRNO(
		TRY_OPEN_ENDPOINT(.no_rdma = true, .efa_qp_flags = EFADV_QP_FLAGS_INLINE_WRITE));
	printf(" inline_write=%s\n", strerrorname_np(error));
}
