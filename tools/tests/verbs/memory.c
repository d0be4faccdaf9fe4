// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tests of MRs on both devices: every form of page list, extreme ranges, and all access checks.
 *
 * A page list is how the driver tells the device where an MR's pages are. The admin command that
 * registers the MR holds the list, or points to it. The C driver is the kernel's own efa driver,
 * which Ferry's driver can replace.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/guest/faults.sh starts in a guest. The last argument of fill() and filled() is an
 * arbitrary seed for the data.
 */

#include "mappings.h"

/* Registers an MR, and checks by RDMA reads that it covers the right memory and not a byte more. */
static void check_mr_bounds(uint8_t *start, size_t length, uint64_t iova)
{
	const int num_steps = 64;
	struct ibv_mr *mr =
		MADE(ibv_reg_mr_iova(responder->pd, start, length, iova, READ_WRITE_ACCESS));
	size_t read_length = length < 3 * PAGE ? length : 3 * PAGE;
	double step = (double)(length - read_length) / num_steps;

	/* The first read starts at the MR's first byte, and the last ends at its last. */
	for (int i = 0; i <= num_steps; i++) {
		size_t offset = step * i;

		EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_READ, .length = read_length,
				  .remote_addr = iova + offset, .rkey = mr->rkey);
		EQUAL(memcmp(requester->buffer, start + offset, read_length), 0);
	}
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 1,
				   .remote_addr = iova - 1, .rkey = mr->rkey);
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 2,
				   .remote_addr = iova + length - 1, .rkey = mr->rkey);
	EQUAL(ibv_dereg_mr(mr), 0);
}

/* Returns the logarithm of the page size with which the device knows an MR. */
static int device_page_shift(const struct ibv_mr *mr)
{
	return shell("ferry ctl objects --guest 0 | "
		     "sed -n 's/.* mr %#x .*page_shift=\\([0-9]*\\).*/\\1/p'",
		     mr->lkey);
}

/* Checks MRs of up to `max_length` bytes, with each form in which the driver lists their pages. */
static void check_page_lists(size_t max_length)
{
	/*
	 * Up to 4 pages are listed in the admin command itself, and up to 512 in one direct list.
	 * More need an indirect chain of lists, each chunk of which covers 510 * 512 pages. These
	 * counts lie on both sides of each change of form. The C driver uses an indirect list only
	 * if it cannot allocate a contiguous one, which is certain for 2^19 + 1 pages.
	 */
	static const size_t page_counts[] = {
		1, 2, 4, 5, 512, 513, 1025, 510 * 512, 510 * 512 + 1, (1 << 19) + 1,
	};
	/* MRs with fewer pages than this are also tried on ordinary pages, which are scattered. */
	const size_t max_scattered_pages = 600;
	const int huge_page_shift = 21;
	size_t page_size = getpagesize();
	uint8_t *huge = map_aliased_pattern(max_length);
	uint8_t *scattered = MADE(aligned_alloc(page_size, max_scattered_pages * page_size));
	/* `huge_mr` covers an arbitrary two fifths of the mapping. */
	size_t whole_huge_pages = max_length / 5 * 2 / HUGE_PAGE;
	struct ibv_mr *huge_mr;

	OPEN_PAIR();
	/*
	 * The odd offsets and lengths here and below are arbitrary. They make every MR start and
	 * end inside a page.
	 */
	for (size_t i = 0; i < COUNT(page_counts); i++) {
		size_t size = page_counts[i] * page_size;
		uint8_t *start = huge + 5 * page_size + 123;

		if (size > max_length)
			break;
		/*
		 * An iova that is one page off the address keeps the driver from using huge pages.
		 */
		check_mr_bounds(start, size - 200, (uintptr_t)start + page_size);
		if (page_counts[i] < max_scattered_pages) {
			fill(scattered, size, i);
			check_mr_bounds(scattered + 1, size - 2, page_size + 1);
		}
	}

	/* Where the iova is the address, the driver must use huge pages. */
	for (size_t count = 1; count <= 6; count++)
		check_mr_bounds(huge + 777, count * HUGE_PAGE - 1000, (uintptr_t)huge + 777);
	huge_mr = MADE(ibv_reg_mr(responder->pd, huge, whole_huge_pages * HUGE_PAGE, 0));
	CHECK(device_page_shift(huge_mr) >= huge_page_shift);
}

TEST(page_lists)
{
	/* 3 GiB is enough for the longest of the page lists. */
	check_page_lists(3ull << 30);
}

/*
 * Like page_lists, but only up to 32 MiB. A kernel with debugging options would take minutes to pin
 * gigabytes.
 */
TOOL(short_page_lists)
{
	check_page_lists(32 << 20);
}

/*
 * No length or address overflows: not at 0, around 2^31 and 2^32, or at the top of the iova space.
 */
TEST(range_overflow)
{
	static const size_t mr_lengths[] = { 1ull << 31, (1ull << 32) - 1, 1ull << 32,
					     (1ull << 32) + 1 };
	static const uint32_t excessive_wr_lengths[] = { 1u << 31, UINT32_MAX };
	const uint64_t last_page_iova = UINT64_MAX - PAGE + 1;
	const uint64_t high_iova = last_page_iova - PAGE;
	/* 5 GiB of addresses, behind which the same few huge pages repeat. */
	uint8_t *memory = map_aliased_pattern(5ull << 30);
	struct ibv_mr *mr;

	OPEN_PAIR();
	/* EFA has no MRs of length 0. Ferry's driver gives the same errors as the C driver. */
	EQUAL(ERRNO(ibv_reg_mr(responder->pd, memory, 0, 0)), device_kind == EFA ? EINVAL : 0);
	EQUAL(ERRNO(ibv_reg_mr(responder->pd, memory + 1, 0, 0)),
	      device_kind == EFA ? EOPNOTSUPP : 0);
	for (size_t i = 0; i < COUNT(mr_lengths); i++)
		check_mr_bounds(memory, mr_lengths[i], (uintptr_t)memory);

	/* Neither an MR nor a read may wrap around the end of the iova space. */
	mr = ibv_reg_mr_iova(responder->pd, responder->buffer, 2 * PAGE, last_page_iova,
			     READ_WRITE_ACCESS);
	CHECK(mr == NULL);
	check_mr_bounds(memory, PAGE, high_iova);
	mr = MADE(ibv_reg_mr_iova(responder->pd, memory, PAGE, high_iova, READ_WRITE_ACCESS));
	EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_READ, .length = 3 * PAGE,
				   .remote_addr = high_iova, .rkey = mr->rkey);

	/* From here on the requester is its own responder, so that one MR serves both ends. */
	responder = requester;
	connect_endpoints(requester, requester);
	mr = MADE(ibv_reg_mr(requester->pd, memory, 1ull << 32, READ_WRITE_ACCESS));
	for (size_t i = 0; i < COUNT(excessive_wr_lengths); i++)
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_LOC_LEN_ERR, IBV_WR_RDMA_WRITE,
					   .length = excessive_wr_lengths[i],
					   .addr = (uintptr_t)memory, .lkey = mr->lkey,
					   .remote_addr = (uintptr_t)memory, .rkey = mr->rkey);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 0, REMOTE_BUFFER(requester));
}

enum key_kind {
	VALID_KEY,
	KEY_OF_OTHER_PD,
	DEREGISTERED_KEY,
	NUM_KEY_KINDS
};

/* Returns a key for the first page of the endpoint's buffer. An MR's lkey and rkey are equal. */
static uint32_t make_key(struct endpoint *ep, enum key_kind kind, int access)
{
	struct ibv_pd *pd = kind == KEY_OF_OTHER_PD ? MADE(ibv_alloc_pd(ep->context)) : ep->pd;
	struct ibv_mr *mr = MADE(ibv_reg_mr(pd, ep->buffer, PAGE, access));
	uint32_t key = mr->lkey;

	if (kind == DEREGISTERED_KEY) {
		EQUAL(ibv_dereg_mr(mr), 0);
		/*
		 * The next MR takes the old one's number, and allows all access to the same page.
		 */
		MADE(ibv_reg_mr(pd, ep->buffer, PAGE, READ_WRITE_ACCESS));
	}
	return key;
}

/* A place in which an operation uses a key. */
struct key_use {
	enum ibv_wr_opcode opcode;
	/* The responder's key is the rkey, or the lkey of a send's receive. */
	enum {
		AT_REQUESTER,
		AT_RESPONDER
	} side;
	int required_access;
	/* The requester's status if the key does not allow the use. */
	enum ibv_wc_status error_status;
};

/*
 * Uses a key once. If the key allows the operation, exactly the operation's data must move.
 * Otherwise no data may move.
 */
static void check_key_use(const struct key_use *use, enum key_kind kind, int access, uint32_t seed)
{
	const uint32_t length = 100;
	/* An arbitrary byte, which fills the destination beforehand. */
	const uint8_t untouched = 0xca;
	bool has_access = (access & use->required_access) == use->required_access;
	bool is_allowed = kind == VALID_KEY && has_access;
	bool is_read = use->opcode == IBV_WR_RDMA_READ;
	bool consumes_recv =
		use->opcode == IBV_WR_SEND && (is_allowed || use->side == AT_RESPONDER);
	uint8_t *source = is_read ? responder->buffer : requester->buffer;
	uint8_t *destination = is_read ? requester->buffer : responder->buffer;
	uint32_t moved_length = is_allowed ? length : 0;
	/* This SGE's lkey also serves as the rkey, since an MR's two keys are equal. */
	struct ibv_sge remote_sge = buffer_sge(responder, 0, length);
	uint32_t lkey = requester->mr->lkey;

	if (use->side == AT_RESPONDER)
		remote_sge.lkey = make_key(responder, kind, access);
	else
		lkey = make_key(requester, kind, access);

	fill(source, PAGE, seed);
	memset(destination, untouched, PAGE);
	if (consumes_recv)
		EQUAL(try_post_recv(responder, 0, remote_sge), 0);
	EXPECT_WR_STATUS(requester, is_allowed ? IBV_WC_SUCCESS : use->error_status, use->opcode,
			 .length = length, .lkey = lkey, .remote_addr = remote_sge.addr,
			 .rkey = remote_sge.lkey);
	if (consumes_recv)
		EXPECT_WC(responder, is_allowed ? IBV_WC_SUCCESS : IBV_WC_LOC_PROT_ERR);

	CHECK(filled(destination, moved_length, seed));
	CHECK(all_are(destination + moved_length, PAGE - moved_length, untouched));
	if (!is_allowed)
		connect_endpoints(requester, responder);
}

/*
 * Tries the lkeys and rkeys of a send, an RDMA write and an RDMA read, with five sets of access
 * flags and every kind of key.
 */
TEST(access_matrix)
{
	static const int access_flags[] = {
		0,
		IBV_ACCESS_LOCAL_WRITE,
		IBV_ACCESS_REMOTE_READ,
		IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE,
		READ_WRITE_ACCESS,
	};
	const enum ibv_wc_status bad_recv_status =
		device_kind == EFA ? IBV_WC_BAD_RESP_ERR : IBV_WC_REM_OP_ERR;
	const struct key_use uses[] = {
		{ IBV_WR_RDMA_WRITE, AT_REQUESTER, 0, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_WRITE, AT_RESPONDER, IBV_ACCESS_REMOTE_WRITE, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_RDMA_READ, AT_REQUESTER, IBV_ACCESS_LOCAL_WRITE, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_RDMA_READ, AT_RESPONDER, IBV_ACCESS_REMOTE_READ, IBV_WC_REM_ACCESS_ERR },
		{ IBV_WR_SEND, AT_REQUESTER, 0, IBV_WC_LOC_PROT_ERR },
		{ IBV_WR_SEND, AT_RESPONDER, IBV_ACCESS_LOCAL_WRITE, bad_recv_status },
	};
	uint32_t seed = 0;

	OPEN_PAIR();
	for (enum key_kind kind = VALID_KEY; kind < NUM_KEY_KINDS; kind++) {
		for (size_t i = 0; i < COUNT(access_flags); i++) {
			for (size_t use = 0; use < COUNT(uses); use++) {
				trying("key kind %d, access %#x, use %zu", kind, access_flags[i],
				       use);
				check_key_use(&uses[use], kind, access_flags[i], seed);
				seed++;
			}
		}
	}
}
