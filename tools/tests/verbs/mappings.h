/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Huge pages to register, and the mappings that a provider has made. */
#ifndef MAPPINGS_H
#define MAPPINGS_H

#include "endpoint.h"

/* `length` bytes of addresses that repeat ALIASED bytes of huge pages. */
enum {
	ALIASED = 7 * HUGE_PAGE
};
uint8_t *alias_huge_pages(size_t length);
/* The same, with each word different. */
uint8_t *patterned(size_t length);

/* A mapping of the device file. */
struct mapping {
	uint8_t *start;
	size_t length, offset;
	bool writable;
};

/* This process's mappings, by offset, which is the order in which the driver made them. */
size_t list_mappings(struct mapping *list, size_t room);
/* NULL, with errno set, if it is refused. */
void *map_device(struct ibv_context *context, size_t offset, size_t length);
/* Of the only endpoint of this process, on EFA. */
enum {
	CQ_RING,
	SQ_DOORBELL,
	SQ_RING,
	RQ_DOORBELL,
	RQ_RING,
	ENDPOINT_MAPPINGS
};

#endif
