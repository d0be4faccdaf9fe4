// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Misuse of the rings and doorbells that a process maps on EFA. */

#include "mappings.h"

#include <pthread.h>
#include <sys/mman.h>

static _Atomic bool stopping;

static void *scribble(void *list)
{
	struct mapping *maps = list;
	unsigned int seed = 1;

	for (unsigned int count = 1; !stopping; count++) {
		struct mapping *map = &maps[rand_r(&seed) % ENDPOINT_MAPPINGS];
		bool doorbell = map->length == PAGE;
		size_t word = rand_r(&seed) % (doorbell ? 16 : map->length / 4);

		/* A doorbell mostly gets counts that could be true, so that the rings are read. */
		if (map->writable)
			((volatile uint32_t *)map->start)[word] =
				rand_r(&seed) % (doorbell && word % 3 ? 300 : RAND_MAX);
		/* QEMU queues posted writes without bound. A read waits for them, as on PCIe. */
		if (doorbell && map->writable && count % 16 == 0)
			(void)*(volatile uint32_t *)map->start;
	}
	return NULL;
}

TOOL(scribble_on_efa)
{
	struct endpoint *ep = OPEN(.depth = 256);
	struct mapping maps[ENDPOINT_MAPPINGS];
	long long failed = counter("failed_wrs");
	double end = seconds() + rounds(2, 40);
	pthread_t thread;

	EQUAL(list_mappings(maps, COUNT(maps)), ENDPOINT_MAPPINGS);
	EQUAL(pthread_create(&thread, NULL, scribble, maps), 0);
	/* It does not poll: libefa trusts the ids that come back. */
	while (seconds() < end) {
		EQUAL(set_state(ep->qp, IBV_QPS_RESET), 0);
		if (start_qp(ep))
			continue;
		for (int i = 0; i < 100; i++) {
			post_receive(ep, 0, PAGE);
			POST(ep, IBV_WR_SEND, .length = 64);
		}
	}
	stopping = true;
	pthread_join(thread, NULL);
	CHECK(counter("failed_wrs") > failed);
	close_endpoint(ep);
}

TOOL(mapping_lifetime_on_efa)
{
	struct endpoint *ep = OPEN(.depth = 512), *one, *other;
	struct ibv_context *stranger = MADE(open_device());
	struct mapping maps[ENDPOINT_MAPPINGS];
	volatile uint32_t *kept[ENDPOINT_MAPPINGS];

	EQUAL(list_mappings(maps, COUNT(maps)), ENDPOINT_MAPPINGS);
	for (size_t i = 0; i < COUNT(maps); i++) {
		EQUAL(ERRNO(map_device(stranger, maps[i].offset, maps[i].length)), EINVAL);
		EQUAL(ERRNO(map_device(ep->context, maps[i].offset, maps[i].length + PAGE)),
		      EINVAL);
		kept[i] = MADE(map_device(ep->context, maps[i].offset, maps[i].length));
		if (maps[i].length > PAGE) {
			EQUAL(ERRNO(map_device(ep->context, maps[i].offset, PAGE)), EINVAL);
			EQUAL(ERRNO(map_device(ep->context, maps[i].offset + PAGE,
					       maps[i].length - PAGE)),
			      EINVAL);
			maps[i].length /= 2;
			EQUAL(munmap((uint8_t *)kept[i] + maps[i].length, maps[i].length), 0);
		}
	}
	EQUAL(ibv_destroy_qp(ep->qp) ?: ibv_destroy_cq(ep->cq), 0);
	EQUAL(ERRNO(map_device(ep->context, maps[SQ_DOORBELL].offset, PAGE)), EINVAL);

	/* These get the numbers of the destroyed queues, and would get their memory if it were free. */
	one = OPEN(.depth = 512);
	other = OPEN(.depth = 512);
	join(one, other);
	for (int round = 0; round < 3; round++) {
		CHECK(exchange(one, other, round));
		EQUAL(set_state(one->qp, IBV_QPS_SQD), 0);
		POST(one, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(other));
		for (size_t i = 0; i < COUNT(maps); i++)
			for (size_t word = 0; word < maps[i].length / 4; word++)
				kept[i][word] = 0x01010101 * (round + 1);
		EQUAL(set_state(one->qp, IBV_QPS_RTS), 0);
		EQUAL(next_completion(one).vendor_err, 0);
	}
}
