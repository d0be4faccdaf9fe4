// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Once a verb that takes access away has returned 0, the device cannot reach that memory, whatever
 * has become of its admin command. The device's admin timeout must be 1.5 s.
 */

#include "endpoint.h"

#include <sys/mman.h>

/* A page that `peer` can write to, and the objects of its `owner` that a verb may take away. */
struct victim {
	struct endpoint *owner, *peer;
	/* The page where it is registered, and a second mapping of it that stays. */
	uint8_t *page, *view;
	struct ibv_mr *mr;
	uint32_t rkey;
	struct ibv_mw *window;
	struct ibv_pd *other_pd;
	struct ibv_cq *cq;
	struct ibv_srq *srq;
};

struct path {
	const char *name;
	/* The admin command that takes the access away. */
	const char *command;
	/* Returns the verb's result. */
	int (*revoke)(struct victim *victim);
	void (*prepare)(struct victim *victim);
	/* For a queue, which no peer can write to: the device's count that must change. */
	const char *census;
	/* The owner cannot be its own peer, since the verb takes what it sends with. */
	bool needs_peer;
	bool on_demand, xrc;
};

static int deregister(struct victim *victim)
{
	return ibv_dereg_mr(victim->mr);
}

static int move_region(struct victim *victim)
{
	return ibv_rereg_mr(victim->mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL,
			    victim->owner->buffer, PAGE, 0);
}

static int forbid_writes(struct victim *victim)
{
	return ibv_rereg_mr(victim->mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0,
			    IBV_ACCESS_LOCAL_WRITE);
}

static void make_other_pd(struct victim *victim)
{
	victim->other_pd = MADE(ibv_alloc_pd(victim->owner->context));
}

static int change_pd(struct victim *victim)
{
	return ibv_rereg_mr(victim->mr, IBV_REREG_MR_CHANGE_PD, victim->other_pd, NULL, 0, 0);
}

static int unmap(struct victim *victim)
{
	return munmap(victim->page, PAGE);
}

static void bind_window(struct victim *victim)
{
	struct ibv_mw_bind_info binding = { victim->mr, (uintptr_t)victim->page, PAGE,
					    IBV_ACCESS_REMOTE_WRITE };

	victim->window = MADE(ibv_alloc_mw(victim->owner->pd, IBV_MW_TYPE_2));
	victim->rkey = ibv_inc_rkey(victim->window->rkey);
	SUCCEEDS(victim->owner, IBV_WR_BIND_MW, .window = victim->window, .rkey = victim->rkey,
		 .binding = binding);
}

static int free_window(struct victim *victim)
{
	return ibv_dealloc_mw(victim->window);
}

static int destroy_qp(struct victim *victim)
{
	return ibv_destroy_qp(victim->owner->target ?: victim->owner->qp);
}

static int reset_qp(struct victim *victim)
{
	return set_state(victim->owner->qp, IBV_QPS_RESET);
}

static int fail_qp(struct victim *victim)
{
	return set_state(victim->owner->qp, IBV_QPS_ERR);
}

/* EFA serves a write only if the target has an AH that points back. */
static int destroy_ah(struct victim *victim)
{
	return ibv_destroy_ah(victim->owner->ah);
}

static void make_cq(struct victim *victim)
{
	victim->cq = MADE(ibv_create_cq(victim->owner->context, 16, NULL, NULL, 0));
}

static int destroy_cq(struct victim *victim)
{
	return ibv_destroy_cq(victim->cq);
}

static int resize_cq(struct victim *victim)
{
	return ibv_resize_cq(victim->cq, 1024);
}

static void make_srq(struct victim *victim)
{
	victim->srq = MADE(create_srq(victim->owner));
}

static int destroy_srq(struct victim *victim)
{
	return ibv_destroy_srq(victim->srq);
}

static int resize_srq(struct victim *victim)
{
	return ibv_modify_srq(victim->srq, &(struct ibv_srq_attr){ .max_wr = 1024 },
			      IBV_SRQ_MAX_WR);
}

static int close_device(struct victim *victim)
{
	return ibv_close_device(victim->owner->context);
}

static const struct path paths[] = {
	{ "dereg", "dereg-mr", .revoke = deregister },
	{ "dereg-on-demand", "dereg-mr", deregister, .on_demand = true },
	{ "rereg-range", "dereg-mr", .revoke = move_region },
	{ "rereg-on-demand", "dereg-mr", move_region, .on_demand = true },
	{ "rereg-access", "modify-mr", .revoke = forbid_writes },
	{ "rereg-pd", "modify-mr", change_pd, .prepare = make_other_pd },
	{ "unmap", "unmap-pages", unmap, .on_demand = true },
	{ "dealloc-mw", "dealloc-mw", free_window, .prepare = bind_window },
	{ "destroy-qp", "destroy-qp", destroy_qp, .needs_peer = true },
	{ "destroy-target", "destroy-qp", destroy_qp, .needs_peer = true, .xrc = true },
	{ "reset-qp", "modify-qp", reset_qp, .needs_peer = true },
	{ "fail-qp", "modify-qp", fail_qp, .needs_peer = true },
	{ "destroy-ah", "destroy-ah", destroy_ah, .needs_peer = true },
	{ "destroy-cq", "destroy-cq", destroy_cq, make_cq, .census = "cq" },
	{ "resize-cq", "resize-cq", resize_cq, make_cq, .census = "queue_pages" },
	{ "destroy-srq", "destroy-srq", destroy_srq, make_srq, .census = "srq" },
	{ "resize-srq", "modify-srq", resize_srq, make_srq, .census = "queue_pages" },
	{ "close", "destroy-qp", close_device, .needs_peer = true },
};

static const struct path *find_path(const char *name)
{
	for (size_t i = 0; i < COUNT(paths); i++)
		if (!strcmp(paths[i].name, name))
			return &paths[i];
	fail(__FILE__, __LINE__, "there is no path %s", name);
}

/* A write to a QP that has been stopped may never complete, so this waits for `limit` seconds. */
static bool write_lands(struct victim *victim, double limit)
{
	memset(victim->view, 0, 8);
	memset(victim->peer->buffer, 7, 8);
	POST(victim->peer, IBV_WR_RDMA_WRITE, .length = 8, .remote = (uintptr_t)victim->page,
	     .rkey = victim->rkey);
	poll_for(victim->peer, &(struct ibv_wc){}, limit);
	return !all_are(victim->view, 8, 0);
}

static void prepare(const struct path *path, struct victim *victim)
{
	int file = memfd_create("victim", 0), access = ALL_ACCESS;

	if (device_kind == ROCE)
		access |= IBV_ACCESS_MW_BIND;
	if (path->on_demand)
		access |= IBV_ACCESS_ON_DEMAND;
	EQUAL(ftruncate(file, PAGE), 0);
	victim->page = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	victim->view = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
	CHECK(victim->page != MAP_FAILED && victim->view != MAP_FAILED);
	victim->owner = OPEN(.xrc = path->xrc);
	victim->peer = victim->owner;
	if (path->needs_peer) {
		victim->peer = OPEN(.xrc = path->xrc);
		join(victim->peer, victim->owner);
	}
	victim->mr = MADE(ibv_reg_mr(victim->owner->pd, victim->page, PAGE, access));
	victim->rkey = victim->mr->rkey;
	if (path->prepare)
		path->prepare(victim);
	CHECK(write_lands(victim, 30));
}

/* A program that gets an error tries again, and must not be misled then either. */
static int revoke_and_check(const struct path *path, struct victim *victim)
{
	long long before = path->census ? live(path->census) : 0;
	int error = path->revoke(victim);

	if (error)
		error = path->revoke(victim);
	if (error)
		return error;
	if (path->census)
		CHECK(live(path->census) != before);
	else
		CHECK(!write_lands(victim, 0.5));
	return 0;
}

/* Takes a fault, "works" if the second try must succeed or else "may-fail", and a list of paths. */
TOOL(revoke_under_fault)
{
	char *names = MADE(strdup(argument(2)));
	bool must_work = !strcmp(argument(1), "works");

	for (char *name; (name = strsep(&names, ","));) {
		const struct path *path = find_path(name);
		long long struck = counter("injected_faults");
		struct victim victim = {};
		int error;

		trying("%s under %s", name, argument(0));
		prepare(path, &victim);
		shell("ferry ctl fault %s,op=%s", argument(0), path->command);
		error = revoke_and_check(path, &victim);
		if (must_work)
			EQUAL(error, 0);
		if (counter("injected_faults") == struck)
			fail(__FILE__, __LINE__, "the fault did not strike");
	}
}

/* Takes a list of paths. Another QP stays active, so the driver has no cause to reset the device. */
TOOL(revoke_without_admin_queue)
{
	struct endpoint *bystander = OPEN();
	char *names = MADE(strdup(argument(0)));
	const struct path *chosen[COUNT(paths)];
	struct victim victims[COUNT(paths)] = {};
	size_t count = 0;

	for (char *name; (name = strsep(&names, ",")); count++) {
		CHECK(count < COUNT(paths));
		trying("%s", name);
		chosen[count] = find_path(name);
		prepare(chosen[count], &victims[count]);
	}
	inject("admin-corrupt,op=alloc-pd");
	EQUAL(ERRNO(ibv_alloc_pd(bystander->context)), ETIME);
	EQUAL(ERRNO(ibv_alloc_pd(bystander->context)), ENODEV);
	for (size_t i = 0; i < count; i++) {
		trying("%s without the admin queue", chosen[i]->name);
		/* After a reset by an earlier path, this one would pass whatever it did. */
		CHECK(write_lands(&victims[i], 30));
		revoke_and_check(chosen[i], &victims[i]);
	}
}
