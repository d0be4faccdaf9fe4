// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Takes pages away from on-demand regions while the device is using them. */

#include "endpoint.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>

enum {
	SIZE = 16 * PAGE
};

static _Atomic uint32_t rkey;
static _Atomic int transfers, disturbances;

static void discard(void)
{
	EQUAL(madvise(far->buffer + disturbances % 8 * PAGE, SIZE / 2, MADV_DONTNEED), 0);
}

static void do_nothing(void)
{
}

static void copy_on_write(void)
{
	await(spawn(do_nothing));
}

static void map_anew(void)
{
	EQUAL(munmap(far->buffer, SIZE), 0);
	CHECK(mmap(far->buffer, SIZE, PROT_READ | PROT_WRITE,
		   MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED_NOREPLACE, -1, 0) == far->buffer);
}

static void register_anew(void)
{
	struct ibv_mr old = *far->mr;

	EQUAL(ibv_dereg_mr(far->mr), 0);
	far->mr =
		MADE(ibv_reg_mr(far->pd, old.addr, old.length, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
	rkey = far->mr->rkey;
}

static const struct race {
	void (*disturb)(void);
	bool may_refuse, may_zero;
} races[] = {
	{ discard, .may_zero = true },
	{ copy_on_write, false, false },
	{ map_anew, true, true },
	{ register_anew, .may_refuse = true },
}, *race;

static bool moves(enum ibv_wr_opcode opcode)
{
	enum ibv_wc_status status = STATUS(near, opcode, .length = SIZE,
					   .remote = (uintptr_t)far->buffer, .rkey = rkey);

	if (status == IBV_WC_SUCCESS)
		return true;
	EQUAL(status, race->may_refuse ? IBV_WC_REM_ACCESS_ERR : IBV_WC_SUCCESS);
	join(near, far);
	return false;
}

/* What is read back is what was written, or a fresh page. Anything else is someone else's. */
static void write_and_read(void)
{
	uint8_t byte = 1 + transfers % 255;

	memset(near->buffer, byte, SIZE);
	if (!moves(IBV_WR_RDMA_WRITE))
		return;
	memset(near->buffer, ~byte, SIZE);
	if (!moves(IBV_WR_RDMA_READ))
		return;
	for (uint8_t *page = near->buffer; page < near->buffer + SIZE; page += PAGE)
		CHECK(all_are(page, PAGE, byte) || (race->may_zero && all_are(page, PAGE, 0)));
	transfers++;
}

static void take_part(int thread)
{
	const int enough = rounds(3, 60);

	while (transfers < enough || disturbances < enough) {
		if (thread) {
			race->disturb();
			/* The pauses vary, so that transfers are hit at each stage and some get by. */
			usleep(100 << disturbances++ % 10);
		} else {
			write_and_read();
		}
	}
}

TOOL(paging_races)
{
	for (size_t i = 0; i < 2 * COUNT(races); i++) {
		trying("race %zu, implicit %zu", i / 2, i % 2);
		near = OPEN();
		far = OPEN(.on_demand = true, .implicit = i % 2);
		join(near, far);
		race = &races[i / 2];
		rkey = far->mr->rkey;
		transfers = disturbances = 0;
		in_threads(2, take_part);
		CHECK(exchange(near, far, i));
		close_pair();
	}
}

/* With no swap, a file's pages are all that reclaim can take from a region. */
TOOL(read_reclaimed_file)
{
	int fd = open("/usr/bin/fio", O_RDONLY);
	uint8_t *file = mmap(NULL, SIZE, PROT_READ, MAP_SHARED, fd, 0), expected[SIZE];

	EQUAL(read(fd, expected, SIZE), SIZE);
	near = OPEN();
	far = OPEN(.implicit = true);
	join(near, far);
	for (int round = 0; round < rounds(5, 100); round++) {
		memset(near->buffer, 0, SIZE);
		POST(near, IBV_WR_RDMA_READ, .length = SIZE, .remote = (uintptr_t)file,
		     .rkey = far->mr->rkey);
		EQUAL(madvise(file, SIZE, MADV_PAGEOUT), 0);
		COMPLETES(near, IBV_WC_SUCCESS);
		CHECK(!memcmp(near->buffer, expected, SIZE));
	}
	CHECK(shell("rdma statistic show mr | grep -c 'page_invalidations [1-9]'"));
}

static volatile struct {
	uint64_t address;
	uint32_t qpn, rkey;
	pid_t holder;
	bool may_end;
} *owner;

static void hold_the_file(void)
{
	pause();
}

static void own_and_end(void)
{
	aim(far = open_endpoint(far->wishes), near);
	EQUAL(restart_qp(far), 0);
	owner->address = (uintptr_t)far->buffer;
	owner->qpn = far->qp->qp_num;
	owner->rkey = far->mr->rkey;
	owner->holder = spawn(hold_the_file);
	EVENTUALLY(owner->may_end);
}

static enum ibv_wc_status write_to_owner(void)
{
	return STATUS(near, IBV_WR_RDMA_WRITE, .length = SIZE, .remote = owner->address,
		      .rkey = owner->rkey);
}

TOOL(owner_ends_before_its_file)
{
	for (int implicit = 0; implicit < 2; implicit++) {
		enum ibv_wc_status status;
		pid_t child;

		owner = mmap(NULL, PAGE, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
		near = OPEN();
		far = &(struct endpoint){ .wishes = { .on_demand = true, .implicit = implicit } };
		child = spawn(own_and_end);
		EVENTUALLY(owner->holder);
		near->peer_qpn = owner->qpn;
		EQUAL(restart_qp(near), 0);
		EQUAL(write_to_owner(), IBV_WC_SUCCESS);

		owner->may_end = true;
		EVENTUALLY((status = write_to_owner()) != IBV_WC_SUCCESS);
		EQUAL(status, IBV_WC_REM_ACCESS_ERR);
		await(child);
		EQUAL(kill(owner->holder, SIGKILL), 0);
	}
}

/* Has a page mapped and unmapped on a device that may refuse either. The request must end. */
TOOL(survive_paging_once)
{
	struct endpoint *ep = OPEN(.implicit = true);
	long long struck = counter("injected_faults");

	POST(ep, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(ep));
	EVENTUALLY(poll_for(ep, &(struct ibv_wc){}, 0) ||
		   event_within(ep->context, NULL, 0) == IBV_EVENT_DEVICE_FATAL);
	EQUAL(munmap(ep->buffer, PAGE), 0);
	EVENTUALLY(counter("injected_faults") > struck);
}
