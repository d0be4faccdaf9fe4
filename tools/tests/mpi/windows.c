// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * An MPI program that checks one-sided communication on each flavor of MPI window, under each
 * method of synchronisation. The ranks form a ring, in which each accesses the window of the next.
 */

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

/* A window is an array of longs. These are counts and indices of such words. */
enum {
	MAX_TRANSFER_WORDS = 1 << 17,
	MEDIUM_TRANSFER_WORDS = 2000,
	/* The window's last word is for atomic operations. */
	ATOMIC_WORD = MAX_TRANSFER_WORDS,
	WINDOW_WORDS = ATOMIC_WORD + 1,
};

/* How a window gets its memory. */
enum flavor {
	FLAVOR_CREATE,
	FLAVOR_ALLOCATE,
	FLAVOR_DYNAMIC,
	NUM_FLAVORS
};

/* How an epoch of access to a window begins and ends. */
enum sync_method {
	SYNC_FENCE,
	SYNC_POST_START,
	SYNC_LOCK,
	SYNC_LOCK_ALL,
	NUM_SYNC_METHODS
};

static int rank;
static int num_ranks;
static int next_rank;
static int previous_rank;

/* The combination that is being checked. */
static enum flavor flavor;
static enum sync_method sync_method;

static MPI_Win window;
static long *window_memory;
/* The displacement of each rank's first word. It is an address in a dynamic window, and else 0. */
static MPI_Aint *window_bases;
static long local_buffer[MAX_TRANSFER_WORDS];

/* Aborts the whole job unless the condition holds. */
static void expect(bool condition, const char *subject)
{
	if (condition)
		return;
	fprintf(stderr, "rank %d: %s is wrong with flavor %d and synchronisation method %d\n", rank,
		subject, flavor, sync_method);
	MPI_Abort(MPI_COMM_WORLD, 1);
}

static MPI_Aint displacement(int target_rank, int word)
{
	return window_bases[target_rank] + word * sizeof(long);
}

static MPI_Group group_of_one(int member_rank)
{
	MPI_Group world;
	MPI_Group group;

	MPI_Comm_group(MPI_COMM_WORLD, &world);
	MPI_Group_incl(world, 1, &member_rank, &group);
	return group;
}

/* Opens this rank's access to the next rank's window, and the previous rank's to this one's. */
static void begin_epoch(void)
{
	MPI_Barrier(MPI_COMM_WORLD);
	if (sync_method == SYNC_FENCE) {
		MPI_Win_fence(0, window);
	} else if (sync_method == SYNC_POST_START) {
		MPI_Win_post(group_of_one(previous_rank), 0, window);
		MPI_Win_start(group_of_one(next_rank), 0, window);
	} else if (sync_method == SYNC_LOCK) {
		MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next_rank, 0, window);
	} else {
		MPI_Win_lock_all(0, window);
	}
}

static void end_epoch(void)
{
	if (sync_method == SYNC_FENCE) {
		MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
	} else if (sync_method == SYNC_POST_START) {
		MPI_Win_complete(window);
		MPI_Win_wait(window);
	} else if (sync_method == SYNC_LOCK) {
		MPI_Win_unlock(next_rank, window);
	} else {
		MPI_Win_unlock_all(window);
	}
	MPI_Barrier(MPI_COMM_WORLD);
}

/* The test pattern. The count, the method, the rank and the index each have bits of their own. */
static long pattern_word(int source_rank, int count, int index)
{
	return ((long)count << 40) + (sync_method << 28) + (source_rank << 20) + index;
}

/* Puts `count` words into the next rank's window, adds them once more, and gets the sums back. */
static void check_transfers(int count)
{
	MPI_Aint start = displacement(next_rank, 0);

	for (int i = 0; i < count; i++)
		local_buffer[i] = pattern_word(rank, count, i);
	begin_epoch();
	MPI_Put(local_buffer, count, MPI_LONG, next_rank, start, count, MPI_LONG, window);
	end_epoch();
	for (int i = 0; i < count; i++)
		expect(window_memory[i] == pattern_word(previous_rank, count, i), "a put");

	begin_epoch();
	MPI_Accumulate(local_buffer, count, MPI_LONG, next_rank, start, count, MPI_LONG, MPI_SUM,
		       window);
	end_epoch();

	begin_epoch();
	MPI_Get(local_buffer, count, MPI_LONG, next_rank, start, count, MPI_LONG, window);
	end_epoch();
	for (int i = 0; i < count; i++)
		expect(local_buffer[i] == 2 * pattern_word(rank, count, i),
		       "a get or an accumulate");
}

static long sum_over_ranks(long value)
{
	MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	return value;
}

/*
 * Adds 1 to a word of rank 0 by each of three calls, and returns the sum of the values fetched. In
 * each call, the bare 0 is the target rank and a bare 1 a count of elements.
 */
static long increment_three_times(MPI_Aint word)
{
	const long one = 1;
	MPI_Request request;
	long fetched;
	long sum = 0;

	MPI_Fetch_and_op(&one, &fetched, MPI_LONG, 0, word, MPI_SUM, window);
	MPI_Win_flush(0, window);
	sum += fetched;

	MPI_Get_accumulate(&one, 1, MPI_LONG, &fetched, 1, MPI_LONG, 0, word, 1, MPI_LONG, MPI_SUM,
			   window);
	MPI_Win_flush(0, window);
	sum += fetched;

	MPI_Rget_accumulate(&one, 1, MPI_LONG, &fetched, 1, MPI_LONG, 0, word, 1, MPI_LONG, MPI_SUM,
			    window, &request);
	MPI_Wait(&request, MPI_STATUS_IGNORE);
	MPI_Win_flush(0, window);
	sum += fetched;
	return sum;
}

/* Has all ranks work on one word of rank 0 at once. */
static void check_atomics(void)
{
	const MPI_Aint word = displacement(0, ATOMIC_WORD);
	/* Each rank calls increment_three_times() once. */
	const long num_increments = 3L * num_ranks;
	/* Each rank has its own value, which is negative and so never equals the final count. */
	const long swap_value = -1 - rank;
	long fetched_sum;
	long fetched;
	long num_swaps;

	/* Each value from 0 to num_increments - 1 must be fetched by exactly one call. */
	MPI_Win_lock_all(0, window);
	fetched_sum = sum_over_ranks(increment_three_times(word));
	expect(fetched_sum == num_increments * (num_increments - 1) / 2, "a fetch");

	/* All ranks try to swap the final value, and exactly one must succeed. */
	MPI_Compare_and_swap(&swap_value, &num_increments, &fetched, MPI_LONG, 0, word, window);
	MPI_Win_unlock_all(window);
	num_swaps = sum_over_ranks(fetched == num_increments ? 1 : 0);
	expect(num_swaps == 1, "a swap");
}

static void create_window(void)
{
	const MPI_Aint size = WINDOW_WORDS * sizeof(long);
	/* Displacements are in bytes, as a dynamic window requires. */
	const int displacement_unit = 1;
	MPI_Aint base = 0;

	if (flavor == FLAVOR_ALLOCATE) {
		MPI_Win_allocate(size, displacement_unit, MPI_INFO_NULL, MPI_COMM_WORLD,
				 &window_memory, &window);
	} else if (flavor == FLAVOR_CREATE) {
		window_memory = malloc(size);
		MPI_Win_create(window_memory, size, displacement_unit, MPI_INFO_NULL,
			       MPI_COMM_WORLD, &window);
	} else {
		MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window);
		window_memory = malloc(size);
		MPI_Win_attach(window, window_memory, size);
		MPI_Get_address(window_memory, &base);
	}
	window_memory[ATOMIC_WORD] = 0;
	MPI_Allgather(&base, 1, MPI_AINT, window_bases, 1, MPI_AINT, MPI_COMM_WORLD);
}

int main(int argc, char **argv)
{
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &num_ranks);
	next_rank = (rank + 1) % num_ranks;
	previous_rank = (rank + num_ranks - 1) % num_ranks;
	window_bases = calloc(num_ranks, sizeof(*window_bases));

	for (flavor = 0; flavor < NUM_FLAVORS; flavor++) {
		create_window();
		for (sync_method = 0; sync_method < NUM_SYNC_METHODS; sync_method++) {
			/*
			 * The largest transfer is slow, so each flavor has it with only one method.
			 */
			bool tries_largest = (int)sync_method == (int)flavor;

			check_transfers(1);
			check_transfers(tries_largest ? MAX_TRANSFER_WORDS : MEDIUM_TRANSFER_WORDS);
		}
		check_atomics();
		MPI_Win_free(&window);
	}

	if (rank == 0)
		puts("windows verified");
	return MPI_Finalize();
}
