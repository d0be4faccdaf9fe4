// SPDX-License-Identifier: GPL-2.0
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

/* A receive's buffer is the device's until it completes. Then all but the message is as before. */
TEST(poison)
{
	OPEN_PAIR();
	fill(near->buffer, 100, 1);
	for (enum ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE_WITH_IMM; opcode <= IBV_WR_SEND;
	     opcode++) {
		size_t length = opcode == IBV_WR_SEND ? 100 : 0;

		memset(far->buffer, 7, 3 * PAGE);
		post_receive(far, PAGE - 8, PAGE + 8);
		CHECK(all_are(far->buffer + PAGE - 8, PAGE + 8, 0xdb));
		SUCCEEDS(near, opcode, .length = length, REMOTE(far));
		COMPLETES(far, IBV_WC_SUCCESS);
		CHECK(all_are(far->buffer, PAGE - 8, 7) &&
		      filled(far->buffer + PAGE - 8, length, 1));
		CHECK(all_are(far->buffer + PAGE - 8 + length, 2 * PAGE + 8 - length, 7));
	}
	post_receive(far, 2 * PAGE, PAGE);
	EQUAL(set_state(far->qp, IBV_QPS_ERR), 0);
	COMPLETES(far, IBV_WC_WR_FLUSH_ERR);
	CHECK(all_are(far->buffer + 2 * PAGE, PAGE, 7));
	close_pair();
}
