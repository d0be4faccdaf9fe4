// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* The RoCE device's clock. */

#include "endpoint.h"

static uint64_t ticks(struct ibv_context *context)
{
	struct ibv_values_ex values = { .comp_mask = IBV_VALUES_MASK_RAW_CLOCK };

	EQUAL(ibv_query_rt_values_ex(context, &values), 0);
	EQUAL(values.comp_mask, IBV_VALUES_MASK_RAW_CLOCK);
	return values.raw_clock.tv_nsec;
}

TEST(clock_has_its_stated_rate)
{
	struct ibv_context *context = MADE(open_device());
	struct ibv_device_attr_ex attr;
	double before, after, inner_start, inner_end, measured;
	uint64_t start;

	EQUAL(ibv_query_device_ex(context, NULL, &attr), 0);
	CHECK(attr.completion_timestamp_mask == UINT64_MAX);
	before = seconds();
	start = ticks(context);
	inner_start = seconds();
	usleep(200000);
	inner_end = seconds();
	measured = (ticks(context) - start) / (attr.hca_core_clock * 1e3);
	after = seconds();
	CHECK(measured > 0.9 * (inner_end - inner_start) && measured < 1.1 * (after - before));
}

TEST(completions_have_timestamps)
{
	struct endpoint *ep = OPEN(.timestamps = true, .cqe = 8, .depth = 4);
	uint64_t times[5];

	/* The ring wraps, and in the last round it is resized while it has entries. */
	for (int round = 0; round < 4; round++) {
		times[0] = ticks(ep->context);
		for (int i = 1; i < 5; i++) {
			ep->buffer[PAGE] = 0;
			ep->buffer[0] = i;
			POST(ep, IBV_WR_RDMA_WRITE, .length = 1, .rkey = ep->mr->rkey,
			     .remote = (uintptr_t)ep->buffer + PAGE);
			EVENTUALLY(*(volatile uint8_t *)&ep->buffer[PAGE] == i);
			usleep(20000);
			times[i] = ticks(ep->context);
		}
		if (round == 3)
			EQUAL(ibv_resize_cq(ep->cq, 100), 0);
		for (uint64_t i = 1, last = 0, stamp; i < 5; i++, last = stamp) {
			start_poll(ep);
			stamp = ibv_wc_read_completion_ts(ep->cq_ex);
			ibv_end_poll(ep->cq_ex);
			/* A busy host may hold a completion back, but not beyond the next write. */
			CHECK(stamp > times[i - 1] && stamp > last);
			CHECK(stamp < (i < 4 ? times[i + 1] : ticks(ep->context)));
		}
	}
}
