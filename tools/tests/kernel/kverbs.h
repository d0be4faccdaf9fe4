/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The checks and helpers of ferry_kverbs_test, a module that tests the verbs of kernel clients.
 *
 * main.c runs one case each time the module is loaded. The cases are in cases.c and roce.c. They
 * work on the test rig of rig.c: one set of verbs objects on one device, whose QPs send to each
 * other or to themselves, and an array of slots, each of which has the memory for one WR and
 * records its completion.
 */

#ifndef FERRY_KVERBS_H
#define FERRY_KVERBS_H

/* Replaces KBUILD_MODNAME, which holds the whole path of a module that has several files. */
#define TEST_NAME "ferry_kverbs_test"
#define pr_fmt(fmt) TEST_NAME ": " fmt

#include <linux/delay.h>
#include <linux/module.h>
#include <rdma/efa_verbs.h>
#include <rdma/ib_verbs.h>

#define PORT_NUM 1
#define REMOTE_ACCESS (IB_ACCESS_REMOTE_READ | IB_ACCESS_REMOTE_WRITE | IB_ACCESS_REMOTE_ATOMIC)
/* The qkey of every UD and SRD QP. Its value is arbitrary. */
#define QKEY 0x4b564552
/* How long a case waits for something that must happen. */
#define TIMEOUT (30 * HZ)

#define NUM_SLOTS 256
/* The bytes of DMA memory that each slot has, and that all have together. */
#define SLOT_SIZE 256
#define MEMORY_SIZE (NUM_SLOTS * SLOT_SIZE)
/* The length of every send that prepare_send() makes. */
#define MESSAGE_SIZE 96
/* The most WRs that a case posts in one list. */
#define MAX_CHAIN 64
/* send_and_verify() uses only the slots below this index, so a case may use the others. */
#define FIRST_SPARE_SLOT (2 * MAX_CHAIN)

/* The QPs' max_send_sge and max_recv_sge. Both are also the emulated EFA's default limits. */
#define SEND_SGES 2
#define RECV_SGES 3
/* A slot has room for more SGEs than any QP takes. */
#define SLOT_SGES 8

/*
 * If one of these checks fails, it logs the place and returns -EINVAL from the calling function. A
 * case need not clean up, since rig_close() frees whatever the rig holds.
 */
#define CHECK(condition)                                                               \
	do {                                                                           \
		if (!(condition)) {                                                    \
			pr_err("%s:%d: failed: %s\n", __func__, __LINE__, #condition); \
			return -EINVAL;                                                \
		}                                                                      \
	} while (0)

#define CHECK_EQ(actual, expected)                                                          \
	do {                                                                                \
		long long actual_value = (actual);                                          \
		long long expected_value = (expected);                                      \
		if (actual_value != expected_value) {                                       \
			pr_err("%s:%d: failed: %s is %lld, not %lld\n", __func__, __LINE__, \
			       #actual, actual_value, expected_value);                      \
			return -EINVAL;                                                     \
		}                                                                           \
	} while (0)

/* Checks that a call returns 0. */
#define CHECK_OK(call) CHECK_EQ(call, 0)

/* A send WR, in the layout that its QP's type needs. */
union any_send_wr {
	struct ib_send_wr wr;
	struct ib_ud_wr ud;
	struct ib_srd_wr srd;
	struct ib_srd_rdma_wr srd_rdma;
};

/* All that one outstanding WR needs, whether it is a send or a receive. */
struct wr_slot {
	struct ib_cqe cqe;
	union any_send_wr send;
	struct ib_recv_wr recv;
	struct ib_sge sge[SLOT_SGES];
	/* Copies of the WRs and the SGEs at odd addresses, for rig.post_unaligned. */
	struct {
		u8 padding;
		union any_send_wr send;
		struct ib_recv_wr recv;
		struct ib_sge sge[SLOT_SGES];
	} __packed unaligned;
	/* The slot's part of the rig's DMA memory. */
	u8 *data;
	dma_addr_t dma_addr;
	/*
	 * The WR has been posted and has not completed. Once this is false, `wc` is its completion.
	 */
	bool outstanding;
	struct ib_wc wc;
};

/* How the rig's CQ is created and polled. */
enum cq_kind {
	/* CQs of these kinds come from ib_alloc_cq(), with the poll context of the same name. */
	CQ_SOFTIRQ,
	CQ_WORKQUEUE,
	CQ_DIRECT,
	/* The CQ comes from ib_create_cq(), is never armed, and is polled by wait_for_slots(). */
	CQ_MANUAL,
	/* The CQ comes from ib_create_cq(), and is polled by its own completion handler. */
	CQ_HANDLER,
};

/* The objects that the cases work on. Any pointer may be NULL, or the error of a failed verb. */
struct rig {
	struct ib_device *device;
	/* SRD on EFA, and otherwise RC. */
	enum ib_qp_type reliable_qp_type;
	struct ib_pd *pd;
	/* The AH's destination is the device's own port. */
	struct rdma_ah_attr ah_attr;
	struct ib_ah *ah;
	/* An MR for fast registration, which has room for all of `memory`. */
	struct ib_mr *mr;
	struct ib_cq *cq;
	enum cq_kind cq_kind;
	/* If a case sets this, QPs are created with the SRQ, and receives are posted to it. */
	struct ib_srq *srq;
	struct ib_qp *qp[2];
	/* The coherent DMA memory that the slots divide among them. */
	u8 *memory;
	dma_addr_t dma_addr;
	struct wr_slot *slots;
	/* The next seed for send_and_verify() and leave_stale_cqes(), which use each seed once. */
	u32 next_seed;
	/* Lists of WRs are posted from packed structures, as iSER's are. */
	bool post_unaligned;
	/* Each expected completion wakes this wait queue. */
	wait_queue_head_t wait_queue;
	/* The device has failed or is being removed, so wait_for_slots() ends with -ECANCELED. */
	bool stopping;
	atomic_long_t num_completions;
	/*
	 * The number of completions of WRs that were not outstanding, and of events of a destroyed
	 * CQ. A case fails unless this count is 0.
	 */
	atomic_t num_unexpected;
};

extern struct rig rig;
/* The module parameter that lengthens some of the cases in cases.c. 0 selects their default. */
extern unsigned int rounds;

static inline bool on_efa(void)
{
	return rig.reliable_qp_type == EFA_QPT_SRD;
}

/*
 * The functions of rig.c. Unless a comment says otherwise, an int result is 0 or a negative errno.
 */

/* Allocates the slots, the PD, the MR and the AH. The cases create the CQ and the QPs. */
int rig_open(struct ib_device *device);
/* Frees whatever the rig holds. It may be called again, and after a rig_open() that failed. */
void rig_close(void);

/* Creates rig.cq, with room for `cqe` completions. */
int open_cq(enum cq_kind kind, int cqe);
void close_cq(void);
/* Creates a QP on the rig's CQ, with room for `depth` WRs in each queue, and leaves it in RESET. */
struct ib_qp *create_qp(enum ib_qp_type type, u32 depth);
/* Moves a QP to a state, with the attributes that it needs there. An RC QP is its own peer. */
int move_qp(struct ib_qp *qp, enum ib_qp_state state);
int move_to_rts(struct ib_qp *qp);
/* Creates rig.qp[index], and takes it to RTS. */
int open_qp(int index, enum ib_qp_type type, u32 depth);
/* Takes the rig's two RC QPs through RESET, and connects them to each other. SRD needs nothing. */
int connect_qps(void);
void close_qp(int index);

/* Each seed gives a different pseudo-random pattern. */
void fill_pattern(u8 *data, size_t length, u32 seed);
bool has_pattern(const u8 *data, size_t length, u32 seed);

/* Makes a slot's WR a signaled send of a pattern, whose seed is also the immediate data. */
struct ib_send_wr *prepare_send(int slot_index, struct ib_qp *dest_qp, u32 seed);
/* Clears a slot's data, and makes its WR a receive. */
struct ib_recv_wr *prepare_recv(int slot_index);
/*
 * post_send() and post_recv() work like ib_post_send() and ib_post_recv(), and mark the posted WRs'
 * slots as outstanding.
 */
int post_send(struct ib_qp *qp, struct ib_send_wr *wr, const struct ib_send_wr **bad_wr);
int post_recv(struct ib_qp *qp, struct ib_recv_wr *wr, const struct ib_recv_wr **bad_wr);
/*
 * Posts consecutive slots as one list of sends, with consecutive seeds. On SRD they go to `qp`
 * itself.
 */
int post_sends(struct ib_qp *qp, int first_slot, int count, u32 first_seed);
/* Posts consecutive slots as one list of receives. */
int post_recvs(struct ib_qp *qp, int first_slot, int count);

/* Returns how many of the slots have a WR outstanding. */
int count_outstanding(int first_slot, int count);
/* Marks slots as not outstanding, so that a completion for one of them counts as unexpected. */
void abandon_slots(int first_slot, int count);
/*
 * Waits until none of the slots is outstanding. Fails with -ETIMEDOUT after `timeout` jiffies, and
 * with -ECANCELED once rig.stopping is set.
 */
int wait_for_slots(int first_slot, int count, long timeout);
/* Waits until a slot holds the message with this seed, without polling the CQ. */
int wait_for_data(int slot_index, u32 seed);
/* Posts one slot's send WR, which must complete with the given status. */
int run_wr(struct ib_qp *qp, struct ib_send_wr *wr, enum ib_wc_status status);
/*
 * Sends a list of messages from a reliable QP to itself, and checks that each arrives once. Returns
 * -EIO for a completion with an error, -EINVAL for a refused post or wrong data, and the errors of
 * wait_for_slots().
 */
int send_and_verify(struct ib_qp *qp, int count);

/* cases.c */
int case_ud(void);
int case_errors(void);
int case_chain(void);
int case_packed(void);
int case_drain(void);
int case_stale(void);
int case_wrap(void);
int case_storm(void);

/* roce.c */
int case_registration(void);
int case_atomics(void);
int case_masked_atomics(void);
int case_query_ah(void);
int case_user_mr(void);
int case_unsignalled(void);
int case_srq(void);
int case_port(void);

#endif
