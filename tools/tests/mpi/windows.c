// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Checks one-sided calls on each kind of window, under each kind of synchronisation. */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	LARGEST = 1 << 17,
	/* The last word of a window, for atomic operations. */
	SHARED = LARGEST,
	WORDS
};

enum kind {
	CREATED,
	ALLOCATED,
	DYNAMIC,
	KINDS
};

enum epoch {
	FENCE,
	GROUPS,
	LOCK,
	LOCK_ALL,
	EPOCHS
};

static int rank, ranks, next, previous;
static enum kind kind;
static enum epoch epoch;
static MPI_Win window;
static MPI_Aint *bases;
static long *memory, buffer[LARGEST];

static void expect(int holds, const char *what)
{
	if (holds)
		return;
	fprintf(stderr, "rank %d: %s is wrong on kind %d in epoch %d\n", rank, what, kind, epoch);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static MPI_Aint place(int target, int word)
{
	return bases[target] + word * sizeof(long);
}

static MPI_Group group_of(int member)
{
	MPI_Group world, group;

	MPI_Comm_group(MPI_COMM_WORLD, &world);
	MPI_Group_incl(world, 1, &member, &group);
	return group;
}

/* Opens access to the next rank's window. */
static void begin(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (epoch == FENCE) {
		MPI_Win_fence(0, window);
	} else if (epoch == GROUPS) {
		MPI_Win_post(group_of(previous), 0, window);
		MPI_Win_start(group_of(next), 0, window);
	} else if (epoch == LOCK) {
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, window);
	} else {
		MPI_Win_lock_all(0, window);
	}
}

static void end(void)
{
	if (epoch == FENCE) {
		MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	} else if (epoch == GROUPS) {
		MPI_Win_complete(window);
		MPI_Win_wait(window);
	} else if (epoch == LOCK) {
		MPI_Win_unlock(next, window);
	} else {
		MPI_Win_unlock_all(window);
	}
	MPI_Barrier(MPI_COMM_WORLD);
}

static long word_of(int from, int count, int index)
{
	return ((long)count << 40) + (epoch << 28) + (from << 20) + index;
}

static void transfer(int count)
{
	for (int i = 0; i < count; i++)
		buffer[i] = word_of(rank, count, i);
	begin();
	MPI_Put(buffer, count, MPI_LONG, next, place(next, 0), count, MPI_LONG, window);
	end();
	for (int i = 0; i < count; i++)
		expect(memory[i] == word_of(previous, count, i), "a put");
	begin();
	MPI_Accumulate(buffer, count, MPI_LONG, next, place(next, 0), count, MPI_LONG, MPI_SUM,
		       window);
	end();
	begin();
	MPI_Get(buffer, count, MPI_LONG, next, place(next, 0), count, MPI_LONG, window);
	end();
	for (int i = 0; i < count; i++)
		expect(buffer[i] == 2 * word_of(rank, count, i), "a get or an accumulate");
}

/* All ranks work on rank 0's last word at once. */
static void atomics(void)
{
	const long one = 1, all = 3L * ranks;
	long old, sum, mine = -1 - rank;
	MPI_Request request;

	MPI_Win_lock_all(0, window);
	MPI_Fetch_and_op(&one, &old, MPI_LONG, 0, place(0, SHARED), MPI_SUM, window);
	MPI_Win_flush(0, window);
	sum = old;
	MPI_Get_accumulate(&one, 1, MPI_LONG, &old, 1, MPI_LONG, 0, place(0, SHARED), 1, MPI_LONG,
			   MPI_SUM, window);
	MPI_Win_flush(0, window);
	sum += old;
	MPI_Rget_accumulate(&one, 1, MPI_LONG, &old, 1, MPI_LONG, 0, place(0, SHARED), 1, MPI_LONG,
			    MPI_SUM, window, &request);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	MPI_Win_flush(0, window);
	sum += old;
	MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect(sum == all * (all - 1) / 2, "a fetch");

	MPI_Compare_and_swap(&mine, &all, &old, MPI_LONG, 0, place(0, SHARED), window);
	MPI_Win_unlock_all(window);
	sum = old == all;
	MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	expect(sum == 1, "a swap");
}

static void open_window(void)
{
	const MPI_Aint size = WORDS * sizeof(long);
	MPI_Aint base = 0;

	if (kind == ALLOCATED) {
		MPI_Win_allocate(size, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window);
	} else if (kind == CREATED) {
		MPI_Win_create(memory = malloc(size), size, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
			       &window);
	} else {
		MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
		MPI_Win_attach(window, memory = malloc(size), size);
		MPI_Get_address(memory, &base);
	}
	memory[SHARED] = 0;
	MPI_Allgather(&base, 1, MPI_AINT, bases, 1, MPI_AINT, MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	next = (rank + 1) % ranks;
	previous = (rank + ranks - 1) % ranks;
	bases = calloc(ranks, sizeof(*bases));
	for (kind = 0; kind < KINDS; kind++) {
		open_window();
		for (epoch = 0; epoch < EPOCHS; epoch++) {
			transfer(1);
			transfer(epoch == (enum epoch)kind ? LARGEST : 2000);
		}
		atomics();
		MPI_Win_free(&window);
	}
	if (rank == 0)
		puts("windows verified");
	return MPI_Finalize();
}
