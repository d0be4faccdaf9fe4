// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/*
 * Measures the lowest latency that two guests can have, with no RDMA device between them. They pass
 * a counter back and forth in a page of memory that `ferry run --shared-page` maps into both.
 */
#include "bench.h"

#include <fcntl.h>
#include <glob.h>
#include <libgen.h>
#include <limits.h>
#include <stdatomic.h>
#include <sys/mman.h>

#define SAMPLES 5
#define BATCHES_PER_SAMPLE 1000
/* Reading the clock takes longer than a round trip, so round trips are timed in batches. */
#define ROUND_TRIPS_PER_BATCH 100
#define CACHE_LINE_SIZE 64
/* The PCI device ID of QEMU's ivshmem-plain, whose BAR 2 is the shared page. */
#define IVSHMEM_DEVICE_ID 0x1110

static unsigned int read_hex_file(const char *path)
{
	FILE *file = CHECK_PTR(fopen(path, "r"));
	unsigned int value;

	if (fscanf(file, "%x", &value) != 1)
		errx(1, "%s has no number", path);
	fclose(file);
	return value;
}

/* Maps the first page of BAR 2 of the PCI device whose directory in sysfs is @device_dir. */
static char *map_bar2(const char *device_dir)
{
	char path[PATH_MAX];
	char *page;
	int fd;

	snprintf(path, sizeof(path), "%s/resource2_wc", device_dir);
	fd = open(path, O_RDWR);
	if (fd < 0)
		err(1, "%s", path);
	page = mmap(NULL, GUEST_PAGE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	if (page == MAP_FAILED)
		err(1, "%s", path);
	return page;
}

static char *map_shared_page(void)
{
	glob_t id_files;

	CHECK_ZERO(glob("/sys/bus/pci/devices/*/device", 0, NULL, &id_files));
	for (size_t i = 0; i < id_files.gl_pathc; i++) {
		if (read_hex_file(id_files.gl_pathv[i]) == IVSHMEM_DEVICE_ID)
			return map_bar2(dirname(id_files.gl_pathv[i]));
	}
	errx(1, "the guests share no page");
}

/*
 * Both guests call this, each with its own number, 0 or 1, as @rank. Rank 0 prints the one-way
 * latency in microseconds.
 */
void measure_latency_floor(int rank)
{
	char *page = map_shared_page();
	int peer_rank = 1 - rank;
	/* Each guest writes only its own counter, which has a cache line to itself. */
	atomic_uint *own_counter = (void *)(page + rank * CACHE_LINE_SIZE);
	atomic_uint *peer_counter = (void *)(page + peer_rank * CACHE_LINE_SIZE);
	unsigned int round_trips = 0;

	for (int sample = 0; sample < SAMPLES; sample++) {
		double latencies[BATCHES_PER_SAMPLE];

		for (int batch = 0; batch < BATCHES_PER_SAMPLE; batch++) {
			double start = now_us();

			for (int i = 0; i < ROUND_TRIPS_PER_BATCH; i++) {
				/*
				 * Rank 0 waits until the peer's counter equals its own, and rank 1
				 * until the peer's is one ahead.
				 */
				while (*peer_counter != round_trips + rank)
					continue;
				round_trips++;
				*own_counter = round_trips;
			}
			latencies[batch] = (now_us() - start) / (2 * ROUND_TRIPS_PER_BATCH);
		}
		if (rank == 0)
			printf("latency %f\n", median(latencies, BATCHES_PER_SAMPLE));
	}
}
