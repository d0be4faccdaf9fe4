// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that check one rule: once a verb that revokes the device's access to some memory has
 * returned 0, the device cannot reach that memory, whatever has become of the verb's admin command.
 *
 * The tools need `ferry run --set admin-timeout-ms=1500`, an admin timeout of 1.5 s.
 *
 * Admin commands are the driver's requests to the device, such as to create or destroy an object.
 * They go through the admin queue, and the admin timeout is how long the driver waits for an
 * answer.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A TOOL() is a
 * part of a test, which tools/tests/guest/faults.sh starts in a guest. live() counts the emulated
 * device's objects of one kind. counter() reads a statistic of the emulated device. inject() and
 * `ferry ctl fault` make the device misbehave.
 */

#include "endpoint.h"

#include <sys/mman.h>

/* A page of `owner` that `writer` can write to by RDMA, and the objects that a verb may revoke. */
struct fixture {
	struct endpoint *owner;
	struct endpoint *writer;
	/*
	 * The page's registered address, and a second mapping that stays if the first is unmapped.
	 */
	uint8_t *page;
	uint8_t *page_alias;
	struct ibv_mr *mr;
	/* The MR's rkey, or the MW's if there is one. */
	uint32_t rkey;
	/* A revocation's `prepare` creates one of these if it needs one. */
	struct ibv_mw *mw;
	struct ibv_pd *other_pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
};

/* One way to revoke the device's access to memory. */
struct revocation {
	/* The name by which scripts choose the revocation. */
	const char *name;
	/* The admin command that does the work. */
	const char *admin_command;
	/* Calls the verb, and returns its result. */
	int (*revoke)(struct fixture *fixture);
	/* Creates a further object that `revoke` needs. It may be NULL. */
	void (*prepare)(struct fixture *fixture);
	/*
	 * Set if the memory is a queue's, which no peer can probe by an RDMA write. The verb must
	 * then change the device's count of this kind of object, as live() returns it.
	 */
	const char *counted_kind;
	/*
	 * The verb stops the owner's QP or destroys its AH, so another endpoint must be the writer.
	 */
	bool needs_separate_writer;
	bool on_demand;
	bool xrc;
};

static int dereg_mr(struct fixture *fixture)
{
	return ibv_dereg_mr(fixture->mr);
}

static int rereg_to_other_range(struct fixture *fixture)
{
	return ibv_rereg_mr(fixture->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL,
			    fixture->owner->buffer, PAGE, 0);
}

static int rereg_without_remote_access(struct fixture *fixture)
{
	return ibv_rereg_mr(fixture->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			    IBV_ACCESS_LOCAL_WRITE);
}

static void prepare_other_pd(struct fixture *fixture)
{
	fixture->other_pd = MADE(ibv_alloc_pd(fixture->owner->context));
}

static int rereg_to_other_pd(struct fixture *fixture)
{
	return ibv_rereg_mr(fixture->mr, IBV_REREG_MR_CHANGE_PD, fixture->other_pd, NULL, 0, 0);
}

static int unmap_page(struct fixture *fixture)
{
	return munmap(fixture->page, PAGE);
}

static void prepare_mw(struct fixture *fixture)
{
	struct ibv_mw_bind_info bind_info = {
		.mr = fixture->mr,
		.addr = (uintptr_t)fixture->page,
		.length = PAGE,
		.mw_access_flags = IBV_ACCESS_REMOTE_WRITE,
	};

	fixture->mw = MADE(ibv_alloc_mw(fixture->owner->pd, IBV_MW_TYPE_2));
	fixture->rkey = ibv_inc_rkey(fixture->mw->rkey);
	EXPECT_WR_SUCCESS(fixture->owner, IBV_WR_BIND_MW, .mw = fixture->mw, .rkey = fixture->rkey,
			  .bind_info = bind_info);
}

static int dealloc_mw(struct fixture *fixture)
{
	return ibv_dealloc_mw(fixture->mw);
}

static int destroy_qp(struct fixture *fixture)
{
	return ibv_destroy_qp(fixture->owner->qp);
}

static int destroy_xrc_recv_qp(struct fixture *fixture)
{
	return ibv_destroy_qp(fixture->owner->xrc_recv_qp);
}

static int move_qp_to_reset(struct fixture *fixture)
{
	return set_qp_state(fixture->owner->qp, IBV_QPS_RESET);
}

static int move_qp_to_error(struct fixture *fixture)
{
	return set_qp_state(fixture->owner->qp, IBV_QPS_ERR);
}

/* EFA serves an RDMA write only if the responder has an AH for the requester. */
static int destroy_ah(struct fixture *fixture)
{
	return ibv_destroy_ah(fixture->owner->ah);
}

/* The sizes of the CQ and of the SRQ are arbitrary, but a resize must need more pages. */
static void prepare_cq(struct fixture *fixture)
{
	fixture->cq = MADE(ibv_create_cq(fixture->owner->context, 16, NULL, NULL, 0));
}

static int destroy_cq(struct fixture *fixture)
{
	return ibv_destroy_cq(fixture->cq);
}

static int resize_cq(struct fixture *fixture)
{
	return ibv_resize_cq(fixture->cq, 1024);
}

static void prepare_srq(struct fixture *fixture)
{
	fixture->srq = MADE(create_srq(fixture->owner));
}

static int destroy_srq(struct fixture *fixture)
{
	return ibv_destroy_srq(fixture->srq);
}

static int resize_srq(struct fixture *fixture)
{
	struct ibv_srq_attr attr = { .max_wr = 1024 };

	return ibv_modify_srq(fixture->srq, &attr, IBV_SRQ_MAX_WR);
}

static int close_device(struct fixture *fixture)
{
	return ibv_close_device(fixture->owner->context);
}

static const struct revocation revocations[] = {
	{ "dereg", "dereg-mr", .revoke = dereg_mr },
	{ "dereg-on-demand", "dereg-mr", .revoke = dereg_mr, .on_demand = true },
	{ "rereg-range", "dereg-mr", .revoke = rereg_to_other_range },
	{ "rereg-on-demand", "dereg-mr", .revoke = rereg_to_other_range, .on_demand = true },
	{ "rereg-access", "modify-mr", .revoke = rereg_without_remote_access },
	{ "rereg-pd", "modify-mr", .revoke = rereg_to_other_pd, .prepare = prepare_other_pd },
	{ "unmap", "unmap-pages", .revoke = unmap_page, .on_demand = true },
	{ "dealloc-mw", "dealloc-mw", .revoke = dealloc_mw, .prepare = prepare_mw },
	{ "destroy-qp", "destroy-qp", .revoke = destroy_qp, .needs_separate_writer = true },
	{ "destroy-target", "destroy-qp", .revoke = destroy_xrc_recv_qp,
	  .needs_separate_writer = true, .xrc = true },
	{ "reset-qp", "modify-qp", .revoke = move_qp_to_reset, .needs_separate_writer = true },
	{ "fail-qp", "modify-qp", .revoke = move_qp_to_error, .needs_separate_writer = true },
	{ "destroy-ah", "destroy-ah", .revoke = destroy_ah, .needs_separate_writer = true },
	{ "destroy-cq", "destroy-cq", .revoke = destroy_cq, .prepare = prepare_cq,
	  .counted_kind = "cq" },
	{ "resize-cq", "resize-cq", .revoke = resize_cq, .prepare = prepare_cq,
	  .counted_kind = "queue_pages" },
	{ "destroy-srq", "destroy-srq", .revoke = destroy_srq, .prepare = prepare_srq,
	  .counted_kind = "srq" },
	{ "resize-srq", "modify-srq", .revoke = resize_srq, .prepare = prepare_srq,
	  .counted_kind = "queue_pages" },
	{ "close", "destroy-qp", .revoke = close_device, .needs_separate_writer = true },
};

static const struct revocation *find_revocation(const char *name)
{
	for (size_t i = 0; i < COUNT(revocations); i++)
		if (strcmp(revocations[i].name, name) == 0)
			return &revocations[i];
	fail(__FILE__, __LINE__, "there is no revocation %s", name);
}

/* Looks up a list of names with commas between them, and returns how many there are. */
static size_t parse_revocations(const char *list, const struct revocation **chosen)
{
	char *names = MADE(strdup(list));
	size_t count = 0;

	while (names) {
		const char *name = strsep(&names, ",");

		CHECK(count < COUNT(revocations));
		chosen[count] = find_revocation(name);
		count++;
	}
	return count;
}

/*
 * Returns whether an RDMA write changes the page. A write to a stopped QP may never complete, so
 * the wait ends after `timeout_seconds`.
 */
static bool write_reaches_page(struct fixture *fixture, double timeout_seconds)
{
	const uint32_t length = 8;
	struct ibv_wc wc;

	memset(fixture->page_alias, 0, length);
	/* Any byte but 0 will do. */
	memset(fixture->writer->buffer, 7, length);
	POST_WR(fixture->writer, IBV_WR_RDMA_WRITE, .length = length,
		.remote_addr = (uintptr_t)fixture->page, .rkey = fixture->rkey);
	poll_cq_within(fixture->writer, &wc, timeout_seconds);
	return !all_are(fixture->page_alias, length, 0);
}

static void map_page_twice(struct fixture *fixture)
{
	int fd = memfd_create("page", 0);

	EQUAL(ftruncate(fd, PAGE), 0);
	fixture->page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CHECK(fixture->page != MAP_FAILED);
	fixture->page_alias = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
	CHECK(fixture->page_alias != MAP_FAILED);
}

/* Creates what a revocation needs, and checks that the page can be written so far. */
static void set_up_fixture(const struct revocation *revocation, struct fixture *fixture)
{
	int access = READ_WRITE_ACCESS;

	if (device_kind == ROCE)
		access |= IBV_ACCESS_MW_BIND;
	if (revocation->on_demand)
		access |= IBV_ACCESS_ON_DEMAND;

	map_page_twice(fixture);
	fixture->owner = OPEN_ENDPOINT(.xrc = revocation->xrc);
	fixture->writer = fixture->owner;
	if (revocation->needs_separate_writer) {
		fixture->writer = OPEN_ENDPOINT(.xrc = revocation->xrc);
		connect_endpoints(fixture->writer, fixture->owner);
	}
	fixture->mr = MADE(ibv_reg_mr(fixture->owner->pd, fixture->page, PAGE, access));
	fixture->rkey = fixture->mr->rkey;
	if (revocation->prepare)
		revocation->prepare(fixture);
	CHECK(write_reaches_page(fixture, TIMEOUT_SECONDS));
}

/*
 * Calls the verb, and calls it again if it fails, as a program would. If either call succeeds,
 * checks that the access is gone. Returns the last call's result.
 */
static int revoke_and_check(const struct revocation *revocation, struct fixture *fixture)
{
	long long count_before = 0;
	int error;

	if (revocation->counted_kind)
		count_before = live(revocation->counted_kind);
	error = revocation->revoke(fixture);
	if (error)
		error = revocation->revoke(fixture);
	if (error)
		return error;

	if (revocation->counted_kind)
		CHECK(live(revocation->counted_kind) != count_before);
	else
		CHECK(!write_reaches_page(fixture, 0.5));
	return 0;
}

/*
 * revoke_under_fault FAULT works|may-fail NAME[,NAME...]
 *
 * Runs each named revocation with the fault injected into its admin command. With "works", the
 * verb's first or second call must succeed.
 */
TOOL(revoke_under_fault)
{
	const char *fault = argument(0);
	bool must_succeed = strcmp(argument(1), "works") == 0;
	const struct revocation *chosen[COUNT(revocations)];
	size_t count = parse_revocations(argument(2), chosen);

	for (size_t i = 0; i < count; i++) {
		long long faults_before = counter("injected_faults");
		struct fixture fixture = {};
		int error;

		trying("%s under %s", chosen[i]->name, fault);
		set_up_fixture(chosen[i], &fixture);
		shell("ferry ctl fault %s,op=%s", fault, chosen[i]->admin_command);
		error = revoke_and_check(chosen[i], &fixture);
		if (must_succeed)
			EQUAL(error, 0);
		if (counter("injected_faults") == faults_before)
			fail(__FILE__, __LINE__, "the fault was not injected");
	}
}

/*
 * revoke_without_admin_queue NAME[,NAME...]
 *
 * Makes the admin queue unusable, and then runs each named revocation. Its verb may fail, but if it
 * succeeds, the access must be gone.
 */
TOOL(revoke_without_admin_queue)
{
	/* This endpoint's QP stays active, so that the driver puts off resetting the device. */
	struct endpoint *bystander = OPEN_ENDPOINT();
	const struct revocation *chosen[COUNT(revocations)];
	size_t count = parse_revocations(argument(0), chosen);
	struct fixture fixtures[COUNT(revocations)] = {};

	for (size_t i = 0; i < count; i++) {
		trying("%s", chosen[i]->name);
		set_up_fixture(chosen[i], &fixtures[i]);
	}

	/*
	 * A completion with a bad checksum makes its verb time out, and the driver give up on the
	 * queue.
	 */
	inject("admin-corrupt,op=alloc-pd");
	EQUAL(ERRNO(ibv_alloc_pd(bystander->context)), ETIME);
	EQUAL(ERRNO(ibv_alloc_pd(bystander->context)), ENODEV);

	for (size_t i = 0; i < count; i++) {
		trying("%s without the admin queue", chosen[i]->name);
		/*
		 * The page must still be writable. If an earlier revocation had reset the device,
		 * this revocation would pass without proving anything.
		 */
		CHECK(write_reaches_page(&fixtures[i], TIMEOUT_SECONDS));
		revoke_and_check(chosen[i], &fixtures[i]);
	}
}
