// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Tools that misuse the queues and the doorbell that a process has on the RoCE device. Whatever a
 * process writes there, it must harm neither the device nor anyone else's memory.
 *
 * Documentation/reference/roce-device.rst has the layouts that this file writes.
 *
 * The tools create their queues by raw commands (raw.h), which are uverbs commands that bypass the
 * provider.
 *
 * An endpoint (endpoint.h) is an open device with a QP, a CQ and a registered buffer. A pair is two
 * connected endpoints, `requester` and `responder`. A TOOL() is a part of a test, which
 * tools/tests/guest/faults.sh starts in a guest. The last argument of fill(), filled() and
 * transfer_and_verify() is an arbitrary seed for the data. counter() reads a statistic of the
 * emulated device. rounds(N, M) is N, or M under `make stress`.
 */

#include "mappings.h"
#include "raw.h"

#include <sys/mman.h>

/* Sizes in 64-bit words. Each queue is a header and then a ring of RAW_DEPTH entries. */
enum {
	HEADER_WORDS = 16,
	SEND_WQE_WORDS = 8,
	RECV_WQE_WORDS = 4,
	CQE_WORDS = 4,
	/* A QP's memory is its send queue and then its receive queue. */
	QP_WORDS = 2 * HEADER_WORDS + RAW_DEPTH * (SEND_WQE_WORDS + RECV_WQE_WORDS),
	CQ_WORDS = HEADER_WORDS + RAW_DEPTH * CQE_WORDS,
};

enum {
	/*
	 * The index of the word in a header that holds the running total of WQEs that the process
	 * has posted, or of CQEs that it has read.
	 */
	HEADER_COUNT = 0,
	WQE_OPCODE_RDMA_WRITE = 1,
	WQE_OPCODE_FAST_REG = 7,
	WQE_OPCODE_INVALIDATE = 8,
	WQE_SIGNALED = 1 << 0,
	/* In the ring's first lap, this bit is set in a CQE's first word once the CQE is valid. */
	CQE_PHASE = 1 << 0,
	CQE_STATUS_SHIFT = 8,
};

/* A send WQE with one SGE, by its fields or as the 64-bit words in which it is written. */
union send_wqe {
	struct {
		uint8_t opcode;
		uint8_t flags;
		uint16_t num_sge;
		uint32_t invalidate_key;
		union {
			struct {
				uint64_t remote_addr;
				uint32_t rkey;
			} rdma;
			struct {
				uint32_t key;
				uint8_t access;
				uint8_t page_shift;
				uint16_t reserved;
				uint64_t iova;
				uint64_t length;
				uint64_t page_address;
			} fast_reg;
			uint8_t operands[40];
		};
		struct {
			uint32_t length;
			uint32_t lkey;
			uint64_t addr;
		} sge;
	};
	uint64_t words[SEND_WQE_WORDS];
};

_Static_assert(sizeof(union send_wqe) == SEND_WQE_WORDS * sizeof(uint64_t), "a WQE has no padding");

/* An RC QP that is connected to itself, and its send CQ. The provider knows of neither. */
struct raw_qp {
	/* The endpoint provides the context, the PD, and an MR. */
	struct endpoint *ep;
	volatile uint64_t *qp_memory;
	volatile uint64_t *cq_memory;
	volatile uint32_t *doorbell;
	uint32_t qp_num;
	uint32_t num_posted;
};

static void connect_raw_qp(struct endpoint *ep, const struct ib_uverbs_create_qp_resp *qp)
{
	struct raw_command raw = {
		.fd = ep->context->cmd_fd,
		.command = IB_USER_VERBS_CMD_MODIFY_QP,
		.core_request_size = sizeof(struct ib_uverbs_modify_qp),
	};
	struct ib_uverbs_modify_qp *request = CORE_REQUEST(raw, modify_qp);

	*request = (struct ib_uverbs_modify_qp){
		.dest = { .hop_limit = 1, .is_global = 1, .port_num = PORT_NUM },
		.qp_handle = qp->qp_handle,
		.dest_qp_num = qp->qpn,
		.qp_access_flags = ep->attr.qp_access_flags,
		.path_mtu = IBV_MTU_1024,
		.port_num = PORT_NUM,
	};
	memcpy(request->dest.dgid, &ep->gid, sizeof(ep->gid));

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		request->qp_state = state;
		request->attr_mask = required_attr_mask(IBV_QPT_RC, state);
		EQUAL(raw_run(raw, NULL), 0);
	}
}

/*
 * A context's doorbell is its only mapping of the device file. The process must have one context.
 */
static struct mapping find_doorbell(void)
{
	struct mapping doorbell;

	EQUAL(list_mappings(&doorbell, 1), 1);
	return doorbell;
}

static struct raw_qp open_raw_qp(void)
{
	struct endpoint *ep = OPEN_ENDPOINT();
	struct raw_command create_cq_command = raw_create_cq(ep);
	struct raw_command create_qp_command = raw_create_qp(ep);
	struct ib_uverbs_create_cq_resp cq_response;
	struct ib_uverbs_create_qp_resp qp_response;

	EQUAL(raw_run(create_cq_command, &cq_response), 0);
	CORE_REQUEST(create_qp_command, create_qp)->send_cq_handle = cq_response.cq_handle;
	EQUAL(raw_run(create_qp_command, &qp_response), 0);
	connect_raw_qp(ep, &qp_response);

	return (struct raw_qp){
		.ep = ep,
		.qp_memory = (uint64_t *)ROCE_QUEUE_ADDRESS(create_qp_command),
		.cq_memory = (uint64_t *)ROCE_QUEUE_ADDRESS(create_cq_command),
		.doorbell = (uint32_t *)find_doorbell().start,
		.qp_num = qp_response.qpn,
	};
}

/* Closing the device file also destroys the objects that the provider does not know of. */
static void close_raw_qp(struct raw_qp *qp)
{
	EQUAL(ibv_close_device(qp->ep->context), 0);
}

/* Returns the place in the send queue of the WQE that is posted after `count` others. */
static volatile uint64_t *send_queue_slot(struct raw_qp *qp, uint32_t count)
{
	return &qp->qp_memory[HEADER_WORDS + count % RAW_DEPTH * SEND_WQE_WORDS];
}

static void post_wqe(struct raw_qp *qp, const union send_wqe *wqe)
{
	volatile uint64_t *slot = send_queue_slot(qp, qp->num_posted);

	for (int i = 0; i < SEND_WQE_WORDS; i++)
		slot[i] = wqe->words[i];
	qp->num_posted++;
	qp->qp_memory[HEADER_COUNT] = qp->num_posted;
	*qp->doorbell = qp->qp_num;
}

/* Posts an RDMA write that copies the first `length` bytes of the buffer to just behind them. */
static void post_write(struct raw_qp *qp, uint32_t length)
{
	uint64_t buffer = (uintptr_t)qp->ep->buffer;
	union send_wqe wqe = { .words = {} };

	wqe.opcode = WQE_OPCODE_RDMA_WRITE;
	wqe.flags = WQE_SIGNALED;
	wqe.num_sge = 1;
	wqe.rdma.remote_addr = buffer + length;
	wqe.rdma.rkey = qp->ep->mr->rkey;
	wqe.sge.length = length;
	wqe.sge.lkey = qp->ep->mr->lkey;
	wqe.sge.addr = buffer;
	post_wqe(qp, &wqe);
}

/* Waits for the CQ's first CQE, and returns its status. */
static enum ibv_wc_status wait_for_first_cqe(struct raw_qp *qp)
{
	volatile uint64_t *cqe = &qp->cq_memory[HEADER_WORDS];

	EVENTUALLY(cqe[0] & CQE_PHASE);
	return (cqe[0] >> CQE_STATUS_SHIFT) & 0xff;
}

/*
 * Writes `value` to a random word of the QP, XORs it into the word `wqe_word` of the last WQE, and
 * writes it to the CQ, and to the doorbell.
 */
static void corrupt_queues(struct raw_qp *qp, uint64_t value, int wqe_word, unsigned int *seed)
{
	volatile uint64_t *last_wqe = send_queue_slot(qp, qp->num_posted - 1);
	int qp_word = rand_r(seed) % QP_WORDS;
	/* The value goes to one of the four 16-bit positions in its word. */
	int shift = 16 * (rand_r(seed) % 4);
	int cq_word = HEADER_COUNT;

	/*
	 * Of a CQ, the device reads the count in the header, so that word is overwritten three
	 * times in four.
	 */
	if (rand_r(seed) % 4 == 0)
		cq_word = rand_r(seed) % CQ_WORDS;

	qp->qp_memory[qp_word] = value << shift;
	last_wqe[wqe_word] ^= value;
	qp->cq_memory[cq_word] = value;
	*qp->doorbell = value;
}

/* Posts RDMA writes, and overwrites the queues and the doorbell with random values as they run. */
TOOL(scribble_on_roce)
{
	/* A value below this limit could be a true number of WQEs, opcode or QP number. */
	const int plausible_limit = 40;
	long long failed_wrs_before = counter("failed_wrs");
	unsigned int seed = 1;

	/* An RC QP does not survive its first error, so each round has a new one. */
	for (int round = 0; round < rounds(10, 300); round++) {
		struct raw_qp qp = open_raw_qp();

		post_write(&qp, PAGE);
		EQUAL(wait_for_first_cqe(&qp), IBV_WC_SUCCESS);
		for (int i = 0; i < 60; i++) {
			uint64_t value = rand_r(&seed) % (i % 2 == 1 ? plausible_limit : RAND_MAX);

			post_write(&qp, 8 * PAGE);
			corrupt_queues(&qp, value, i % SEND_WQE_WORDS, &seed);
		}
		close_raw_qp(&qp);
	}
	/* Some of the random values must have reached the device. */
	CHECK(counter("failed_wrs") > failed_wrs_before);
}

/* Rings a doorbell for both QPs of the pair, at the words 0, 1, 3, 7 and so on of its page. */
static void ring_for_pair(volatile uint32_t *doorbell)
{
	for (size_t word = 0; word < PAGE / sizeof(*doorbell); word = 2 * word + 1) {
		struct endpoint *ep = word % 2 == 1 ? requester : responder;

		doorbell[word] = ep->qp->qp_num;
	}
}

/* A queue that is unmapped early, and a doorbell that stays mapped too long, do no harm. */
TOOL(mapping_lifetime_on_roce)
{
	const uint32_t length = 100;
	struct raw_qp qp = open_raw_qp();
	struct ibv_context *context = qp.ep->context;
	struct mapping doorbell = find_doorbell();
	volatile uint32_t *stale_doorbell;

	/* Only the doorbell's one page can be mapped. */
	EQUAL(ERRNO(map_device(context, doorbell.offset, 2 * PAGE)), EINVAL);
	EQUAL(ERRNO(map_device(context, doorbell.offset + PAGE, PAGE)), EINVAL);
	stale_doorbell = MADE(map_device(context, doorbell.offset, PAGE));

	/* The device goes on working with a CQ that the process has unmapped. */
	EQUAL(munmap((void *)qp.cq_memory, PAGE), 0);
	fill(qp.ep->buffer, length, 1);
	post_write(&qp, length);
	EVENTUALLY(filled(qp.ep->buffer + length, length, 1));
	close_raw_qp(&qp);

	/* A doorbell that outlives its context has no effect on the QPs of later contexts. */
	OPEN_PAIR();
	for (int round = 0; round < 3; round++) {
		ring_for_pair(stale_doorbell);
		CHECK(transfer_and_verify(requester, responder, round));
	}
}

/* As the key of run_key_wqe(), this stands for the lkey of the process's own MR. */
#define OWN_KEY 0

/*
 * Runs a WQE that fast-registers one physical page under a key, or invalidates a key, on a new QP.
 */
static enum ibv_wc_status run_key_wqe(uint8_t opcode, uint32_t key)
{
	struct raw_qp qp = open_raw_qp();
	union send_wqe wqe = { .words = {} };
	enum ibv_wc_status status;

	if (key == OWN_KEY)
		key = qp.ep->mr->lkey;
	wqe.opcode = opcode;
	wqe.flags = WQE_SIGNALED;
	if (opcode == WQE_OPCODE_FAST_REG) {
		wqe.fast_reg.key = key;
		wqe.fast_reg.access = READ_WRITE_ACCESS;
		wqe.fast_reg.page_shift = PAGE_SHIFT;
		wqe.fast_reg.length = PAGE;
	} else {
		wqe.invalidate_key = key;
	}
	post_wqe(&qp, &wqe);
	status = wait_for_first_cqe(&qp);
	close_raw_qp(&qp);
	return status;
}

/*
 * misuse_kernel_keys_on_roce DMA_LKEY FAST_REG_KEY CANARY_ADDRESS
 *
 * A process must not be able to use a kernel client's keys, nor to register physical memory. The
 * arguments come from the case "key" of tools/tests/kernel/main.c: that test module's DMA lkey, the
 * key of its MR for fast registration, and the DMA address of its canary, a buffer that the module
 * afterwards checks to be unchanged.
 */
TOOL(misuse_kernel_keys_on_roce)
{
	uint32_t kernel_keys[] = { strtoul(argument(0), NULL, 0), strtoul(argument(1), NULL, 0) };
	uint64_t canary = strtoull(argument(2), NULL, 0);

	CHECK(run_key_wqe(WQE_OPCODE_FAST_REG, OWN_KEY) != IBV_WC_SUCCESS);
	for (size_t i = 0; i < COUNT(kernel_keys); i++) {
		CHECK(run_key_wqe(WQE_OPCODE_FAST_REG, kernel_keys[i]) != IBV_WC_SUCCESS);
		CHECK(run_key_wqe(WQE_OPCODE_INVALIDATE, kernel_keys[i]) != IBV_WC_SUCCESS);
	}

	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(kernel_keys); i++) {
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_READ, .length = 8,
					   .addr = canary, .lkey = kernel_keys[i],
					   REMOTE_BUFFER(responder));
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_LOC_PROT_ERR, IBV_WR_RDMA_WRITE, .length = 8,
					   .addr = canary, .lkey = kernel_keys[i],
					   REMOTE_BUFFER(responder));
		EXPECT_ERROR_AND_RECONNECT(IBV_WC_REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8,
					   .remote_addr = canary, .rkey = kernel_keys[i]);
	}
}
