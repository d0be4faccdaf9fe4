// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Keys whose reach changes: memory windows, and regions that are registered again. */

#include "endpoint.h"

/* Whether `from` can use the key on `far`'s memory. It mends the QPs that a refusal has stopped. */
static bool reaches(struct endpoint *from, struct endpoint *to, enum ibv_wr_opcode opcode,
		    uint32_t rkey, size_t offset)
{
	enum ibv_wc_status status;

	fill(from->buffer, 8, rkey + offset);
	status = STATUS(from, opcode, .length = 8, .remote = (uintptr_t)far->buffer + offset,
			.rkey = rkey);
	EQUAL(!memcmp(from->buffer, far->buffer + offset, 8), status == IBV_WC_SUCCESS);
	if (status == IBV_WC_SUCCESS)
		return true;
	EQUAL(status, IBV_WC_REM_ACCESS_ERR);
	join(from, to);
	return false;
}

#define WRITES(rkey, offset) reaches(near, far, IBV_WR_RDMA_WRITE, rkey, offset)
#define READS(rkey, offset) reaches(near, far, IBV_WR_RDMA_READ, rkey, offset)

/* For writing to bytes 100 to 199 of a region that peers cannot use by its own key. */
static struct ibv_mw_bind_info open_binding(int access)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr(far->pd, far->buffer, PAGE, access));

	return (struct ibv_mw_bind_info){ mr, (uintptr_t)far->buffer + 100, 100,
					  IBV_ACCESS_REMOTE_WRITE };
}

static enum ibv_wc_status bind_type_1(struct ibv_mw *mw, struct ibv_mw_bind_info binding)
{
	EQUAL(ibv_bind_mw(far->qp, mw, &(struct ibv_mw_bind){ .bind_info = binding }), 0);
	return next_completion(far).status;
}

TEST(window_of_type_1)
{
	struct ibv_mw_bind_info binding;
	struct ibv_mw *mw;
	uint32_t first;

	OPEN_PAIR();
	binding = open_binding(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
	mw = MADE(ibv_alloc_mw(far->pd, IBV_MW_TYPE_1));
	CHECK(!WRITES(mw->rkey, 100));
	EQUAL(bind_type_1(mw, binding), IBV_WC_SUCCESS);
	first = mw->rkey;
	CHECK(WRITES(first, 100) && WRITES(first, 192));
	CHECK(!WRITES(first, 99) && !WRITES(first, 193) && !READS(first, 120));
	CHECK(!WRITES(binding.mr->rkey, 120));

	binding.addr += 100;
	EQUAL(bind_type_1(mw, binding), IBV_WC_SUCCESS);
	CHECK(WRITES(mw->rkey, 200) && !WRITES(mw->rkey, 120) && !WRITES(first, 220));
	binding.length = 0;
	EQUAL(bind_type_1(mw, binding), IBV_WC_SUCCESS);
	CHECK(!WRITES(mw->rkey, 220));

	EQUAL(bind_type_1(mw, open_binding(IBV_ACCESS_LOCAL_WRITE)), IBV_WC_MW_BIND_ERR);
	EQUAL(ibv_dealloc_mw(mw) ?: ibv_dereg_mr(binding.mr), 0);
}

static uint32_t bind_type_2(struct ibv_mw *mw, struct ibv_mw_bind_info binding)
{
	mw->rkey = ibv_inc_rkey(mw->rkey);
	EQUAL(SUCCEEDS(far, IBV_WR_BIND_MW, .window = mw, .rkey = mw->rkey, .binding = binding)
		      .opcode,
	      IBV_WC_BIND_MW);
	CHECK(WRITES(mw->rkey, 100));
	return mw->rkey;
}

TEST(window_of_type_2)
{
	for (int classic = 0; classic < 2; classic++) {
		struct endpoint *second = OPEN(), sibling;
		struct ibv_mw_bind_info binding;
		struct ibv_mw *mw;
		struct ibv_wc wc;
		uint32_t key;

		OPEN_PAIR(.classic = classic);
		binding = open_binding(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
		mw = MADE(ibv_alloc_mw(far->pd, IBV_MW_TYPE_2));

		key = bind_type_2(mw, binding);
		/* It belongs to the QP that bound it. */
		sibling = *far;
		sibling.qp = MADE(create_qp(far));
		join(second, &sibling);
		CHECK(!reaches(second, &sibling, IBV_WR_RDMA_WRITE, key, 120));
		EQUAL(SUCCEEDS(far, IBV_WR_LOCAL_INV, .immediate = key).opcode, IBV_WC_LOCAL_INV);
		CHECK(!WRITES(key, 120));

		key = bind_type_2(mw, binding);
		post_receive(far, PAGE, 8);
		SUCCEEDS(near, IBV_WR_SEND_WITH_INV, .immediate = key);
		wc = COMPLETES(far, IBV_WC_SUCCESS);
		CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == key);
		CHECK(!WRITES(key, 120));

		key = bind_type_2(mw, binding);
		EQUAL(ibv_dealloc_mw(mw), 0);
		CHECK(!WRITES(key, 120));
	}
}

TEST(bound_window_keeps_its_region)
{
	for (int row = 0; row < 4; row++) {
		enum ibv_mw_type type = row % 2 ? IBV_MW_TYPE_2 : IBV_MW_TYPE_1;
		int paging = row / 2 ? IBV_ACCESS_ON_DEMAND : 0;
		struct ibv_mw_bind_info binding;
		struct ibv_mw *mw;

		trying("type %d, access %#x", type, paging);
		OPEN_PAIR();
		binding = open_binding(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | paging);
		mw = MADE(ibv_alloc_mw(far->pd, type));
		if (type == IBV_MW_TYPE_1)
			EQUAL(bind_type_1(mw, binding), IBV_WC_SUCCESS);
		else
			bind_type_2(mw, binding);
		EQUAL(ibv_dereg_mr(binding.mr), EBUSY);
		CHECK(ibv_rereg_mr(binding.mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, 0) != 0);
		EQUAL(errno, EBUSY);
		EQUAL(ibv_rereg_mr(binding.mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL,
				   far->buffer + PAGE, PAGE, 0),
		      IBV_REREG_MR_ERR_CMD);
		EQUAL(errno, EBUSY);
		CHECK(WRITES(mw->rkey, 100));
		post_receive(near, 0, 8);
		SUCCEEDS(far, IBV_WR_SEND, .length = 8, .lkey = binding.mr->lkey);
		EQUAL(ibv_dealloc_mw(mw) ?: ibv_dereg_mr(binding.mr), 0);
	}
}

TEST(window_is_invalidated_only_through_its_qp)
{
	struct endpoint *second = OPEN(), sibling;
	struct ibv_mw *mw;
	uint32_t key;

	OPEN_PAIR();
	mw = MADE(ibv_alloc_mw(far->pd, IBV_MW_TYPE_2));
	key = bind_type_2(mw, open_binding(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	sibling = *far;
	sibling.qp = MADE(create_qp(far));
	join(second, &sibling);
	EQUAL(STATUS(&sibling, IBV_WR_LOCAL_INV, .immediate = key), IBV_WC_MW_BIND_ERR);
	join(second, &sibling);
	post_receive(&sibling, PAGE, 8);
	EQUAL(STATUS(second, IBV_WR_SEND_WITH_INV, .immediate = key), IBV_WC_REM_ACCESS_ERR);
	CHECK(WRITES(key, 120));
}

TEST(region_is_registered_again)
{
	struct ibv_mr *mr;

	OPEN_PAIR();
	mr = MADE(ibv_reg_mr(far->pd, far->buffer, PAGE, IBV_ACCESS_REMOTE_READ));
	CHECK(READS(mr->rkey, 0) && !WRITES(mr->rkey, 8));
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS), 0);
	CHECK(WRITES(mr->rkey, 8));
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, far->buffer + PAGE, PAGE, 0),
	      0);
	CHECK(WRITES(mr->rkey, PAGE) && !WRITES(mr->rkey, 16));
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, MADE(ibv_alloc_pd(far->context)), NULL, 0,
			   0),
	      0);
	CHECK(!WRITES(mr->rkey, PAGE + 8));
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, far->pd, NULL, 0, 0), 0);
	CHECK(WRITES(mr->rkey, PAGE + 8));
	EQUAL(ibv_dereg_mr(mr), 0);
}

/* Its keys serve requests of no bytes, and no others. */
static void check_empty_region(struct ibv_mr *mr)
{
	uint64_t start = (uintptr_t)mr->addr;

	EQUAL(mr->length, 0);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .remote = start, .rkey = mr->rkey);
	SUCCEEDS(near, IBV_WR_RDMA_READ, .remote = start, .rkey = mr->rkey);
	SUCCEEDS(far, IBV_WR_RDMA_WRITE, .address = start, .lkey = mr->lkey, REMOTE(near));
	EQUAL(try_receive(far, 0, (struct ibv_sge){ start, 0, mr->lkey }), 0);
	SUCCEEDS(near, IBV_WR_SEND);
	EQUAL(COMPLETES(far, IBV_WC_SUCCESS).byte_len, 0);

	FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 1, .remote = start, .rkey = mr->rkey);
	FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 1, .remote = start, .rkey = mr->rkey);
	EQUAL(STATUS(far, IBV_WR_RDMA_WRITE, .length = 1, .address = start, .lkey = mr->lkey,
		     REMOTE(near)),
	      IBV_WC_LOC_PROT_ERR);
	join(near, far);
}

static void check_empty_regions(int access)
{
	uint8_t *starts[] = { NULL, far->buffer, far->buffer + 100 };

	for (size_t i = 0; i < COUNT(starts); i++) {
		struct ibv_mr *mr;

		trying("start %zu, access %#x", i, access);
		mr = MADE(ibv_reg_mr(far->pd, starts[i], 0, access));
		check_empty_region(mr);
		EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, far->buffer, PAGE, 0),
		      0);
		CHECK(WRITES(mr->rkey, 8));
		EQUAL(ibv_dereg_mr(mr), 0);
	}
}

TEST(region_of_no_bytes)
{
	struct ibv_mr *mr;
	uint8_t *view;

	OPEN_PAIR();
	check_empty_regions(ALL_ACCESS);
	check_empty_regions(ALL_ACCESS | IBV_ACCESS_ON_DEMAND);

	/* Allowing writes registers the same range anew. */
	mr = MADE(ibv_reg_mr(far->pd, far->buffer, 0, IBV_ACCESS_REMOTE_READ));
	EQUAL(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS), 0);
	check_empty_region(mr);
	EQUAL(ibv_dereg_mr(mr), 0);

	mr = MADE(
		ibv_reg_dmabuf_mr(far->pd, 0, 0, 0, make_dma_buf(PAGE, false, &view), ALL_ACCESS));
	check_empty_region(mr);
	EQUAL(ibv_dereg_mr(mr), 0);
	EQUAL(ERRNO(ibv_reg_dmabuf_mr(far->pd, 0, 0, 0, -1, ALL_ACCESS)), EBADF);
}

/* A flag that the driver does not know must not be lost on the way. */
TEST(zero_based_region_is_refused)
{
	struct endpoint *ep = OPEN();
	int access = ALL_ACCESS | IBV_ACCESS_ZERO_BASED;

	EQUAL(ERRNO((ibv_reg_mr)(ep->pd, ep->buffer, PAGE, access)), EOPNOTSUPP);
	CHECK(ibv_rereg_mr(ep->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access));
	EQUAL(errno, EOPNOTSUPP);
}
