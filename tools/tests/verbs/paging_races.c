// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that take pages away from on-demand MRs while the RoCE device is using them. The device
 * must never touch a page that the process no longer owns.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A TOOL() is a
 * part of a test, which tools/tests/guest/roce_faults.sh starts in a guest. The last argument of
 * transfer_and_verify() is an arbitrary seed for the data. counter() reads a statistic of the
 * emulated device. rounds(N, M) is N, or M under `make stress`.
 */

#include "mappings.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

enum {
	NUM_PAGES = 16,
	LENGTH = NUM_PAGES * PAGE,
};

/* The two threads of a race share these. The rkey is that of the responder's current MR. */
static _Atomic uint32_t current_rkey;
static _Atomic int num_transfers;
static _Atomic int num_invalidations;

/* Discards half of the pages, starting each time at another one. */
static void discard_pages(void)
{
	size_t first_page = num_invalidations % (NUM_PAGES / 2);

	EQUAL(madvise(responder->buffer + first_page * PAGE, LENGTH / 2, MADV_DONTNEED), 0);
}

static void do_nothing(void)
{
}

/* A fork write-protects all of the parent's pages, for copy-on-write. */
static void fork_child(void)
{
	await(spawn(do_nothing));
}

static void unmap_and_map_again(void)
{
	EQUAL(munmap(responder->buffer, LENGTH), 0);
	map_at_free_address(responder->buffer, LENGTH);
}

static void deregister_and_register_again(void)
{
	const int access = READ_WRITE_ACCESS | IBV_ACCESS_ON_DEMAND;
	void *addr = responder->mr->addr;
	size_t length = responder->mr->length;

	EQUAL(ibv_dereg_mr(responder->mr), 0);
	responder->mr = MADE(ibv_reg_mr(responder->pd, addr, length, access));
	current_rkey = responder->mr->rkey;
}

/* A way to take the responder's pages from the device, and what a transfer may then see. */
struct race {
	void (*invalidate)(void);
	/* A WR may fail with IBV_WC_REM_ACCESS_ERR. */
	bool may_fail;
	/* A page may be read back as zeros. */
	bool may_lose_data;
};

static const struct race races[] = {
	{ .invalidate = discard_pages, .may_lose_data = true },
	{ .invalidate = fork_child },
	{ .invalidate = unmap_and_map_again, .may_fail = true, .may_lose_data = true },
	{ .invalidate = deregister_and_register_again, .may_fail = true },
};

static const struct race *current_race;

/*
 * Runs an RDMA read or write. If the WR fails in a way that current_race allows, reconnects the
 * pair and returns false.
 */
static bool try_rdma(enum ibv_wr_opcode opcode)
{
	struct ibv_wc wc =
		RUN_WR(requester, opcode, .length = LENGTH,
		       .remote_addr = (uintptr_t)responder->buffer, .rkey = current_rkey);

	if (wc.status == IBV_WC_SUCCESS)
		return true;
	EQUAL(wc.status, current_race->may_fail ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
	connect_endpoints(requester, responder);
	return false;
}

/*
 * Each page must read back as it was written, or as a new page of zeros. Any other data would come
 * from a page that the process no longer owns.
 */
static void write_and_read_back(void)
{
	uint8_t nonzero_byte = 1 + num_transfers % UINT8_MAX;

	memset(requester->buffer, nonzero_byte, LENGTH);
	if (!try_rdma(IBV_WR_RDMA_WRITE))
		return;
	memset(requester->buffer, ~nonzero_byte, LENGTH);
	if (!try_rdma(IBV_WR_RDMA_READ))
		return;

	for (int i = 0; i < NUM_PAGES; i++) {
		const uint8_t *page = requester->buffer + i * PAGE;

		if (current_race->may_lose_data && all_are(page, PAGE, 0))
			continue;
		CHECK(all_are(page, PAGE, nonzero_byte));
	}
	num_transfers++;
}

static void invalidate_and_pause(void)
{
	/*
	 * The pauses go from 0.1 ms to 51 ms, so that transfers are hit at each stage and some
	 * finish.
	 */
	useconds_t pause_us = 100 << (num_invalidations % 10);

	current_race->invalidate();
	num_invalidations++;
	usleep(pause_us);
}

/* Thread 0 transfers and thread 1 invalidates, until both have done so often enough. */
static void race_thread(int thread)
{
	const int min_count = rounds(3, 60);

	while (num_transfers < min_count || num_invalidations < min_count) {
		if (thread == 0)
			write_and_read_back();
		else
			invalidate_and_pause();
	}
}

static void run_race(const struct race *race, struct endpoint_options responder_options)
{
	requester = OPEN_ENDPOINT();
	responder = open_endpoint(responder_options);
	connect_endpoints(requester, responder);

	current_race = race;
	current_rkey = responder->mr->rkey;
	num_transfers = 0;
	num_invalidations = 0;
	in_threads(2, race_thread);

	/* The pair must still work after the race. The race's index serves as the seed. */
	CHECK(transfer_and_verify(requester, responder, race - races));
	close_pair();
}

TOOL(paging_races)
{
	for (size_t i = 0; i < COUNT(races); i++) {
		trying("race %zu, explicit", i);
		run_race(&races[i], (struct endpoint_options){ .on_demand = true });
		trying("race %zu, implicit", i);
		run_race(&races[i], (struct endpoint_options){ .implicit_odp = true });
	}
}

/*
 * An RDMA read gives the right data even while the kernel reclaims its pages. The guests have no
 * swap, so only a file's pages can be reclaimed. Any large file that no other process maps will do.
 */
TOOL(read_reclaimed_file)
{
	int fd = open("/usr/bin/fio", O_RDONLY);
	uint8_t *file_mapping = mmap(NULL, LENGTH, PROT_READ, MAP_SHARED, fd, 0);
	uint8_t expected[LENGTH];

	EQUAL(read(fd, expected, LENGTH), LENGTH);
	requester = OPEN_ENDPOINT();
	responder = OPEN_ENDPOINT(.implicit_odp = true);
	connect_endpoints(requester, responder);

	for (int round = 0; round < rounds(5, 100); round++) {
		memset(requester->buffer, 0, LENGTH);
		POST_WR(requester, IBV_WR_RDMA_READ, .length = LENGTH,
			.remote_addr = (uintptr_t)file_mapping, .rkey = responder->mr->rkey);
		EQUAL(madvise(file_mapping, LENGTH, MADV_PAGEOUT), 0);
		EXPECT_WC(requester, IBV_WC_SUCCESS);
		EQUAL(memcmp(requester->buffer, expected, LENGTH), 0);
	}
	/* The kernel must really have taken pages from the device. */
	CHECK(shell("rdma statistic show mr | grep -c 'page_invalidations [1-9]'") > 0);
}

/*
 * The memory that the tool owner_ends_before_its_file shares with the child process that owns the
 * MR.
 */
static volatile struct {
	uint64_t remote_addr;
	uint32_t rkey;
	uint32_t qp_num;
	/*
	 * The owner's own child, which keeps the device file open. The owner sets this field last.
	 */
	pid_t file_holder;
	/* The parent sets this field when the owner is to exit. */
	bool may_exit;
} *owner;

static struct endpoint_options owner_options;

static void hold_device_file(void)
{
	pause();
}

static void own_mr_until_told_to_exit(void)
{
	responder = open_endpoint(owner_options);
	set_destination(responder, requester);
	EQUAL(reset_and_move_to_rts(responder), 0);
	owner->remote_addr = (uintptr_t)responder->buffer;
	owner->qp_num = responder->qp->qp_num;
	owner->rkey = responder->mr->rkey;
	owner->file_holder = spawn(hold_device_file);
	EVENTUALLY(owner->may_exit);
}

static enum ibv_wc_status write_to_owner(void)
{
	struct ibv_wc wc = RUN_WR(requester, IBV_WR_RDMA_WRITE, .length = LENGTH,
				  .remote_addr = owner->remote_addr, .rkey = owner->rkey);

	return wc.status;
}

/* Returns whether a write has failed. The only failure allowed is a remote access error. */
static bool write_to_owner_is_refused(void)
{
	enum ibv_wc_status status = write_to_owner();

	if (status == IBV_WC_SUCCESS)
		return false;
	EQUAL(status, IBV_WC_REM_ACCESS_ERR);
	return true;
}

static void check_exit_of_owner(struct endpoint_options options)
{
	pid_t owner_pid;

	owner = map_shared_page();
	owner_options = options;
	requester = OPEN_ENDPOINT();
	owner_pid = spawn(own_mr_until_told_to_exit);
	EVENTUALLY(owner->file_holder != 0);
	requester->dest_qp_num = owner->qp_num;
	EQUAL(reset_and_move_to_rts(requester), 0);
	EQUAL(write_to_owner(), IBV_WC_SUCCESS);

	owner->may_exit = true;
	EVENTUALLY(write_to_owner_is_refused());
	await(owner_pid);
	EQUAL(kill(owner->file_holder, SIGKILL), 0);
}

/*
 * An on-demand MR outlives its process if another process holds the device file open. Once the MR's
 * address space is gone, writes to it must be refused.
 */
TOOL(owner_ends_before_its_file)
{
	check_exit_of_owner((struct endpoint_options){ .on_demand = true });
	check_exit_of_owner((struct endpoint_options){ .implicit_odp = true });
}

static bool wr_has_completed_or_device_is_dead(struct endpoint *ep)
{
	struct ibv_wc wc;

	if (poll_cq_within(ep, &wc, 0))
		return true;
	return get_async_event(ep->context, NULL, 0) == IBV_EVENT_DEVICE_FATAL;
}

/*
 * Has the driver map one page and unmap it, after roce_faults.sh has injected a fault into one of
 * the admin commands for that: map-pages, resolve-fault or unmap-pages. The WR that needs the page
 * must not hang.
 */
TOOL(survive_paging_once)
{
	struct endpoint *ep = OPEN_ENDPOINT(.implicit_odp = true);
	long long faults_before = counter("injected_faults");

	POST_WR(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(ep));
	EVENTUALLY(wr_has_completed_or_device_is_dead(ep));
	EQUAL(munmap(ep->buffer, PAGE), 0);
	EVENTUALLY(counter("injected_faults") > faults_before);
}
