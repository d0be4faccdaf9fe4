// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * files PATH
 *
 * An MPI program that checks that a directory which several guests share loses no writes. Every
 * rank writes its own records to one file, by each of MPI-IO's methods. The records of all ranks
 * alternate, so that each page of the file has bytes from every guest.
 *
 * The guests are the QEMU machines of `ferry run`, and PATH lies in a host directory that `--share`
 * shows to all of them. tools/tests/guest/share.sh runs this program.
 */

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>

enum {
	RECORDS_PER_RANK = 40,
	RECORDS_PER_SHARED_WRITE = 4,
	NUM_ROUNDS = 5,
};

static int rank;
static int num_ranks;

/* Returns the position in the file of one of this rank's records, counted in records. */
static int record_position(int index)
{
	return index * num_ranks + rank;
}

/* A record is an int that holds its position plus 1. It is never 0, so that a hole shows. */
static int record_at(int position)
{
	return position + 1;
}

static void write_at_offsets(MPI_File file, const int *records)
{
	for (int i = 0; i < RECORDS_PER_RANK; i++) {
		MPI_Offset offset = record_position(i) * sizeof(int);

		MPI_File_write_at(file, offset, &records[i], 1, MPI_INT, MPI_STATUS_IGNORE);
	}
}

/* Gives this rank a view of the file that has only the positions of its own records. */
static void set_strided_view(MPI_File file)
{
	MPI_Datatype strided;

	MPI_Type_vector(RECORDS_PER_RANK, 1, num_ranks, MPI_INT, &strided);
	MPI_Type_commit(&strided);
	MPI_File_set_view(file, rank * sizeof(int), MPI_INT, strided, "native", MPI_INFO_NULL);
	MPI_Type_free(&strided);
	MPI_Barrier(MPI_COMM_WORLD);
}

/*
 * An MPI library may do a strided write by reading and rewriting the gaps too, under a lock on the
 * file.
 */
static void write_strided(MPI_File file, const int *records)
{
	set_strided_view(file);
	MPI_File_write(file, records, RECORDS_PER_RANK, MPI_INT, MPI_STATUS_IGNORE);
}

static void write_collectively(MPI_File file, const int *records)
{
	set_strided_view(file);
	MPI_File_write_all(file, records, RECORDS_PER_RANK, MPI_INT, MPI_STATUS_IGNORE);
}

/* An MPI library may keep the shared file pointer in another file, under a lock. */
static void write_at_shared_pointer(MPI_File file, const int *records)
{
	for (int i = 0; i < RECORDS_PER_RANK; i += RECORDS_PER_SHARED_WRITE)
		MPI_File_write_shared(file, &records[i], RECORDS_PER_SHARED_WRITE, MPI_INT,
				      MPI_STATUS_IGNORE);
}

/* One of MPI-IO's ways to write a rank's records. */
static const struct method {
	const char *name;
	void (*write)(MPI_File file, const int *records);
	/* Each record must end up at its own position, and not only somewhere in the file. */
	bool keeps_positions;
} methods[] = {
	{ "at offsets", write_at_offsets, .keeps_positions = true },
	{ "strided", write_strided, .keeps_positions = true },
	{ "collectively", write_collectively, .keeps_positions = true },
	{ "by the shared pointer", write_at_shared_pointer, .keeps_positions = false },
};

/* Reads the file without MPI, and returns how many of all ranks' records it lacks. */
static int count_missing_records(const char *path, const struct method *method)
{
	int num_records = RECORDS_PER_RANK * num_ranks;
	int num_missing = num_records;
	FILE *file = fopen(path, "rb");
	bool *is_found;
	int record;

	if (!file)
		return num_missing;
	is_found = calloc(num_records + 1, sizeof(*is_found));
	for (int position = 0; fread(&record, sizeof(record), 1, file) == 1; position++) {
		if (record < 1 || record > num_records || is_found[record])
			continue;
		if (method->keeps_positions && record != record_at(position))
			continue;
		is_found[record] = true;
		num_missing--;
	}
	free(is_found);
	fclose(file);
	return num_missing;
}

/* Has all ranks write the file anew, and returns how many records this rank then finds missing. */
static int write_and_check(const char *path, const struct method *method, const int *records)
{
	MPI_File file;
	int num_missing;

	MPI_File_open(MPI_COMM_WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
	MPI_File_set_size(file, 0);
	method->write(file, records);
	MPI_File_close(&file);

	MPI_Barrier(MPI_COMM_WORLD);
	num_missing = count_missing_records(path, method);
	MPI_Barrier(MPI_COMM_WORLD);
	return num_missing;
}

int main(int argc, char **argv)
{
	int records[RECORDS_PER_RANK];
	int num_failures = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &num_ranks);
	/* By default, errors in MPI-IO are only returned. This makes them end the job. */
	MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
	for (int i = 0; i < RECORDS_PER_RANK; i++)
		records[i] = record_at(record_position(i));

	for (size_t i = 0; i < sizeof(methods) / sizeof(*methods); i++) {
		int num_missing = 0;

		for (int round = 0; round < NUM_ROUNDS; round++)
			num_missing += write_and_check(argv[1], &methods[i], records);
		if (num_missing > 0) {
			printf("rank %d: writing %s lost %d records\n", rank, methods[i].name,
			       num_missing);
			num_failures++;
		}
	}

	MPI_Allreduce(MPI_IN_PLACE, &num_failures, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0 && num_failures == 0)
		puts("files verified");
	MPI_Finalize();
	return num_failures == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
