// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* Measures the kernel's memory for a verbs object, by the fall in the guest's free pages. */
#include "bench.h"

#include <glob.h>
#include <string.h>

/* Returns the sum of the numbers that follow @label in the lines of the file @path. */
static long sum_of_fields(const char *path, const char *label)
{
	FILE *file = CHECK_PTR(fopen(path, "r"));
	char line[256];
	long sum = 0;

	while (fgets(line, sizeof(line), file)) {
		const char *field = strstr(line, label);

		if (field)
			sum += atol(field + strlen(label));
	}
	fclose(file);
	return sum;
}

/* Frees the slab caches' spare objects. An object from that stock would seem to cost nothing. */
static void shrink_slab_caches(void)
{
	glob_t paths;

	CHECK_ZERO(glob("/sys/kernel/slab/*/shrink", 0, NULL, &paths));
	for (size_t i = 0; i < paths.gl_pathc; i++) {
		FILE *file = CHECK_PTR(fopen(paths.gl_pathv[i], "w"));

		fputs("1", file);
		CHECK_ZERO(fclose(file));
	}
	globfree(&paths);
}

/* Returns the bytes that are free or are this process's. The sum falls by what the kernel takes. */
static long bytes_not_in_kernel(void)
{
	long free_pages;
	long own_kib;

	shrink_slab_caches();
	free_pages = sum_of_fields("/proc/zoneinfo", "pages free");
	/* The pages on the per-CPU lists are free too. */
	free_pages += sum_of_fields("/proc/zoneinfo", "count:");
	own_kib = sum_of_fields("/proc/self/status", "RssAnon:");
	return free_pages * GUEST_PAGE_SIZE + own_kib * 1024;
}

double kernel_bytes_per_object(void (*create_object)(void), int count)
{
	long before;

	/*
	 * Shrinking one slab cache frees objects of others, whose pages only the next shrinking
	 * returns. So the caches are shrunk here, and again in bytes_not_in_kernel().
	 */
	shrink_slab_caches();
	/* These objects fill the gaps that earlier ones have left in partly used slabs. */
	for (int i = 0; i < count / 2; i++)
		create_object();

	before = bytes_not_in_kernel();
	for (int i = 0; i < count; i++)
		create_object();
	return (double)(before - bytes_not_in_kernel()) / count;
}
