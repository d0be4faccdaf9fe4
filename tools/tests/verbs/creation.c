// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Making objects while commands and allocations fail, and up to each limit. */

#include "endpoint.h"

#include <fcntl.h>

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

	/* On EFA, AHs to one address share an object. On RoCE, the address must answer. */
	return create_ah(ep->pd, device_kind == EFA ? gid_of(ep, next++) : ep->gid);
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

static void *make_srq(void)
{
	return create_srq(ep);
}

static void *make_mw(void)
{
	return ibv_alloc_mw(ep->pd, IBV_MW_TYPE_2);
}

static void *make_xrcd(void)
{
	return open_xrcd(ep->context, -1, O_CREAT);
}

static void *make_paged_mr(void)
{
	return ibv_reg_mr(ep->pd, ep->buffer, PAGE, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
}

static void *make_implicit_mr(void)
{
	return ibv_reg_mr(ep->pd, NULL, SIZE_MAX, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
}

/* What follows changes an object. A failure must leave it working. */

static const union ibv_gid group = { .raw = { 0xff, 0x0e } };
static struct endpoint *member;
static int resizes;

static void *attach(void)
{
	return (errno = ibv_attach_mcast(member->qp, &group, 0)) ? NULL : member->qp;
}

static int detach(void *qp)
{
	return ibv_detach_mcast(qp, &group, 0);
}

static void *resize_cq(void)
{
	return (errno = ibv_resize_cq(far->cq, 256 << ++resizes % 2)) ? NULL : far;
}

static void *resize_srq(void)
{
	struct ibv_srq_attr attr = { .max_wr = 128 };

	return (errno = ibv_modify_srq(far->srq, &attr, IBV_SRQ_MAX_WR)) ? NULL : far;
}

static int use(void *resized)
{
	return !exchange(near, resized, resizes);
}

/* An SRQ cannot shrink, so the next try needs a new one. */
static int use_and_replace(void *resized)
{
	int error = use(resized);

	close_pair();
	OPEN_PAIR(.srq = true);
	return error;
}

#define DESTROY(verb) ((int (*)(void *))verb)

static const struct kind {
	/* The device's object, and its command. */
	const char *name, *command;
	void *(*make)(void);
	int (*destroy)(void *);
	bool on_efa, on_roce, unlimited;
} kinds[] = {
	{ "uar", "alloc-uar", make_context, DESTROY(ibv_close_device), true, true, false },
	{ "pd", "alloc-pd", make_pd, DESTROY(ibv_dealloc_pd), true, true, false },
	{ "mr", "reg-mr", make_mr, DESTROY(ibv_dereg_mr), true, true, false },
	{ "cq", "create-cq", make_cq, DESTROY(ibv_destroy_cq), true, true, false },
	{ "qp", "create-qp", make_qp, DESTROY(ibv_destroy_qp), true, true, false },
	{ "ah", "create-ah", make_ah, DESTROY(ibv_destroy_ah), .on_efa = true },
	{ "srq", "create-srq", make_srq, DESTROY(ibv_destroy_srq), .on_roce = true },
	{ "mw", "alloc-mw", make_mw, DESTROY(ibv_dealloc_mw), .on_roce = true },
	{ "xrcd", "alloc-xrcd", make_xrcd, DESTROY(ibv_close_xrcd), .on_roce = true },
	{ "pd", NULL, make_ah, DESTROY(ibv_destroy_ah), false, true, true },
	{ "mr", "reg-mr", make_paged_mr, DESTROY(ibv_dereg_mr), false, true, true },
	{ "mr", "reg-mr", make_implicit_mr, DESTROY(ibv_dereg_mr), false, true, true },
	{ "qp", "attach-group", attach, detach, false, true, true },
	{ "cq", "resize-cq", resize_cq, use, false, true, true },
	{ "srq", "modify-srq", resize_srq, use_and_replace, false, true, true },
};

/* The first, or the next after `kind`, that this device has. */
static const struct kind *next_kind(const struct kind *kind)
{
	for (kind = kind ? kind + 1 : kinds; kind < kinds + COUNT(kinds); kind++) {
		trying("kind %td, %s", kind - kinds, kind->name);
		if (device_kind == EFA ? kind->on_efa : kind->on_roce)
			return kind;
	}
	return NULL;
}

static void open_maker(void)
{
	ep = OPEN(.channel = true);
	if (device_kind == ROCE) {
		member = OPEN(.ud = true);
		OPEN_PAIR(.srq = true);
	}
}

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
	open_maker();
	for (const struct kind *kind = NULL; (kind = next_kind(kind));) {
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

	for (int nth = 1, struck = true; struck; nth += nth < OWN ? 1 : rounds(61, 1)) {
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
	open_maker();
	for (const struct kind *kind = NULL; (kind = next_kind(kind));) {
		long long before = live(kind->name);

		if (!kind->command)
			continue;
		shell("ferry ctl fault admin-fail,op=%s", kind->command);
		EQUAL(ERRNO(kind->make()), EINVAL);
		EQUAL(kind->destroy(MADE(kind->make())), 0);
		EQUAL(live(kind->name), before);
	}
}

TEST(limits_are_reached_twice)
{
	static void *objects[4096];

	open_maker();
	ep->wishes.size = PAGE;
	for (const struct kind *kind = NULL; (kind = next_kind(kind));) {
		long long before = live(kind->name);
		size_t counts[2] = {};

		if (kind->unlimited)
			continue;
		for (int pass = 0; pass < 2; pass++) {
			size_t *count = &counts[pass];

			while ((objects[*count] = kind->make()))
				CHECK(++*count < COUNT(objects));
			/* libibverbs does not pass on why a context was refused. */
			CHECK(errno == ENOMEM || kind->make == make_context);
			EQUAL(live(kind->name), before + *count);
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
static _Atomic int failed_calls;

static void make_pds(__attribute__((unused)) int thread)
{
	for (int i = 0; i < calls_per_thread; i++) {
		struct ibv_pd *pd = make_pd();

		failed_calls += !pd;
		EQUAL(pd ? ibv_dealloc_pd(pd) : errno - EINVAL, 0);
	}
}

static int failures_from_threads(int calls)
{
	calls_per_thread = calls;
	failed_calls = 0;
	in_threads(THREADS, make_pds);
	return failed_calls;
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

/* Takes a fault for an admin command, and "late" or "harmless". */
TOOL(faulty_completion)
{
	long long struck = counter("injected_faults");
	struct ibv_pd *pd;
	int error;

	ep = OPEN();
	shell("ferry ctl fault %s,op=alloc-pd", argument(0));
	pd = make_pd();
	error = ERRNO(pd);
	EQUAL(counter("injected_faults"), struck + 1);
	if (!strcmp(argument(1), "harmless")) {
		EQUAL(error ?: ibv_dealloc_pd(pd), 0);
	} else {
		EQUAL(error, ETIME);
	}
	expect_working_device();
	EXPECT_EVENT(ep, NULL, NO_EVENT);
}
