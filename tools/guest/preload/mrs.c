// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Records who registered and deregistered each MR, and detects the use of a stale MR.
 *
 * Registration pins physical pages. If the process then unmaps the range and maps new memory there,
 * the device still uses the old pages: the MR is stale. To detect that, this file saves the MR's
 * entries of /proc/self/pagemap at registration, and compares them when a WR is posted.
 *
 * This file is part of the library that `ferry run --check` preloads into a guest's programs. Its
 * records go to the process's journal, a file that Ferry's agent in the guest reads to report
 * mistakes. "The table" is the hash table in objects.c. preload.h documents the functions that
 * other files call.
 */

#include "preload.h"

#include <fcntl.h>
#include <unistd.h>

/* verbs.h defines these as macros, which would hide the wrappers' definitions. */
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

/*
 * The bits of a pagemap entry. The kernel shows the page frame number only to the superuser, so in
 * another user's process a page counts as changed only while it is not present.
 */
#define PAGEMAP_PRESENT (1ull << 63)
#define PAGEMAP_PFN ((1ull << 55) - 1)

/* How many pagemap entries are read at once. */
#define PAGEMAP_BATCH 256

/*
 * Reading the pagemap is slow on an emulated CPU, so a token bucket limits it to about a tenth of
 * the CPU's time. The bucket gains one token for each nanosecond that passes, so TOKENS_PER_CHECK
 * allows one check in 0.4 ms, and MAX_TOKENS is what 0.2 s earn.
 */
#define TOKENS_PER_CHECK 400000
#define TOKENS_PER_PAGE 4000
#define MAX_TOKENS 200000000

/* Which descriptor reads the pagemap. */
enum pagemap_fd {
	/* A new descriptor, which is certain to show this process's pages. */
	FRESH_FD,
	/*
	 * A descriptor that is kept open. That is quicker, but the program may have closed it and
	 * reused its number, and after a fork it shows the parent's pages.
	 */
	CACHED_FD,
};

struct tracked_mr {
	struct object object;
	/* Where the MR was registered. */
	struct caller registrar;
	uint64_t iova;
	uint64_t addr;
	/* 0 if the MR cannot be checked: it is on-demand, or the pagemap was unreadable. */
	uint64_t length;
	/* The pagemap entry that each page had at registration. */
	uint64_t pagemap[];
};

static uint64_t count_pages(uint64_t addr, uint64_t length)
{
	return (addr + length - 1) / PAGE_BYTES - addr / PAGE_BYTES + 1;
}

/* Reads the entries of `count` pages from the page number `first_page`. Returns true on success. */
static bool read_pagemap(uint64_t *entries, uint64_t first_page, size_t count,
			 enum pagemap_fd which_fd)
{
	static int cached_fd = -1;
	const ssize_t size = count * sizeof(*entries);
	const off_t offset = first_page * sizeof(*entries);
	int saved_errno = errno;
	ssize_t size_read = 0;
	int fd;

	if (which_fd == CACHED_FD && cached_fd >= 0)
		size_read = pread(cached_fd, entries, size, offset);
	if (size_read == size)
		goto out;

	fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
	if (fd < 0)
		goto out;
	size_read = pread(fd, entries, size, offset);
	if (which_fd == CACHED_FD && cached_fd < 0)
		cached_fd = fd;
	else
		close(fd);
out:
	errno = saved_errno;
	return size_read == size;
}

/* Adds a new MR to the table and to the journal, and saves its pagemap entries. */
static void track_mr(struct ibv_mr *mr, uint64_t iova, int access, struct caller caller)
{
	bool is_pinned = mr->length && !(access & IBV_ACCESS_ON_DEMAND);
	uint64_t addr = (uintptr_t)mr->addr;
	uint64_t page_count = is_pinned ? count_pages(addr, mr->length) : 0;
	struct record record = {
		.kind = RECORD_REG_MR,
		.caller = caller,
		.mr = { .lkey = mr->lkey, .iova = iova, .addr = addr, .is_pinned = is_pinned },
	};
	struct tracked_mr *tracked;

	tracked = malloc(sizeof(*tracked) + page_count * sizeof(*tracked->pagemap));
	if (!tracked)
		return;
	*tracked = (struct tracked_mr){
		.object = { .owner = mr->context, .key = mr->lkey },
		.registrar = caller,
		.iova = iova,
		.addr = addr,
	};
	if (is_pinned) {
		if (read_pagemap(tracked->pagemap, addr / PAGE_BYTES, page_count, FRESH_FD))
			tracked->length = mr->length;
	}
	slot_write(&tracked->object.slot, record);
	add_object(&tracked->object);
}

static bool has_page_changed(uint64_t registered_entry, uint64_t current_entry)
{
	const uint64_t mask = PAGEMAP_PRESENT | PAGEMAP_PFN;

	if (!(registered_entry & PAGEMAP_PRESENT))
		return false;
	return (registered_entry & mask) != (current_entry & mask);
}

/*
 * Compares `count` pages of an MR, from the virtual page number `first_page`, with their entries at
 * registration. Returns the number of the first page that has changed, or 0 if none has.
 */
static uint64_t compare_pages(const struct tracked_mr *mr, uint64_t first_page, uint64_t count,
			      enum pagemap_fd which_fd)
{
	const uint64_t *registered = &mr->pagemap[first_page - mr->addr / PAGE_BYTES];
	uint64_t current[PAGEMAP_BATCH];

	for (uint64_t start = 0; start < count; start += PAGEMAP_BATCH) {
		size_t batch = count - start < PAGEMAP_BATCH ? count - start : PAGEMAP_BATCH;

		if (!read_pagemap(current, first_page + start, batch, which_fd))
			return 0;
		for (size_t i = 0; i < batch; i++) {
			if (has_page_changed(registered[start + i], current[i]))
				return first_page + start + i;
		}
	}
	return 0;
}

/* As compare_pages(). A change that the cached descriptor shows is confirmed with a fresh one. */
static uint64_t find_stale_page(const struct tracked_mr *mr, uint64_t first_page, uint64_t count)
{
	if (!compare_pages(mr, first_page, count, CACHED_FD))
		return 0;
	return compare_pages(mr, first_page, count, FRESH_FD);
}

/*
 * Returns the first address of an SGE whose page has changed, or 0. If tokens are short, only the
 * SGE's first and last pages are checked, or none. The caller holds lock_objects().
 */
static uint64_t find_stale_address(const struct tracked_mr *mr, const struct ibv_sge *sge,
				   enum record_kind kind)
{
	static uint64_t tokens;
	static uint64_t last_refill_ns;
	/*
	 * Receive WRs are posted by the thousand, so their checks must leave half the bucket for
	 * send WRs.
	 */
	uint64_t reserve = kind == RECORD_STALE_RECV ? MAX_TOKENS / 2 : 0;
	uint64_t offset = sge->addr - mr->iova;
	uint64_t addr = mr->addr + offset;
	uint64_t first_page = addr / PAGE_BYTES;
	uint64_t page_count = count_pages(addr, sge->length);
	uint64_t full_cost = TOKENS_PER_CHECK + page_count * TOKENS_PER_PAGE;
	uint64_t ends_cost = 2 * TOKENS_PER_CHECK;
	uint64_t stale_page = 0;
	uint64_t now;

	/* An SGE that lies outside its MR is not checked here, since the device reports it. */
	if (!sge->length || offset >= mr->length || sge->length > mr->length - offset)
		return 0;

	now = now_ns();
	tokens += now - last_refill_ns;
	if (tokens > MAX_TOKENS)
		tokens = MAX_TOKENS;
	last_refill_ns = now;

	if (tokens >= reserve + full_cost) {
		tokens -= full_cost;
		stale_page = find_stale_page(mr, first_page, page_count);
	} else if (tokens >= reserve + ends_cost) {
		tokens -= ends_cost;
		stale_page = find_stale_page(mr, first_page, 1);
		if (!stale_page)
			stale_page = find_stale_page(mr, first_page + page_count - 1, 1);
	}
	return stale_page == first_page ? addr : stale_page * PAGE_BYTES;
}

void check_sg_list(struct ibv_context *context, const struct ibv_sge *sg_list, size_t num_sge,
		   struct record use)
{
	for (size_t i = 0; i < num_sge; i++) {
		const struct ibv_sge *sge = &sg_list[i];
		const struct tracked_mr *mr;

		use.stale.lkey = sge->lkey;
		use.stale.addr = 0;

		lock_objects();
		mr = find_object_locked(context, sge->lkey);
		if (mr) {
			use.stale.addr = find_stale_address(mr, sge, use.kind);
			use.stale.registrar = mr->registrar;
		}
		unlock_objects();

		if (use.stale.addr)
			journal_count_stale(use);
	}
}

/*
 * How many registration wrappers this thread is in. In libibverbs, ibv_reg_mr() and
 * ibv_reg_mr_iova() call ibv_reg_mr_iova2(). Only the outermost call has the program as its caller.
 */
static __thread int reg_mr_depth __attribute__((tls_model("initial-exec")));

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	uint64_t iova = access & IBV_ACCESS_ZERO_BASED ? 0 : (uintptr_t)addr;
	struct ibv_mr *mr;

	reg_mr_depth++;
	mr = REAL_VERB(ibv_reg_mr)(pd, addr, length, access);
	reg_mr_depth--;
	if (mr && !reg_mr_depth)
		track_mr(mr, iova, access, CALLER());
	return mr;
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
					int access)
{
	struct ibv_mr *mr;

	reg_mr_depth++;
	mr = REAL_VERB(ibv_reg_mr_iova)(pd, addr, length, iova, access);
	reg_mr_depth--;
	if (mr && !reg_mr_depth)
		track_mr(mr, iova, access, CALLER());
	return mr;
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length,
					 uint64_t iova, unsigned int access)
{
	struct ibv_mr *mr;

	reg_mr_depth++;
	mr = REAL_VERB(ibv_reg_mr_iova2)(pd, addr, length, iova, access);
	reg_mr_depth--;
	if (mr && !reg_mr_depth)
		track_mr(mr, iova, access, CALLER());
	return mr;
}

/* Records a call that deregisters an MR. Takes the MR out of the table, and returns its entry. */
static struct object *untrack_mr(struct ibv_mr *mr, struct caller caller)
{
	journal_add_call((struct record){
		.kind = RECORD_DEREG_MR,
		.caller = caller,
		.mr.lkey = mr->lkey,
	});
	return remove_object(mr->context, mr->lkey);
}

/* An MR is not checked after this verb, which may have changed the MR even if it fails. */
EXPORTED int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr,
			  size_t length, int access)
{
	free_object(untrack_mr(mr, CALLER()));
	return REAL_VERB(ibv_rereg_mr)(mr, flags, pd, addr, length, access);
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
	struct object *object = untrack_mr(mr, CALLER());
	int error = REAL_VERB(ibv_dereg_mr)(mr);

	finish_destroy(object, error);
	return error;
}
