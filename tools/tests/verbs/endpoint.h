/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * The helpers for verbs that all tests use.
 *
 * An endpoint is an open device with one of each verbs object and a registered buffer. Most tests
 * open a pair of connected endpoints, `requester` and `responder`, post WRs, and check the work
 * completions (WCs):
 *
 *	OPEN_PAIR(.uc = true);
 *	post_recv(responder, 0, PAGE);
 *	EXPECT_WR_SUCCESS(requester, IBV_WR_SEND, .length = 8);
 *	EXPECT_WC(responder, IBV_WC_SUCCESS);
 *
 * A test runs in a QEMU guest, on one of three devices: the emulated AWS EFA, Ferry's own emulated
 * RoCE device, or rxe (the kernel's Soft-RoCE). harness.h has the macros that define and check
 * tests.
 */
#ifndef ENDPOINT_H
#define ENDPOINT_H

#include "harness.h"

#include <infiniband/efadv.h>
#include <infiniband/verbs.h>

/* READ_WRITE_ACCESS works on every device. ROCE_ACCESS adds the flags that EFA lacks. */
#define READ_WRITE_ACCESS \
	(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE)
#define ROCE_ACCESS (READ_WRITE_ACCESS | IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_FLUSH_GLOBAL)

/* The attribute masks that take a UD or SRD QP to INIT and to RTS. */
#define DATAGRAM_INIT_MASK (IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY)
#define DATAGRAM_RTS_MASK (IBV_QP_STATE | IBV_QP_SQ_PSN)

/*
 * Selects the expected result where Ferry's RoCE device and rxe differ.
 * Documentation/reference/verbs.rst explains each difference.
 */
#define FERRY_OR_RXE(ferry, rxe) (device_kind == RXE ? (int)(rxe) : (int)(ferry))

/* How long a test waits to see that something does not happen. */
#define QUIET_SECONDS 0.1

/*
 * Multiplying by this odd constant, about 2^32 divided by the golden ratio, scatters consecutive
 * numbers over 32 bits.
 */
#define HASH_MULTIPLIER 2654435761u

/*
 * Turns a valid lkey or rkey of the RoCE device or rxe into one that no MR has. On EFA the result
 * could be another MR's key.
 */
#define WRONG_KEY(key) ((key) ^ 1)

/* A multicast GID, for tests to which any group will do. */
#define ANY_MULTICAST_GID ((union ibv_gid){ .raw = { 0xff, 0x0e } })

enum {
	PORT_NUM = 1,
	/* The qkey of every UD and SRD QP. Its value is arbitrary. */
	QKEY = 0x1234,
	PAGE_SHIFT = 12,
	PAGE = 1 << PAGE_SHIFT,
	HUGE_PAGE = 2 << 20,
	/* Every UD receive buffer starts with room for a global routing header. */
	GRH_SIZE = 40,
	/* This rnr_retry means that the requester never gives up. */
	RNR_RETRY_FOREVER = 7,
	PSN_MASK = 0xffffff,
	/* No test creates enough QPs for one to get this number. */
	UNUSED_QP_NUM = 0x7abc,
	/* No test opens enough files for one to get this number. */
	UNUSED_FD = 999,
};

/* The values of ibv_req_notify_cq()'s argument solicited_only. */
enum {
	ANY_COMPLETION = 0,
	SOLICITED_ONLY = 1,
};

/* What an endpoint gets where its options are 0. */
enum {
	DEFAULT_DEPTH = 64,
	DEFAULT_BUFFER_SIZE = 64 << 10,
	DEFAULT_MAX_SEND_SGE = 2,
	DEFAULT_MAX_RECV_SGE = 3,
	DEFAULT_MAX_INLINE_DATA = 32,
};

/*
 * How to create an endpoint. With no option set, it has a reliable QP (SRD on EFA, and otherwise
 * RC) in RTS that is connected to itself and signals every WR.
 */
struct endpoint_options {
	/* The QP's transport, if not the default. Of these three, EFA has only UD. */
	bool ud;
	bool uc;
	bool xrc;
	/* Receives are posted to an SRQ. */
	bool srq;
	/* The QP's max_send_wr and max_recv_wr, and the SRQ's max_wr. */
	int depth;
	/* The QP's max_send_sge and max_recv_sge. */
	int max_sge;
	int max_inline_data;
	/* Only WRs with IBV_SEND_SIGNALED complete. EFA requires every WR to be signaled. */
	bool selective_signaling;
	/* The QP gets `rnr_retry` in place of RNR_RETRY_FOREVER. */
	bool set_rnr_retry;
	int rnr_retry;
	/* The QP can post only sends and receives, and the MR allows no remote access. */
	bool no_rdma;
	/* Send WRs are posted by ibv_post_send(), and not by ibv_wr_*(). */
	bool use_post_send;
	/* No AH is created. Otherwise the endpoint has one for its own port. */
	bool no_ah;

	/* The CQ's size. The default is four times `depth`. */
	int cqe;
	/* The CQ has a completion channel. */
	bool comp_channel;
	int comp_vector;
	/* The CQ records when each completion was written. */
	bool timestamps;

	size_t buffer_size;
	/* The MR uses on-demand paging, and covers the buffer. */
	bool on_demand;
	/* The MR uses on-demand paging, and covers the whole address space. */
	bool implicit_odp;

	/* On EFA, a write with immediate data needs no posted receive. */
	bool unsolicited_write_recv;
	/* Further EFADV_QP_FLAGS_* for an SRD QP. */
	uint16_t efa_qp_flags;
};

/* An open device with one of each object. Objects that the options do not ask for are NULL. */
struct endpoint {
	struct endpoint_options options;
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	/* The one CQ of both work queues, in both of its forms. */
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_xrcd *xrcd;
	struct ibv_srq *srq;
	/* With XRC, `qp` only sends and `xrc_recv_qp` receives. */
	struct ibv_qp *qp;
	struct ibv_qp *xrc_recv_qp;
	struct ibv_ah *ah;
	/* The buffer starts as zeros, and `mr` covers it. */
	uint8_t *buffer;
	struct ibv_mr *mr;
	/* The port's first GID. */
	union ibv_gid gid;
	/* The attributes for ibv_modify_qp(). A test may change them, and then connect again. */
	struct ibv_qp_attr attr;
	/* The QP that this endpoint sends to. */
	uint32_t dest_qp_num;
	/* With XRC, the SRQ that this endpoint sends to, and the QP that `xrc_recv_qp` answers. */
	uint32_t remote_srqn;
	uint32_t peer_xrc_send_qp_num;
};

/*
 * Describes a send WR with at most one SGE, whichever interface posts it. `length` defaults to 0.
 * No device checks the rkey or the remote address of an RDMA write or read of 0 bytes, so such a WR
 * succeeds without REMOTE_BUFFER().
 */
struct wr_params {
	enum ibv_wr_opcode opcode;
	uint64_t wr_id;
	unsigned int send_flags;
	/* The SGE. By default `addr` is the start of the endpoint's buffer, and `lkey` its MR's. */
	uint64_t addr;
	uint32_t length;
	uint32_t lkey;
	uint64_t remote_addr;
	/* For IBV_WR_BIND_MW, this is the MW's new rkey. */
	uint32_t rkey;
	/* The immediate data, in host byte order. */
	uint32_t imm_data;
	uint32_t invalidate_rkey;
	/* What a compare-and-swap compares with. */
	uint64_t compare;
	/* What an atomic operation adds, swaps in or writes. */
	uint64_t operand;
	struct ibv_mw *mw;
	struct ibv_mw_bind_info bind_info;
};

/* The arguments of these macros are fields of struct endpoint_options. */
#define OPEN_ENDPOINT(...) open_endpoint((struct endpoint_options){ __VA_ARGS__ })
#define TRY_OPEN_ENDPOINT(...) try_open_endpoint((struct endpoint_options){ __VA_ARGS__ })
#define OPEN_PAIR(...) open_pair((struct endpoint_options){ __VA_ARGS__ })

/* Here and in the macros below, "..." is an opcode and then other fields of struct wr_params. */
#define WR(...) ((struct wr_params){ .opcode = __VA_ARGS__ })

/* The fields of struct wr_params that address the start of an endpoint's buffer by RDMA. */
#define REMOTE_BUFFER(ep) .remote_addr = (uintptr_t)(ep)->buffer, .rkey = (ep)->mr->rkey

/* Posts a send WR, which must be accepted. */
#define POST_WR(ep, ...) EQUAL(post_wr(ep, WR(__VA_ARGS__)), 0)

/* Posts a send WR, and evaluates to the endpoint's next WC. */
#define RUN_WR(ep, ...)                   \
	({                                \
		POST_WR(ep, __VA_ARGS__); \
		wait_for_wc(ep);          \
	})

/* Waits for the endpoint's next WC, which must have the given status, and evaluates to the WC. */
#define EXPECT_WC(ep, expected_status)               \
	({                                           \
		struct ibv_wc wc_ = wait_for_wc(ep); \
		EQUAL(wc_.status, expected_status);  \
		wc_;                                 \
	})

/* Posts a send WR, which must complete with the given status, and evaluates to the WC. */
#define EXPECT_WR_STATUS(ep, expected_status, ...) \
	({                                         \
		POST_WR(ep, __VA_ARGS__);          \
		EXPECT_WC(ep, expected_status);    \
	})

#define EXPECT_WR_SUCCESS(ep, ...) EXPECT_WR_STATUS(ep, IBV_WC_SUCCESS, __VA_ARGS__)

/*
 * Posts a send WR on `requester`, which must fail with the given status. A connected QP does not
 * survive that, so the pair is then connected again.
 */
#define EXPECT_ERROR_AND_RECONNECT(expected_status, ...)                   \
	do {                                                               \
		EXPECT_WR_STATUS(requester, expected_status, __VA_ARGS__); \
		connect_endpoints(requester, responder);                   \
	} while (0)

/* endpoint.c creates and destroys objects. */

/* The endpoints of open_pair(). They are named for their usual roles, but either can send. */
extern struct endpoint *requester;
extern struct endpoint *responder;

/* Opens the guest's RDMA device. Returns NULL, with errno set, if that fails. */
struct ibv_context *open_device(void);
/* Returns NULL, with errno set, if a verb fails. The objects created so far are then leaked. */
struct endpoint *try_open_endpoint(struct endpoint_options options);
struct endpoint *open_endpoint(struct endpoint_options options);
/* Destroys all of an endpoint's objects, and fails the test if one cannot be destroyed. */
void close_endpoint(struct endpoint *ep);
/* Opens `requester` and `responder` with the same options, and connects them. */
void open_pair(struct endpoint_options options);
void close_pair(void);

/*
 * create_qp(), create_xrc_recv_qp() and create_srq() create a further object as the endpoint's
 * options describe it, without storing it in the endpoint. Like verbs, they return NULL on failure.
 * The SRQ is of XRC if the endpoint has an XRCD.
 */
struct ibv_qp *create_qp(struct endpoint *ep);
struct ibv_qp *create_xrc_recv_qp(struct endpoint *ep);
struct ibv_srq *create_srq(struct endpoint *ep);

/* Opens the XRCD that belongs to the file `fd`. `oflags` are O_CREAT and O_EXCL. */
struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int oflags);
/* Creates an XRCD that has no file, and so cannot be shared. */
struct ibv_xrcd *create_private_xrcd(struct ibv_context *context);
struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid dgid);
/*
 * Returns the GID on EFA of the guest with the number `guest` (1 for guest1), whether or not that
 * guest exists.
 */
union ibv_gid efa_gid_of_guest(const struct endpoint *ep, int guest);

/* connection.c changes the states of QPs. Functions that return an int return 0 or an errno. */

struct ibv_qp_attr default_qp_attr(const struct endpoint *ep);
/* Calls ibv_modify_qp() with IBV_QP_STATE as the only attribute. */
int set_qp_state(struct ibv_qp *qp, enum ibv_qp_state state);
enum ibv_qp_state query_qp_state(struct ibv_qp *qp);
/* Returns the attribute mask that a QP needs to enter INIT, RTR or RTS from the state before. */
int required_attr_mask(enum ibv_qp_type type, enum ibv_qp_state state);
/* Moves a QP to INIT, RTR or RTS, with the endpoint's attributes and destination. */
int move_qp(struct endpoint *ep, struct ibv_qp *qp, enum ibv_qp_state state);
/* Takes the endpoint's QPs from RESET to RTS. */
int move_to_rts(struct endpoint *ep);
/* Takes the endpoint's QPs from any state to RESET, and then to RTS. */
int reset_and_move_to_rts(struct endpoint *ep);
/*
 * Makes `peer` the destination of `ep`. For a connected QP, the change takes effect when the QP
 * next enters RTR.
 */
void set_destination(struct endpoint *ep, struct endpoint *peer);
/*
 * Makes each endpoint the other's destination. Connected QPs are taken through RESET to RTS, which
 * also brings them out of the error state, and applies changes to `attr`.
 */
int try_connect_endpoints(struct endpoint *first, struct endpoint *second);
void connect_endpoints(struct endpoint *first, struct endpoint *second);

/* post_poll.c posts WRs and polls for their completions. */

/* Adds a send WR to the batch between ibv_wr_start() and ibv_wr_complete(). */
void add_wr(struct endpoint *ep, struct wr_params params);
/* Returns a WR for ibv_post_send(). The WR's sg_list is `sge`, which this function fills in. */
struct ibv_send_wr build_send_wr(struct endpoint *ep, struct wr_params params, struct ibv_sge *sge);
/* Posts one send WR, and returns 0 or an errno. */
int post_wr(struct endpoint *ep, struct wr_params params);
/* Returns an SGE for a part of the endpoint's buffer. */
struct ibv_sge buffer_sge(const struct endpoint *ep, size_t offset, uint32_t length);
/*
 * Posts a receive to the endpoint's SRQ if it has one, and else to its QP. Returns 0 or an errno.
 */
int try_post_recv(struct endpoint *ep, uint64_t wr_id, struct ibv_sge sge);
/* Posts a receive for a part of the endpoint's buffer. The offset is also the wr_id. */
void post_recv(struct endpoint *ep, size_t offset, uint32_t length);
/* Polls for one WC, and returns false if none comes within the timeout. */
bool poll_cq_within(struct endpoint *ep, struct ibv_wc *wc, double timeout_seconds);
/* Returns the next WC, whatever its status, and fails the test if none comes. */
struct ibv_wc wait_for_wc(struct endpoint *ep);
/* Repeats ibv_start_poll() on `cq_ex` until there is a completion, which must be a success. */
void start_poll(struct endpoint *ep);
/* Returns whether the CQ has no completion for QUIET_SECONDS. */
bool cq_stays_empty(struct endpoint *ep);
/*
 * Runs a send from `sender` to `peer`, and then an RDMA write and an RDMA read if the QP is
 * reliable and allows them. Returns false if a WR fails or does not complete within 5 s, and fails
 * the test if one succeeds with wrong data. The seed picks the lengths and the data.
 */
bool transfer_and_verify(struct endpoint *sender, struct endpoint *peer, uint32_t seed);
/* Checks that two new endpoints can be opened, move data and be closed. */
void expect_working_device(void);

/* events.c waits for asynchronous events and for completion events. */

enum {
	/* Stands for an event type when no event comes. */
	NO_EVENT = -1
};

/*
 * Takes and acknowledges the next asynchronous event, and returns its type, or NO_EVENT after the
 * timeout. Unless `object` is NULL, the event must be about that QP, CQ or SRQ.
 */
int get_async_event(struct ibv_context *context, const void *object, double timeout_seconds);

/* Checks the type of the next asynchronous event. With NO_EVENT, checks that none comes. */
#define EXPECT_EVENT(ep, object, type)                                                    \
	EQUAL(get_async_event((ep)->context, object,                                      \
			      (int)(type) == NO_EVENT ? QUIET_SECONDS : TIMEOUT_SECONDS), \
	      type)

#define EXPECT_NO_EVENT(ep) EXPECT_EVENT(ep, NULL, NO_EVENT)

/* Takes and acknowledges a completion event. Returns false if none comes within the timeout. */
bool get_cq_event(struct endpoint *ep, double timeout_seconds);

#endif
