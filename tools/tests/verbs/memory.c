// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Regions at their edges. */

#include "mappings.h"

/* Checks both ends of a region, the bytes beyond them, and places all over it. */
static void check_region(uint8_t *start, size_t length, uint64_t iova)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(far->pd, start, length, iova, ALL_ACCESS));
	size_t piece = length < 3 * PAGE ? length : 3 * PAGE;

	for (int i = 0; i <= 64; i++) {
		size_t offset = (length - piece) / 64.0 * i;

		SUCCEEDS(near, IBV_WR_RDMA_READ, .length = piece, .remote = iova + offset,
			 .rkey = mr->rkey);
		CHECK(!memcmp(near->buffer, start + offset, piece));
	}
	FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 1, .remote = iova - 1, .rkey = mr->rkey);
	FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 2, .remote = iova + length - 1,
	      .rkey = mr->rkey);
	EQUAL(ibv_dereg_mr(mr), 0);
}

static void check_page_lists(size_t most)
{
	/* Each side of each change of form. The C driver goes indirect only at the last. */
	static const size_t counts[] = {
		1, 2, 4, 5, 512, 513, 1025, 510 * 512, 510 * 512 + 1, (1 << 19) + 1
	};
	size_t page = getpagesize();
	uint8_t *memory = patterned(most), *scattered = MADE(aligned_alloc(page, 600 * page));
	struct ibv_mr *huge;

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(counts) && counts[i] * page <= most; i++) {
		uint8_t *start = memory + 5 * page + 123;

		/* An iova that is a page off keeps the driver from using larger pages. */
		check_region(start, counts[i] * page - 200, (uintptr_t)start + page);
		if (counts[i] < 600) {
			fill(scattered, counts[i] * page, i);
			check_region(scattered + 1, counts[i] * page - 2, page + 1);
		}
	}
	for (size_t pages = 1; pages <= 6; pages++)
		check_region(memory + 777, pages * HUGE_PAGE - 1000, (uintptr_t)memory + 777);
	huge = MADE(ibv_reg_mr(far->pd, memory, most / 5 * 2 & -HUGE_PAGE, 0));
	CHECK(shell("ferry ctl objects --guest 0 | sed -n 's/.* mr %#x .*page_shift=\\([0-9]*\\).*/\\1/p'",
		    huge->lkey) >= 21);
}

TEST(page_lists)
{
	check_page_lists(3ull << 30);
}

/* Pinning gigabytes takes the debug kernel minutes. */
TOOL(short_page_lists)
{
	check_page_lists(32 << 20);
}

TEST(range_overflow)
{
	static const size_t lengths[] = { 1ull << 31, (1ull << 32) - 1, 1ull << 32,
					  (1ull << 32) + 1 };
	uint8_t *memory = patterned(5ull << 30);
	struct ibv_mr *whole, *top;

	OPEN_PAIR();
	/* EFA has no regions of no bytes, and these are the C driver's errors. */
	EQUAL(ERRNO(ibv_reg_mr(far->pd, memory, 0, 0)), device_kind == EFA ? EINVAL : 0);
	EQUAL(ERRNO(ibv_reg_mr(far->pd, memory + 1, 0, 0)), device_kind == EFA ? EOPNOTSUPP : 0);
	for (size_t i = 0; i < COUNT(lengths); i++)
		check_region(memory, lengths[i], (uintptr_t)memory);

	CHECK(!ibv_reg_mr_iova(far->pd, far->buffer, 2 * PAGE, -1ull * PAGE, ALL_ACCESS));
	check_region(memory, PAGE, -2ull * PAGE);
	top = MADE(ibv_reg_mr_iova(far->pd, memory, PAGE, -2ull * PAGE, ALL_ACCESS));
	FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 3 * PAGE, .remote = -2ull * PAGE,
	      .rkey = top->rkey);

	/* It talks to itself from here on, so that one region serves both ends. */
	far = near;
	join(near, near);
	whole = MADE(ibv_reg_mr(near->pd, memory, 1ull << 32, ALL_ACCESS));
	for (size_t i = 0; i < 2; i++)
		FAILS(LOC_LEN_ERR, IBV_WR_RDMA_WRITE, .length = lengths[i],
		      .address = (uintptr_t)memory, .lkey = whole->lkey,
		      .remote = (uintptr_t)memory, .rkey = whole->rkey);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 0, REMOTE(near));
}

enum key {
	OWN,
	OTHER_PD,
	STALE,
	KEYS
};

/* A key to the first page of the endpoint's buffer. */
static uint32_t make_key(struct endpoint *ep, enum key kind, int access)
{
	struct ibv_pd *pd = kind == OTHER_PD ? MADE(ibv_alloc_pd(ep->context)) : ep->pd;
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, ep->buffer, PAGE, access));
	uint32_t key = mr->lkey;

	if (kind == STALE) {
		/* Another region, with all rights to the same memory, takes its number. */
		EQUAL(ibv_dereg_mr(mr), 0);
		MADE(ibv_reg_mr(pd, ep->buffer, PAGE, ALL_ACCESS));
	}
	return key;
}

TEST(access_matrix)
{
	enum {
		LW = IBV_ACCESS_LOCAL_WRITE,
		RR = IBV_ACCESS_REMOTE_READ,
		RW = IBV_ACCESS_REMOTE_WRITE,
		LENGTH = 100
	};
	static const int accesses[] = { 0, LW, RR, LW | RW, ALL_ACCESS };
	const struct {
		enum ibv_wr_opcode opcode;
		bool remote;
		int needs;
		enum ibv_wc_status refusal;
	} uses[] = {
		{ IBV_WR_RDMA_WRITE, false, 0, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_WRITE, true, RW, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_READ, false, LW, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_READ, true, RR, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_SEND, false, 0, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_SEND, true, LW,
		  device_kind == EFA ? IBV_WC_BAD_RESP_ERR : IBV_WC_REM_OP_ERR },
	};

	OPEN_PAIR();
	for (size_t n = 0; n < COUNT(uses) * COUNT(accesses) * KEYS; n++) {
		__auto_type use = uses[n % COUNT(uses)];
		int access = accesses[n / COUNT(uses) % COUNT(accesses)];
		enum key kind = n / COUNT(uses) / COUNT(accesses);
		bool allowed = kind == OWN && (access & use.needs) == use.needs,
		     reading = use.opcode == IBV_WR_RDMA_READ;
		uint8_t *source = (reading ? far : near)->buffer,
			*target = (reading ? near : far)->buffer;
		uint32_t key = make_key(use.remote ? far : near, kind, access),
			 far_key = use.remote ? key : far->mr->lkey;
		struct ibv_sge sge = { (uintptr_t)far->buffer, LENGTH, far_key };
		bool arrives = use.opcode == IBV_WR_SEND && (allowed || use.remote);

		fill(source, PAGE, n);
		memset(target, 0xca, PAGE);
		if (arrives)
			EQUAL(try_receive(far, 0, sge), 0);
		EQUAL(STATUS(near, use.opcode, .length = LENGTH, .lkey = use.remote ? 0 : key,
			     .remote = sge.addr, .rkey = far_key),
		      allowed ? IBV_WC_SUCCESS : use.refusal);
		if (arrives)
			COMPLETES(far, allowed ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);
		CHECK(!allowed || filled(target, LENGTH, n));
		for (size_t i = allowed ? LENGTH : 0; i < PAGE; i++)
			EQUAL(target[i], 0xca);
		if (!allowed)
			join(near, far);
	}
}
