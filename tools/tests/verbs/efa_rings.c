// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that misuse the queues and doorbells that a process maps on EFA. Whatever a process writes
 * there, it must harm neither the device nor other processes' queues.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/guest/faults.sh starts in a guest. post_recv() takes an offset in the buffer, which
 * is also the wr_id, and a length. The last argument of transfer_and_verify() is an arbitrary seed
 * for the data. counter() reads a statistic of the emulated device.
 */

#include "efa.h"
#include "mappings.h"

#include <pthread.h>
#include <sys/mman.h>

enum {
	/* Only the first 32-bit words of a doorbell's page are written. */
	DOORBELL_WORDS = 16,
	/*
	 * A doorbell takes the number of WQEs posted so far. A value below this limit, which is a
	 * little above the queues' depth, could be a true one, and so makes the device read the
	 * queue.
	 */
	PLAUSIBLE_COUNT = 300,
	/* A doorbell is read back after at most this many writes. */
	WRITES_PER_READ = 16,
};

static _Atomic bool stop_writing;

/* Writes random values to random words of the endpoint's mappings, until `stop_writing` is set. */
static void *write_random_words(void *endpoint_mappings)
{
	struct mapping *mappings = endpoint_mappings;
	unsigned int seed = 1;

	for (unsigned int count = 1; !stop_writing; count++) {
		struct mapping *mapping = &mappings[rand_r(&seed) % NUM_EFA_MAPPINGS];
		volatile uint32_t *words = (volatile uint32_t *)mapping->start;
		/* At scribble_on_efa's depth, each queue is longer than a page. */
		bool is_doorbell = mapping->length == PAGE;
		size_t num_words = is_doorbell ? DOORBELL_WORDS : mapping->length / sizeof(*words);
		size_t index = rand_r(&seed) % num_words;
		/*
		 * Two in three of a doorbell's words get plausible values, and the others any
		 * value.
		 */
		bool is_plausible = is_doorbell && index % 3 != 0;

		if (!mapping->writable)
			continue;
		words[index] = rand_r(&seed) % (is_plausible ? PLAUSIBLE_COUNT : RAND_MAX);
		/*
		 * QEMU queues writes to a doorbell without bound. A read waits for them, as on
		 * PCIe, and so keeps that queue short.
		 */
		if (is_doorbell && count % WRITES_PER_READ == 0)
			(void)words[0];
	}
	return NULL;
}

/* One thread posts WRs while another overwrites the queues and doorbells with random values. */
TOOL(scribble_on_efa)
{
	struct endpoint *ep = OPEN_ENDPOINT(.depth = 256);
	struct mapping mappings[NUM_EFA_MAPPINGS];
	long long failed_wrs_before = counter("failed_wrs");
	/* The tool runs for 2 seconds, or for 40 under `make stress`. */
	double deadline = seconds() + rounds(2, 40);
	pthread_t writer;

	EQUAL(list_mappings(mappings, COUNT(mappings)), NUM_EFA_MAPPINGS);
	EQUAL(pthread_create(&writer, NULL, write_random_words, mappings), 0);
	/* The CQ is never polled, because libefa would trust the corrupt IDs in its entries. */
	while (seconds() < deadline) {
		EQUAL(set_qp_state(ep->qp, IBV_QPS_RESET), 0);
		/* A bad doorbell may already have moved the QP to ERR. */
		if (move_to_rts(ep) != 0)
			continue;
		for (int i = 0; i < 100; i++) {
			post_recv(ep, 0, PAGE);
			POST_WR(ep, IBV_WR_SEND, .length = 64);
		}
	}
	stop_writing = true;
	pthread_join(writer, NULL);
	/* Some of the random values must have reached the device. */
	CHECK(counter("failed_wrs") > failed_wrs_before);
	close_endpoint(ep);
}

/*
 * Maps one of the provider's mappings a second time, and returns the new mapping. On the way,
 * checks that only the owner can map it, and only as a whole. Of a queue, only the first half stays
 * mapped.
 */
static struct mapping map_again(const struct mapping *original, struct ibv_context *owner,
				struct ibv_context *other_context)
{
	size_t offset = original->offset;
	size_t length = original->length;
	struct mapping copy = *original;

	EQUAL(ERRNO(map_device(other_context, offset, length)), EINVAL);
	EQUAL(ERRNO(map_device(owner, offset, length + PAGE)), EINVAL);
	copy.start = MADE(map_device(owner, offset, length));
	if (length > PAGE) {
		EQUAL(ERRNO(map_device(owner, offset, PAGE)), EINVAL);
		EQUAL(ERRNO(map_device(owner, offset + PAGE, length - PAGE)), EINVAL);
		copy.length = length / 2;
		EQUAL(munmap(copy.start + copy.length, copy.length), 0);
	}
	return copy;
}

static void overwrite_mapping(const struct mapping *mapping, uint32_t value)
{
	volatile uint32_t *words = (volatile uint32_t *)mapping->start;

	for (size_t i = 0; i < mapping->length / sizeof(*words); i++)
		words[i] = value;
}

/* A mapping that outlives its QP or CQ must not reach the queues that are created afterwards. */
TOOL(mapping_lifetime_on_efa)
{
	/* At this depth each queue is longer than a page, so that a part of it can be unmapped. */
	const int depth = 512;
	struct endpoint *ep = OPEN_ENDPOINT(.depth = depth);
	struct ibv_context *other_context = MADE(open_device());
	struct mapping mappings[NUM_EFA_MAPPINGS];
	struct mapping stale_mappings[NUM_EFA_MAPPINGS];

	EQUAL(list_mappings(mappings, COUNT(mappings)), NUM_EFA_MAPPINGS);
	for (size_t i = 0; i < COUNT(mappings); i++)
		stale_mappings[i] = map_again(&mappings[i], ep->context, other_context);
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	EQUAL(ibv_destroy_cq(ep->cq), 0);
	EQUAL(ERRNO(map_device(ep->context, mappings[EFA_SQ_DOORBELL].offset, PAGE)), EINVAL);

	/* The new queues get the old ones' numbers, and would get their memory if it were free. */
	OPEN_PAIR(.depth = depth);
	for (int round = 0; round < 3; round++) {
		CHECK(transfer_and_verify(requester, responder, round));
		/* In SQD, the WQE waits in its queue while the stale mappings are overwritten. */
		EQUAL(set_qp_state(requester->qp, IBV_QPS_SQD), 0);
		POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
		/* Every byte gets the round's number plus 1, an arbitrary value that is not 0. */
		for (size_t i = 0; i < COUNT(stale_mappings); i++)
			overwrite_mapping(&stale_mappings[i], 0x01010101 * (round + 1));
		EQUAL(set_qp_state(requester->qp, IBV_QPS_RTS), 0);
		EQUAL(wait_for_wc(requester).vendor_err, EFA_OK);
	}
}
