// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Small programs with one mistake each, which the checker (`ferry run --check`) must report as a
 * finding. tools/tests/src/check/mistakes.rs runs them.
 *
 * Each function in the table programs[] has two forms. With `make_mistake` set, the function makes
 * its mistake. With `make_mistake` clear, it does the same work correctly, and the checker must
 * find nothing. exit_with_outstanding_wr() has only the correct form.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a program that runs in a guest as
 * `verbs NAME`. post_recv() takes an offset in the buffer, which is also the wr_id, and a length.
 * The last argument of fill() and filled() is an arbitrary seed for the data.
 */

#include "mappings.h"

#include <sys/mman.h>

enum {
	/* The wr_id of the WR that the checker's finding must name. */
	BLAMED_WR_ID = 0xbad,
	/* The offset of a second place in an endpoint's buffer, apart from its start. */
	SECOND_OFFSET = 2 * PAGE,
};

static bool make_mistake;
/* WRs are posted by ibv_post_send(), and not by ibv_wr_*(). */
static bool use_post_send;

/* Like OPEN_PAIR(), with the interface for posting that this run has chosen. */
#define OPEN_TEST_PAIR(...) OPEN_PAIR(.use_post_send = use_post_send, __VA_ARGS__)

static void wait_for_wcs(struct endpoint *ep, int count)
{
	for (int i = 0; i < count; i++)
		wait_for_wc(ep);
}

/* Runs a statement that needs the requester's WR to have completed. The mistake is not to wait. */
#define AFTER_COMPLETION_OR_TOO_EARLY(statement) \
	do {                                     \
		if (make_mistake) {              \
			statement;               \
			wait_for_wc(requester);  \
		} else {                         \
			wait_for_wc(requester);  \
			statement;               \
		}                                \
	} while (0)

/* Mistakes of the kind buffer-changed: a buffer is written while a WR may still read it. */

static void reuse_buffer(void)
{
	OPEN_TEST_PAIR();
	/* The checker must also find a mistake that is not in a program's first WR. */
	for (int i = 0; i < 3; i++) {
		post_recv(responder, 0, PAGE);
		EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
	}
	post_recv(responder, 0, PAGE);
	POST_WR(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = PAGE);
	AFTER_COMPLETION_OR_TOO_EARLY(requester->buffer[PAGE - 1] = 1);
}

static void reuse_large_buffer(void)
{
	const uint32_t length = 4 << 20;

	OPEN_TEST_PAIR(.buffer_size = length);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID, .length = length,
		REMOTE_BUFFER(responder));
	AFTER_COMPLETION_OR_TOO_EARLY(requester->buffer[length / 4 * 3] = 1);
}

/* The correct form does not wait either, but its data is inline and so copied by the post. */
static void reuse_buffer_of_datagram(void)
{
	OPEN_TEST_PAIR(.ud = true);
	post_recv(responder, 0, PAGE);
	POST_WR(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 16,
		.send_flags = make_mistake ? 0 : IBV_SEND_INLINE);
	requester->buffer[0] = 1;
	wait_for_wc(requester);
}

/* Mistakes of the kind region-in-use: an MR or an AH is destroyed while a WR still needs it. */

static void deregister_source(void)
{
	OPEN_TEST_PAIR();
	post_recv(responder, 0, PAGE);
	POST_WR(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 64);
	AFTER_COMPLETION_OR_TOO_EARLY(EQUAL(ibv_dereg_mr(requester->mr), 0));
}

static void deregister_target(void)
{
	OPEN_TEST_PAIR();
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID, .length = 64,
		REMOTE_BUFFER(responder));
	AFTER_COMPLETION_OR_TOO_EARLY(EQUAL(ibv_dereg_mr(responder->mr), 0));
}

static void deregister_receive(void)
{
	OPEN_TEST_PAIR();
	post_recv(responder, 0, PAGE);
	/* EFA refuses the deregistration and the RoCE device does not. It is a mistake on both. */
	if (make_mistake)
		ibv_dereg_mr(responder->mr);
	RUN_WR(requester, IBV_WR_SEND, .length = 64);
}

static void destroy_ah(void)
{
	OPEN_TEST_PAIR();
	post_recv(responder, 0, PAGE);
	POST_WR(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 64);
	AFTER_COMPLETION_OR_TOO_EARLY(EQUAL(ibv_destroy_ah(requester->ah), 0));
}

/* Mistakes of the kind stale-region: a WR uses an MR whose pages the process no longer maps. */

/* Replaces the second page of the endpoint's buffer. The mistake is to keep the old MR. */
static void replace_second_page(struct endpoint *ep)
{
	replace_page(ep->buffer + PAGE);
	if (!make_mistake)
		ep->mr = MADE(
			ibv_reg_mr(ep->pd, ep->buffer, ep->options.buffer_size, READ_WRITE_ACCESS));
}

/* Only the second half of the message lies in the replaced page. */
static void send_from_replaced(void)
{
	OPEN_TEST_PAIR();
	replace_second_page(requester);
	post_recv(responder, 0, PAGE);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID,
			  .addr = (uintptr_t)requester->buffer + PAGE - 8, .length = 16);
}

/* The correct form unmaps a page of the MR too, but one that the send does not use. */
static void send_from_unmapped(void)
{
	size_t unmapped_offset = make_mistake ? 0 : PAGE;

	OPEN_TEST_PAIR();
	EQUAL(munmap(requester->buffer + unmapped_offset, PAGE), 0);
	post_recv(responder, 0, PAGE);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 16);
}

static void receive_into_replaced(void)
{
	OPEN_TEST_PAIR();
	replace_second_page(responder);
	EQUAL(try_post_recv(responder, BLAMED_WR_ID, buffer_sge(responder, 0, 2 * PAGE)), 0);
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 16);
}

static void write_to_replaced(void)
{
	OPEN_TEST_PAIR();
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .length = 2 * PAGE,
			  REMOTE_BUFFER(responder));
	replace_second_page(responder);
	EXPECT_WR_SUCCESS(requester, IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID, .length = 2 * PAGE,
			  REMOTE_BUFFER(responder));
}

/* The mistake of the kind cq-overrun: a CQ gets more completions than it has room for. */

static void send_without_polling(int count)
{
	for (int i = 0; i < count; i++) {
		post_recv(responder, 0, PAGE);
		POST_WR(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 8);
		wait_for_wc(responder);
	}
}

static void overrun_cq(void)
{
	/* The responder's queues are large, so that only the requester's small CQ can overrun. */
	responder = OPEN_ENDPOINT(.depth = 256);
	requester = OPEN_ENDPOINT(.use_post_send = use_post_send, .cqe = 8);
	connect_endpoints(requester, responder);
	if (make_mistake) {
		send_without_polling(requester->cq->cqe + 1);
	} else {
		for (int lap = 0; lap < 3; lap++) {
			send_without_polling(requester->cq->cqe);
			wait_for_wcs(requester, requester->cq->cqe);
		}
	}
	/*
	 * The result does not matter. The wait of QUIET_SECONDS gives the last send the time to
	 * complete.
	 */
	cq_stays_empty(responder);
}

/* Mistakes of the kinds missing-fence and data-race: two WRs that need an order are given none. */

/*
 * Posts a WR that must run after the one that is outstanding, and waits for both. The correct form
 * sets the fence flag, or on EFA, which has no such flag, waits for the first WR.
 */
static void post_dependent_wr(struct wr_params wr)
{
	int num_outstanding = 2;

	if (!make_mistake && device_kind == EFA) {
		wait_for_wc(requester);
		num_outstanding--;
	} else if (!make_mistake) {
		wr.send_flags = IBV_SEND_FENCE;
	}
	EQUAL(post_wr(requester, wr), 0);
	wait_for_wcs(requester, num_outstanding);
}

static void send_what_is_read(void)
{
	OPEN_TEST_PAIR();
	fill(responder->buffer, 64, 1);
	post_recv(responder, SECOND_OFFSET, PAGE);
	POST_WR(requester, IBV_WR_RDMA_READ, .length = 64, REMOTE_BUFFER(responder));
	post_dependent_wr(WR(IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 64));
	if (!make_mistake)
		CHECK(filled(responder->buffer + SECOND_OFFSET, 64, 1));
}

static void send_what_is_fetched(void)
{
	OPEN_TEST_PAIR();
	/* The send must carry this arbitrary value, which the atomic operation fetches. */
	responder->buffer[0] = 7;
	post_recv(responder, SECOND_OFFSET, PAGE);
	POST_WR(requester, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 1,
		REMOTE_BUFFER(responder));
	post_dependent_wr(WR(IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = 8));
	if (!make_mistake)
		EQUAL(responder->buffer[SECOND_OFFSET], 7);
}

static void write_what_is_read(void)
{
	OPEN_TEST_PAIR();
	POST_WR(requester, IBV_WR_RDMA_READ, .length = 64, REMOTE_BUFFER(responder));
	post_dependent_wr(WR(IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID,
			     .addr = (uintptr_t)requester->buffer + SECOND_OFFSET, .length = 64,
			     REMOTE_BUFFER(responder)));
}

/* Makes `copy` an endpoint with a QP of its own, which shares all other objects with `original`. */
static void copy_with_new_qp(struct endpoint *copy, const struct endpoint *original)
{
	*copy = *original;
	copy->qp = MADE(create_qp(copy));
	/* An RC QP reaches RTS when it is connected. */
	if (device_kind == EFA)
		EQUAL(move_to_rts(copy), 0);
}

/* Connects a second QP of the requester to a second QP of the responder, and returns the former. */
static struct endpoint *open_second_connection(void)
{
	static struct endpoint second_requester;
	static struct endpoint second_responder;

	copy_with_new_qp(&second_requester, requester);
	copy_with_new_qp(&second_responder, responder);
	connect_endpoints(&second_requester, &second_responder);
	return &second_requester;
}

/*
 * Two QPs write to the same memory. In the correct form the data is equal, so no order is needed.
 */
static void write_twice(void)
{
	struct endpoint *second_requester;

	OPEN_TEST_PAIR();
	second_requester = open_second_connection();
	fill(requester->buffer, PAGE, 1);
	fill(requester->buffer + SECOND_OFFSET, PAGE, make_mistake ? 2 : 1);
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE_BUFFER(responder));
	POST_WR(second_requester, IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID,
		.addr = (uintptr_t)requester->buffer + SECOND_OFFSET, .length = PAGE,
		REMOTE_BUFFER(responder));
	wait_for_wcs(requester, 2);
}

/*
 * One QP writes twice to the same memory. RC executes the writes in order and SRD does not, so
 * posting both at once is a mistake only on EFA.
 */
static void write_twice_on_one_qp(void)
{
	int num_outstanding = 2;

	OPEN_TEST_PAIR();
	requester->buffer[SECOND_OFFSET] = 1;
	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = 8, REMOTE_BUFFER(responder));
	if (!make_mistake && device_kind == EFA) {
		wait_for_wc(requester);
		num_outstanding--;
	}
	POST_WR(requester, IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID,
		.addr = (uintptr_t)requester->buffer + SECOND_OFFSET, .length = 8,
		REMOTE_BUFFER(responder));
	wait_for_wcs(requester, num_outstanding);
	if (!make_mistake)
		EQUAL(responder->buffer[0], 1);
}

static void read_what_is_written(void)
{
	struct endpoint *second_requester;
	struct wr_params read_wr;

	OPEN_TEST_PAIR();
	second_requester = open_second_connection();
	read_wr = WR(IBV_WR_RDMA_READ, .wr_id = BLAMED_WR_ID,
		     .addr = (uintptr_t)requester->buffer + SECOND_OFFSET, .length = 8,
		     REMOTE_BUFFER(responder));

	POST_WR(requester, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE_BUFFER(responder));
	AFTER_COMPLETION_OR_TOO_EARLY(EQUAL(post_wr(second_requester, read_wr), 0));
	wait_for_wc(requester);
}

/* Mistakes of the kind path-mismatch: the requester's attributes do not match the responder's. */

/* Applies the requester's attributes, and runs a read whose status does not matter. */
static void reconnect_requester_and_read(void)
{
	requester->attr.timeout = 10; /* 4 ms, so that a read without an answer fails soon. */
	EQUAL(reset_and_move_to_rts(requester), 0);
	RUN_WR(requester, IBV_WR_RDMA_READ, .wr_id = BLAMED_WR_ID, .length = 8,
	       REMOTE_BUFFER(responder));
}

static void other_mtu(void)
{
	OPEN_TEST_PAIR();
	if (make_mistake)
		requester->attr.path_mtu = IBV_MTU_512;
	reconnect_requester_and_read();
}

static void other_psn(void)
{
	OPEN_TEST_PAIR();
	/* Any PSN will do that differs from the responder's rq_psn. */
	if (make_mistake)
		requester->attr.sq_psn = 5;
	reconnect_requester_and_read();
}

static void other_peer(void)
{
	OPEN_TEST_PAIR();
	if (make_mistake)
		requester->dest_qp_num++;
	reconnect_requester_and_read();
}

static void more_reads(void)
{
	OPEN_TEST_PAIR();
	if (make_mistake)
		requester->attr.max_rd_atomic = 2 * responder->attr.max_dest_rd_atomic;
	reconnect_requester_and_read();
}

/* Mistakes of the kind lost-message: a datagram is dropped at its receiver. */

enum {
	DATAGRAM_LENGTH = 64
};

static void send_datagram(void)
{
	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .wr_id = BLAMED_WR_ID, .length = DATAGRAM_LENGTH);
}

static void other_qkey(void)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_RTS, .qkey = QKEY };

	OPEN_TEST_PAIR(.ud = true);
	if (make_mistake)
		attr.qkey = QKEY + 1;
	EQUAL(ibv_modify_qp(responder->qp, &attr, IBV_QP_STATE | IBV_QP_QKEY), 0);
	post_recv(responder, 0, PAGE);
	send_datagram();
}

static void no_receive(void)
{
	OPEN_TEST_PAIR(.ud = true);
	if (!make_mistake)
		post_recv(responder, 0, PAGE);
	send_datagram();
}

/* The mistake is to forget the room for the GRH. */
static void short_receive(void)
{
	OPEN_TEST_PAIR(.ud = true);
	post_recv(responder, 0, make_mistake ? DATAGRAM_LENGTH : GRH_SIZE + DATAGRAM_LENGTH);
	send_datagram();
}

/*
 * The mistake of the kind queue-stuck: unsignaled WRs fill the send queue, which then never drains.
 */
static void never_signal(void)
{
	const int depth = 16;

	OPEN_TEST_PAIR(.selective_signaling = true, .depth = depth);
	for (int count = 1; count <= 4 * depth; count++) {
		bool is_signaled = !make_mistake && count % depth == 0;
		struct wr_params wr = WR(IBV_WR_RDMA_WRITE, .wr_id = BLAMED_WR_ID, .length = 8,
					 .send_flags = is_signaled ? IBV_SEND_SIGNALED : 0,
					 REMOTE_BUFFER(responder));

		if (post_wr(requester, wr) != 0)
			break;
		if (is_signaled)
			wait_for_wc(requester);
	}
}

/*
 * It is no mistake to exit with a WR outstanding. The MR and the AH are newer than the QP, so
 * ib_core destroys them first, and the checker must not blame the program for that.
 */
static void exit_with_outstanding_wr(void)
{
	OPEN_TEST_PAIR();
	requester->mr = MADE(ibv_reg_mr(requester->pd, requester->buffer, PAGE, READ_WRITE_ACCESS));
	EQUAL(ibv_destroy_ah(requester->ah), 0);
	requester->ah = MADE(create_ah(requester->pd, requester->gid));
	POST_WR(requester, IBV_WR_SEND, .length = 8);
}

/* The flags of a struct program. */
enum {
	/* The devices on which what the program does is a mistake. Both forms run there. */
	ON_EFA = 1 << EFA,
	ON_ROCE = 1 << ROCE,
	ON_BOTH = ON_EFA | ON_ROCE,
	/* The correct form runs on the other devices too. */
	CORRECT_FORM_EVERYWHERE = 1 << 4,
	/*
	 * The program posts RDMA reads or writes, which libefa's ibv_post_send() does not have. So
	 * on EFA it runs only with ibv_wr_*().
	 */
	USES_RDMA = 1 << 5,
	/* The finding names no WR. */
	NO_WR_ID = 1 << 6,
	NO_WR_ID_ON_EFA = 1 << 7,
};

#define PROGRAM(function, flags, finding_kind) { #function, function, flags, finding_kind }

static const struct program {
	const char *name;
	void (*run)(void);
	int flags;
	/* The kind of finding that the mistake must give, as --check names it. */
	const char *finding_kind;
} programs[] = {
	PROGRAM(reuse_buffer, ON_BOTH, "buffer-changed"),
	PROGRAM(reuse_large_buffer, ON_BOTH | USES_RDMA, "buffer-changed"),
	PROGRAM(reuse_buffer_of_datagram, ON_BOTH, "buffer-changed"),
	PROGRAM(deregister_source, ON_BOTH, "region-in-use"),
	PROGRAM(deregister_target, ON_BOTH | USES_RDMA, "region-in-use"),
	PROGRAM(deregister_receive, ON_BOTH | NO_WR_ID, "region-in-use"),
	PROGRAM(destroy_ah, ON_EFA, "region-in-use"),
	PROGRAM(send_from_replaced, ON_BOTH, "stale-region"),
	PROGRAM(send_from_unmapped, ON_BOTH, "stale-region"),
	PROGRAM(receive_into_replaced, ON_BOTH, "stale-region"),
	PROGRAM(write_to_replaced, ON_BOTH | USES_RDMA, "stale-region"),
	PROGRAM(overrun_cq, ON_BOTH | NO_WR_ID_ON_EFA, "cq-overrun"),
	PROGRAM(send_what_is_read, ON_BOTH | USES_RDMA, "missing-fence"),
	PROGRAM(send_what_is_fetched, ON_ROCE, "missing-fence"),
	PROGRAM(write_what_is_read, ON_BOTH | USES_RDMA, "data-race"),
	PROGRAM(write_twice, ON_BOTH | USES_RDMA, "data-race"),
	PROGRAM(write_twice_on_one_qp, ON_EFA | USES_RDMA | CORRECT_FORM_EVERYWHERE, "data-race"),
	PROGRAM(read_what_is_written, ON_BOTH | USES_RDMA, "data-race"),
	PROGRAM(other_mtu, ON_ROCE, "path-mismatch"),
	PROGRAM(other_psn, ON_ROCE, "path-mismatch"),
	PROGRAM(other_peer, ON_ROCE, "path-mismatch"),
	PROGRAM(more_reads, ON_ROCE, "path-mismatch"),
	PROGRAM(other_qkey, ON_BOTH, "lost-message"),
	PROGRAM(no_receive, ON_BOTH, "lost-message"),
	PROGRAM(short_receive, ON_BOTH, "lost-message"),
	PROGRAM(never_signal, ON_ROCE, "queue-stuck"),
	PROGRAM(exit_with_outstanding_wr, CORRECT_FORM_EVERYWHERE, ""),
};

/* Each program has up to four variants: with or without its mistake, by either way of posting. */
static const struct variant {
	bool make_mistake;
	bool use_post_send;
} variants[] = {
	{ .make_mistake = false, .use_post_send = false },
	{ .make_mistake = true, .use_post_send = false },
	{ .make_mistake = false, .use_post_send = true },
	{ .make_mistake = true, .use_post_send = true },
};

static bool runs_on_this_device(const struct program *program, const struct variant *variant)
{
	if (variant->use_post_send && (program->flags & USES_RDMA) && device_kind == EFA)
		return false;
	if (!variant->make_mistake && (program->flags & CORRECT_FORM_EVERYWHERE))
		return true;
	return program->flags & (1 << device_kind);
}

static bool finding_has_wr_id(const struct program *program)
{
	if (device_kind == EFA && (program->flags & NO_WR_ID_ON_EFA))
		return false;
	return !(program->flags & NO_WR_ID);
}

static void run_variant(const struct program *program, const struct variant *variant)
{
	make_mistake = variant->make_mistake;
	use_post_send = variant->use_post_send;
	printf("%s/%s %s %#x\n", program->name, use_post_send ? "post_send" : "wr",
	       make_mistake ? program->finding_kind : "none",
	       finding_has_wr_id(program) ? BLAMED_WR_ID : 0);
	fflush(stdout);
	program->run();
}

/*
 * mistake NUM_VARIANTS
 *
 * Numbers all the variants that run on this device, and runs the one whose number is FERRY_SEED
 * modulo NUM_VARIANTS. First prints what the runner should expect, as "PROGRAM/INTERFACE KIND
 * WR_ID". The kind of a correct form is "none". If no variant has that number, the tool prints
 * nothing.
 *
 * `ferry run --repeat N` runs its command N times, each with the next number in FERRY_SEED. So one
 * boot of the guest runs all the variants.
 *
 * A change to programs[] changes the numbering. tools/tests/src/check/mistakes.rs has each device's
 * number of variants, and tools/tests/steps/check.sh picks one variant by its number.
 */
TOOL(mistake)
{
	long chosen_number = atol(getenv("FERRY_SEED")) % atol(argument(0));
	long number = 0;

	for (size_t i = 0; i < COUNT(programs); i++) {
		for (size_t j = 0; j < COUNT(variants); j++) {
			if (!runs_on_this_device(&programs[i], &variants[j]))
				continue;
			if (number == chosen_number) {
				run_variant(&programs[i], &variants[j]);
				return;
			}
			number++;
		}
	}
}
