// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/* What it costs to make and destroy objects, in time and in the kernel's memory. */
#include "verbs.h"

#include <glob.h>
#include <pthread.h>
#include <string.h>

struct work {
	const char *name;
	void (*cycle)(size_t size, int thread);
	size_t size;
	int rounds;
};

struct worker {
	pthread_t id;
	const struct work *work;
	int thread, rounds;
};

static void *memory;
static pthread_barrier_t barrier;

static void cycle_pd(size_t, int)
{
	DONE(ibv_dealloc_pd(MADE(ibv_alloc_pd(context))));
}

static void cycle_cq(size_t, int)
{
	DONE(ibv_destroy_cq(MADE(ibv_create_cq(context, 64, NULL, NULL, 0))));
}

static void cycle_qp(size_t, int)
{
	DONE(ibv_destroy_qp(make_qp(IBV_QPT_UD)));
}

/* Each thread has its own address, so that no cache serves it. */
static void cycle_ah(size_t, int thread)
{
	struct ibv_ah_attr attr = { .is_global = 1,
				    .port_num = 1,
				    .grh.dgid.raw = { 0xfe, 0x80, [15] = thread + 1 } };

	DONE(ibv_destroy_ah(MADE(ibv_create_ah(pd, &attr))));
}

static void cycle_context(size_t, int)
{
	DONE(ibv_close_device(MADE(ibv_open_device(device))));
}

static void cycle_mr(size_t size, int)
{
	DONE(ibv_dereg_mr(MADE(ibv_reg_mr(pd, memory, size, ACCESS))));
}

static void *run_worker(void *argument)
{
	struct worker *worker = argument;

	/* A first cycle has the guest's code translated, and the host map the memory that it takes. */
	worker->work->cycle(worker->work->size, worker->thread);
	pthread_barrier_wait(&barrier);
	pthread_barrier_wait(&barrier);
	for (int round = 0; round < worker->rounds; round++)
		worker->work->cycle(worker->work->size, worker->thread);
	return NULL;
}

/* The microseconds for each cycle, with the rounds shared among the threads. */
static double time_cycles(struct work work, int threads)
{
	int rounds = work.rounds / threads ?: 1;
	struct worker workers[threads];
	double start;

	pthread_barrier_init(&barrier, NULL, threads + 1);
	for (int i = 0; i < threads; i++) {
		workers[i] = (struct worker){ .work = &work, .thread = i, .rounds = rounds };
		DONE(pthread_create(&workers[i].id, NULL, run_worker, &workers[i]));
	}
	pthread_barrier_wait(&barrier);
	start = microseconds();
	pthread_barrier_wait(&barrier);
	for (int i = 0; i < threads; i++)
		pthread_join(workers[i].id, NULL);
	return (microseconds() - start) / (rounds * threads);
}

/* Adds up the numbers after `label` in a file. */
static long sum_of(const char *path, const char *label)
{
	FILE *file = MADE(fopen(path, "r"));
	char line[256], *found;
	long sum = 0;

	while (fgets(line, sizeof(line), file))
		if ((found = strstr(line, label)))
			sum += atol(found + strlen(label));
	fclose(file);
	return sum;
}

/* Objects that a slab cache keeps in stock would seem to cost nothing when they are taken. */
static void shrink_slabs(void)
{
	glob_t found;

	DONE(glob("/sys/kernel/slab/*/shrink", 0, NULL, &found));
	for (size_t i = 0; i < found.gl_pathc; i++) {
		FILE *file = MADE(fopen(found.gl_pathv[i], "w"));

		fputs("1", file);
		DONE(fclose(file));
	}
	globfree(&found);
}

/* Goes up by the bytes that the kernel takes. Pages on the CPUs' own lists are free too. */
static long kernel_bytes(void)
{
	long pages;

	shrink_slabs();
	pages = sum_of("/proc/zoneinfo", "pages free") + sum_of("/proc/zoneinfo", "count:");
	return -4096 * pages - 1024 * sum_of("/proc/self/status", "RssAnon:");
}

static void make_qps(int count)
{
	while (count--)
		make_qp(IBV_QPT_UD);
}

static void make_mrs(int count)
{
	while (count--)
		(void)MADE(ibv_reg_mr(pd, memory, 4096, ACCESS));
}

static double bytes_for_each(void (*make)(int count), int count)
{
	long before;

	/* A first shrinking frees objects of other caches, whose pages only the next one gives back. */
	kernel_bytes();
	/* These use up the room that slabs have left from earlier objects. */
	make(count / 2);
	before = kernel_bytes();
	make(count);
	return (double)(kernel_bytes() - before) / count;
}

void control(const char *name)
{
	static const struct work works[] = {
		{ "pd", cycle_pd, 0, 800 },	      { "cq", cycle_cq, 0, 400 },
		{ "qp", cycle_qp, 0, 200 },	      { "ah", cycle_ah, 0, 800 },
		{ "context", cycle_context, 0, 200 }, { "mr4k", cycle_mr, 4096, 800 },
		{ "mr2m", cycle_mr, 2 * MIB, 200 },   { "mr1g", cycle_mr, 1024 * MIB, 3 },
	};

	if (!strcmp(name, "bytes")) {
		memory = touched(4096);
		printf("mr_bytes %f\n", bytes_for_each(make_mrs, 3000));
		printf("qp_bytes %f\n", bytes_for_each(make_qps, 1000));
		return;
	}
	for (size_t i = 0; i < sizeof(works) / sizeof(*works); i++) {
		if (strcmp(name, works[i].name))
			continue;
		memory = touched(works[i].size ?: 1);
		for (int threads = 1; threads <= 8; threads *= 8)
			printf("%s/%d %f\n", name, threads, time_cycles(works[i], threads));
		return;
	}
	errx(2, "there is no work named %s", name);
}

void scale(void)
{
	static const char *const names[] = { "few", "many" };
	static const int more[] = { 1, 9 };

	memory = touched(250 * MIB);
	for (int i = 0; i < 2; i++) {
		size_t size = i ? 250 : 25;

		printf("size/%s %f\n", names[i],
		       time_cycles((struct work){ NULL, cycle_mr, size * MIB, 1000 / size }, 1) /
			       size);
	}
	for (int i = 0; i < 2; i++) {
		printf("mr_bytes/%s %f\n", names[i], bytes_for_each(make_mrs, 4000 * more[i] / 3));
		printf("mr/%s %f\n", names[i],
		       time_cycles((struct work){ NULL, cycle_mr, 4096, 800 }, 1));
	}
	for (int i = 0; i < 2; i++) {
		printf("qp_bytes/%s %f\n", names[i], bytes_for_each(make_qps, 800 * more[i] / 3));
		printf("qp/%s %f\n", names[i],
		       time_cycles((struct work){ NULL, cycle_qp, 0, 200 }, 1));
	}
}
