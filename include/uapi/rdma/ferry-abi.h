/* SPDX-License-Identifier: ((GPL-2.0 WITH Linux-syscall-note) OR BSD-2-Clause) */
/*
 * The driver-specific data of uverbs commands on Ferry's RoCE device: what the
 * driver exchanges with a provider such as libferry.
 *
 * A process allocates its own queues, zeroed and page-aligned, and the driver
 * pins them. The provider and the driver each work out the depth and the stride
 * (the entry size) of a queue from the sizes in the verb's attributes. A cookie
 * is a number that the provider gives to a work queue, and that the device
 * repeats in each CQE of that queue.
 *
 * Fields named reserved must be zero.
 */
#ifndef FERRY_ABI_USER_H
#define FERRY_ABI_USER_H

#include <linux/types.h>

/* The version of the uverbs ABI, by which libibverbs matches a provider with the driver. */
#define FERRY_UVERBS_ABI_VERSION 1

/*
 * The version of the device's interface. It covers the WQEs and CQEs, which a
 * provider writes and reads without the driver.
 */
#define FERRY_INTERFACE_VERSION 2

/*
 * A private RDMA_DRIVER_* number, far above those in the kernel's list. Its
 * bytes are "FR" in ASCII.
 */
#define FERRY_DRIVER_ID 0x4652

/*
 * The attribute of UVERBS_METHOD_QUERY_CONTEXT that returns a struct
 * ferry_context_resp. 0x1000 is the first ID that uverbs leave to drivers.
 */
#define FERRY_ATTR_QUERY_CONTEXT_RESP 0x1000

struct ferry_context_cmd {
	/* FERRY_INTERFACE_VERSION. The driver refuses any other with EPROTO. */
	__u32 interface_version;
	__u32 reserved;
};

struct ferry_context_resp {
	/* The offset to pass to mmap() for one page, whose first 32 bits are the doorbell. */
	__aligned_u64 db_mmap_key;
	__u32 max_inline_data;
	__u32 reserved;
};

/* An address vector: the path to a peer, as the WQE of a datagram holds it. */
struct ferry_av {
	__u8 dgid[16];
	/* The service level in bits 31:28, the traffic class in 27:20, the flow label in 19:0. */
	__le32 sl_tclass_flowlabel;
	__u8 dmac[6];
	__u8 sgid_index;
	__u8 hop_limit;
};

struct ferry_create_ah_resp {
	struct ferry_av av;
	__u32 reserved;
};

/* The request of the verbs that create or resize a CQ, or modify an SRQ. */
struct ferry_ring_cmd {
	/* The virtual address of the queue. */
	__aligned_u64 memory;
};

/* An XRC target QP has no queues, and is created without this structure. */
struct ferry_create_qp_cmd {
	/* The virtual address of the send queue. The receive queue follows, if the QP has one. */
	__aligned_u64 memory;
	__u32 send_cookie;
	__u32 recv_cookie;
};

struct ferry_create_srq_cmd {
	/* The virtual address of the queue. */
	__aligned_u64 memory;
	/* Only used for an XRC SRQ. The CQEs of a basic SRQ have their QP's recv_cookie. */
	__u32 cookie;
	__u32 reserved;
};

struct ferry_create_srq_resp {
	__u32 srqn;
	__u32 reserved;
};

#endif /* FERRY_ABI_USER_H */
