// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#include "mappings.h"

#include <sys/mman.h>

uint8_t *alias_huge_pages(size_t length)
{
	size_t whole = (length / ALIASED + 1) * ALIASED;
	uint8_t *start = mmap(NULL, whole + HUGE_PAGE, PROT_NONE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
	int fd = memfd_create("aliased", MFD_HUGETLB);

	write_file("/proc/sys/vm/nr_hugepages", "32");
	CHECK(start != MAP_FAILED && !ftruncate(fd, ALIASED));
	start += -(uintptr_t)start % HUGE_PAGE;
	for (size_t at = 0; at < whole; at += ALIASED)
		CHECK(mmap(start + at, ALIASED, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
			   0) != MAP_FAILED);
	close(fd);
	return start;
}

uint8_t *patterned(size_t length)
{
	uint32_t *memory = (uint32_t *)alias_huge_pages(length);

	for (size_t i = 0; i < ALIASED / sizeof(*memory); i++)
		memory[i] = i * 2654435761u;
	return (uint8_t *)memory;
}

void *map_device(struct ibv_context *context, size_t offset, size_t length)
{
	void *start =
		mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, context->cmd_fd, offset);

	return start == MAP_FAILED ? NULL : start;
}

static int by_offset(const void *one, const void *other)
{
	return (((const struct mapping *)one)->offset > ((const struct mapping *)other)->offset) *
		       2 -
	       1;
}

size_t list_mappings(struct mapping *list, size_t room)
{
	FILE *maps = MADE(fopen("/proc/self/maps", "r"));
	char line[512], permissions[8];
	size_t count = 0, start, end, offset;

	while (fgets(line, sizeof(line), maps)) {
		if (!strstr(line, "/uverbs"))
			continue;
		CHECK(count < room &&
		      sscanf(line, "%zx-%zx %7s %zx", &start, &end, permissions, &offset) == 4);
		list[count++] = (struct mapping){ (uint8_t *)start, end - start, offset,
						  permissions[1] == 'w' };
	}
	fclose(maps);
	qsort(list, count, sizeof(*list), by_offset);
	return count;
}
