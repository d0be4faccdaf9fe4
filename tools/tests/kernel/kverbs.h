/* SPDX-License-Identifier: GPL-2.0 */
/* What the cases of ferry_kverbs_test share. One case runs for each load of the module. */

#ifndef FERRY_KVERBS_H
#define FERRY_KVERBS_H

/* KBUILD_MODNAME holds the whole path of a module that has several files. */
#define TEST_NAME "ferry_kverbs_test"
#define pr_fmt(fmt) TEST_NAME ": " fmt

#include <linux/delay.h>
#include <linux/module.h>
#include <rdma/efa_verbs.h>
#include <rdma/ib_verbs.h>

#define REMOTE_ACCESS (IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE | IB_ACCESS_REMOTE_ATOMIC)
#define QKEY 0x4b564552
#define TIMEOUT (30 * HZ)

#define REQUESTS 256
#define SLOT_SIZE 256
#define MEMORY_SIZE (REQUESTS * SLOT_SIZE)
#define MESSAGE_SIZE 96
/* exchange() uses the requests below FIRST_SPARE. */
#define MAX_CHAIN 64
#define FIRST_SPARE (2 * MAX_CHAIN)

/* A failed check ends the case. Whatever the rig holds by then is freed with the rig. */
#define CHECK(condition)                                                               \
	do {                                                                           \
		if (!(condition)) {                                                    \
			pr_err("%s:%d: failed: %s\n", __func__, __LINE__, #condition); \
			return -EINVAL;                                                \
		}                                                                      \
	} while (0)

#define CHECK_EQ(actual, expected)                                                          \
	do {                                                                                \
		long long is = (actual), wanted = (expected);                               \
		if (is != wanted) {                                                         \
			pr_err("%s:%d: failed: %s is %lld, not %lld\n", __func__, __LINE__, \
			       #actual, is, wanted);                                        \
			return -EINVAL;                                                     \
		}                                                                           \
	} while (0)

#define TRY(call) CHECK_EQ(call, 0)

/* A send WR, in the layout of its QP's type. */
union any_send_wr {
	struct ib_send_wr wr;
	struct ib_ud_wr ud;
	struct ib_srd_wr srd;
	struct ib_srd_rdma_wr srd_rdma;
};

/* A work request, with a slot of the rig's memory to itself. */
struct request {
	struct ib_cqe cqe;
	union any_send_wr send;
	struct ib_recv_wr recv;
	struct ib_sge sge[8];
	/* The same at odd addresses. */
	struct {
		u8 offset;
		union any_send_wr send;
		struct ib_recv_wr recv;
		struct ib_sge sge[8];
	} __packed packed;
	u8 *bytes;
	dma_addr_t dma;
	bool pending;
	struct ib_wc wc;
};

enum cq_kind {
	/* From ib_alloc_cq(). */
	CQ_SOFTIRQ,
	CQ_WORKQUEUE,
	CQ_DIRECT,
	/* From ib_create_cq(): polled only by a wait, or else in its handler. */
	CQ_MANUAL,
	CQ_HANDLER,
};

struct rig {
	struct ib_device *device;
	/* SRD on EFA, and else RC. */
	enum ib_qp_type reliable;
	struct ib_pd *pd;
	/* Points at the device's own port. */
	struct rdma_ah_attr ah_attr;
	struct ib_ah *ah;
	struct ib_mr *mr;
	struct ib_cq *cq;
	enum cq_kind cq_kind;
	/* If there is one, QPs are made with it and receives go to it. */
	struct ib_srq *srq;
	struct ib_qp *qp[2];
	u8 *memory;
	dma_addr_t dma;
	struct request *requests;
	u32 sequence;
	/* Lists of requests are posted from packed structures, as iSER's are. */
	bool packs;
	wait_queue_head_t wait;
	/* Ends all waits. */
	bool stopping;
	atomic_long_t completed;
	/* Completions of requests that were not pending, and events of a destroyed CQ. */
	atomic_t surplus;
};

extern struct rig rig;
extern unsigned int rounds;

static inline bool on_efa(void)
{
	return rig.reliable == EFA_QPT_SRD;
}

int rig_open(struct ib_device *device);
void rig_close(void);

int open_cq(enum cq_kind kind, int depth);
void close_cq(void);
struct ib_qp *create_qp(enum ib_qp_type type, u32 sends, u32 receives);
int move_qp(struct ib_qp *qp, enum ib_qp_state state);
int start_qp(struct ib_qp *qp);
int open_qp(int index, enum ib_qp_type type, u32 sends, u32 receives);
int join_qps(void);
void close_qp(int index);

void fill(u8 *bytes, size_t length, u32 seed);
bool matches(const u8 *bytes, size_t length, u32 seed);

struct request *prepare_send(int index, struct ib_qp *to, u32 seed);
struct request *prepare_recv(int index);
int post_send(struct ib_qp *qp, struct ib_send_wr *wr, const struct ib_send_wr **bad);
int post_recv(struct ib_qp *qp, struct ib_recv_wr *wr, const struct ib_recv_wr **bad);
int post_sends(struct ib_qp *qp, int first, int count, u32 seed);
int post_recvs(struct ib_qp *qp, int first, int count);

int pending(int first, int count);
void forget(int first, int count);
int wait_for(int first, int count, long timeout);
int wait_for_data(int index, u32 seed);
int run_request(struct ib_qp *qp, struct ib_send_wr *wr, enum ib_wc_status status);
int exchange(struct ib_qp *qp, int count);

int case_ud(void);
int case_errors(void);
int case_chain(void);
int case_packed(void);
int case_drain(void);
int case_stale(void);
int case_wrap(void);
int case_storm(void);
int case_registration(void);
int case_atomics(void);
int case_masked_atomics(void);
int case_query_ah(void);
int case_unsignalled(void);
int case_srq(void);
int case_port(void);

#endif
