// SPDX-License-Identifier: GPL-2.0
/* Making objects while commands and allocations fail, and up to each limit. */

#include "endpoint.h"

#include <fcntl.h>
#include <pthread.h>

static struct endpoint *ep;

static void *make_context(void)
{
	return ibv_open_device(ep->context->device);
}

static void *make_pd(void)
{
	return ibv_alloc_pd(ep->context);
}

static void *make_ah(void)
{
	static int next = 100;

	return create_ah(ep->pd, gid_of(ep, next++));
}

static void *make_mr(void)
{
	return ibv_reg_mr_iova(ep->pd, ep->buffer, ep->wishes.size, 0, ALL_ACCESS);
}

static void *make_cq(void)
{
	return ibv_create_cq(ep->context, 64, NULL, ep->channel, 1);
}

static void *make_qp(void)
{
	return create_qp(ep);
}

static const struct kind {
	const char *name, *command;
	void *(*make)(void);
	int (*destroy)(void *);
} kinds[] = {
	{ "uar", "alloc-uar", make_context, (int (*)(void *))ibv_close_device },
	{ "pd", "alloc-pd", make_pd, (int (*)(void *))ibv_dealloc_pd },
	{ "ah", "create-ah", make_ah, (int (*)(void *))ibv_destroy_ah },
	{ "mr", "reg-mr", make_mr, (int (*)(void *))ibv_dereg_mr },
	{ "cq", "create-cq", make_cq, (int (*)(void *))ibv_destroy_cq },
	{ "qp", "create-qp", make_qp, (int (*)(void *))ibv_destroy_qp },
};

/* Has this thread's `nth` allocation from now on fail; 0 turns that off. Says if one had failed. */
static bool fail_allocation(int nth)
{
	static int fd;
	char text[16] = "";

	fd = fd ?: open("/proc/thread-self/fail-nth", O_RDWR);
	/* With a count running, one of these two calls may itself be the one to fail. */
	while (pread(fd, text, sizeof(text) - 1, 0) < 0)
		CHECK(errno == EFAULT || errno == ENOMEM);
	CHECK(dprintf(fd, "%d", nth) > 0);
	return text[0] == '0';
}

TEST(failed_allocations_in_verbs)
{
	ep = OPEN(.channel = true);
	for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
		long long before = live(kind->name);
		int failures = 0;

		for (int nth = 1, struck = true; struck; nth++) {
			void *object;

			fail_allocation(nth);
			object = kind->make();
			struck = fail_allocation(0);
			CHECK(object || struck);
			failures += !object;
			EQUAL(object ? kind->destroy(object) : 0, 0);
		}
		printf("%s: %d failures\n", kind->name, failures);
		CHECK(failures > 0);
		EQUAL(live(kind->name), before);
	}
}

/* Takes the driver's directory in sysfs and the device's address. The device must be unbound. */
TOOL(failed_allocations_in_probe)
{
	/* The driver's own allocations come first. The hundreds after them are the core's. */
	enum {
		OWN = 70
	};
	const char *address = argument(1);
	int directory = open(argument(0), O_DIRECTORY), failures = 0;
	int bind = openat(directory, "bind", O_WRONLY),
	    unbind = openat(directory, "unbind", O_WRONLY);

	for (int nth = 1, struck = true; struck; nth += nth < OWN ? 1 : rounds(23, 1)) {
		bool bound;

		fail_allocation(nth);
		bound = write(bind, address, strlen(address)) > 0;
		struck = fail_allocation(0);
		CHECK(bound || struck);
		CHECK(!bound || write(unbind, address, strlen(address)) > 0);
		failures += !bound;
	}
	printf("%d failures\n", failures);
	CHECK(failures > 20);
}

TEST(failed_commands_in_verbs)
{
	ep = OPEN(.channel = true);
	for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
		long long before = live(kind->name);

		shell("ferry ctl fault admin-fail,op=%s", kind->command);
		EQUAL(ERRNO(kind->make()), EINVAL);
		EQUAL(kind->destroy(MADE(kind->make())), 0);
		EQUAL(live(kind->name), before);
	}
}

TEST(limits_are_reached_twice)
{
	static void *objects[4096];

	ep = OPEN(.channel = true, .size = PAGE);
	for (const struct kind *kind = kinds; kind < kinds + COUNT(kinds); kind++) {
		size_t counts[2] = {};

		for (int pass = 0; pass < 2; pass++) {
			size_t *count = &counts[pass];

			while ((objects[*count] = kind->make()))
				CHECK(++*count < COUNT(objects));
			/* libibverbs does not pass on why a context was refused. */
			CHECK(errno == ENOMEM || kind->make == make_context);
			EQUAL(live(kind->name), *count + 1);
			for (size_t i = 0; i < *count; i++)
				EQUAL(kind->destroy(objects[i]), 0);
		}
		CHECK(counts[0] > 0 && counts[0] == counts[1]);
	}
}

enum {
	THREADS = 64
};
static int calls_per_thread;

static void *make_pds(void *failures)
{
	for (int i = 0; i < calls_per_thread; i++) {
		struct ibv_pd *pd = make_pd();

		*(int *)failures += !pd;
		EQUAL(pd ? ibv_dealloc_pd(pd) : errno - EINVAL, 0);
	}
	return NULL;
}

static int failures_from_threads(int calls)
{
	pthread_t threads[THREADS];
	int failures[THREADS] = {}, sum = 0;

	calls_per_thread = calls;
	for (int i = 0; i < THREADS; i++)
		EQUAL(pthread_create(&threads[i], NULL, make_pds, &failures[i]), 0);
	for (int i = 0; i < THREADS; i++) {
		pthread_join(threads[i], NULL);
		sum += failures[i];
	}
	return sum;
}

TEST(failed_commands_leak_no_slot)
{
	int calls = rounds(4, 100);

	ep = OPEN();
	shell("ferry ctl fault admin-fail,op=alloc-pd,count=%d", THREADS * calls);
	EQUAL(failures_from_threads(calls), THREADS * calls);
	EQUAL(failures_from_threads(calls), 0);
	expect_working_device();
}

TEST(commands_are_in_flight_together)
{
	double start;

	ep = OPEN();
	shell("ferry ctl fault admin-delay,op=alloc-pd,ms=500,count=%d", THREADS);
	start = seconds();
	EQUAL(failures_from_threads(1), 0);
	/* One after the other they would take 32 s. */
	CHECK(seconds() - start > 0.9 && seconds() - start < 12);
}

/* Takes a fault for an admin command, and "fatal" or "harmless". */
TOOL(faulty_completion)
{
	struct ibv_pd *pd;
	int error;

	ep = OPEN();
	shell("ferry ctl fault %s,op=alloc-pd", argument(0));
	pd = make_pd();
	error = ERRNO(pd);
	if (!strcmp(argument(1), "harmless")) {
		EQUAL(error ?: ibv_dealloc_pd(pd), 0);
		expect_working_device();
	} else {
		EQUAL(error, ETIME);
		expect_fatal_event(ep->context);
		EQUAL(ERRNO(make_pd()), ENODEV);
		close_endpoint(ep);
	}
}
