/* SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-2-Clause) */
/*
 * What Ferry's driver exchanges with a provider for the RoCE device.
 *
 * A process allocates its own queues, zeroed and starting at a page, and the driver pins them.
 * Their shapes follow from the verb's own sizes. Fields named reserved are zero.
 */
#ifndef FERRY_ABI_USER_H
#define FERRY_ABI_USER_H

#include <linux/types.h>

#define FERRY_UVERBS_ABI_VERSION 1

/* A private RDMA_DRIVER_* number, far above the kernel's list. */
#define FERRY_DRIVER_ID 0x4652

/* The driver's attribute of UVERBS_METHOD_QUERY_CONTEXT: a struct ferry_context_resp. */
#define FERRY_ATTR_QUERY_CONTEXT_RESP 0x1000

struct ferry_context_resp {
	/* For mmap: one page, whose first 32 bits are the doorbell. */
	__aligned_u64 doorbell_key;
	__u32 max_inline;
	__u32 reserved;
};

/* A way to a peer, as a datagram's descriptor has it. */
struct ferry_address {
	__u8 gid[16];
	/* From the top: 4 bits of service level, 8 of traffic class and 20 of flow label. */
	__le32 flow;
	__u8 mac[6];
	__u8 source_index;
	__u8 hop_limit;
};

struct ferry_create_ah_resp {
	struct ferry_address address;
	__u32 reserved;
};

/* Creates or resizes a CQ, or modifies an SRQ. */
struct ferry_ring_cmd {
	__aligned_u64 memory;
};

/* An XRC target QP has no command. */
struct ferry_create_qp_cmd {
	/* The send queue, and then the receive queue if there is one. */
	__aligned_u64 memory;
	/* Repeated by each queue's completions. */
	__u32 send_cookie;
	__u32 recv_cookie;
};

struct ferry_create_srq_cmd {
	__aligned_u64 memory;
	/* Repeated by an XRC SRQ's completions. */
	__u32 cookie;
	__u32 reserved;
};

struct ferry_create_srq_resp {
	__u32 number;
	__u32 reserved;
};

#endif /* FERRY_ABI_USER_H */
