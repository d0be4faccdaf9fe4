// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * collectives [LARGEST]: checks all-to-all and allreduce from 1 byte to 4 MiB or LARGEST, and the
 * order of tagged messages.
 */

#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	LARGEST = 4 << 20,
	FEWEST_RANKS = 4,
	ORDERED = 512
};

static int rank, ranks;

static void expect(int holds, const char *what, int size)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d: %s is wrong at size %d\n", rank, what, size);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static uint8_t byte_of(int from, int to, int offset)
{
	return from * 67 + to * 13 + offset + (offset >> 8) + (offset >> 16);
}

static void all_to_all(uint8_t *out, uint8_t *in, int size)
{
	for (int peer = 0; peer < ranks; peer++)
		for (int i = 0; i < size; i++)
			out[peer * size + i] = byte_of(rank, peer, i + size);
	MPI_Alltoall(out, size, MPI_BYTE, in, size, MPI_BYTE, MPI_COMM_WORLD);
	for (int peer = 0; peer < ranks; peer++)
		for (int i = 0; i < size; i++)
			expect(in[peer * size + i] == byte_of(peer, rank, i + size), "all-to-all",
			       size);
}

static void allreduce(uint8_t *out, uint8_t *in, int size)
{
	for (int i = 0; i < size; i++)
		out[i] = byte_of(rank, size, i) / ranks;
	MPI_Allreduce(out, in, size, MPI_UINT8_T, MPI_SUM, MPI_COMM_WORLD);
	for (int i = 0; i < size; i++) {
		int sum = 0;

		for (int peer = 0; peer < ranks; peer++)
			sum += byte_of(peer, size, i) / ranks;
		expect(in[i] == sum, "allreduce", size);
	}
}

/* The first and the last rank are on different guests. */
static void ordered(void)
{
	static MPI_Request requests[ORDERED];
	static int numbers[ORDERED];

	for (int i = 0; i < ORDERED; i++) {
		if (rank == 0) {
			numbers[i] = i;
			MPI_Isend(&numbers[i], 1, MPI_INT, ranks - 1, 0, MPI_COMM_WORLD,
				  &requests[i]);
		} else if (rank == ranks - 1) {
			MPI_Recv(&numbers[i], 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			expect(numbers[i] == i, "the order", sizeof(int));
		}
	}
	if (rank == 0)
		for (int i = 0; i < ORDERED; i++)
			MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
	int largest = argc > 1 ? atoi(argv[1]) : LARGEST;
	uint8_t *out, *in;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	out = calloc(ranks, largest);
	in = calloc(ranks, largest);
	expect(ranks >= FEWEST_RANKS && out && in, "the set-up", 0);
	for (int size = 1; size <= largest; size *= 4) {
		all_to_all(out, in, size);
		allreduce(out, in, size);
	}
	ordered();
	MPI_Barrier(MPI_COMM_WORLD);
	if (rank == 0)
		puts("collectives verified");
	return MPI_Finalize();
}
