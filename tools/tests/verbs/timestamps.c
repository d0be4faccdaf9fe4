// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the RoCE device's clock, and of the timestamps that completions take from it.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer.
 */

#include "endpoint.h"

/* Returns the device's clock, in its own ticks. */
static uint64_t read_device_clock(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	EQUAL(ibv_query_rt_values_ex(context, &values), 0);
	EQUAL(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_nsec;
}

/* The clock ticks at hca_core_clock, to within 10%. */
TEST(clock_has_its_stated_rate)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr_ex attr;
	/*
	 * The system's clock is read just before and just after each of the two readings of the
	 * device's clock. So the device's interval lies between an inner and an outer one.
	 */
	double outer_start;
	double inner_start;
	double inner_end;
	double outer_end;
	uint64_t start_ticks;
	uint64_t end_ticks;
	double device_seconds;

	EQUAL(ibv_query_device_ex(context, NULL, &attr), 0);
	CHECK(attr.completion_timestamp_mask == UINT64_MAX);

	outer_start = seconds();
	start_ticks = read_device_clock(context);
	inner_start = seconds();
	usleep(200000);
	inner_end = seconds();
	end_ticks = read_device_clock(context);
	outer_end = seconds();

	/* hca_core_clock is in kHz. */
	device_seconds = (end_ticks - start_ticks) / (attr.hca_core_clock * 1e3);
	CHECK(device_seconds > 0.9 * (inner_end - inner_start));
	CHECK(device_seconds < 1.1 * (outer_end - outer_start));
}

enum {
	NUM_WRITES = 4,
	NUM_ROUNDS = 4,
};

/*
 * Writes one byte by RDMA, and waits without polling until the byte has arrived, and then for 20 ms
 * more, by when the write has probably completed.
 */
static void write_byte_and_wait(struct endpoint *ep, uint8_t value)
{
	volatile uint8_t *destination = ep->buffer + PAGE;

	*destination = 0;
	ep->buffer[0] = value;
	POST_WR(ep, IBV_WR_RDMA_WRITE, .length = 1, .remote_addr = (uintptr_t)destination,
		.rkey = ep->mr->rkey);
	EVENTUALLY(*destination == value);
	usleep(20000);
}

static uint64_t poll_timestamp(struct endpoint *ep)
{
	uint64_t timestamp;

	start_poll(ep);
	timestamp = ibv_wc_read_completion_ts(ep->cq_ex);
	ibv_end_poll(ep->cq_ex);
	return timestamp;
}

/* Polls the writes' completions. Write i has run between ticks[i] and ticks[i + 1]. */
static void check_timestamps(struct endpoint *ep, const uint64_t ticks[NUM_WRITES + 1])
{
	uint64_t previous_timestamp = 0;

	for (int i = 0; i < NUM_WRITES; i++) {
		uint64_t timestamp = poll_timestamp(ep);

		CHECK(timestamp > ticks[i]);
		CHECK(timestamp > previous_timestamp);
		/* A busy host may delay a completion, but not beyond the end of the next write. */
		if (i + 1 < NUM_WRITES)
			CHECK(timestamp < ticks[i + 2]);
		else
			CHECK(timestamp < read_device_clock(ep->context));
		previous_timestamp = timestamp;
	}
}

/*
 * A timestamp tells when its WR completed, not when it was polled, even if the CQ wraps or is
 * resized.
 */
TEST(completions_have_timestamps)
{
	struct endpoint *ep =
		OPEN_ENDPOINT(.timestamps = true, .cqe = 2 * NUM_WRITES, .depth = NUM_WRITES);
	uint64_t ticks[NUM_WRITES + 1];

	for (int round = 0; round < NUM_ROUNDS; round++) {
		ticks[0] = read_device_clock(ep->context);
		for (int i = 1; i <= NUM_WRITES; i++) {
			write_byte_and_wait(ep, i);
			ticks[i] = read_device_clock(ep->context);
		}
		if (round == NUM_ROUNDS - 1)
			/* Any larger size will do. The CQ still holds this round's completions. */
			EQUAL(ibv_resize_cq(ep->cq, 100), 0);
		check_timestamps(ep, ticks);
	}
}
