// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Maps huge pages and the device file. mappings.h documents the public functions. */

#include "mappings.h"

#include <sys/mman.h>

uint8_t *map_aliased_huge_pages(size_t length)
{
	size_t num_aliases = length / ALIAS_PERIOD + 1;
	/* This mapping only reserves addresses, with one huge page to spare for the alignment. */
	uint8_t *start = mmap(NULL, num_aliases * ALIAS_PERIOD + HUGE_PAGE, PROT_NONE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int fd = memfd_create("aliased", MFD_HUGETLB);

	/*
	 * Each call needs ALIAS_PERIOD, which is 7 huge pages, so a pool of 32 is enough for a few
	 * calls.
	 */
	write_file("/proc/sys/vm/nr_hugepages", "32");
	CHECK(start != MAP_FAILED);
	EQUAL(ftruncate(fd, ALIAS_PERIOD), 0);
	start = align_to_huge_page(start);

	for (size_t i = 0; i < num_aliases; i++) {
		void *alias = mmap(start + i * ALIAS_PERIOD, ALIAS_PERIOD, PROT_READ | PROT_WRITE,
				   MAP_SHARED | MAP_FIXED, fd, 0);

		CHECK(alias != MAP_FAILED);
	}
	close(fd);
	return start;
}

uint8_t *map_aliased_pattern(size_t length)
{
	uint32_t *memory = (uint32_t *)map_aliased_huge_pages(length);

	for (size_t i = 0; i < ALIAS_PERIOD / sizeof(*memory); i++)
		memory[i] = i * HASH_MULTIPLIER;
	return (uint8_t *)memory;
}

uint8_t *align_to_huge_page(uint8_t *address)
{
	size_t excess = (uintptr_t)address % HUGE_PAGE;

	return excess ? address + (HUGE_PAGE - excess) : address;
}

void *map_shared_page(void)
{
	void *page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);

	CHECK(page != MAP_FAILED);
	return page;
}

void map_at_free_address(void *start, size_t length)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE;

	CHECK(mmap(start, length, PROT_READ | PROT_WRITE, flags, -1, 0) == start);
}

void replace_page(void *page)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE;

	CHECK(mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED);
}

void *map_device(struct ibv_context *context, size_t offset, size_t length)
{
	void *start =
		mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, context->cmd_fd, offset);

	return start == MAP_FAILED ? NULL : start;
}

static int compare_offsets(const void *left, const void *right)
{
	const struct mapping *left_mapping = left;
	const struct mapping *right_mapping = right;

	return left_mapping->offset > right_mapping->offset ? 1 : -1;
}

/* Parses a line of /proc/self/maps. */
static struct mapping parse_mapping(const char *line)
{
	char permissions[8];
	size_t start;
	size_t end;
	size_t offset;

	EQUAL(sscanf(line, "%zx-%zx %7s %zx", &start, &end, permissions, &offset), 4);
	return (struct mapping){
		.start = (uint8_t *)start,
		.length = end - start,
		.offset = offset,
		.writable = permissions[1] == 'w',
	};
}

size_t list_mappings(struct mapping *mappings, size_t capacity)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	size_t count = 0;
	char line[512];

	while (fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "/uverbs"))
			continue;
		CHECK(count < capacity);
		mappings[count] = parse_mapping(line);
		count++;
	}
	fclose(maps);
	qsort(mappings, count, sizeof(*mappings), compare_offsets);
	return count;
}
