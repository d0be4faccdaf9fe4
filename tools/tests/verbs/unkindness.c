// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* What the devices do under `ferry run --check` to make a wrong assumption fail. */

#include "endpoint.h"

enum {
	ROUNDS = 1000,
	LENGTH = 1024
};

/* The rounds in which data was wrong once the byte at `flag` had come. */
static int count_wrong_rounds(size_t flag)
{
	int wrong = 0;

	OPEN_PAIR();
	for (int round = 0; round < ROUNDS; round++) {
		uint8_t value = round % 255 + 1;

		memset(near->buffer, value, LENGTH + 1);
		POST(near, IBV_WR_RDMA_WRITE, .length = LENGTH, REMOTE(far));
		if (flag == LENGTH)
			POST(near, IBV_WR_RDMA_WRITE, .address = (uintptr_t)near->buffer + flag,
			     .length = 1, .remote = (uintptr_t)far->buffer + flag,
			     .rkey = far->mr->rkey);
		while (__atomic_load_n(&far->buffer[flag], __ATOMIC_ACQUIRE) != value)
			continue;
		wrong += !all_are(far->buffer, LENGTH, value);
		for (int count = 1 + (flag == LENGTH); count; count--)
			COMPLETES(near, IBV_WC_SUCCESS);
		CHECK(all_are(far->buffer, LENGTH, value));
	}
	close_pair();
	printf("%d of %d rounds saw wrong data\n", wrong, ROUNDS);
	return wrong;
}

TEST(flag_after_data)
{
	int wrong = count_wrong_rounds(LENGTH);

	CHECK(device_kind == EFA ? wrong >= ROUNDS / 4 : wrong == 0);
}

TEST(last_byte)
{
	CHECK(count_wrong_rounds(LENGTH - 1) >= ROUNDS / 4);
}

TEST(last_byte_in_order)
{
	EQUAL(count_wrong_rounds(LENGTH - 1), 0);
}

/*
 * A posted receive may cover memory that is in use: a write with immediate data consumes it without
 * touching its buffer, and a peer may read it. The device must change none of those bytes, whatever
 * their values are.
 */
TEST(receive_is_left_alone)
{
	OPEN_PAIR();
	for (int value = 0; value <= UINT8_MAX; value++) {
		trying("the byte %#x", value);
		memset(near->buffer, value, PAGE);
		memset(far->buffer, ~value, PAGE);
		post_receive(far, 0, PAGE);
		SUCCEEDS(near, IBV_WR_RDMA_READ, .address = (uintptr_t)near->buffer + PAGE,
			 .length = PAGE, REMOTE(far));
		SUCCEEDS(near, IBV_WR_RDMA_WRITE_WITH_IMM, .length = PAGE, REMOTE(far));
		COMPLETES(far, IBV_WC_SUCCESS);
		CHECK(all_are(near->buffer + PAGE, PAGE, ~value));
		CHECK(all_are(far->buffer, PAGE, value));
	}
	close_pair();
}
