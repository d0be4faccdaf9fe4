// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * collectives [MAX_SIZE]
 *
 * An MPI program that checks the data of MPI_Alltoall() and MPI_Allreduce() at each size that is a
 * power of 4, from 1 byte up to MAX_SIZE, which is 4 MiB by default. It also checks that messages
 * with one tag keep their order, although EFA's transport keeps none. It needs at least four ranks,
 * on at least two guests.
 */

#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	DEFAULT_MAX_SIZE = 4 << 20,
	MIN_RANKS = 4,
	NUM_ORDERED_MESSAGES = 512,
	TAG = 0,
};

static int rank;
static int num_ranks;

/* Aborts the whole job unless the condition holds. */
static void expect(bool condition, const char *subject, int size)
{
	if (condition)
		return;
	fprintf(stderr, "rank %d: %s is wrong at size %d\n", rank, subject, size);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

/*
 * The test pattern. It differs between ranks, between seeds, and between offsets. The factors are
 * arbitrary.
 */
static uint8_t pattern_byte(int source_rank, int seed, int offset)
{
	return source_rank * 67 + seed * 13 + offset + (offset >> 8) + (offset >> 16);
}

/* The byte that one rank sends another at an offset of an all-to-all of `size` bytes. */
static uint8_t alltoall_byte(int source_rank, int destination_rank, int size, int offset)
{
	return pattern_byte(source_rank, destination_rank, size + offset);
}

static void check_alltoall(uint8_t *send_buffer, uint8_t *recv_buffer, int size)
{
	for (int peer = 0; peer < num_ranks; peer++)
		for (int i = 0; i < size; i++)
			send_buffer[peer * size + i] = alltoall_byte(rank, peer, size, i);

	MPI_Alltoall(send_buffer, size, MPI_BYTE, recv_buffer, size, MPI_BYTE, MPI_COMM_WORLD);

	for (int peer = 0; peer < num_ranks; peer++)
		for (int i = 0; i < size; i++)
			expect(recv_buffer[peer * size + i] == alltoall_byte(peer, rank, size, i),
			       "all-to-all", size);
}

/* The byte that a rank adds at an offset. It is small enough that the sum of all fits in a byte. */
static uint8_t allreduce_byte(int source_rank, int size, int offset)
{
	return pattern_byte(source_rank, size, offset) / num_ranks;
}

static void check_allreduce(uint8_t *send_buffer, uint8_t *recv_buffer, int size)
{
	for (int i = 0; i < size; i++)
		send_buffer[i] = allreduce_byte(rank, size, i);

	MPI_Allreduce(send_buffer, recv_buffer, size, MPI_UINT8_T, MPI_SUM, MPI_COMM_WORLD);

	for (int i = 0; i < size; i++) {
		int sum = 0;

		for (int peer = 0; peer < num_ranks; peer++)
			sum += allreduce_byte(peer, size, i);
		expect(recv_buffer[i] == sum, "allreduce", size);
	}
}

/* Starts all the sends before it waits for any, so that many are in flight at once. */
static void send_numbers(int destination_rank)
{
	static MPI_Request requests[NUM_ORDERED_MESSAGES];
	static int numbers[NUM_ORDERED_MESSAGES];

	for (int i = 0; i < NUM_ORDERED_MESSAGES; i++) {
		numbers[i] = i;
		MPI_Isend(&numbers[i], 1, MPI_INT, destination_rank, TAG, MPI_COMM_WORLD,
			  &requests[i]);
	}
	for (int i = 0; i < NUM_ORDERED_MESSAGES; i++)
		MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

static void receive_numbers_in_order(int source_rank)
{
	for (int i = 0; i < NUM_ORDERED_MESSAGES; i++) {
		int number = -1;

		MPI_Recv(&number, 1, MPI_INT, source_rank, TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
		expect(number == i, "the order", sizeof(number));
	}
}

/*
 * The first rank sends to the last, since the job's ranks are assumed to fill one guest (QEMU
 * machine) after another, which puts those two on different guests.
 */
static void check_message_order(void)
{
	int last_rank = num_ranks - 1;

	if (rank == 0)
		send_numbers(last_rank);
	else if (rank == last_rank)
		receive_numbers_in_order(0);
}

int main(int argc, char **argv)
{
	int max_size = argc > 1 ? atoi(argv[1]) : DEFAULT_MAX_SIZE;
	uint8_t *send_buffer;
	uint8_t *recv_buffer;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &num_ranks);
	send_buffer = calloc(num_ranks, max_size);
	recv_buffer = calloc(num_ranks, max_size);
	expect(num_ranks >= MIN_RANKS, "the number of ranks", 0);
	expect(send_buffer && recv_buffer, "the allocation", max_size);

	for (int size = 1; size <= max_size; size *= 4) {
		check_alltoall(send_buffer, recv_buffer, size);
		check_allreduce(send_buffer, recv_buffer, size);
	}
	check_message_order();

	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		puts("collectives verified");
	return MPI_Finalize();
}
