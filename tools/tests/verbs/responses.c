// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of the driver's own part of uverbs commands, above all of the responses that it writes.
 *
 * A raw command (raw.h) is sent straight to the device file. Its response has ib_core's part, and
 * then the driver's.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer.
 */

#include "raw.h"

#include <sys/mman.h>

/* Calls `check` with each command in whose response the driver has a part. */
static void check_each_response(void (*check)(struct raw_command raw, struct endpoint *ep))
{
	struct endpoint *ep = OPEN_ENDPOINT();

	check(raw_alloc_context(), ep);
	check(raw_create_ah(ep), ep);
	if (device_kind == ROCE) {
		check(raw_create_srq(ep), ep);
	} else {
		check(raw_alloc_pd(ep), ep);
		check(raw_create_cq(ep), ep);
		check(raw_create_qp(ep), ep);
	}
}

static void check_every_byte_is_written(struct raw_command raw, struct endpoint *ep)
{
	/* On a device with so few objects, no field of a response has a byte with this value. */
	const uint8_t poison = 0xa5;
	const size_t excess = 64;
	uint8_t *driver_response = ep->buffer + raw.core_response_size;
	size_t size = raw.driver_response_size;

	memset(ep->buffer, poison, PAGE);
	raw.driver_response_size += excess;
	EQUAL(raw_run(raw, ep->buffer), 0);

	CHECK(memchr(driver_response, poison, size) == NULL);
	CHECK(all_are(driver_response + size, excess, 0));
	EQUAL(driver_response[size + excess], poison);
	/*
	 * The last two bytes must be 0. They belong to a reserved field, or in the case of a CQ to
	 * the mmap key of its doorbell, which only a CQ with a completion channel has.
	 */
	EQUAL(driver_response[size - 2], 0);
	EQUAL(driver_response[size - 1], 0);
}

/* The driver writes all of its response, zeroes any excess room, and writes nothing beyond that. */
TEST(responses_are_initialised)
{
	check_each_response(check_every_byte_is_written);
}

static long long count_device_objects(void)
{
	return shell("ferry ctl objects --guest 0 | wc -l");
}

static void check_unwritable_response(struct raw_command raw, struct endpoint *ep)
{
	long long objects_before = count_device_objects();
	uint8_t *read_only_page = ep->buffer + PAGE;

	/* ib_core's part of the response ends just before the page, and the driver's lies in it. */
	EQUAL(mprotect(read_only_page, PAGE, PROT_READ), 0);
	EQUAL(raw_run(raw, read_only_page - raw.core_response_size), EFAULT);
	EQUAL(count_device_objects(), objects_before);
}

/* If the driver cannot write its response, it destroys the object that it has just created. */
TEST(unwritable_responses)
{
	check_each_response(check_unwritable_response);
}

/*
 * A receive queue of the largest size that a request can express is refused, and overflows nothing.
 */
TEST(oversized_receive_ring)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct raw_command raw = raw_create_qp(ep);

	if (device_kind == EFA) {
		EFA_REQUEST(raw, create_qp)->rq_ring_size = UINT32_MAX;
		EQUAL(raw_run(raw, NULL), ENOMEM);
	} else {
		CORE_REQUEST(raw, create_qp)->max_recv_wr = UINT32_MAX;
		EQUAL(raw_run(raw, NULL), EINVAL);
	}
}
