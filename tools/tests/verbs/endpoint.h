/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* A context with one of each object, and short ways to use it. */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include "harness.h"

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
/* With what only RoCE has. */
#define ROCE_ACCESS (ALL_ACCESS | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_FLUSH_GLOBAL)
/* For datagram QPs. */
#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define TO_RTS (IBV_QP_STATE | IBV_QP_SQ_PSN)

/* What the RoCE device does, and what rxe does instead. Documentation/reference/verbs.rst has why. */
#define BUT_RXE(roce, rxe) (device_kind == RXE ? (int)(rxe) : (int)(roce))

enum {
	QKEY = 0x1234,
	PAGE = 4096,
	HUGE_PAGE = 2 << 20,
	UD_HEADROOM = 40,
	RNR_FOREVER = 7
};

/*
 * What differs from a reliable QP of 64 entries that talks to itself, with a buffer of 64 KiB and
 * an AH to its own port. The QP is SRD on EFA, and else RC.
 */
struct wishes {
	bool ud, no_ah, no_rdma, channel, unsolicited, limit_rnr;
	int depth, vector, rnr_retry;
	size_t size;
	/* More of `EFADV_QP_FLAGS_*`. */
	uint16_t efa_flags;
	/* These are not for EFA. */
	bool uc, xrc, srq, on_demand, implicit, selective, timestamps;
	/* Posts by ibv_post_send() and not ibv_wr_*(). */
	bool classic;
	int cqe, sges, inline_bytes;
};

struct endpoint {
	struct wishes wishes;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_xrcd *xrcd;
	struct ibv_srq *srq;
	struct ibv_qp *qp;
	/* For XRC: what receives, while `qp` sends. */
	struct ibv_qp *target;
	struct ibv_ah *ah;
	struct ibv_mr *mr;
	uint8_t *buffer;
	union ibv_gid gid;
	/* What the QPs are given when they are started. A test may change it before that. */
	struct ibv_qp_attr attr;
	/* Where requests go. */
	uint32_t peer_qpn;
	/* For XRC: the SRQ that they go to, and the QP that `target` answers. */
	uint32_t peer_srq, peer_initiator;
};

/* Fields that are 0 stand for the start of the endpoint's buffer and for its key. */
struct request {
	enum ibv_wr_opcode opcode;
	uint64_t id, address, remote;
	uint32_t length, lkey, rkey;
	/* Or the key to invalidate. */
	uint32_t immediate;
	unsigned int flags;
	/* For atomic operations. `operand` is added, swapped in or written. */
	uint64_t compare, operand;
	/* Binds a window to `rkey`. */
	struct ibv_mw *window;
	struct ibv_mw_bind_info binding;
};

#define OPEN(...) open_endpoint((struct wishes){ __VA_ARGS__ })
#define OPEN_PAIR(...) open_pair((struct wishes){ __VA_ARGS__ })
#define POST(ep, ...) EQUAL(post(ep, (struct request){ .opcode = __VA_ARGS__ }), 0)
/* These post a request, and give the `vendor_err` or the status of the next completion. */
#define OUTCOME(ep, ...) (POST(ep, __VA_ARGS__), next_completion(ep).vendor_err)
#define STATUS(ep, ...) (POST(ep, __VA_ARGS__), next_completion(ep).status)
#define REMOTE(ep) .remote = (uintptr_t)(ep)->buffer, .rkey = (ep)->mr->rkey

/* The next completion, which must have this status. */
#define COMPLETES(ep, expected)                          \
	({                                               \
		struct ibv_wc wc_ = next_completion(ep); \
		EQUAL(wc_.status, expected);             \
		wc_;                                     \
	})
#define SUCCEEDS(ep, ...) (POST(ep, __VA_ARGS__), COMPLETES(ep, IBV_WC_SUCCESS))
/* A request of `near` that must fail. A connection does not survive that, so it is made anew. */
#define FAILS(status, ...) (EQUAL(STATUS(near, __VA_ARGS__), IBV_WC_##status), join(near, far))

/* endpoint.c */

/* The two that open_pair() has joined. */
extern struct endpoint *near, *far;

struct ibv_context *open_device(void);
struct endpoint *open_endpoint(struct wishes wishes);
/* NULL, with errno set, if a verb fails. What had been made is then left to the process's end. */
struct endpoint *try_endpoint(struct wishes wishes);
void close_endpoint(struct endpoint *ep);
void open_pair(struct wishes wishes);
void close_pair(void);

struct ibv_qp *create_qp(struct endpoint *ep);
/* An XRC one if the endpoint has a domain. */
struct ibv_srq *create_srq(struct endpoint *ep);
/* With -1 for `fd`, the domain is the caller's alone. */
struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int flags);
struct ibv_qp *create_target(struct endpoint *ep);
struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid);
/* The address of another guest on EFA, whether or not it exists. */
union ibv_gid gid_of(const struct endpoint *ep, int guest);

/* connection.c */

struct ibv_qp_attr usual_attributes(const struct endpoint *ep);
int set_state(struct ibv_qp *qp, enum ibv_qp_state state);
enum ibv_qp_state state_of(struct ibv_qp *qp);
/* The attributes that a QP of `type` needs to enter INIT, RTR or RTS from the state before. */
int mask_for(enum ibv_qp_type type, enum ibv_qp_state state);
/* Takes one such step with one of the endpoint's QPs. */
int step_qp(struct endpoint *ep, struct ibv_qp *qp, enum ibv_qp_state state);
/* From RESET to RTS. */
int start_qp(struct endpoint *ep);
int restart_qp(struct endpoint *ep);
void aim(struct endpoint *ep, struct endpoint *at);
/* Points each at the other. Connected QPs are reset for that, so it also mends them. */
int try_join(struct endpoint *one, struct endpoint *other);
void join(struct endpoint *one, struct endpoint *other);

/* requests.c */

/* Adds a request between ibv_wr_start() and ibv_wr_complete(). */
void add_request(struct endpoint *ep, struct request request);
/* The request as ibv_post_send() takes it, with its buffer in `sge`. */
struct ibv_send_wr classic_request(struct endpoint *ep, struct request request,
				   struct ibv_sge *sge);
int post(struct endpoint *ep, struct request request);
/* To the SRQ, if there is one. */
int try_receive(struct endpoint *ep, uint64_t id, struct ibv_sge sge);
/* The offset into the endpoint's buffer is also the id. */
void post_receive(struct endpoint *ep, size_t offset, uint32_t length);
/* False if there is none within `limit` seconds. */
bool poll_for(struct endpoint *ep, struct ibv_wc *wc, double limit);
struct ibv_wc next_completion(struct endpoint *ep);
/* Leaves the extended CQ at its next completion, which must be a success. */
void start_poll(struct endpoint *ep);
/* Whether no completion comes for a while. */
bool stays_quiet(struct endpoint *ep);
/* Moves verified data between joined endpoints by a send, and a write and a read if they can. */
bool exchange(struct endpoint *one, struct endpoint *other, uint32_t seed);
void expect_working_device(void);

/* events.c */

enum {
	NO_EVENT = -1
};

/* Acknowledges the next asynchronous event, and gives its type. It must be about `object`, if any. */
int event_within(struct ibv_context *context, const void *object, double limit);
/* `type` may be NO_EVENT. */
#define EXPECT_EVENT(ep, object, type) \
	EQUAL(event_within((ep)->context, object, (int)(type) == NO_EVENT ? 0.1 : 30), type)
/* Takes and acknowledges the CQ's event, if one comes within `limit` seconds. */
bool is_notified(struct endpoint *ep, double limit);

#endif
