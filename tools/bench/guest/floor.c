// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* The least latency between two guests: a word goes to and fro in a page that they share. */
#include "verbs.h"

#include <fcntl.h>
#include <glob.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>

enum {
	RUNS = 5,
	BATCHES = 1000,
	TRIPS = 100,
	CACHE_LINE = 64
};

/* The BAR of QEMU's ivshmem-plain. */
static char *shared_page(void)
{
	glob_t found;

	DONE(glob("/sys/bus/pci/devices/*/device", 0, NULL, &found));
	for (char **path = found.gl_pathv; *path; path++) {
		FILE *file = MADE(fopen(*path, "r"));
		char resource[128], *page;
		unsigned int id = 0;

		DONE(fscanf(file, "%x", &id) != 1 || fclose(file));
		if (id != 0x1110)
			continue;
		*strrchr(*path, '/') = '\0';
		snprintf(resource, sizeof(resource), "%s/resource2_wc", *path);
		page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, open(resource, O_RDWR),
			    0);
		if (page == MAP_FAILED)
			err(1, "%s", resource);
		return page;
	}
	errx(1, "the guests share no page");
}

void bounce(int rank)
{
	char *page = shared_page();
	atomic_uint *own = (void *)(page + rank * CACHE_LINE);
	atomic_uint *other = (void *)(page + !rank * CACHE_LINE);
	unsigned int count = 0;

	for (int run = 0; run < RUNS; run++) {
		double times[BATCHES];

		/* Reading the clock takes longer than a trip. */
		for (int batch = 0; batch < BATCHES; batch++) {
			double start = microseconds();

			for (int trip = 0; trip < TRIPS; trip++) {
				while (*other != count + rank)
					;
				*own = ++count;
			}
			times[batch] = (microseconds() - start) / (2 * TRIPS);
		}
		if (rank == 0)
			printf("latency %f\n", median(times, BATCHES));
	}
}
