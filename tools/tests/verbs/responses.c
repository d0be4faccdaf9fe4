// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What the driver writes back to a process. */

#include "raw.h"

#include <sys/mman.h>

/* Those whose response has a part of the driver's. */
static void for_each_create(void (*act)(struct raw, struct endpoint *))
{
	struct endpoint *ep = OPEN();

	act(raw_alloc_context(), ep);
	act(raw_create_ah(ep), ep);
	if (device_kind == ROCE) {
		act(raw_create_srq(ep), ep);
		return;
	}
	act(raw_alloc_pd(ep), ep);
	act(raw_create_cq(ep), ep);
	act(raw_create_qp(ep), ep);
}

static void respond_into_poison(struct raw raw, struct endpoint *ep)
{
	uint8_t *response = ep->buffer + raw.core_out;
	size_t size = raw.driver_out;

	/* No field of a fresh device holds 0xa5, and what follows the response must be zeroed. */
	memset(ep->buffer, 0xa5, PAGE);
	raw.driver_out += 64;
	EQUAL(raw_run(raw, ep->buffer), 0);
	CHECK(!memchr(response, 0xa5, size));
	for (size_t i = size; i < raw.driver_out; i++)
		EQUAL(response[i], 0);
	EQUAL(response[raw.driver_out], 0xa5);
	/* All end with a reserved field, or with a doorbell's key that these CQs lack. */
	EQUAL(response[size - 1] | response[size - 2], 0);
}

TEST(responses_are_initialised)
{
	for_each_create(respond_into_poison);
}

static void respond_into_nothing(struct raw raw, struct endpoint *ep)
{
	static const char census[] = "ferry ctl objects --guest 0 | wc -l";
	long long objects = shell(census);

	/* The core's part of the response can be written, and the driver's cannot. */
	EQUAL(mprotect(ep->buffer + PAGE, PAGE, PROT_READ), 0);
	EQUAL(raw_run(raw, ep->buffer + PAGE - raw.core_out), EFAULT);
	EQUAL(shell(census), objects);
}

TEST(unwritable_responses)
{
	for_each_create(respond_into_nothing);
}

TEST(oversized_receive_ring)
{
	struct raw raw = raw_create_qp(OPEN());

	if (device_kind == EFA)
		DRIVER(raw, create_qp)->rq_ring_size = UINT32_MAX;
	else
		CORE(raw, create_qp)->max_recv_wr = UINT32_MAX;
	EQUAL(raw_run(raw, NULL), device_kind == EFA ? ENOMEM : EINVAL);
}
