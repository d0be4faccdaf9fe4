// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

/*
 * Measures the control path: the time to create and destroy each kind of object, the kernel's
 * memory for QPs and MRs, and how both grow with the number of objects. A "cycle" creates one
 * object and destroys it again.
 */
#include "bench.h"

#include <pthread.h>
#include <string.h>

#define MANY_THREADS 8
/* The depth of the CQ in a cycle. The value is arbitrary. */
#define CYCLE_CQ_DEPTH 64

struct worker;

/* One kind of cycle, and how often it is repeated for one sample. */
struct workload {
	const char *name;
	void (*cycle)(const struct worker *worker);
	int cycles;
	/* The length of the MR, if the cycle registers one. */
	size_t mr_length;
};

/* A thread that runs its share of a workload's cycles. */
struct worker {
	pthread_t thread;
	int index;
	const struct workload *workload;
	int cycles;
};

/* The memory that all MRs cover. */
static void *mr_memory;
/* The workers and the main thread meet here twice: after the warm-up, and once the clock runs. */
static pthread_barrier_t barrier;

static void cycle_pd(const struct worker *)
{
	struct ibv_pd *new_pd = CHECK_PTR(ibv_alloc_pd(context));

	CHECK_ZERO(ibv_dealloc_pd(new_pd));
}

static void cycle_cq(const struct worker *)
{
	struct ibv_cq *new_cq = CHECK_PTR(ibv_create_cq(context, CYCLE_CQ_DEPTH, NULL, NULL, 0));

	CHECK_ZERO(ibv_destroy_cq(new_cq));
}

static void cycle_qp(const struct worker *)
{
	struct ibv_qp *qp = create_qp(IBV_QPT_UD);

	CHECK_ZERO(ibv_destroy_qp(qp));
}

/* Each thread has its own destination GID, so that the driver cannot reuse another thread's AH. */
static void cycle_ah(const struct worker *worker)
{
	/* The GID is the link-local address fe80::N, where N is the worker's index plus 1. */
	struct ibv_ah_attr attr = {
		.is_global = 1,
		.port_num = PORT_NUM,
		.grh.dgid.raw = { 0xfe, 0x80, [15] = worker->index + 1 },
	};
	struct ibv_ah *ah = CHECK_PTR(ibv_create_ah(pd, &attr));

	CHECK_ZERO(ibv_destroy_ah(ah));
}

static void cycle_context(const struct worker *)
{
	struct ibv_context *new_context = CHECK_PTR(ibv_open_device(device));

	CHECK_ZERO(ibv_close_device(new_context));
}

static void cycle_mr(const struct worker *worker)
{
	size_t length = worker->workload->mr_length;
	struct ibv_mr *mr = CHECK_PTR(ibv_reg_mr(pd, mr_memory, length, MR_ACCESS));

	CHECK_ZERO(ibv_dereg_mr(mr));
}

/* The numbers of cycles are arbitrary, and smaller for the slower kinds of cycle. */
static const struct workload workloads[] = {
	{ .name = "pd", .cycle = cycle_pd, .cycles = 800 },
	{ .name = "cq", .cycle = cycle_cq, .cycles = 400 },
	{ .name = "qp", .cycle = cycle_qp, .cycles = 200 },
	{ .name = "ah", .cycle = cycle_ah, .cycles = 800 },
	{ .name = "context", .cycle = cycle_context, .cycles = 200 },
	{ .name = "mr4k", .cycle = cycle_mr, .cycles = 800, .mr_length = GUEST_PAGE_SIZE },
	{ .name = "mr2m", .cycle = cycle_mr, .cycles = 200, .mr_length = 2 * MIB },
	{ .name = "mr1g", .cycle = cycle_mr, .cycles = 3, .mr_length = 1024 * MIB },
};

static const struct workload *find_workload(const char *name)
{
	for (size_t i = 0; i < ARRAY_SIZE(workloads); i++) {
		if (strcmp(name, workloads[i].name) == 0)
			return &workloads[i];
	}
	errx(2, "there is no workload named %s", name);
}

static void *run_worker(void *argument)
{
	const struct worker *worker = argument;

	/*
	 * In a first cycle QEMU translates the guest's code, and the host maps the memory that the
	 * code touches. So one cycle runs before the clock starts.
	 */
	worker->workload->cycle(worker);
	pthread_barrier_wait(&barrier);

	pthread_barrier_wait(&barrier);
	for (int i = 0; i < worker->cycles; i++)
		worker->workload->cycle(worker);
	return NULL;
}

/* Shares the cycles of @workload among threads, and returns the elapsed microseconds per cycle. */
static double time_cycles(const struct workload *workload, int thread_count)
{
	int cycles_per_thread = workload->cycles / thread_count;
	struct worker workers[thread_count];
	double start;

	if (cycles_per_thread == 0)
		cycles_per_thread = 1;
	/* The main thread waits at the barrier too. */
	pthread_barrier_init(&barrier, NULL, thread_count + 1);
	for (int i = 0; i < thread_count; i++) {
		workers[i].index = i;
		workers[i].workload = workload;
		workers[i].cycles = cycles_per_thread;
		CHECK_ZERO(pthread_create(&workers[i].thread, NULL, run_worker, &workers[i]));
	}

	pthread_barrier_wait(&barrier);
	start = now_us();
	pthread_barrier_wait(&barrier);
	for (int i = 0; i < thread_count; i++)
		pthread_join(workers[i].thread, NULL);
	return (now_us() - start) / (cycles_per_thread * thread_count);
}

/* Creates a QP that stays until the process ends. */
static void add_qp(void)
{
	create_qp(IBV_QPT_UD);
}

/* Registers an MR of one page that stays until the process ends. */
static void add_mr(void)
{
	CHECK_PTR(ibv_reg_mr(pd, mr_memory, GUEST_PAGE_SIZE, MR_ACCESS));
}

/* Times one workload with one thread and with many. The name "bytes" measures memory instead. */
void measure_control_path(const char *workload_name)
{
	const struct workload *workload;

	if (strcmp(workload_name, "bytes") == 0) {
		mr_memory = alloc_populated(GUEST_PAGE_SIZE);
		/* The numbers of objects are arbitrary, but large enough to fill many pages. */
		printf("mr_bytes %f\n", kernel_bytes_per_object(add_mr, 3000));
		printf("qp_bytes %f\n", kernel_bytes_per_object(add_qp, 1000));
		return;
	}

	workload = find_workload(workload_name);
	if (workload->mr_length)
		mr_memory = alloc_populated(workload->mr_length);
	printf("%s/1 %f\n", workload_name, time_cycles(workload, 1));
	printf("%s/%d %f\n", workload_name, MANY_THREADS, time_cycles(workload, MANY_THREADS));
}

/* Returns the microseconds per MiB of a cycle with an MR of @mib MiB. */
static double time_per_mib(size_t mib)
{
	/* For any length, the cycles register about 1000 MiB in all. */
	struct workload workload = { .cycle = cycle_mr,
				     .cycles = 1000 / mib,
				     .mr_length = mib * MIB };

	return time_cycles(&workload, 1) / mib;
}

/* Creates @count more objects, and returns the kernel's bytes for each. */
static double add_objects(void (*add_object)(void), int count)
{
	/* kernel_bytes_per_object() creates 3/2 times as many objects as it is asked for. */
	return kernel_bytes_per_object(add_object, count * 2 / 3);
}

/* Prints each cost twice: as NAME/few, and as NAME/many with ten times the size or number. */
void measure_scaling(void)
{
	const size_t large_mr_mib = 250;
	const int few_mrs = 2000;
	const int few_qps = 400;

	mr_memory = alloc_populated(large_mr_mib * MIB);
	printf("size/few %f\n", time_per_mib(large_mr_mib / 10));
	printf("size/many %f\n", time_per_mib(large_mr_mib));

	printf("mr_bytes/few %f\n", add_objects(add_mr, few_mrs));
	printf("mr/few %f\n", time_cycles(find_workload("mr4k"), 1));
	/* The first objects still exist, so nine times as many more make ten times as many. */
	printf("mr_bytes/many %f\n", add_objects(add_mr, 9 * few_mrs));
	printf("mr/many %f\n", time_cycles(find_workload("mr4k"), 1));

	printf("qp_bytes/few %f\n", add_objects(add_qp, few_qps));
	printf("qp/few %f\n", time_cycles(find_workload("qp"), 1));
	printf("qp_bytes/many %f\n", add_objects(add_qp, 9 * few_qps));
	printf("qp/many %f\n", time_cycles(find_workload("qp"), 1));
}
