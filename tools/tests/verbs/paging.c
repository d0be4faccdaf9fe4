// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of on-demand paging (ODP) on the RoCE device. An explicit ODP MR covers a given range, and
 * an implicit one the whole address space. paging_races.c takes pages away while they are in use.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. live() counts the emulated device's
 * objects of one kind. inject() makes the device misbehave.
 */

#include "mappings.h"

#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

/* Returns the sum over all MRs of one of the counters that `rdma statistic show mr` prints. */
static long long odp_statistic(const char *name)
{
	return shell("rdma statistic show mr | grep -o '%s [0-9]*' | "
		     "awk '{ sum += $2 } END { print sum }'",
		     name);
}

/* Returns how much memory this process has pinned, in KiB. */
static long long pinned_kib(void)
{
	return shell("awk '/VmPin/ { print $2 }' /proc/%d/status", getpid());
}

static void discard_buffer_pages(struct endpoint *ep)
{
	EQUAL(madvise(ep->buffer, ep->options.buffer_size, MADV_DONTNEED), 0);
}

static void expect_fetch_and_add(uint64_t old_value, uint64_t addend)
{
	EXPECT_WR_SUCCESS(requester, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = addend,
			  REMOTE_BUFFER(responder));
	EQUAL(*(uint64_t *)requester->buffer, old_value);
	EQUAL(*(uint64_t *)responder->buffer, old_value + addend);
}

static void check_paging(struct endpoint_options options)
{
	open_pair(options);
	/* A device that kept the discarded pages would miss the data of the later rounds. */
	for (int round = 0; round < 3; round++) {
		CHECK(transfer_and_verify(requester, responder, round));
		discard_buffer_pages(requester);
		discard_buffer_pages(responder);
	}
	if (!options.ud) {
		/*
		 * The arguments are the word's old value and the addend. The first addition faults
		 * its pages in, and the second addition finds them there.
		 */
		expect_fetch_and_add(0, 3);
		expect_fetch_and_add(3, 3);
	}
	close_pair();
}

/* Every operation faults its pages in, and does so again after the process has discarded them. */
TEST(paging_on_each_transport)
{
	static const struct endpoint_options transports[] = {
		{}, { .srq = true }, { .xrc = true }, { .ud = true }, { .ud = true, .srq = true },
	};

	for (size_t i = 0; i < COUNT(transports); i++) {
		struct endpoint_options options = transports[i];

		trying("transport %zu, explicit", i);
		options.on_demand = true;
		check_paging(options);

		trying("transport %zu, implicit", i);
		options.implicit_odp = true;
		check_paging(options);
	}
}

/*
 * Writes a pattern by RDMA to memory of the responder, and checks it. The length is also the seed.
 */
static void write_and_verify(uint8_t *destination, size_t length, uint32_t rkey)
{
	fill(requester->buffer, length, length);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = length,
			  .remote_addr = (uintptr_t)destination, .rkey = rkey);
	CHECK(filled(destination, length, length));
}

/* Opens a requester with a pinned MR, and a responder with an implicit ODP MR. */
static void open_pair_with_implicit_responder(void)
{
	requester = OPEN_ENDPOINT(.buffer_size = 1 << 20);
	responder = OPEN_ENDPOINT(.implicit_odp = true);
	connect_endpoints(requester, responder);
}

/*
 * Of a 64 GiB mapping, the device gets only pages near those that are used, and pins none of them.
 */
TEST(paging_pins_nothing_and_follows_use)
{
	const size_t mapping_size = 1ull << 36;
	const int num_writes = 4;
	const int pages_per_write = 64;
	/* The driver may map further pages around a fault, but no more than this for each write. */
	const int max_pages_per_write = 1024;
	uint8_t *memory = fresh_memory(mapping_size);
	long long pinned_before;
	long long pages_before;
	long long new_pages;

	open_pair_with_implicit_responder();
	pinned_before = pinned_kib();
	/* "mr_pages" is the number of pages that the device holds for all MRs. */
	pages_before = live("mr_pages");
	for (int i = 0; i < num_writes; i++)
		write_and_verify(memory + i * (mapping_size / num_writes) + 123,
				 pages_per_write * PAGE, responder->mr->rkey);

	/* The arbitrary offset of 123 misaligns the writes, so each touches one more page. */
	new_pages = live("mr_pages") - pages_before;
	CHECK(new_pages >= num_writes * (pages_per_write + 1));
	CHECK(new_pages <= num_writes * max_pages_per_write);
	CHECK(odp_statistic("page_faults") >= num_writes);
	EQUAL(pinned_kib(), pinned_before);

	EQUAL(munmap(memory, mapping_size), 0);
	EQUAL(live("mr_pages"), pages_before);
	CHECK(odp_statistic("page_invalidations") >= num_writes);
}

static void check_page_protection(void)
{
	CHECK(transfer_and_verify(requester, responder, 1));
	EQUAL(mprotect(responder->buffer, PAGE, PROT_READ), 0);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .length = 8, REMOTE_BUFFER(responder));
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8,
				   REMOTE_BUFFER(responder));

	/* An unmapped page can be used neither by a peer nor by its own process's WRs. */
	EQUAL(munmap(responder->buffer, PAGE), 0);
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 8,
				   REMOTE_BUFFER(responder));
	EXPECT_WR_STATUS(responder, IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, .length = 8,
			 REMOTE_BUFFER(requester));
	connect_endpoints(requester, responder);

	map_at_free_address(responder->buffer, PAGE);
	CHECK(transfer_and_verify(requester, responder, 2));
}

/* An ODP MR allows only what the process's own mapping allows at that moment. */
TEST(paging_refuses_what_the_process_cannot_touch)
{
	OPEN_PAIR(.on_demand = true);
	check_page_protection();
	OPEN_PAIR(.implicit_odp = true);
	check_page_protection();
}

/* ODP works on hugetlb pages and on transparent huge pages, also when they are removed or split. */
TEST(paging_over_huge_pages)
{
	const int access = READ_WRITE_ACCESS | IBV_ACCESS_ON_DEMAND | IBV_ACCESS_HUGETLB;
	/* Each write is a little longer than the last, and so has another pattern. */
	const size_t length = 10000;
	uint8_t *hugetlb = map_aliased_huge_pages(ALIAS_PERIOD);
	uint8_t *transparent = fresh_memory(3 * HUGE_PAGE);
	uint32_t implicit_rkey;
	struct ibv_mr *mr;

	open_pair_with_implicit_responder();
	implicit_rkey = responder->mr->rkey;
	mr = MADE(ibv_reg_mr(responder->pd, hugetlb, ALIAS_PERIOD, access));

	/* These writes cross from one huge page to the next. */
	write_and_verify(hugetlb + HUGE_PAGE - length / 2, length, mr->rkey);
	write_and_verify(hugetlb + 3 * HUGE_PAGE - length / 2, length + 1, implicit_rkey);
	EQUAL(madvise(hugetlb, ALIAS_PERIOD, MADV_REMOVE), 0);
	write_and_verify(hugetlb + HUGE_PAGE - length / 2, length + 2, mr->rkey);

	EQUAL(madvise(transparent, 3 * HUGE_PAGE, MADV_HUGEPAGE), 0);
	transparent = align_to_huge_page(transparent);
	write_and_verify(transparent + 5, length, implicit_rkey);
	/* Discarding one small page splits the huge page. */
	EQUAL(madvise(transparent + PAGE, PAGE, MADV_DONTNEED), 0);
	write_and_verify(transparent + 5, length + 1, implicit_rkey);
}

/*
 * Prefetches `length` bytes at `offset` in the endpoint's buffer. With IBV_ADVISE_MR_FLAG_FLUSH,
 * waits for the pages.
 */
static int prefetch(struct endpoint *ep, size_t offset, size_t length, uint32_t flags)
{
	struct ibv_sge sge = buffer_sge(ep, offset, length);

	return ibv_advise_mr(ep->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, flags, &sge, 1);
}

static void check_prefetch(struct endpoint_options responder_options)
{
	const int num_pages = 8;
	const size_t length = num_pages * PAGE;

	requester = OPEN_ENDPOINT();
	responder = open_endpoint(responder_options);
	connect_endpoints(requester, responder);

	EQUAL(prefetch(responder, 0, length, IBV_ADVISE_MR_FLAG_FLUSH), 0);
	EQUAL(odp_statistic("page_prefetch"), num_pages);
	EQUAL(prefetch(responder, length, length, 0), 0);
	EVENTUALLY(odp_statistic("page_prefetch") == 2 * num_pages);
	write_and_verify(responder->buffer, 2 * length, responder->mr->rkey);
	EQUAL(odp_statistic("page_faults"), 0);

	/* Neither a pinned MR nor an inaccessible page can be prefetched. */
	CHECK(prefetch(requester, 0, PAGE, IBV_ADVISE_MR_FLAG_FLUSH) != 0);
	EQUAL(mprotect(responder->buffer, PAGE, PROT_NONE), 0);
	EQUAL(prefetch(responder, 0, PAGE, IBV_ADVISE_MR_FLAG_FLUSH), EFAULT);
	close_pair();
}

/* Pages that ibv_advise_mr() has prefetched, with or without waiting, cause no page fault. */
TEST(prefetch_saves_faults)
{
	check_prefetch((struct endpoint_options){ .on_demand = true });
	check_prefetch((struct endpoint_options){ .implicit_odp = true });
}

/* While one QP waits a second for its page, other QPs go on. */
TEST(page_fault_stalls_only_its_qp)
{
	struct endpoint *faulting = OPEN_ENDPOINT(.on_demand = true);
	struct ibv_wc wc;

	OPEN_PAIR();
	/* Delay the command by which the driver resolves the next page fault. */
	inject("admin-delay,op=map-pages,ms=1000");
	POST_WR(faulting, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(faulting));
	CHECK(transfer_and_verify(requester, responder, 1));
	EQUAL(ibv_poll_cq(faulting->cq, 1, &wc), 0);
	EXPECT_WC(faulting, IBV_WC_SUCCESS);
}

static struct endpoint *lock_holder;
static pthread_barrier_t threads_have_started;

/* Thread 0 holds the process's mmap lock for two seconds, and thread 1 causes a page fault. */
static void hold_mmap_lock_or_fault(int thread)
{
	/* Starting a thread takes the mmap lock as well. */
	pthread_barrier_wait(&threads_have_started);
	if (thread == 0) {
		/* mprotect() keeps the lock until the device has given the page up. */
		EQUAL(mprotect(lock_holder->buffer, PAGE, PROT_READ), 0);
	} else {
		/* This gives thread 0 the time to take the lock. */
		usleep(200000);
		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 8,
				  REMOTE_BUFFER(responder));
	}
}

/*
 * The kernel gives up faulting a page in if the address space is busy for a second. The memory is
 * valid all the same, so the WR must succeed.
 */
TEST(page_fault_outlasts_a_busy_address_space)
{
	lock_holder = OPEN_ENDPOINT(.on_demand = true);
	EXPECT_WR_SUCCESS(lock_holder, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(lock_holder));
	requester = OPEN_ENDPOINT();
	responder = OPEN_ENDPOINT(.on_demand = true);
	connect_endpoints(requester, responder);
	fill(requester->buffer, 8, 1);

	EQUAL(pthread_barrier_init(&threads_have_started, NULL, 2), 0);
	inject("admin-delay,op=unmap-pages,ms=2000");
	in_threads(2, hold_mmap_lock_or_fault);
	CHECK(filled(responder->buffer, 8, 1));
}
