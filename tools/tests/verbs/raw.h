/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/* Verbs straight on the device file, with requests that a provider would never make. */
#ifndef RAW_H
#define RAW_H

#include "endpoint.h"

#include <rdma/efa-abi.h>
#include <rdma/ferry-abi.h>
#include <rdma/ib_user_verbs.h>

/* A command. The driver's request follows the core's, and its response likewise. */
struct raw {
	int fd;
	uint32_t command;
	/* For a CQ, which otherwise is made through ioctl(). */
	bool by_write;
	uint8_t request[256];
	size_t core_in, driver_in, core_out, driver_out;
};

enum {
	RAW_DEPTH = 16
};

/* These are valid until their callers change them. */
struct raw raw_alloc_context(void);
struct raw raw_alloc_pd(struct endpoint *ep);
struct raw raw_create_ah(struct endpoint *ep);
struct raw raw_create_cq(struct endpoint *ep);
struct raw raw_create_qp(struct endpoint *ep);
struct raw raw_create_srq(struct endpoint *ep);
struct raw raw_reg_mr(struct endpoint *ep);

#define CORE(raw, name) ((struct ib_uverbs_##name *)(raw).request)
#define DRIVER(raw, name) ((struct efa_ibv_##name *)((raw).request + (raw).core_in))
/* Each of the RoCE driver's requests starts with the address of its queues. */
#define RINGS(raw) (((struct ferry_ring_cmd *)((raw).request + (raw).core_in))->memory)

/* Returns the errno. `response` may be NULL if it is of no interest. */
int raw_run(struct raw raw, void *response);

#endif
