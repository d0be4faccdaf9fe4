// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#include "raw.h"

#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

#define RAW(file, number, name, in, out)                                              \
	(struct raw)                                                                  \
	{                                                                             \
		.fd = file, .command = IB_USER_VERBS_CMD_##number,                    \
		.core_in = sizeof(struct ib_uverbs_##name), .driver_in = in,          \
		.core_out = sizeof(struct ib_uverbs_##name##_resp), .driver_out = out \
	}

/* The size of a request or a response of this device's driver. */
#define EFA_SIZE(name) (device_kind == EFA ? sizeof(struct efa_ibv_##name) : 0)
#define SIZE(efa, roce) (EFA_SIZE(efa) ?: sizeof(struct ferry_##roce))

static struct raw with_ring(struct raw raw)
{
	RINGS(raw) = (uintptr_t)fresh_memory(PAGE);
	return raw;
}

struct raw raw_alloc_context(void)
{
	int fd = open("/dev/infiniband/uverbs0", O_RDWR);

	CHECK(fd >= 0);
	return RAW(fd, GET_CONTEXT, get_context, EFA_SIZE(alloc_ucontext_cmd),
		   SIZE(alloc_ucontext_resp, context_resp));
}

struct raw raw_alloc_pd(struct endpoint *ep)
{
	return RAW(ep->context->cmd_fd, ALLOC_PD, alloc_pd, 0,
		   sizeof(struct efa_ibv_alloc_pd_resp));
}

struct raw raw_create_ah(struct endpoint *ep)
{
	struct raw raw = RAW(ep->context->cmd_fd, CREATE_AH, create_ah, 0,
			     SIZE(create_ah_resp, create_ah_resp));

	CORE(raw, create_ah)->pd_handle = ep->pd->handle;
	CORE(raw, create_ah)->attr.is_global = 1;
	CORE(raw, create_ah)->attr.port_num = 1;
	memcpy(CORE(raw, create_ah)->attr.grh.dgid, ep->gid.raw, 16);
	return raw;
}

struct raw raw_create_cq(struct endpoint *ep)
{
	struct raw raw = RAW(ep->context->cmd_fd, CREATE_CQ, create_cq, SIZE(create_cq, ring_cmd),
			     EFA_SIZE(create_cq_resp));

	CORE(raw, create_cq)->cqe = RAW_DEPTH;
	CORE(raw, create_cq)->comp_channel = -1;
	raw.by_write = device_kind == ROCE;
	if (device_kind == ROCE)
		return with_ring(raw);
	DRIVER(raw, create_cq)->cq_entry_size = 32;
	DRIVER(raw, create_cq)->num_sub_cqs = 1;
	return raw;
}

struct raw raw_create_qp(struct endpoint *ep)
{
	struct raw raw = RAW(ep->context->cmd_fd, CREATE_QP, create_qp,
			     SIZE(create_qp, create_qp_cmd), EFA_SIZE(create_qp_resp));

	*CORE(raw, create_qp) = (struct ib_uverbs_create_qp){
		.pd_handle = ep->pd->handle,
		.send_cq_handle = ep->cq->handle,
		.recv_cq_handle = ep->cq->handle,
		.max_send_wr = RAW_DEPTH,
		.max_recv_wr = RAW_DEPTH,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.qp_type = device_kind == EFA ? IBV_QPT_DRIVER : IBV_QPT_RC,
	};
	if (device_kind == ROCE)
		return with_ring(raw);
	DRIVER(raw, create_qp)->sq_ring_size = RAW_DEPTH * 64;
	DRIVER(raw, create_qp)->rq_ring_size = RAW_DEPTH * 16;
	return raw;
}

struct raw raw_create_srq(struct endpoint *ep)
{
	struct raw raw =
		RAW(ep->context->cmd_fd, CREATE_SRQ, create_srq,
		    sizeof(struct ferry_create_srq_cmd), sizeof(struct ferry_create_srq_resp));

	CORE(raw, create_srq)->pd_handle = ep->pd->handle;
	CORE(raw, create_srq)->max_wr = RAW_DEPTH;
	CORE(raw, create_srq)->max_sge = 1;
	return with_ring(raw);
}

struct raw raw_reg_mr(struct endpoint *ep)
{
	struct raw raw = RAW(ep->context->cmd_fd, REG_MR, reg_mr, 0, 0);

	CORE(raw, reg_mr)->start = CORE(raw, reg_mr)->hca_va = (uintptr_t)ep->buffer;
	CORE(raw, reg_mr)->length = PAGE;
	CORE(raw, reg_mr)->pd_handle = ep->pd->handle;
	return raw;
}

/* Input of up to 8 bytes stands in the attribute itself. */
static struct ib_uverbs_attr input(uint16_t id, const void *data, uint16_t length)
{
	struct ib_uverbs_attr attr = { .attr_id = id, .len = length, .data = (uintptr_t)data };

	if (length <= sizeof(attr.data))
		memcpy(&attr.data, data, length);
	return attr;
}

/* The core makes CQs for the C driver only through ioctl(). */
static int create_cq_by_ioctl(struct raw raw, uint8_t *response)
{
	struct ib_uverbs_create_cq *core = CORE(raw, create_cq);
	struct ib_uverbs_attr attrs[] = {
		{ .attr_id = UVERBS_ATTR_CREATE_CQ_HANDLE },
		input(UVERBS_ATTR_CREATE_CQ_CQE, &core->cqe, 4),
		input(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, &core->user_handle, 8),
		input(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, &core->comp_vector, 4),
		input(UVERBS_ATTR_UHW_IN, DRIVER(raw, create_cq), raw.driver_in),
		{ .attr_id = UVERBS_ATTR_CREATE_CQ_RESP_CQE,
		  .len = 4,
		  .data = (uintptr_t)response },
		{ .attr_id = UVERBS_ATTR_UHW_OUT,
		  .len = raw.driver_out,
		  .data = (uintptr_t)response + raw.core_out },
	};
	struct ib_uverbs_ioctl_hdr header = {
		.length = sizeof(header) + sizeof(attrs),
		.object_id = UVERBS_OBJECT_CQ,
		.method_id = UVERBS_METHOD_CQ_CREATE,
		.num_attrs = COUNT(attrs),
		.driver_id = RDMA_DRIVER_EFA,
	};
	uint8_t message[sizeof(header) + sizeof(attrs)];

	memcpy(mempcpy(message, &header, sizeof(header)), attrs, sizeof(attrs));
	return ioctl(raw.fd, RDMA_VERBS_IOCTL, message) ? errno : 0;
}

int raw_run(struct raw raw, void *response)
{
	uint64_t unused[64], address = (uintptr_t)(response ?: unused);
	struct {
		struct ib_uverbs_cmd_hdr header;
		uint8_t request[sizeof(raw.request)];
	} message;
	size_t length = sizeof(message.header) + raw.core_in + raw.driver_in;

	if (raw.command == IB_USER_VERBS_CMD_CREATE_CQ && !raw.by_write)
		return create_cq_by_ioctl(raw, (uint8_t *)address);
	message.header = (struct ib_uverbs_cmd_hdr){ raw.command, length / 4,
						     (raw.core_out + raw.driver_out) / 4 };
	memcpy(message.request, raw.request, sizeof(raw.request));
	/* A command that has a response starts with its address. */
	if (raw.core_out)
		memcpy(message.request, &address, sizeof(address));
	return write(raw.fd, &message, length) < 0 ? errno : 0;
}
