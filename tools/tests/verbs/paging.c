// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* On-demand paging, with explicit regions and implicit ones. */

#include "mappings.h"

#include <sys/mman.h>

/* The sum over all regions. */
static long long statistic(const char *name)
{
	return shell(
		"rdma statistic show mr | grep -o '%s [0-9]*' | awk '{ n += $2 } END { print n }'",
		name);
}

static long long pinned_kib(void)
{
	return shell("awk '/VmPin/ { print $2 }' /proc/%d/status", getpid());
}

static void discard_buffers(void)
{
	EQUAL(madvise(near->buffer, near->wishes.size, MADV_DONTNEED), 0);
	EQUAL(madvise(far->buffer, far->wishes.size, MADV_DONTNEED), 0);
}

TEST(paging_on_each_transport)
{
	static const struct wishes transports[] = {
		{}, { .srq = true }, { .xrc = true }, { .ud = true }, { .ud = true, .srq = true },
	};

	for (size_t i = 0; i < 2 * COUNT(transports); i++) {
		struct wishes wishes = transports[i / 2];

		wishes.implicit = i % 2;
		wishes.on_demand = true;
		trying("transport %zu, implicit %d", i / 2, wishes.implicit);
		open_pair(wishes);
		/* A device that kept its old pages would miss the later rounds' data. */
		for (int round = 0; round < 3; round++) {
			CHECK(exchange(near, far, round));
			discard_buffers();
		}
		for (uint64_t sum = 0; !wishes.ud && sum < 6; sum += 3) {
			SUCCEEDS(near, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 3,
				 REMOTE(far));
			CHECK(*(uint64_t *)near->buffer == sum &&
			      *(uint64_t *)far->buffer == sum + 3);
		}
		close_pair();
	}
}

/* Writes `near`'s pattern to memory that an on-demand region of `far` covers. */
static void write_to(uint8_t *start, size_t length, uint32_t rkey)
{
	fill(near->buffer, length, length);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = length, .remote = (uintptr_t)start,
		 .rkey = rkey);
	CHECK(filled(start, length, length));
}

static void open_with_implicit_far(void)
{
	near = OPEN(.size = 1 << 20);
	far = OPEN(.implicit = true);
	join(near, far);
}

TEST(paging_pins_nothing_and_follows_use)
{
	const size_t size = 1ull << 36, piece = 64 * PAGE;
	uint8_t *memory = fresh_memory(size);
	long long pinned, pages;

	open_with_implicit_far();
	pinned = pinned_kib();
	pages = live("mr_pages");
	for (size_t i = 0; i < 4; i++)
		write_to(memory + i * (size / 4) + 123, piece, far->mr->rkey);
	CHECK(live("mr_pages") - pages >= 4 * 65 && live("mr_pages") - pages <= 4 * 1024);
	CHECK(statistic("page_faults") >= 4);
	EQUAL(pinned_kib(), pinned);

	EQUAL(munmap(memory, size), 0);
	EQUAL(live("mr_pages"), pages);
	CHECK(statistic("page_invalidations") >= 4);
}

TEST(paging_refuses_what_the_process_cannot_touch)
{
	for (int implicit = 0; implicit < 2; implicit++) {
		OPEN_PAIR(.on_demand = true, .implicit = implicit);
		CHECK(exchange(near, far, 1));
		EQUAL(mprotect(far->buffer, PAGE, PROT_READ), 0);
		SUCCEEDS(near, IBV_WR_RDMA_READ, .length = 8, REMOTE(far));
		EQUAL(STATUS(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far)),
		      IBV_WC_REM_ACCESS_ERR);

		join(near, far);
		EQUAL(munmap(far->buffer, PAGE), 0);
		EQUAL(STATUS(near, IBV_WR_RDMA_READ, .length = 8, REMOTE(far)),
		      IBV_WC_REM_ACCESS_ERR);
		join(near, far);
		EQUAL(STATUS(far, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(near)),
		      IBV_WC_LOC_PROT_ERR);

		join(near, far);
		CHECK(mmap(far->buffer, PAGE, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1,
			   0) == far->buffer);
		CHECK(exchange(near, far, 2));
	}
}

TEST(paging_over_huge_pages)
{
	uint8_t *huge = alias_huge_pages(ALIASED), *transparent = fresh_memory(3 * HUGE_PAGE);
	struct ibv_mr *mr;

	open_with_implicit_far();
	mr = MADE(ibv_reg_mr(far->pd, huge, ALIASED,
			     ALL_ACCESS | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB));
	write_to(huge + HUGE_PAGE - 5000, 10000, mr->rkey);
	write_to(huge + 3 * HUGE_PAGE - 5000, 10001, far->mr->rkey);
	EQUAL(madvise(huge, ALIASED, MADV_REMOVE), 0);
	write_to(huge + HUGE_PAGE - 5000, 10002, mr->rkey);

	EQUAL(madvise(transparent, 3 * HUGE_PAGE, MADV_HUGEPAGE), 0);
	transparent += -(uintptr_t)transparent % HUGE_PAGE;
	write_to(transparent + 5, 10000, far->mr->rkey);
	/* This splits the huge page. */
	EQUAL(madvise(transparent + PAGE, PAGE, MADV_DONTNEED), 0);
	write_to(transparent + 5, 10001, far->mr->rkey);
}

static int prefetch(struct endpoint *ep, size_t offset, size_t length, uint32_t flags)
{
	struct ibv_sge sge = { (uintptr_t)ep->buffer + offset, length, ep->mr->lkey };

	return ibv_advise_mr(ep->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, flags, &sge, 1);
}

TEST(prefetch_saves_faults)
{
	const size_t half = 8 * PAGE;

	for (int implicit = 0; implicit < 2; implicit++) {
		near = OPEN();
		far = OPEN(.on_demand = true, .implicit = implicit);
		join(near, far);
		EQUAL(prefetch(far, 0, half, IBV_ADVISE_MR_FLAG_FLUSH), 0);
		EQUAL(statistic("page_prefetch"), 8);
		EQUAL(prefetch(far, half, half, 0), 0);
		EVENTUALLY(statistic("page_prefetch") == 16);
		write_to(far->buffer, 2 * half, far->mr->rkey);
		EQUAL(statistic("page_faults"), 0);

		CHECK(prefetch(near, 0, PAGE, IBV_ADVISE_MR_FLAG_FLUSH));
		EQUAL(mprotect(far->buffer, PAGE, PROT_NONE), 0);
		EQUAL(prefetch(far, 0, PAGE, IBV_ADVISE_MR_FLAG_FLUSH), EFAULT);
		close_pair();
	}
}

TEST(page_fault_stalls_only_its_qp)
{
	struct endpoint *faulting = OPEN(.on_demand = true);

	OPEN_PAIR();
	inject("admin-delay,op=map-pages,ms=1000");
	POST(faulting, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(faulting));
	CHECK(exchange(near, far, 1));
	EQUAL(ibv_poll_cq(faulting->cq, 1, &(struct ibv_wc){}), 0);
	COMPLETES(faulting, IBV_WC_SUCCESS);
}
