// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Compares the pages that a request's buffers have now with those that were registered. */

#include "preload.h"

#include <fcntl.h>
#include <unistd.h>

#undef ibv_reg_mr
#undef ibv_reg_mr_iova

enum {
	PAGE = 4096,
	/* Pages that are read at once. */
	BATCH = 256,
	/*
	 * The nanoseconds that have to pass for each look at a buffer, and for each of its pages, and
	 * the most that are saved up. That keeps looking to a tenth of an emulated CPU's time.
	 */
	LOOK_COST = 400000,
	PAGE_COST = 4000,
	MOST_CREDIT = 200000000,
};

/* Of an entry of the pagemap: whether it is present, and its frame. Only root is shown that. */
#define PRESENT (1ull << 63)
#define FRAME ((1ull << 55) - 1)

struct region {
	struct object object;
	struct caller registrar;
	/* The length is 0 if the pages are not to be compared. */
	uint64_t iova, address, length;
	uint64_t entries[];
};

static uint64_t pages_of(uint64_t address, uint64_t length)
{
	return (address + length - 1) / PAGE - address / PAGE + 1;
}

/* The file is not kept open between calls, unless `is_quick`: a program may close or fork it. */
static bool read_pagemap(uint64_t *entries, uint64_t first, size_t count, bool is_quick)
{
	static int kept = -1;
	int error = errno, file = is_quick ? kept : -1;
	ssize_t size = count * sizeof(*entries), done = 0;

	if (file >= 0)
		done = pread(file, entries, size, first * sizeof(*entries));
	if (done != size && (file = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC)) >= 0) {
		done = pread(file, entries, size, first * sizeof(*entries));
		if (is_quick && kept < 0)
			kept = file;
		else
			close(file);
	}
	errno = error;
	return done == size;
}

static struct ibv_mr *add_region(struct ibv_mr *mr, uint64_t iova, int access, struct caller caller)
{
	struct region *region;
	uint64_t address, count;
	bool is_pinned;

	if (!mr)
		return mr;
	is_pinned = mr->length && !(access & IBV_ACCESS_ON_DEMAND);
	address = (uintptr_t)mr->addr;
	count = is_pinned ? pages_of(address, mr->length) : 0;
	region = malloc(sizeof(*region) + count * sizeof(*region->entries));
	if (!region)
		return mr;
	*region = (struct region){ .object = { .owner = mr->context, .key = mr->lkey },
				   .registrar = caller,
				   .iova = iova,
				   .address = address };
	if (is_pinned && read_pagemap(region->entries, address / PAGE, count, false))
		region->length = mr->length;
	keep_record(&region->object.slot,
		    (struct record){ REGISTER, .caller = caller,
				     .region = { mr->lkey, iova, address, is_pinned } });
	add_object(&region->object);
	return mr;
}

/* The first of a region's pages from `first` that is not the same any more, or 0. */
static uint64_t find_stale(const struct region *region, uint64_t first, uint64_t count,
			   bool is_quick)
{
	const uint64_t *registered = region->entries + (first - region->address / PAGE);
	uint64_t entries[BATCH];

	for (uint64_t done = 0; done < count; done++) {
		size_t batch = count - done < BATCH ? count - done : BATCH;

		if (done % BATCH == 0 && !read_pagemap(entries, first + done, batch, is_quick))
			return 0;
		if (registered[done] & PRESENT &&
		    (registered[done] ^ entries[done % BATCH]) & (PRESENT | FRAME))
			return is_quick ? find_stale(region, first, count, false) : first + done;
	}
	return 0;
}

/* The first address of a buffer whose page is not the registered one, or 0. */
static uint64_t check_buffer(const struct region *region, const struct ibv_sge *buffer,
			     bool is_receive)
{
	static uint64_t credit, updated;
	uint64_t skip = buffer->addr - region->iova, address = region->address + skip, time = now();
	uint64_t first = address / PAGE, count = pages_of(address, buffer->length), page = 0;
	/* Receives come by the thousand, and must leave some for the requests. */
	uint64_t reserve = is_receive ? MOST_CREDIT / 2 : 0;

	if (!buffer->length || skip >= region->length || buffer->length > region->length - skip)
		return 0;
	credit = credit + time - updated < MOST_CREDIT ? credit + time - updated : MOST_CREDIT;
	updated = time;
	if (credit >= reserve + LOOK_COST + count * PAGE_COST) {
		credit -= LOOK_COST + count * PAGE_COST;
		page = find_stale(region, first, count, true);
	} else if (credit >= reserve + 2 * LOOK_COST) {
		credit -= 2 * LOOK_COST;
		page = find_stale(region, first, 1, true) ?:
			       find_stale(region, first + count - 1, 1, true);
	}
	return page == first ? address : page * PAGE;
}

void check_buffers(struct ibv_context *context, const struct ibv_sge *buffers, size_t count,
		   struct record use)
{
	for (size_t i = 0; i < count; i++) {
		const struct region *region;

		use.stale.key = buffers[i].lkey;
		use.stale.address = 0;
		lock_objects();
		region = find_locked(context, buffers[i].lkey);
		if (region) {
			use.stale.address =
				check_buffer(region, &buffers[i], use.kind == STALE_RECEIVE);
			use.stale.registrar = region->registrar;
		}
		unlock_objects();
		if (use.stale.address)
			note_stale(use);
	}
}

/* libibverbs has each of these call the last. The outer call is the one to note. */
static __thread bool is_inside __attribute__((tls_model("initial-exec")));

#define REGISTER_BY(call, iova)                                            \
	({                                                                 \
		bool was_inside_ = is_inside;                              \
		struct ibv_mr *mr_;                                        \
		is_inside = true;                                          \
		mr_ = call;                                                \
		is_inside = was_inside_;                                   \
		is_inside ? mr_ : add_region(mr_, iova, access, CALLER()); \
	})

EXPORTED struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return REGISTER_BY(VERB(ibv_reg_mr)(pd, addr, length, access),
			   access & IBV_ACCESS_ZERO_BASED ? 0 : (uintptr_t)addr);
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
					int access)
{
	return REGISTER_BY(VERB(ibv_reg_mr_iova)(pd, addr, length, iova, access), iova);
}

EXPORTED struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length,
					 uint64_t iova, unsigned int access)
{
	return REGISTER_BY(VERB(ibv_reg_mr_iova2)(pd, addr, length, iova, access), iova);
}

static void forget_region(struct ibv_mr *mr, struct caller caller)
{
	note_call((struct record){ DEREGISTER, .caller = caller, .region.key = mr->lkey });
	free_object(take_object(mr->context, mr->lkey));
}

EXPORTED int ibv_rereg_mr(struct ibv_mr *mr, int flags, struct ibv_pd *pd, void *addr,
			  size_t length, int access)
{
	forget_region(mr, CALLER());
	return VERB(ibv_rereg_mr)(mr, flags, pd, addr, length, access);
}

EXPORTED int ibv_dereg_mr(struct ibv_mr *mr)
{
	forget_region(mr, CALLER());
	return VERB(ibv_dereg_mr)(mr);
}
