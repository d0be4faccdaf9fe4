// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Misuse of the rings and the doorbell that a process has on the RoCE device. */

#include "mappings.h"
#include "raw.h"

#include <sys/mman.h>

/* In 64-bit words, as Documentation/reference/roce-device.rst lays the queues out. */
enum {
	HEADER = 16,
	DESCRIPTOR = 8,
	CQE = 4,
	QP_WORDS = 2 * HEADER + RAW_DEPTH * (DESCRIPTOR + 4),
	CQ_WORDS = HEADER + RAW_DEPTH * CQE,
};

enum {
	WRITE = 1,
	REGISTER = 7,
	INVALIDATE = 8,
	SIGNALED = 1 << 8
};

/* An RC QP that talks to itself, and its CQ, made without the provider. */
struct bare {
	struct endpoint *ep;
	volatile uint64_t *queues, *completions;
	volatile uint32_t *doorbell;
	uint32_t number, posted;
};

static void start_bare(struct endpoint *ep, struct ib_uverbs_create_qp_resp *qp)
{
	struct raw raw = { .fd = ep->context->cmd_fd,
			   .command = IB_USER_VERBS_CMD_MODIFY_QP,
			   .core_in = sizeof(struct ib_uverbs_modify_qp) };

	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		*CORE(raw, modify_qp) = (struct ib_uverbs_modify_qp){
			.dest = { .hop_limit = 1, .is_global = 1, .port_num = 1 },
			.qp_handle = qp->qp_handle,
			.attr_mask = mask_for(IBV_QPT_RC, state),
			.dest_qp_num = qp->qpn,
			.qp_access_flags = ep->attr.qp_access_flags,
			.qp_state = state,
			.path_mtu = IBV_MTU_1024,
			.port_num = 1,
		};
		memcpy(CORE(raw, modify_qp)->dest.dgid, &ep->gid, sizeof(ep->gid));
		EQUAL(raw_run(raw, NULL), 0);
	}
}

/* The process must have no other context. */
static struct bare open_bare(void)
{
	struct bare bare = { .ep = OPEN() };
	struct raw cq = raw_create_cq(bare.ep), qp = raw_create_qp(bare.ep);
	struct ib_uverbs_create_cq_resp made_cq;
	struct ib_uverbs_create_qp_resp made_qp;
	struct mapping doorbell;

	EQUAL(raw_run(cq, &made_cq), 0);
	CORE(qp, create_qp)->send_cq_handle = made_cq.cq_handle;
	EQUAL(raw_run(qp, &made_qp), 0);
	start_bare(bare.ep, &made_qp);
	EQUAL(list_mappings(&doorbell, 1), 1);
	bare.doorbell = (uint32_t *)doorbell.start;
	bare.completions = (uint64_t *)RINGS(cq);
	bare.queues = (uint64_t *)RINGS(qp);
	bare.number = made_qp.qpn;
	return bare;
}

static void post_bare(struct bare *bare, const uint64_t descriptor[DESCRIPTOR])
{
	for (int i = 0; i < DESCRIPTOR; i++)
		bare->queues[HEADER + bare->posted % RAW_DEPTH * DESCRIPTOR + i] = descriptor[i];
	bare->queues[0] = ++bare->posted;
	*bare->doorbell = bare->number;
}

static void post_write(struct bare *bare, uint32_t length)
{
	uint64_t buffer = (uintptr_t)bare->ep->buffer, key = bare->ep->mr->lkey;

	post_bare(bare, (uint64_t[DESCRIPTOR]){ WRITE | SIGNALED | 1 << 16, buffer + length,
						key, [6] = length | key << 32, buffer });
}

static enum ibv_wc_status first_status(struct bare *bare)
{
	EVENTUALLY(bare->completions[HEADER] & 1);
	return bare->completions[HEADER] >> 8 & 0xff;
}

/* Closing the file destroys what the provider does not know of. */
static void close_bare(struct bare *bare)
{
	EQUAL(ibv_close_device(bare->ep->context), 0);
}

TOOL(scribble_on_roce)
{
	long long failed = counter("failed_wrs");
	unsigned int seed = 1;

	/* A QP does not survive its first error, so each round has a new one. */
	for (int round = 0; round < rounds(10, 300); round++) {
		struct bare bare = open_bare();

		post_write(&bare, PAGE);
		EQUAL(first_status(&bare), IBV_WC_SUCCESS);
		for (int i = 0; i < 60; i++) {
			uint64_t value = rand_r(&seed) % (i % 2 ? 40 : RAND_MAX);

			post_write(&bare, 8 * PAGE);
			bare.queues[rand_r(&seed) % QP_WORDS] = value << rand_r(&seed) % 4 * 16;
			bare.queues[HEADER + (bare.posted - 1) % RAW_DEPTH * DESCRIPTOR + i % 8] ^=
				value;
			bare.completions[rand_r(&seed) % 4 ? 0 : rand_r(&seed) % CQ_WORDS] = value;
			*bare.doorbell = value;
		}
		close_bare(&bare);
	}
	CHECK(counter("failed_wrs") > failed);
}

TOOL(mapping_lifetime_on_roce)
{
	struct bare bare = open_bare();
	struct ibv_context *context = bare.ep->context;
	volatile uint32_t *kept;
	struct mapping doorbell;

	EQUAL(list_mappings(&doorbell, 1), 1);
	EQUAL(ERRNO(map_device(context, doorbell.offset, 2 * PAGE)), EINVAL);
	EQUAL(ERRNO(map_device(context, doorbell.offset + PAGE, PAGE)), EINVAL);
	kept = MADE(map_device(context, doorbell.offset, PAGE));

	/* The device goes on with a CQ that the process has unmapped. */
	EQUAL(munmap((void *)bare.completions, PAGE), 0);
	fill(bare.ep->buffer, 100, 1);
	post_write(&bare, 100);
	EVENTUALLY(filled(bare.ep->buffer + 100, 100, 1));
	close_bare(&bare);

	/* A doorbell that outlives its context can do nothing to the QPs of later ones. */
	OPEN_PAIR();
	for (int round = 0; round < 3; round++) {
		for (size_t word = 0; word < PAGE / sizeof(*kept); word += 1 + word)
			kept[word] = (word % 2 ? near : far)->qp->qp_num;
		CHECK(exchange(near, far, round));
	}
}

static enum ibv_wc_status forge(uint64_t operation, uint64_t key)
{
	struct bare bare = open_bare();
	enum ibv_wc_status status;

	key = key ?: bare.ep->mr->lkey;
	/* One physical page, or the key to invalidate. */
	if (operation == REGISTER)
		post_bare(&bare, (uint64_t[DESCRIPTOR]){ REGISTER | SIGNALED,
							 key | 7ull << 32 | 12ull << 40, 0, PAGE });
	else
		post_bare(&bare, (uint64_t[DESCRIPTOR]){ INVALIDATE | SIGNALED | key << 32 });
	status = first_status(&bare);
	close_bare(&bare);
	return status;
}

/* Takes the kernel's DMA key, its fast-registration key, and the address of a canary. */
TOOL(misuse_kernel_keys_on_roce)
{
	uint32_t keys[] = { strtoul(argument(0), NULL, 0), strtoul(argument(1), NULL, 0) };
	uint64_t canary = strtoull(argument(2), NULL, 0);

	CHECK(forge(REGISTER, 0));
	for (size_t i = 0; i < COUNT(keys); i++)
		CHECK(forge(REGISTER, keys[i]) && forge(INVALIDATE, keys[i]));
	OPEN_PAIR();
	for (size_t i = 0; i < COUNT(keys); i++) {
		FAILS(LOC_PROT_ERR, IBV_WR_RDMA_READ, .length = 8, .address = canary,
		      .lkey = keys[i], REMOTE(far));
		FAILS(LOC_PROT_ERR, IBV_WR_RDMA_WRITE, .length = 8, .address = canary,
		      .lkey = keys[i], REMOTE(far));
		FAILS(REM_ACCESS_ERR, IBV_WR_RDMA_WRITE, .length = 8, .remote = canary,
		      .rkey = keys[i]);
	}
}
