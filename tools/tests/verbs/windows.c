// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of rkeys whose reach changes on the RoCE device: memory windows (MWs), and ibv_rereg_mr().
 *
 * can_read() and can_write() take an rkey and an offset in the responder's buffer, and return
 * whether the requester has that access there.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length. The last argument of fill() is an arbitrary seed for the
 * data.
 */

#include "endpoint.h"

enum {
	/* The length of the reads and writes that probe an rkey. */
	PROBE_LENGTH = 8,
	/*
	 * MW_START, MW_END and IN_MW are offsets in the responder's buffer: of an MW's first byte,
	 * of the byte after the MW, and of a byte inside. The values are arbitrary.
	 */
	MW_START = 100,
	MW_LENGTH = 100,
	MW_END = MW_START + MW_LENGTH,
	IN_MW = MW_START + 20,
	/*
	 * An MR with this access can have MWs for writing, but no peer can use the MR's own rkey.
	 */
	BINDABLE = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND,
};

/*
 * Returns whether `sender` can read or write at an offset of `peer`'s buffer with an rkey. Data
 * must move exactly if the WR succeeds. After a refusal, the two endpoints are connected again.
 */
static bool probe(struct endpoint *sender, struct endpoint *peer, enum ibv_wr_opcode opcode,
		  uint32_t rkey, size_t offset)
{
	uint8_t *remote = peer->buffer + offset;
	bool data_has_moved;
	struct ibv_wc wc;

	/* The seed varies, so that the data of an earlier probe does not pass for this one's. */
	fill(sender->buffer, PROBE_LENGTH, rkey + offset);
	wc = RUN_WR(sender, opcode, .length = PROBE_LENGTH, .remote_addr = (uintptr_t)remote,
		    .rkey = rkey);
	data_has_moved = memcmp(sender->buffer, remote, PROBE_LENGTH) == 0;
	EQUAL(data_has_moved, wc.status == IBV_WC_SUCCESS);
	if (wc.status == IBV_WC_SUCCESS)
		return true;

	EQUAL(wc.status, IBV_WC_REM_ACCESS_ERR);
	connect_endpoints(sender, peer);
	return false;
}

static bool can_write(uint32_t rkey, size_t offset)
{
	return probe(requester, responder, IBV_WR_RDMA_WRITE, rkey, offset);
}

static bool can_read(uint32_t rkey, size_t offset)
{
	return probe(requester, responder, IBV_WR_RDMA_READ, rkey, offset);
}

static int rereg_access(struct ibv_mr *mr, int access)
{
	return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, access);
}

static int rereg_range(struct ibv_mr *mr, void *addr, size_t length)
{
	return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, addr, length, 0);
}

static int rereg_pd(struct ibv_mr *mr, struct ibv_pd *pd)
{
	return ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, pd, NULL, 0, 0);
}

/* Registers the responder's first page, and describes an MW in it that allows only writes. */
static struct ibv_mw_bind_info register_for_mw(int mr_access)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr(responder->pd, responder->buffer, PAGE, mr_access));

	return (struct ibv_mw_bind_info){
		.mr = mr,
		.addr = (uintptr_t)responder->buffer + MW_START,
		.length = MW_LENGTH,
		.mw_access_flags = IBV_ACCESS_REMOTE_WRITE,
	};
}

/* Binds an MW of type 1 through the responder's QP, and returns the status of the bind. */
static enum ibv_wc_status bind_type_1(struct ibv_mw *mw, struct ibv_mw_bind_info bind_info)
{
	struct ibv_mw_bind mw_bind = { .bind_info = bind_info };

	EQUAL(ibv_bind_mw(responder->qp, mw, &mw_bind), 0);
	return wait_for_wc(responder).status;
}

/* An MW of type 1 allows exactly the range and the access of its latest bind. */
TEST(window_of_type_1)
{
	struct ibv_mw_bind_info bind_info;
	struct ibv_mw *mw;
	uint32_t first_rkey;

	OPEN_PAIR();
	bind_info = register_for_mw(BINDABLE);
	mw = MADE(ibv_alloc_mw(responder->pd, IBV_MW_TYPE_1));
	CHECK(!can_write(mw->rkey, MW_START));

	EQUAL(bind_type_1(mw, bind_info), IBV_WC_SUCCESS);
	first_rkey = mw->rkey;
	CHECK(can_write(first_rkey, MW_START));
	CHECK(can_write(first_rkey, MW_END - PROBE_LENGTH));
	CHECK(!can_write(first_rkey, MW_START - 1));
	CHECK(!can_write(first_rkey, MW_END - PROBE_LENGTH + 1));
	CHECK(!can_read(first_rkey, IN_MW));
	CHECK(!can_write(bind_info.mr->rkey, IN_MW));

	/* A second bind moves the MW to the next range, and changes its rkey. */
	bind_info.addr += MW_LENGTH;
	EQUAL(bind_type_1(mw, bind_info), IBV_WC_SUCCESS);
	CHECK(can_write(mw->rkey, MW_START + MW_LENGTH));
	CHECK(!can_write(mw->rkey, IN_MW));
	CHECK(!can_write(first_rkey, IN_MW + MW_LENGTH));

	/* A bind of length 0 unbinds the MW. */
	bind_info.length = 0;
	EQUAL(bind_type_1(mw, bind_info), IBV_WC_SUCCESS);
	CHECK(!can_write(mw->rkey, IN_MW + MW_LENGTH));

	/* The MR needs IBV_ACCESS_MW_BIND. */
	EQUAL(bind_type_1(mw, register_for_mw(IBV_ACCESS_LOCAL_WRITE)), IBV_WC_MW_BIND_ERR);
	EQUAL(ibv_dealloc_mw(mw), 0);
	EQUAL(ibv_dereg_mr(bind_info.mr), 0);
}

/*
 * Binds an MW of type 2 through the responder's QP, checks that it works, and returns its new rkey.
 */
static uint32_t bind_type_2(struct ibv_mw *mw, struct ibv_mw_bind_info bind_info)
{
	struct ibv_wc wc;

	mw->rkey = ibv_inc_rkey(mw->rkey);
	wc = EXPECT_WR_SUCCESS(responder, IBV_WR_BIND_MW, .mw = mw, .rkey = mw->rkey,
			       .bind_info = bind_info);
	EQUAL(wc.opcode, IBV_WC_BIND_MW);
	CHECK(can_write(mw->rkey, MW_START));
	return mw->rkey;
}

/* Returns a copy of the responder that has a QP of its own, connected to `second_requester`. */
static struct endpoint connect_second_responder(struct endpoint *second_requester)
{
	struct endpoint second_responder = *responder;

	second_responder.qp = MADE(create_qp(responder));
	connect_endpoints(second_requester, &second_responder);
	return second_responder;
}

static void check_mw_of_type_2(struct endpoint_options options)
{
	struct endpoint *second_requester = OPEN_ENDPOINT();
	struct endpoint second_responder;
	struct ibv_mw_bind_info bind_info;
	struct ibv_mw *mw;
	struct ibv_wc wc;
	uint32_t rkey;

	open_pair(options);
	bind_info = register_for_mw(BINDABLE);
	mw = MADE(ibv_alloc_mw(responder->pd, IBV_MW_TYPE_2));

	/* The MW does not work through another QP, and a local invalidation ends it. */
	rkey = bind_type_2(mw, bind_info);
	second_responder = connect_second_responder(second_requester);
	CHECK(!probe(second_requester, &second_responder, IBV_WR_RDMA_WRITE, rkey, IN_MW));
	wc = EXPECT_WR_SUCCESS(responder, IBV_WR_LOCAL_INV, .invalidate_rkey = rkey);
	EQUAL(wc.opcode, IBV_WC_LOCAL_INV);
	CHECK(!can_write(rkey, IN_MW));

	/* A send with invalidate ends the MW. */
	rkey = bind_type_2(mw, bind_info);
	post_recv(responder, PAGE, 8);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND_WITH_INV, .invalidate_rkey = rkey);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	CHECK(wc.wc_flags & IBV_WC_WITH_INV);
	EQUAL(wc.invalidated_rkey, rkey);
	CHECK(!can_write(rkey, IN_MW));

	rkey = bind_type_2(mw, bind_info);
	EQUAL(ibv_dealloc_mw(mw), 0);
	CHECK(!can_write(rkey, IN_MW));
}

/*
 * An MW of type 2 works only through the QP that has bound it, and only until a local invalidation,
 * a send with invalidate, or ibv_dealloc_mw().
 */
TEST(window_of_type_2)
{
	check_mw_of_type_2((struct endpoint_options){});
	check_mw_of_type_2((struct endpoint_options){ .use_post_send = true });
}

static void check_mw_holds_mr(enum ibv_mw_type type, int mr_access)
{
	struct ibv_mw_bind_info bind_info;
	struct ibv_mw *mw;

	trying("type %d, access %#x", type, mr_access);
	OPEN_PAIR();
	bind_info = register_for_mw(mr_access);
	mw = MADE(ibv_alloc_mw(responder->pd, type));
	if (type == IBV_MW_TYPE_1)
		EQUAL(bind_type_1(mw, bind_info), IBV_WC_SUCCESS);
	else
		bind_type_2(mw, bind_info);

	EQUAL(ibv_dereg_mr(bind_info.mr), EBUSY);
	CHECK(rereg_access(bind_info.mr, 0) != 0);
	EQUAL(errno, EBUSY);
	EQUAL(rereg_range(bind_info.mr, responder->buffer + PAGE, PAGE), IBV_REREG_MR_ERR_CMD);
	EQUAL(errno, EBUSY);

	/* Both the MW and the MR still work. */
	CHECK(can_write(mw->rkey, MW_START));
	post_recv(requester, 0, 8);
	EXPECT_WR_SUCCESS(responder, IBV_WR_SEND, .length = 8, .lkey = bind_info.mr->lkey);
	EQUAL(ibv_dealloc_mw(mw), 0);
	EQUAL(ibv_dereg_mr(bind_info.mr), 0);
}

/* An MR to which an MW is bound can be neither deregistered nor changed. */
TEST(bound_window_keeps_its_region)
{
	check_mw_holds_mr(IBV_MW_TYPE_1, BINDABLE);
	check_mw_holds_mr(IBV_MW_TYPE_2, BINDABLE);
	check_mw_holds_mr(IBV_MW_TYPE_1, BINDABLE | IBV_ACCESS_ON_DEMAND);
	check_mw_holds_mr(IBV_MW_TYPE_2, BINDABLE | IBV_ACCESS_ON_DEMAND);
}

/*
 * Another QP of the same PD cannot invalidate an MW of type 2, by its own WR or by a peer's send.
 */
TEST(window_is_invalidated_only_through_its_qp)
{
	struct endpoint *second_requester = OPEN_ENDPOINT();
	struct endpoint second_responder;
	struct ibv_mw *mw;
	uint32_t rkey;

	OPEN_PAIR();
	mw = MADE(ibv_alloc_mw(responder->pd, IBV_MW_TYPE_2));
	rkey = bind_type_2(mw, register_for_mw(BINDABLE));
	second_responder = connect_second_responder(second_requester);
	EXPECT_WR_STATUS(&second_responder, IBV_WC_MW_BIND_ERR, IBV_WR_LOCAL_INV,
			 .invalidate_rkey = rkey);

	connect_endpoints(second_requester, &second_responder);
	post_recv(&second_responder, PAGE, 8);
	EXPECT_WR_STATUS(second_requester, IBV_WC_REM_ACCESS_ERR, IBV_WR_SEND_WITH_INV,
			 .invalidate_rkey = rkey);
	CHECK(can_write(rkey, IN_MW));
}

/*
 * ibv_rereg_mr() changes an MR's access flags, its range and its PD, and each change takes effect
 * at once.
 */
TEST(region_is_registered_again)
{
	struct ibv_pd *other_pd;
	struct ibv_mr *mr;

	OPEN_PAIR();
	mr = MADE(ibv_reg_mr(responder->pd, responder->buffer, PAGE, IBV_ACCESS_REMOTE_READ));
	CHECK(can_read(mr->rkey, 0));
	CHECK(!can_write(mr->rkey, 8));

	EQUAL(rereg_access(mr, READ_WRITE_ACCESS), 0);
	CHECK(can_write(mr->rkey, 8));

	EQUAL(rereg_range(mr, responder->buffer + PAGE, PAGE), 0);
	CHECK(can_write(mr->rkey, PAGE));
	CHECK(!can_write(mr->rkey, 16));

	other_pd = MADE(ibv_alloc_pd(responder->context));
	EQUAL(rereg_pd(mr, other_pd), 0);
	CHECK(!can_write(mr->rkey, PAGE + 8));
	EQUAL(rereg_pd(mr, responder->pd), 0);
	CHECK(can_write(mr->rkey, PAGE + 8));
	EQUAL(ibv_dereg_mr(mr), 0);
}

/* Checks that the keys of the responder's MR of length 0 serve WRs of length 0, and no others. */
static void check_empty_mr(struct ibv_mr *mr)
{
	uint64_t addr = (uintptr_t)mr->addr;
	struct ibv_sge empty_sge = { .addr = addr, .length = 0, .lkey = mr->lkey };
	struct ibv_wc wc;

	EQUAL(mr->length, 0);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .remote_addr = addr, .rkey = mr->rkey);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .remote_addr = addr, .rkey = mr->rkey);
	EXPECT_WR_SUCCESS(responder, IBV_WR_RDMA_WRITE, .addr = addr, .lkey = mr->lkey,
			  REMOTE_BUFFER(requester));
	EQUAL(try_post_recv(responder, 0, empty_sge), 0);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND);
	wc = EXPECT_WC(responder, IBV_WC_SUCCESS);
	EQUAL(wc.byte_len, 0);

	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 1,
				   .remote_addr = addr, .rkey = mr->rkey);
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 1,
				   .remote_addr = addr, .rkey = mr->rkey);
	EXPECT_WR_STATUS(responder, IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, .length = 1,
			 .addr = addr, .lkey = mr->lkey, REMOTE_BUFFER(requester));
	connect_endpoints(requester, responder);
}

/* Tries MRs of length 0 at NULL, at a page and inside one. Each can then be given a real range. */
static void check_empty_mrs(int access)
{
	uint8_t *addresses[] = { NULL, responder->buffer, responder->buffer + 100 };

	for (size_t i = 0; i < COUNT(addresses); i++) {
		struct ibv_mr *mr;

		trying("address %zu, access %#x", i, access);
		mr = MADE(ibv_reg_mr(responder->pd, addresses[i], 0, access));
		check_empty_mr(mr);
		EQUAL(rereg_range(mr, responder->buffer, PAGE), 0);
		CHECK(can_write(mr->rkey, 8));
		EQUAL(ibv_dereg_mr(mr), 0);
	}
}

/*
 * An MR of length 0 can be made in every way: pinned, on demand, by ibv_rereg_mr() and of a
 * dma-buf.
 */
TEST(region_of_no_bytes)
{
	struct ibv_mr *mr;
	uint8_t *view;
	int dma_buf_fd;

	OPEN_PAIR();
	check_empty_mrs(READ_WRITE_ACCESS);
	check_empty_mrs(READ_WRITE_ACCESS | IBV_ACCESS_ON_DEMAND);

	/* To allow writes, the driver registers the same range anew. */
	mr = MADE(ibv_reg_mr(responder->pd, responder->buffer, 0, IBV_ACCESS_REMOTE_READ));
	EQUAL(rereg_access(mr, READ_WRITE_ACCESS), 0);
	check_empty_mr(mr);
	EQUAL(ibv_dereg_mr(mr), 0);

	dma_buf_fd = make_dma_buf(PAGE, /* huge */ false, &view);
	/* The offset, the length and the iova are all 0. */
	mr = MADE(ibv_reg_dmabuf_mr(responder->pd, 0, 0, 0, dma_buf_fd, READ_WRITE_ACCESS));
	check_empty_mr(mr);
	EQUAL(ibv_dereg_mr(mr), 0);
	/* The file descriptor is checked even though no byte of it is used. */
	EQUAL(ERRNO(ibv_reg_dmabuf_mr(responder->pd, 0, 0, 0, -1, READ_WRITE_ACCESS)), EBADF);
}

/* An access flag that the driver does not support must be refused, and not silently dropped. */
TEST(zero_based_region_is_refused)
{
	const int access = READ_WRITE_ACCESS | IBV_ACCESS_ZERO_BASED;
	struct endpoint *ep = OPEN_ENDPOINT();

	/* The parentheses call the function ibv_reg_mr(), and not the macro of the same name. */
	EQUAL(ERRNO((ibv_reg_mr)(ep->pd, ep->buffer, PAGE, access)), EOPNOTSUPP);
	CHECK(rereg_access(ep->mr, access) != 0);
	EQUAL(errno, EOPNOTSUPP);
}
