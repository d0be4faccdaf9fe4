// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Programs with one mistake each, and their corrected twins, for `ferry run --check`. */

#include "endpoint.h"

#include <sys/mman.h>

enum {
	/* That of the request to blame. */
	ID = 0xbad,
	OTHER = 2 * PAGE
};

static bool is_wrong, is_classic;

#define PAIR(...) OPEN_PAIR(.classic = is_classic, __VA_ARGS__)

static void await_completions(struct endpoint *ep, int count)
{
	while (count--)
		next_completion(ep);
}

/* Only the twin waits for its request before `act`. */
#define TOO_EARLY(act)                              \
	do {                                        \
		await_completions(near, !is_wrong); \
		act;                                \
		await_completions(near, is_wrong);  \
	} while (0)

static void reuse_buffer(void)
{
	PAIR();
	/* A mistake is not always a program's first request. */
	for (uint32_t seed = 0; seed < 3; seed++) {
		post_receive(far, 0, PAGE);
		SUCCEEDS(near, IBV_WR_SEND, .length = 8);
	}
	post_receive(far, 0, PAGE);
	POST(near, IBV_WR_SEND, ID, .length = PAGE);
	TOO_EARLY(near->buffer[PAGE - 1] = 1);
}

static void reuse_large_buffer(void)
{
	PAIR(.size = 4 << 20);
	POST(near, IBV_WR_RDMA_WRITE, ID, .length = 4 << 20, REMOTE(far));
	TOO_EARLY(near->buffer[3 << 20] = 1);
}

/* Here the twin is right because its data is inline. */
static void reuse_buffer_of_datagram(void)
{
	PAIR(.ud = true);
	post_receive(far, 0, PAGE);
	POST(near, IBV_WR_SEND, ID, .length = 16, .flags = is_wrong ? 0 : IBV_SEND_INLINE);
	near->buffer[0] = 1;
	next_completion(near);
}

static void deregister_source(void)
{
	PAIR();
	post_receive(far, 0, PAGE);
	POST(near, IBV_WR_SEND, ID, .length = 64);
	TOO_EARLY(EQUAL(ibv_dereg_mr(near->mr), 0));
}

static void deregister_target(void)
{
	PAIR();
	POST(near, IBV_WR_RDMA_WRITE, ID, .length = 64, REMOTE(far));
	TOO_EARLY(EQUAL(ibv_dereg_mr(far->mr), 0));
}

static void deregister_receive(void)
{
	PAIR();
	post_receive(far, 0, PAGE);
	if (is_wrong)
		ibv_dereg_mr(far->mr);
	STATUS(near, IBV_WR_SEND, .length = 64);
}

static void destroy_ah(void)
{
	PAIR();
	post_receive(far, 0, PAGE);
	POST(near, IBV_WR_SEND, ID, .length = 64);
	TOO_EARLY(EQUAL(ibv_destroy_ah(near->ah), 0));
}

/* As free() and malloc() do with a large block. Only the twin registers it anew. */
static void replace_page(struct endpoint *ep)
{
	int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_POPULATE;

	CHECK(mmap(ep->buffer + PAGE, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED);
	if (!is_wrong)
		ep->mr = MADE(ibv_reg_mr(ep->pd, ep->buffer, ep->wishes.size, ALL_ACCESS));
}

static void send_from_replaced(void)
{
	PAIR();
	replace_page(near);
	post_receive(far, 0, PAGE);
	SUCCEEDS(near, IBV_WR_SEND, ID, (uintptr_t)near->buffer + PAGE - 8, .length = 16);
}

static void send_from_unmapped(void)
{
	PAIR();
	EQUAL(munmap(near->buffer + (is_wrong ? 0 : PAGE), PAGE), 0);
	post_receive(far, 0, PAGE);
	SUCCEEDS(near, IBV_WR_SEND, ID, .length = 16);
}

static void receive_into_replaced(void)
{
	PAIR();
	replace_page(far);
	EQUAL(try_receive(far, ID,
			  (struct ibv_sge){ (uintptr_t)far->buffer, 2 * PAGE, far->mr->lkey }),
	      0);
	SUCCEEDS(near, IBV_WR_SEND, .length = 16);
}

static void write_to_replaced(void)
{
	PAIR();
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, .length = 2 * PAGE, REMOTE(far));
	replace_page(far);
	SUCCEEDS(near, IBV_WR_RDMA_WRITE, ID, .length = 2 * PAGE, REMOTE(far));
}

static void overrun_cq(void)
{
	struct endpoint *sink = OPEN(.depth = 256);

	near = OPEN(.classic = is_classic, .cqe = 8);
	join(near, sink);
	for (int lap = 0; lap < (is_wrong ? 1 : 3); lap++) {
		for (int i = 0; i < near->cq->cqe + is_wrong; i++) {
			post_receive(sink, 0, PAGE);
			POST(near, IBV_WR_SEND, ID, .length = 8);
			next_completion(sink);
		}
		await_completions(near, is_wrong ? 0 : near->cq->cqe);
	}
	stays_quiet(sink);
}

/* On EFA, which has no fence, the twin waits. */
static void then(struct request request)
{
	bool waits = !is_wrong && device_kind == EFA;

	await_completions(near, waits);
	request.flags = is_wrong || waits ? 0 : IBV_SEND_FENCE;
	EQUAL(post(near, request), 0);
	await_completions(near, 2 - waits);
}

static void send_what_is_read(void)
{
	PAIR();
	fill(far->buffer, 64, 1);
	post_receive(far, OTHER, PAGE);
	POST(near, IBV_WR_RDMA_READ, .length = 64, REMOTE(far));
	then((struct request){ IBV_WR_SEND, ID, .length = 64 });
	CHECK(is_wrong || filled(far->buffer + OTHER, 64, 1));
}

static void send_what_is_fetched(void)
{
	PAIR();
	far->buffer[0] = 7;
	post_receive(far, OTHER, PAGE);
	POST(near, IBV_WR_ATOMIC_FETCH_AND_ADD, .length = 8, .operand = 1, REMOTE(far));
	then((struct request){ IBV_WR_SEND, ID, .length = 8 });
	CHECK(is_wrong || far->buffer[OTHER] == 7);
}

static void write_what_is_read(void)
{
	PAIR();
	POST(near, IBV_WR_RDMA_READ, .length = 64, REMOTE(far));
	then((struct request){ IBV_WR_RDMA_WRITE, ID, (uintptr_t)near->buffer + OTHER, .length = 64,
			       REMOTE(far) });
}

/* Another QP of `near`, which goes to another of `far`. */
static struct endpoint *second_qp(void)
{
	static struct endpoint ends[2];

	ends[0] = *near;
	ends[1] = *far;
	for (int i = 0; i < 2; i++) {
		ends[i].qp = MADE(create_qp(&ends[i]));
		EQUAL(device_kind == EFA ? start_qp(&ends[i]) : 0, 0);
	}
	join(&ends[0], &ends[1]);
	return &ends[0];
}

/* The twin writes the same data twice. */
static void write_twice(void)
{
	struct endpoint *other;

	PAIR();
	other = second_qp();
	fill(near->buffer, PAGE, 1);
	fill(near->buffer + OTHER, PAGE, 1 + is_wrong);
	POST(near, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE(far));
	POST(other, IBV_WR_RDMA_WRITE, ID, (uintptr_t)near->buffer + OTHER, .length = PAGE,
	     REMOTE(far));
	await_completions(near, 2);
}

/* SRD gives one QP's requests no order, and RC does. */
static void write_twice_on_one_qp(void)
{
	bool waits = !is_wrong && device_kind == EFA;

	PAIR();
	near->buffer[OTHER] = 1;
	POST(near, IBV_WR_RDMA_WRITE, .length = 8, REMOTE(far));
	await_completions(near, waits);
	POST(near, IBV_WR_RDMA_WRITE, ID, (uintptr_t)near->buffer + OTHER, .length = 8,
	     REMOTE(far));
	await_completions(near, 2 - waits);
	CHECK(is_wrong || far->buffer[0] == 1);
}

static void read_what_is_written(void)
{
	struct endpoint *other;

	PAIR();
	other = second_qp();
	POST(near, IBV_WR_RDMA_WRITE, .length = PAGE, REMOTE(far));
	TOO_EARLY(POST(other, IBV_WR_RDMA_READ, ID, (uintptr_t)near->buffer + OTHER, .length = 8,
		       REMOTE(far)));
	next_completion(near);
}

#define MISCONNECT(name, change)                                              \
	static void name(void)                                                \
	{                                                                     \
		PAIR();                                                       \
		near->attr.timeout = 10;                                      \
		if (is_wrong)                                                 \
			change;                                               \
		EQUAL(restart_qp(near), 0);                                   \
		STATUS(near, IBV_WR_RDMA_READ, ID, .length = 8, REMOTE(far)); \
	}

MISCONNECT(other_mtu, near->attr.path_mtu = IBV_MTU_512)
MISCONNECT(other_psn, near->attr.sq_psn = 5)
MISCONNECT(other_peer, near->peer_qpn++)
MISCONNECT(more_reads, near->attr.max_rd_atomic = 8)

static void send_datagram(uint32_t room)
{
	if (room)
		post_receive(far, 0, room);
	SUCCEEDS(near, IBV_WR_SEND, ID, .length = 64);
}

static void other_qkey(void)
{
	struct ibv_qp_attr attr = { IBV_QPS_RTS, .qkey = QKEY + is_wrong };

	PAIR(.ud = true);
	EQUAL(ibv_modify_qp(far->qp, &attr, IBV_QP_STATE | IBV_QP_QKEY), 0);
	send_datagram(PAGE);
}

static void no_receive(void)
{
	PAIR(.ud = true);
	send_datagram(is_wrong ? 0 : PAGE);
}

static void short_receive(void)
{
	PAIR(.ud = true);
	send_datagram(is_wrong ? 64 : 64 + UD_HEADROOM);
}

static void never_signal(void)
{
	PAIR(.selective = true, .depth = 16);
	for (int i = 1; i <= 64; i++) {
		unsigned int flags = !is_wrong && i % 16 == 0 ? IBV_SEND_SIGNALED : 0;

		if (post(near, (struct request){ IBV_WR_RDMA_WRITE, ID, .length = 8, .flags = flags,
						 REMOTE(far) }))
			break;
		await_completions(near, flags != 0);
	}
}

/* It is no mistake to be killed, or to end, with requests outstanding. */
static void leave_requests(void)
{
	PAIR();
	near->mr = MADE(ibv_reg_mr(near->pd, near->buffer, PAGE, ALL_ACCESS));
	EQUAL(ibv_destroy_ah(near->ah), 0);
	near->ah = MADE(create_ah(near->pd, near->gid));
	POST(near, IBV_WR_SEND, .length = 8);
}

enum {
	/* Where a row has a mistake. */
	ON_EFA = 1 << EFA,
	ON_ROCE = 1 << ROCE,
	BOTH = ON_EFA | ON_ROCE,
	/* EFA's provider has only sends for ibv_post_send(). */
	RDMA = 1 << 4,
	/* Its twin runs on both all the same. */
	TWIN = 1 << 5,
	/* The finding names no request. */
	NO_ID = 1 << 6,
	NO_ID_ON_EFA = 1 << 7,
};

#define ROW(run, flags, kind) { #run, run, flags, kind }

static const struct {
	const char *name;
	void (*run)(void);
	int flags;
	const char *kind;
} rows[] = {
	ROW(reuse_buffer, BOTH, "buffer-changed"),
	ROW(reuse_large_buffer, BOTH | RDMA, "buffer-changed"),
	ROW(reuse_buffer_of_datagram, BOTH, "buffer-changed"),
	ROW(deregister_source, BOTH, "region-in-use"),
	ROW(deregister_target, BOTH | RDMA, "region-in-use"),
	ROW(deregister_receive, BOTH | NO_ID, "region-in-use"),
	ROW(destroy_ah, ON_EFA, "region-in-use"),
	ROW(send_from_replaced, BOTH, "stale-region"),
	ROW(send_from_unmapped, BOTH, "stale-region"),
	ROW(receive_into_replaced, BOTH, "stale-region"),
	ROW(write_to_replaced, BOTH | RDMA, "stale-region"),
	ROW(overrun_cq, BOTH | NO_ID_ON_EFA, "cq-overrun"),
	ROW(send_what_is_read, BOTH | RDMA, "missing-fence"),
	ROW(send_what_is_fetched, ON_ROCE, "missing-fence"),
	ROW(write_what_is_read, BOTH | RDMA, "data-race"),
	ROW(write_twice, BOTH | RDMA, "data-race"),
	ROW(write_twice_on_one_qp, ON_EFA | RDMA | TWIN, "data-race"),
	ROW(read_what_is_written, BOTH | RDMA, "data-race"),
	ROW(other_mtu, ON_ROCE, "path-mismatch"),
	ROW(other_psn, ON_ROCE, "path-mismatch"),
	ROW(other_peer, ON_ROCE, "path-mismatch"),
	ROW(more_reads, ON_ROCE, "path-mismatch"),
	ROW(other_qkey, BOTH, "lost-message"),
	ROW(no_receive, BOTH, "lost-message"),
	ROW(short_receive, BOTH, "lost-message"),
	ROW(never_signal, ON_ROCE, "queue-stuck"),
	ROW(leave_requests, TWIN, ""),
};

/*
 * Runs the variant that the round's seed picks, and first prints "NAME/API KIND ID" for it. A twin's
 * kind is "none". Past the last variant it prints nothing.
 */
TOOL(mistake)
{
	long left = atol(getenv("FERRY_SEED")) % atol(argument(0));

	for (size_t at = 0; at < 4 * COUNT(rows); at++) {
		int flags = rows[at / 4].flags;
		bool has_id = !(flags & NO_ID || (flags & NO_ID_ON_EFA && device_kind == EFA));

		is_wrong = at & 1;
		is_classic = at & 2;
		if (!(flags & 1 << device_kind || (flags & TWIN && !is_wrong)) ||
		    (is_classic && flags & RDMA && device_kind == EFA) || left--)
			continue;
		printf("%s/%s %s %#x\n", rows[at / 4].name, is_classic ? "post_send" : "wr",
		       is_wrong ? rows[at / 4].kind : "none", has_id ? ID : 0);
		fflush(stdout);
		rows[at / 4].run();
		return;
	}
}
