// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of how the emulated devices behave under the checker (`ferry run --check`), which looks for
 * a program's RDMA mistakes. The devices then place data in the least helpful order that real
 * hardware may use, so that a program which assumes a stricter order sees wrong data. A program
 * that assumes only what is guaranteed must still work.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. post_recv() takes an offset in the buffer,
 * which is also the wr_id, and a length.
 */

#include "endpoint.h"

enum {
	NUM_ROUNDS = 1000,
	/* A wrong assumption must fail at least this often. The bound is arbitrary. */
	MIN_WRONG_ROUNDS = NUM_ROUNDS / 4,
	LENGTH = 1024,
};

/* How a program decides that the data of an RDMA write has arrived. */
enum arrival_signal {
	/* It polls the last byte of the data. */
	LAST_BYTE,
	/* It polls the byte after the data, which a second RDMA write sets. */
	SEPARATE_FLAG,
};

/* Writes data, waits for the signal, and returns whether all the data had arrived by then. */
static bool data_precedes_signal(enum arrival_signal arrival_signal, uint8_t value)
{
	size_t polled_offset = arrival_signal == SEPARATE_FLAG ? LENGTH : LENGTH - 1;
	bool data_had_arrived;

	memset(requester->buffer, value, LENGTH + 1);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = LENGTH, REMOTE_BUFFER(responder));
	if (arrival_signal == SEPARATE_FLAG)
		POST_WR(requester, IBV_WR_RDMA_WRITE, .addr = (uintptr_t)requester->buffer + LENGTH,
			.length = 1, .remote_addr = (uintptr_t)responder->buffer + LENGTH,
			.rkey = responder->mr->rkey);

	while (__atomic_load_n(&responder->buffer[polled_offset], __ATOMIC_ACQUIRE) != value)
		continue;
	data_had_arrived = all_are(responder->buffer, LENGTH, value);

	/* Once the writes have completed, the data must be there in any case. */
	EXPECT_WC(requester, IBV_WC_SUCCESS);
	if (arrival_signal == SEPARATE_FLAG)
		EXPECT_WC(requester, IBV_WC_SUCCESS);
	CHECK(all_are(responder->buffer, LENGTH, value));
	return data_had_arrived;
}

/* Returns in how many of NUM_ROUNDS the signal came before the data. */
static int count_wrong_rounds(enum arrival_signal arrival_signal)
{
	int num_wrong = 0;

	OPEN_PAIR();
	for (int round = 0; round < NUM_ROUNDS; round++) {
		uint8_t nonzero_value = 1 + round % UINT8_MAX;

		if (!data_precedes_signal(arrival_signal, nonzero_value))
			num_wrong++;
	}
	close_pair();
	printf("%d of %d rounds saw wrong data\n", num_wrong, NUM_ROUNDS);
	return num_wrong;
}

/* On SRD a later write often passes an earlier one. On RC no write passes another. */
TEST(flag_after_data)
{
	int num_wrong = count_wrong_rounds(SEPARATE_FLAG);

	if (device_kind == EFA)
		CHECK(num_wrong >= MIN_WRONG_ROUNDS);
	else
		EQUAL(num_wrong, 0);
}

/*
 * On EFA, which by default promises no order within a write, the last byte often arrives before
 * others. The RoCE device writes the last byte last, so this test is not run there.
 */
TEST(last_byte)
{
	CHECK(count_wrong_rounds(LAST_BYTE) >= MIN_WRONG_ROUNDS);
}

/*
 * With `--set in-order-128=on`, which `--profile efa1` includes, the emulated EFA does not place
 * the end of a write before its start, so the last byte arrives last.
 */
TEST(last_byte_in_order)
{
	EQUAL(count_wrong_rounds(LAST_BYTE), 0);
}

/*
 * A posted receive may cover memory that is in use: a write with immediate data consumes the
 * receive without touching its buffer, and a peer may read that buffer. So the checker must not
 * write a pattern of its own to a receive buffer. Every byte value is tried, since a pattern could
 * equal any one of them.
 */
TEST(receive_is_left_alone)
{
	OPEN_PAIR();
	for (int value = 0; value <= UINT8_MAX; value++) {
		uint8_t *read_buffer = requester->buffer + PAGE;

		trying("the byte %#x", value);
		memset(requester->buffer, value, PAGE);
		memset(responder->buffer, ~value, PAGE);
		post_recv(responder, 0, PAGE);

		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .addr = (uintptr_t)read_buffer,
				  .length = PAGE, REMOTE_BUFFER(responder));
		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE_WITH_IMM, .length = PAGE,
				  REMOTE_BUFFER(responder));
		EXPECT_WC(responder, IBV_WC_SUCCESS);
		CHECK(all_are(read_buffer, PAGE, ~value));
		CHECK(all_are(responder->buffer, PAGE, value));
	}
	close_pair();
}
