// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of creating objects while the kernel's allocations or the device's admin commands fail, and
 * up to each of the device's limits. A verb that fails must leave nothing behind in the device.
 *
 * Admin commands are the driver's requests to the device, such as to create or destroy an object.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/guest/faults.sh starts in a guest. The last argument of transfer_and_verify() is an
 * arbitrary seed for the data. live() counts the emulated device's objects of one kind. counter()
 * reads a statistic of the emulated device. `ferry ctl fault` makes the device misbehave. rounds(N,
 * M) is N, or M under `make stress`.
 */

#include "endpoint.h"

#include <fcntl.h>

/* The endpoint in whose context and PD the objects are created. */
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
	/* The number of the guest that the next AH on EFA points to. The start is arbitrary. */
	static int guest = 100;
	union ibv_gid dgid = ep->gid;

	/*
	 * On EFA, AHs with one destination share an object in the device, so each AH gets a new
	 * destination. On RoCE the destination must exist, since the kernel resolves its Ethernet
	 * address.
	 */
	if (device_kind == EFA) {
		dgid = efa_gid_of_guest(ep, guest);
		guest++;
	}
	return create_ah(ep->pd, dgid);
}

static void *make_mr(void)
{
	return ibv_reg_mr_iova(ep->pd, ep->buffer, ep->options.buffer_size, 0, READ_WRITE_ACCESS);
}

static void *make_cq(void)
{
	const int comp_vector = 1;

	return ibv_create_cq(ep->context, DEFAULT_DEPTH, NULL, ep->channel, comp_vector);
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
	return create_private_xrcd(ep->context);
}

static void *make_odp_mr(void)
{
	return ibv_reg_mr(ep->pd, ep->buffer, PAGE, READ_WRITE_ACCESS | IBV_ACCESS_ON_DEMAND);
}

static void *make_implicit_odp_mr(void)
{
	return ibv_reg_mr(ep->pd, NULL, SIZE_MAX, READ_WRITE_ACCESS | IBV_ACCESS_ON_DEMAND);
}

/*
 * ibv_attach_mcast(), ibv_resize_cq() and ibv_modify_srq() change an object and do not create one,
 * but they also allocate. They are wrapped to look like the make_*() functions. After a failure the
 * object must still work.
 */

static struct endpoint *multicast_endpoint;
static int num_cq_resizes;

static void *attach_mcast(void)
{
	errno = ibv_attach_mcast(multicast_endpoint->qp, &ANY_MULTICAST_GID, 0);
	return errno ? NULL : multicast_endpoint->qp;
}

static int detach_mcast(void *qp)
{
	return ibv_detach_mcast(qp, &ANY_MULTICAST_GID, 0);
}

/* Alternates between two arbitrary sizes, so that each call changes the CQ. */
static void *resize_cq(void)
{
	num_cq_resizes++;
	errno = ibv_resize_cq(responder->cq, num_cq_resizes % 2 ? 512 : 256);
	return errno ? NULL : responder;
}

static void *resize_srq(void)
{
	struct ibv_srq_attr attr = { .max_wr = 2 * DEFAULT_DEPTH };

	errno = ibv_modify_srq(responder->srq, &attr, IBV_SRQ_MAX_WR);
	return errno ? NULL : responder;
}

/* Serves as a struct verb's `undo` after a resize: checks that the endpoint still moves data. */
static int verify_resized(void *resized_endpoint)
{
	bool works = transfer_and_verify(requester, resized_endpoint, num_cq_resizes);

	return works ? 0 : EIO;
}

/*
 * Like verify_resized(), and then opens a new pair: an SRQ cannot shrink, so the next resize needs
 * a new SRQ.
 */
static int verify_resized_and_reopen(void *resized_endpoint)
{
	int error = verify_resized(resized_endpoint);

	close_pair();
	OPEN_PAIR(.srq = true);
	return error;
}

/* A verb that may fail for lack of resources, and how to undo it. */
struct verb {
	/* The kind of the device's object, as live() takes it. */
	const char *object;
	/* The admin command that the verb causes, or NULL if it needs none. */
	const char *admin_command;
	/* Returns the object, or NULL with errno set. */
	void *(*make)(void);
	/* Takes what `make` has returned, and returns 0 or an errno. */
	int (*undo)(void *object);
	int flags;
};

/* The flags of a struct verb. */
enum {
	ON_EFA = 1 << 0,
	ON_ROCE = 1 << 1,
	/* The test limits_are_reached_twice leaves the verb out. */
	NO_LIMIT_TEST = 1 << 2,
};

/* Lets a verb that destroys one type of object serve as `undo`. */
#define UNDO(destroy_verb) ((int (*)(void *))destroy_verb)

static const struct verb verbs[] = {
	/* A context's object in the device is its user access region (UAR), a page of doorbells. */
	{ "uar", "alloc-uar", make_context, UNDO(ibv_close_device), ON_EFA | ON_ROCE },
	{ "pd", "alloc-pd", make_pd, UNDO(ibv_dealloc_pd), ON_EFA | ON_ROCE },
	{ "mr", "reg-mr", make_mr, UNDO(ibv_dereg_mr), ON_EFA | ON_ROCE },
	{ "cq", "create-cq", make_cq, UNDO(ibv_destroy_cq), ON_EFA | ON_ROCE },
	{ "qp", "create-qp", make_qp, UNDO(ibv_destroy_qp), ON_EFA | ON_ROCE },
	{ "ah", "create-ah", make_ah, UNDO(ibv_destroy_ah), ON_EFA },
	{ "srq", "create-srq", make_srq, UNDO(ibv_destroy_srq), ON_ROCE },
	{ "mw", "alloc-mw", make_mw, UNDO(ibv_dealloc_mw), ON_ROCE },
	{ "xrcd", "alloc-xrcd", make_xrcd, UNDO(ibv_close_xrcd), ON_ROCE },
	/* The RoCE device has no object for an AH, so its PDs are counted instead. */
	{ "pd", NULL, make_ah, UNDO(ibv_destroy_ah), ON_ROCE | NO_LIMIT_TEST },
	{ "mr", "reg-mr", make_odp_mr, UNDO(ibv_dereg_mr), ON_ROCE | NO_LIMIT_TEST },
	{ "mr", "reg-mr", make_implicit_odp_mr, UNDO(ibv_dereg_mr), ON_ROCE | NO_LIMIT_TEST },
	{ "qp", "attach-group", attach_mcast, detach_mcast, ON_ROCE | NO_LIMIT_TEST },
	{ "cq", "resize-cq", resize_cq, verify_resized, ON_ROCE | NO_LIMIT_TEST },
	{ "srq", "modify-srq", resize_srq, verify_resized_and_reopen, ON_ROCE | NO_LIMIT_TEST },
};

/* Runs `check` on each verb that the device has. */
static void check_each_verb(void (*check)(const struct verb *verb))
{
	int device_flag = device_kind == EFA ? ON_EFA : ON_ROCE;

	for (size_t i = 0; i < COUNT(verbs); i++) {
		trying("verb %zu, %s", i, verbs[i].object);
		if (verbs[i].flags & device_flag)
			check(&verbs[i]);
	}
}

/* Opens the endpoints that the entries of verbs[] work on. */
static void open_endpoints(void)
{
	ep = OPEN_ENDPOINT(.comp_channel = true);
	if (device_kind == ROCE) {
		multicast_endpoint = OPEN_ENDPOINT(.ud = true);
		OPEN_PAIR(.srq = true);
	}
}

/*
 * Sets the kernel's fault-injection countdown of this thread's allocations to `nth`, and returns
 * whether the previous countdown had reached 0. The allocation at which a countdown reaches 0
 * fails. An `nth` of 0 turns the countdown off.
 */
static bool swap_fail_nth(int nth)
{
	static int fd;
	char text[16] = "";

	if (!fd)
		fd = open("/proc/thread-self/fail-nth", O_RDWR);
	/* While a countdown runs, the read's own allocation or copy may be the one that fails. */
	while (pread(fd, text, sizeof(text) - 1, 0) < 0)
		CHECK(errno == EFAULT || errno == ENOMEM);
	CHECK(dprintf(fd, "%d", nth) > 0);
	return text[0] == '0';
}

/* Makes the kernel fail the `nth` allocation that this thread causes from here on. */
static void fail_nth_allocation(int nth)
{
	swap_fail_nth(nth);
}

/* Cancels fail_nth_allocation(), and returns whether an allocation has been failed. */
static bool stop_failing_allocations(void)
{
	return swap_fail_nth(0);
}

/* Fails the verb's first allocation, then its second, and so on until it has no more. */
static void fail_each_allocation(const struct verb *verb)
{
	long long objects_before = live(verb->object);
	bool fault_was_injected = true;
	int num_failures = 0;

	for (int nth = 1; fault_was_injected; nth++) {
		void *object;

		fail_nth_allocation(nth);
		object = verb->make();
		fault_was_injected = stop_failing_allocations();
		if (object) {
			EQUAL(verb->undo(object), 0);
		} else {
			CHECK(fault_was_injected);
			num_failures++;
		}
	}
	printf("%s: %d failures\n", verb->object, num_failures);
	CHECK(num_failures > 0);
	EQUAL(live(verb->object), objects_before);
}

/* Whichever of a verb's allocations fails, no object is left in the device. */
TEST(failed_allocations_in_verbs)
{
	open_endpoints();
	check_each_verb(fail_each_allocation);
}

/*
 * failed_allocations_in_probe DRIVER_DIRECTORY PCI_ADDRESS
 *
 * Binds the driver, whose directory in sysfs is given, to an unbound device again and again. Each
 * time another allocation fails.
 */
TOOL(failed_allocations_in_probe)
{
	/*
	 * The driver's own allocations come first, and each of the first 70 is made to fail. The
	 * hundreds after them are ib_core's: an ordinary run fails every 61st, and `make stress`
	 * every one.
	 */
	const int driver_allocations = 70;
	const int core_stride = rounds(61, 1);
	const char *pci_address = argument(1);
	int driver_directory = open(argument(0), O_DIRECTORY);
	int bind_fd = openat(driver_directory, "bind", O_WRONLY);
	int unbind_fd = openat(driver_directory, "unbind", O_WRONLY);
	bool fault_was_injected = true;
	int num_failures = 0;
	int nth = 1;

	while (fault_was_injected) {
		bool is_bound;

		fail_nth_allocation(nth);
		is_bound = write(bind_fd, pci_address, strlen(pci_address)) > 0;
		fault_was_injected = stop_failing_allocations();
		if (is_bound) {
			CHECK(write(unbind_fd, pci_address, strlen(pci_address)) > 0);
		} else {
			CHECK(fault_was_injected);
			num_failures++;
		}
		nth += nth < driver_allocations ? 1 : core_stride;
	}
	printf("%d failures\n", num_failures);
	/* A loose lower bound, which shows that the injected failures did reach the probe. */
	CHECK(num_failures > 20);
}

/* Has the device refuse the verb's admin command once, and checks that nothing leaks. */
static void fail_admin_command_once(const struct verb *verb)
{
	long long objects_before = live(verb->object);
	void *object;

	if (!verb->admin_command)
		return;
	shell("ferry ctl fault admin-fail,op=%s", verb->admin_command);
	EQUAL(ERRNO(verb->make()), EINVAL);

	object = MADE(verb->make());
	EQUAL(verb->undo(object), 0);
	EQUAL(live(verb->object), objects_before);
}

/*
 * A verb whose admin command the device refuses fails with EINVAL, and works when it is repeated.
 */
TEST(failed_commands_in_verbs)
{
	open_endpoints();
	check_each_verb(fail_admin_command_once);
}

/* Creates objects until the device has no more, destroys them, and returns how many there were. */
static size_t exhaust_and_destroy(const struct verb *verb, long long objects_before)
{
	/*
	 * Each limit must be below this size. tools/tests/src/faults.rs lowers the device's limits
	 * accordingly.
	 */
	static void *objects[4096];
	size_t count = 0;

	for (;;) {
		objects[count] = verb->make();
		if (!objects[count])
			break;
		count++;
		CHECK(count < COUNT(objects));
	}
	/* libibverbs does not pass on why a context was refused. */
	if (verb->make != make_context)
		EQUAL(errno, ENOMEM);
	EQUAL(live(verb->object), objects_before + count);

	for (size_t i = 0; i < count; i++)
		EQUAL(verb->undo(objects[i]), 0);
	return count;
}

static void reach_limit_twice(const struct verb *verb)
{
	long long objects_before = live(verb->object);
	size_t first_count;
	size_t second_count;

	if (verb->flags & NO_LIMIT_TEST)
		return;
	first_count = exhaust_and_destroy(verb, objects_before);
	second_count = exhaust_and_destroy(verb, objects_before);
	CHECK(first_count > 0);
	EQUAL(second_count, first_count);
}

/* At a limit a verb fails with ENOMEM. Nothing leaks, so the same number can be created again. */
TEST(limits_are_reached_twice)
{
	open_endpoints();
	/* Small MRs reach the limit on MRs before any limit on pages. */
	ep->options.buffer_size = PAGE;
	check_each_verb(reach_limit_twice);
}

enum {
	/* There are twice as many threads as the driver can have admin commands in flight. */
	NUM_THREADS = 64
};

static int pds_per_thread;
static _Atomic int failed_pd_allocs;

static void alloc_and_dealloc_pds(__attribute__((unused)) int thread)
{
	for (int i = 0; i < pds_per_thread; i++) {
		struct ibv_pd *pd = make_pd();

		if (pd) {
			EQUAL(ibv_dealloc_pd(pd), 0);
		} else {
			EQUAL(errno, EINVAL);
			failed_pd_allocs++;
		}
	}
}

/* Has each of NUM_THREADS threads allocate `count` PDs, and returns how many allocations failed. */
static int alloc_pds_in_threads(int count)
{
	pds_per_thread = count;
	failed_pd_allocs = 0;
	in_threads(NUM_THREADS, alloc_and_dealloc_pds);
	return failed_pd_allocs;
}

/* A command that fails gives its slot in the admin queue back, so later commands still run. */
TEST(failed_commands_leak_no_slot)
{
	int count = rounds(4, 100);

	ep = OPEN_ENDPOINT();
	shell("ferry ctl fault admin-fail,op=alloc-pd,count=%d", NUM_THREADS * count);
	EQUAL(alloc_pds_in_threads(count), NUM_THREADS * count);
	EQUAL(alloc_pds_in_threads(count), 0);
	expect_working_device();
}

/* The driver does not wait for one admin command to end before it submits the next. */
TEST(commands_are_in_flight_together)
{
	double start;
	double elapsed;

	ep = OPEN_ENDPOINT();
	shell("ferry ctl fault admin-delay,op=alloc-pd,ms=500,count=%d", NUM_THREADS);
	start = seconds();
	EQUAL(alloc_pds_in_threads(1), 0);
	elapsed = seconds() - start;

	/*
	 * Half of the 64 commands fit in the admin queue at once, so they need two batches of 500
	 * ms. One after the other, they would take 32 s. The bound of 12 s leaves room for a slow
	 * host.
	 */
	CHECK(elapsed > 0.9);
	CHECK(elapsed < 12);
}

/*
 * faulty_completion FAULT late|harmless
 *
 * Injects a fault into the device's answer to one admin command. With "late" the verb must time
 * out, and with "harmless" it must succeed. Either way the device must go on working, without a
 * reset.
 */
TOOL(faulty_completion)
{
	const char *fault = argument(0);
	bool is_harmless = strcmp(argument(1), "harmless") == 0;
	long long faults_before = counter("injected_faults");
	struct ibv_pd *pd;
	int error;

	ep = OPEN_ENDPOINT();
	shell("ferry ctl fault %s,op=alloc-pd", fault);
	pd = make_pd();
	error = ERRNO(pd);
	EQUAL(counter("injected_faults"), faults_before + 1);
	if (is_harmless) {
		EQUAL(error, 0);
		EQUAL(ibv_dealloc_pd(pd), 0);
	} else {
		EQUAL(error, ETIME);
	}
	expect_working_device();
	EXPECT_NO_EVENT(ep);
}
