/* SPDX-License-Identifier: GPL-2.0 */
/* A context with one of each object, and short ways to use it. */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include "harness.h"

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

#define ALL_ACCESS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define TO_INIT (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define TO_RTS (IBV_QP_STATE | IBV_QP_SQ_PSN)

enum {
	QKEY = 0x1234,
	PAGE = 4096,
	HUGE_PAGE = 2 << 20,
	UD_HEADROOM = 40,
	RNR_FOREVER = 7
};

/* What differs from an SRD QP of 64 entries with a buffer of 64 KiB and an AH to its own port. */
struct wishes {
	bool ud, no_ah, no_rdma, channel, unsolicited, limit_rnr;
	int depth, vector, rnr_retry;
	size_t size;
};

struct endpoint {
	struct wishes wishes;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_ah *ah;
	struct ibv_mr *mr;
	uint8_t *buffer;
	union ibv_gid gid;
	/* Where requests go, through `ah`. At first it is this endpoint's own QP. */
	uint32_t peer_qpn;
};

/* Fields that are 0 stand for the start of the endpoint's buffer and for its key. */
struct request {
	enum ibv_wr_opcode opcode;
	uint64_t id, address, remote;
	uint32_t length, lkey, rkey, immediate;
};

#define OPEN(...) open_endpoint((struct wishes){ __VA_ARGS__ })
#define POST(ep, ...) EQUAL(post(ep, (struct request){ .opcode = __VA_ARGS__ }), 0)
/* Posts a request and gives the `vendor_err` of the next completion. */
#define OUTCOME(ep, ...) (POST(ep, __VA_ARGS__), next_completion(ep).vendor_err)
#define REMOTE(ep) .remote = (uintptr_t)(ep)->buffer, .rkey = (ep)->mr->rkey

struct ibv_context *open_device(void);
struct endpoint *open_endpoint(struct wishes wishes);
/* NULL, with errno set, if a verb fails. What had been made is then left to the process's end. */
struct endpoint *try_endpoint(struct wishes wishes);
void close_endpoint(struct endpoint *ep);
/* Points each at the other. */
void join(struct endpoint *one, struct endpoint *other);

struct ibv_qp *create_qp(struct endpoint *ep);
int set_state(struct ibv_qp *qp, enum ibv_qp_state state);
/* From RESET to RTS. */
int start_qp(struct ibv_qp *qp, struct wishes wishes);
struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid);
/* The address of another guest, whether or not it exists. */
union ibv_gid gid_of(const struct endpoint *ep, int guest);

/* Adds a request between ibv_wr_start() and ibv_wr_complete(). */
void add_request(struct endpoint *ep, struct request request);
int post(struct endpoint *ep, struct request request);
void post_receive(struct endpoint *ep, size_t offset, uint32_t length);
/* False if there is none within `limit` seconds. */
bool poll_for(struct endpoint *ep, struct ibv_wc *wc, double limit);
struct ibv_wc next_completion(struct endpoint *ep);
/* Moves verified data between two joined endpoints by a send, a write and a read. */
bool exchange(struct endpoint *one, struct endpoint *other, uint32_t seed);
void expect_working_device(void);
/* Waits for IBV_EVENT_DEVICE_FATAL, and acknowledges it. */
void expect_fatal_event(struct ibv_context *context);

/* `length` bytes of addresses that repeat ALIASED bytes of huge pages. */
enum {
	ALIASED = 7 * HUGE_PAGE
};
uint8_t *alias_huge_pages(size_t length);

/* A mapping of the device file. */
struct mapping {
	uint8_t *start;
	size_t length, offset;
	bool writable;
};

/* This process's mappings, by offset, which is the order in which the driver made them. */
size_t list_mappings(struct mapping *list, size_t room);
/* Of the only endpoint of this process. */
enum {
	CQ_RING,
	SQ_DOORBELL,
	SQ_RING,
	RQ_DOORBELL,
	RQ_RING,
	ENDPOINT_MAPPINGS
};

#endif
