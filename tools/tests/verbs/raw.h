/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * Builds uverbs commands and sends them straight to the device file. A test can so send the driver
 * commands that no provider would, and read the driver's responses byte by byte.
 *
 * An endpoint (endpoint.h) is an open device with a PD, a CQ, a QP and a registered buffer. A
 * command that takes one uses its objects.
 */
#ifndef RAW_H
#define RAW_H

#include "endpoint.h"

#include <rdma/efa-abi.h>
#include <rdma/ferry-abi.h>
#include <rdma/ib_user_verbs.h>

/*
 * A uverbs command. Its request and its response each have ib_core's part, and then the driver's.
 */
struct raw_command {
	int fd;
	/* One of IB_USER_VERBS_CMD_*. */
	uint32_t command;
	/* Send a CREATE_CQ command by write(), like all other commands, and not by ioctl(). */
	bool by_write;
	uint8_t request[256];
	size_t core_request_size;
	size_t driver_request_size;
	size_t core_response_size;
	size_t driver_response_size;
};

enum {
	/* The depth of the queues that raw_create_cq(), _qp() and _srq() ask for. */
	RAW_DEPTH = 16
};

/*
 * Each of these returns a command that is valid for the guest's device, without running it. The
 * exception is raw_create_srq() on EFA, which has no SRQs.
 */
struct raw_command raw_alloc_context(void);
struct raw_command raw_alloc_pd(struct endpoint *ep);
struct raw_command raw_create_ah(struct endpoint *ep);
struct raw_command raw_create_cq(struct endpoint *ep);
struct raw_command raw_create_qp(struct endpoint *ep);
struct raw_command raw_create_srq(struct endpoint *ep);
struct raw_command raw_reg_mr(struct endpoint *ep);

/*
 * These point to a part of a command's request: ib_core's part, or the driver's part as bytes, as a
 * struct of EFA, or as a struct of the RoCE device. `name` is the end of the struct's name.
 */
#define CORE_REQUEST(raw, name) ((struct ib_uverbs_##name *)(raw).request)
#define DRIVER_BYTES(raw) ((raw).request + (raw).core_request_size)
#define EFA_REQUEST(raw, name) ((struct efa_ibv_##name *)DRIVER_BYTES(raw))
#define ROCE_REQUEST(raw, name) ((struct ferry_##name *)DRIVER_BYTES(raw))

/* On the RoCE device, each request that creates a queue starts with the address of its memory. */
#define ROCE_QUEUE_ADDRESS(raw) (ROCE_REQUEST(raw, ring_cmd)->memory)

/* Runs a command, and returns 0 or an errno. `response` may be NULL. */
int raw_run(struct raw_command raw, void *response);

#endif
