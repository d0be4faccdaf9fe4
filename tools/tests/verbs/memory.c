// SPDX-License-Identifier: GPL-2.0
/* Regions and mappings at their edges. */

#include "raw.h"

#include <sys/mman.h>

/* Reads through `mr` at `offset`, and compares with the memory there. */
static void probe(struct endpoint *ep, struct ibv_mr *mr, uint64_t iova, size_t offset,
		  size_t length)
{
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_READ, .length = length, .remote = iova + offset,
		      .rkey = mr->rkey),
	      0);
	CHECK(!memcmp(ep->buffer, (uint8_t *)mr->addr + offset, length));
}

/* Checks both ends of a region, the bytes beyond them, and places all over it. */
static void check_region(struct endpoint *ep, uint8_t *start, size_t length, uint64_t iova)
{
	struct ibv_mr *mr = MADE(ibv_reg_mr_iova(ep->pd, start, length, iova, ALL_ACCESS));
	size_t piece = length < 3 * PAGE ? length : 3 * PAGE;

	for (int i = 0; i <= 64; i++)
		probe(ep, mr, iova, (length - piece) / 64.0 * i, piece);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_READ, .length = 1, .remote = iova - 1, .rkey = mr->rkey), 7);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_READ, .length = 2, .remote = iova + length - 1,
		      .rkey = mr->rkey),
	      7);
	EQUAL(ibv_dereg_mr(mr), 0);
}

static uint8_t *patterned(size_t length)
{
	uint32_t *memory = (uint32_t *)alias_huge_pages(length);

	for (size_t i = 0; i < ALIASED / sizeof(*memory); i++)
		memory[i] = i * 2654435761u;
	return (uint8_t *)memory;
}

TEST(page_lists)
{
	/* Each side of each change of form. The C driver goes indirect only at the last. */
	static const size_t counts[] = {
		1, 2, 4, 5, 512, 513, 1025, 510 * 512, 510 * 512 + 1, (1 << 19) + 1
	};
	uint8_t *memory = patterned(3ull << 30), *scattered = MADE(aligned_alloc(PAGE, 600 * PAGE));
	struct endpoint *ep = OPEN();
	struct ibv_mr *huge;

	for (size_t i = 0; i < COUNT(counts); i++) {
		uint8_t *start = memory + 5 * PAGE + 123;

		/* An iova that is a page off keeps the driver from using larger pages. */
		check_region(ep, start, counts[i] * PAGE - 200, (uintptr_t)start + PAGE);
		if (counts[i] < 600) {
			fill(scattered, counts[i] * PAGE, i);
			check_region(ep, scattered + 1, counts[i] * PAGE - 2, 0x1001);
		}
	}
	for (size_t pages = 1; pages <= 6; pages++)
		check_region(ep, memory + 777, pages * HUGE_PAGE - 1000, (uintptr_t)memory + 777);
	huge = MADE(ibv_reg_mr(ep->pd, memory, 600ull * HUGE_PAGE, 0));
	CHECK(shell("ferry ctl objects --guest 0 | sed -n 's/.* mr %#x .*page_shift=\\([0-9]*\\).*/\\1/p'",
		    huge->lkey) >= 21);
}

TEST(range_overflow)
{
	static const size_t lengths[] = { 1ull << 31, (1ull << 32) - 1, 1ull << 32,
					  (1ull << 32) + 1 };
	uint8_t *memory = patterned(5ull << 30);
	struct endpoint *ep = OPEN();
	struct ibv_mr *whole, *top;

	EQUAL(ERRNO(ibv_reg_mr(ep->pd, memory, 0, 0)), EINVAL);
	for (size_t i = 0; i < COUNT(lengths); i++)
		check_region(ep, memory, lengths[i], (uintptr_t)memory);

	CHECK(!ibv_reg_mr_iova(ep->pd, ep->buffer, 2 * PAGE, -1ull * PAGE, ALL_ACCESS));
	check_region(ep, memory, PAGE, -2ull * PAGE);
	top = MADE(ibv_reg_mr_iova(ep->pd, memory, PAGE, -2ull * PAGE, ALL_ACCESS));
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_READ, .length = 3 * PAGE, .remote = -2ull * PAGE,
		      .rkey = top->rkey),
	      7);

	whole = MADE(ibv_reg_mr(ep->pd, memory, 1ull << 32, ALL_ACCESS));
	for (size_t i = 0; i < 2; i++)
		EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = lengths[i],
			      .address = (uintptr_t)memory, .lkey = whole->lkey,
			      .remote = (uintptr_t)memory, .rkey = whole->rkey),
		      6);
	EQUAL(OUTCOME(ep, IBV_WR_RDMA_WRITE, .length = 0, REMOTE(ep)), 0);
}

enum key {
	OWN,
	OTHER_PD,
	STALE,
	KEYS
};

/* A key to the first page of the endpoint's buffer. */
static uint32_t make_key(struct endpoint *ep, enum key kind, int access)
{
	struct ibv_pd *pd = kind == OTHER_PD ? MADE(ibv_alloc_pd(ep->context)) : ep->pd;
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, ep->buffer, PAGE, access));
	uint32_t key = mr->lkey;

	if (kind == STALE) {
		/* Another region, with all rights to the same memory, takes its number. */
		EQUAL(ibv_dereg_mr(mr), 0);
		MADE(ibv_reg_mr(pd, ep->buffer, PAGE, ALL_ACCESS));
	}
	return key;
}

TEST(access_matrix)
{
	enum {
		LW = IBV_ACCESS_LOCAL_WRITE,
		RR = IBV_ACCESS_REMOTE_READ,
		RW = IBV_ACCESS_REMOTE_WRITE,
		LENGTH = 100
	};
	static const int accesses[] = { 0, LW, RR, LW | RW, ALL_ACCESS };
	static const struct {
		enum ibv_wr_opcode opcode;
		bool remote;
		int needs, refusal;
	} uses[] = {
		{ IBV_WR_RDMA_WRITE, false, 0, 5 }, { IBV_WR_RDMA_WRITE, true, RW, 7 },
		{ IBV_WR_RDMA_READ, false, LW, 5 }, { IBV_WR_RDMA_READ, true, RR, 7 },
		{ IBV_WR_SEND, false, 0, 5 },	    { IBV_WR_SEND, true, LW, 12 },
	};
	struct endpoint *near = OPEN(), *far = OPEN();

	join(near, far);
	for (size_t n = 0; n < COUNT(uses) * COUNT(accesses) * KEYS; n++) {
		__auto_type use = uses[n % COUNT(uses)];
		int access = accesses[n / COUNT(uses) % COUNT(accesses)];
		enum key kind = n / COUNT(uses) / COUNT(accesses);
		bool allowed = kind == OWN && (access & use.needs) == use.needs,
		     reading = use.opcode == IBV_WR_RDMA_READ;
		uint8_t *source = (reading ? far : near)->buffer,
			*target = (reading ? near : far)->buffer;
		uint32_t key = make_key(use.remote ? far : near, kind, access),
			 far_key = use.remote ? key : far->mr->lkey;
		struct ibv_sge sge = { (uintptr_t)far->buffer, LENGTH, far_key };
		struct ibv_recv_wr *bad;
		bool arrives = use.opcode == IBV_WR_SEND && (allowed || use.remote);

		fill(source, PAGE, n);
		memset(target, 0xca, PAGE);
		if (arrives)
			EQUAL(ibv_post_recv(far->qp,
					    &(struct ibv_recv_wr){ .sg_list = &sge, .num_sge = 1 },
					    &bad),
			      0);
		EQUAL(OUTCOME(near, use.opcode, .length = LENGTH, .lkey = use.remote ? 0 : key,
			      .remote = sge.addr, .rkey = far_key),
		      allowed ? 0 : use.refusal);
		if (arrives)
			EQUAL(next_completion(far).vendor_err, allowed ? 0 : 5);
		CHECK(!allowed || filled(target, LENGTH, n));
		for (size_t i = allowed ? LENGTH : 0; i < PAGE; i++)
			EQUAL(target[i], 0xca);
	}
}

static void *map(struct ibv_context *context, size_t offset, size_t length)
{
	void *start =
		mmap(NULL, length, PROT_READ | PROT_WRITE, MAP_SHARED, context->cmd_fd, offset);

	return start == MAP_FAILED ? NULL : start;
}

TEST(mapping_lifetime)
{
	struct endpoint *ep = OPEN(.depth = 512), *one, *other;
	struct ibv_context *stranger = MADE(open_device());
	struct mapping maps[ENDPOINT_MAPPINGS];
	volatile uint32_t *kept[ENDPOINT_MAPPINGS];

	EQUAL(list_mappings(maps, COUNT(maps)), ENDPOINT_MAPPINGS);
	for (size_t i = 0; i < COUNT(maps); i++) {
		EQUAL(ERRNO(map(stranger, maps[i].offset, maps[i].length)), EINVAL);
		EQUAL(ERRNO(map(ep->context, maps[i].offset, maps[i].length + PAGE)), EINVAL);
		kept[i] = MADE(map(ep->context, maps[i].offset, maps[i].length));
		if (maps[i].length > PAGE) {
			EQUAL(ERRNO(map(ep->context, maps[i].offset, PAGE)), EINVAL);
			EQUAL(ERRNO(map(ep->context, maps[i].offset + PAGE, maps[i].length - PAGE)),
			      EINVAL);
			maps[i].length /= 2;
			EQUAL(munmap((uint8_t *)kept[i] + maps[i].length, maps[i].length), 0);
		}
	}
	EQUAL(ibv_destroy_qp(ep->qp) ?: ibv_destroy_cq(ep->cq), 0);
	EQUAL(ERRNO(map(ep->context, maps[SQ_DOORBELL].offset, PAGE)), EINVAL);

	/* These get the numbers of the destroyed queues, and would get their memory if it were free. */
	one = OPEN(.depth = 512);
	other = OPEN(.depth = 512);
	join(one, other);
	for (int round = 0; round < 3; round++) {
		CHECK(exchange(one, other, round));
		EQUAL(set_state(one->qp, IBV_QPS_SQD), 0);
		POST(one, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(other));
		for (size_t i = 0; i < COUNT(maps); i++)
			for (size_t word = 0; word < maps[i].length / 4; word++)
				kept[i][word] = 0x01010101 * (round + 1);
		EQUAL(set_state(one->qp, IBV_QPS_RTS), 0);
		EQUAL(next_completion(one).vendor_err, 0);
	}
}

static void for_each_create(void (*act)(struct raw, struct endpoint *))
{
	struct endpoint *ep = OPEN();

	act(raw_alloc_context(), ep);
	act(raw_alloc_pd(ep), ep);
	act(raw_create_ah(ep), ep);
	act(raw_create_cq(ep), ep);
	act(raw_create_qp(ep), ep);
}

static void respond_into_poison(struct raw raw, struct endpoint *ep)
{
	uint8_t *response = ep->buffer + raw.core_out;
	size_t size = raw.driver_out;

	/* No field of a fresh device holds 0xa5, and what follows the response must be zeroed. */
	memset(ep->buffer, 0xa5, PAGE);
	raw.driver_out += 64;
	EQUAL(raw_run(raw, ep->buffer), 0);
	CHECK(!memchr(response, 0xa5, size));
	for (size_t i = size; i < raw.driver_out; i++)
		EQUAL(response[i], 0);
	EQUAL(response[raw.driver_out], 0xa5);
	/* All five end with a reserved field, or with a doorbell's key that these CQs lack. */
	EQUAL(response[size - 1] | response[size - 2], 0);
}

TEST(responses_are_initialised)
{
	for_each_create(respond_into_poison);
}

static void respond_into_nothing(struct raw raw, struct endpoint *ep)
{
	static const char census[] = "ferry ctl objects --guest 0 | wc -l";
	long long objects = shell(census);

	/* The core's part of the response can be written, and the driver's cannot. */
	EQUAL(mprotect(ep->buffer + PAGE, PAGE, PROT_READ), 0);
	EQUAL(raw_run(raw, ep->buffer + PAGE - raw.core_out), EFAULT);
	EQUAL(shell(census), objects);
}

TEST(unwritable_responses)
{
	for_each_create(respond_into_nothing);
}

TEST(oversized_receive_ring)
{
	struct raw raw = raw_create_qp(OPEN());

	DRIVER(raw, create_qp)->rq_ring_size = UINT32_MAX;
	EQUAL(raw_run(raw, NULL), ENOMEM);
}
