// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * files PATH: every rank writes its own records to one file, in each of MPI-IO's ways. The records
 * of all ranks alternate, so that each page of the file has bytes from every guest.
 */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#define RECORDS 40
#define ROUNDS 5

static int rank, ranks;

/* A record is never 0, so that a hole shows. */
static int record(int owner, int index)
{
	return index * ranks + owner + 1;
}

static void write_at_offsets(MPI_File file, const int *own)
{
	for (int i = 0; i < RECORDS; i++) {
		MPI_Offset offset = (i * ranks + rank) * sizeof(int);

		MPI_File_write_at(file, offset, &own[i], 1, MPI_INT, MPI_STATUS_IGNORE);
	}
}

static void view_own_records(MPI_File file)
{
	MPI_Datatype strided;

	MPI_Type_vector(RECORDS, 1, ranks, MPI_INT, &strided);
	MPI_Type_commit(&strided);
	MPI_File_set_view(file, rank * sizeof(int), MPI_INT, strided, "native", MPI_INFO_NULL);
	MPI_Type_free(&strided);
	MPI_Barrier(MPI_COMM_WORLD);
}

/* An MPI may do this by reading and rewriting the gaps too, under a lock on the file. */
static void write_strided(MPI_File file, const int *own)
{
	view_own_records(file);
	MPI_File_write(file, own, RECORDS, MPI_INT, MPI_STATUS_IGNORE);
}

static void write_collectively(MPI_File file, const int *own)
{
	view_own_records(file);
	MPI_File_write_all(file, own, RECORDS, MPI_INT, MPI_STATUS_IGNORE);
}

/* An MPI may keep the shared file pointer in another file, under a lock. */
static void write_shared(MPI_File file, const int *own)
{
	for (int i = 0; i < RECORDS; i += RECORDS / 10)
		MPI_File_write_shared(file, &own[i], RECORDS / 10, MPI_INT, MPI_STATUS_IGNORE);
}

/* Counts the records that the file lacks. If it is @ordered, each must be in its own place. */
static int count_missing(const char *path, int ordered)
{
	int total = RECORDS * ranks;
	int missing = total;
	char *seen = calloc(total + 1, 1);
	FILE *file = fopen(path, "rb");
	int value;

	for (int place = 1; file && fread(&value, sizeof(value), 1, file) == 1; place++) {
		if (value < 1 || value > total || seen[value] || (ordered && value != place))
			continue;
		seen[value] = 1;
		missing--;
	}
	if (file)
		fclose(file);
	free(seen);
	return missing;
}

static const struct {
	const char *name;
	void (*write)(MPI_File file, const int *own);
	int ordered;
} methods[] = {
	{ "at offsets", write_at_offsets, 1 },
	{ "strided", write_strided, 1 },
	{ "collectively", write_collectively, 1 },
	{ "by the shared pointer", write_shared, 0 },
};

int main(int argc, char **argv)
{
	int own[RECORDS];
	int failures = 0;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_File_set_errhandler(MPI_FILE_NULL, MPI_ERRORS_ARE_FATAL);
	for (int i = 0; i < RECORDS; i++)
		own[i] = record(rank, i);

	for (size_t method = 0; method < sizeof(methods) / sizeof(*methods); method++) {
		int missing = 0;

		for (int round = 0; round < ROUNDS; round++) {
			MPI_File file;

			MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_RDWR,
				      MPI_INFO_NULL, &file);
			MPI_File_set_size(file, 0);
			methods[method].write(file, own);
			MPI_File_close(&file);
			MPI_Barrier(MPI_COMM_WORLD);
			missing += count_missing(argv[1], methods[method].ordered);
			MPI_Barrier(MPI_COMM_WORLD);
		}
		if (missing) {
			printf("rank %d: writing %s lost %d records\n", rank, methods[method].name,
			       missing);
			failures++;
		}
	}
	MPI_Allreduce(MPI_IN_PLACE, &failures, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (!rank && !failures)
		puts("files verified");
	MPI_Finalize();
	return failures != 0;
}
