/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Helpers that map memory for MRs, and that find the queues and doorbells of a provider. */
#ifndef MAPPINGS_H
#define MAPPINGS_H

#include "endpoint.h"

enum {
	/*
	 * The size of the memory that map_aliased_huge_pages() maps over and over. The contents of
	 * such a mapping repeat at this distance, which is no power of two, so that an offset that
	 * has lost a high bit gives other data.
	 */
	ALIAS_PERIOD = 7 * HUGE_PAGE
};

/*
 * Maps the same few huge pages over and over, to cover at least `length` bytes. A small guest can
 * so register gigabytes. The result is aligned to a huge page.
 */
uint8_t *map_aliased_huge_pages(size_t length);
/* Like map_aliased_huge_pages(), but gives each 32-bit word of the memory a different value. */
uint8_t *map_aliased_pattern(size_t length);
/* Rounds an address up to the next multiple of HUGE_PAGE. */
uint8_t *align_to_huge_page(uint8_t *address);

/* Maps a page of zeros that this process shares with the children that it forks later. */
void *map_shared_page(void);
/* Maps anonymous memory at an address where nothing is mapped. */
void map_at_free_address(void *start, size_t length);
/* Maps a new page over an existing one, as free() and malloc() can do with a large block. */
void replace_page(void *page);

/* A mapping of the uverbs device file. */
struct mapping {
	uint8_t *start;
	size_t length;
	/* The offset in the device file, by which the driver knows what is mapped. */
	size_t offset;
	bool writable;
};

/*
 * Stores this process's mappings of the device file, and returns their number. They are sorted by
 * offset, which is the order in which the driver offered them.
 */
size_t list_mappings(struct mapping *mappings, size_t capacity);

/* The indices in the result of list_mappings(), for a process that has one CQ and one QP on EFA. */
enum {
	EFA_CQ_RING,
	EFA_SQ_DOORBELL,
	EFA_SQ_RING,
	EFA_RQ_DOORBELL,
	EFA_RQ_RING,
	NUM_EFA_MAPPINGS
};

/* Maps a part of the context's device file. Returns NULL, with errno set, if that is refused. */
void *map_device(struct ibv_context *context, size_t offset, size_t length);

#endif
