// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Builds and runs uverbs commands without a provider. raw.h documents the public functions. */

#include "raw.h"

#include <fcntl.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/rdma_user_ioctl_cmds.h>
#include <sys/ioctl.h>

enum {
	EFA_CQE_SIZE = 32,
	EFA_SEND_WQE_SIZE = 64,
	EFA_RECV_WQE_SIZE = 16,
};

/*
 * Makes a command whose request is all zeros, and which has only ib_core's part so far. `name`
 * selects ib_core's structs for the request and the response.
 */
#define NEW_COMMAND(file, number, name)                                              \
	((struct raw_command){ .fd = file,                                           \
			       .command = number,                                    \
			       .core_request_size = sizeof(struct ib_uverbs_##name), \
			       .core_response_size = sizeof(struct ib_uverbs_##name##_resp) })

struct raw_command raw_alloc_context(void)
{
	int fd = open("/dev/infiniband/uverbs0", O_RDWR);
	struct raw_command raw = NEW_COMMAND(fd, IB_USER_VERBS_CMD_GET_CONTEXT, get_context);

	CHECK(fd >= 0);
	if (device_kind == EFA) {
		raw.driver_request_size = sizeof(struct efa_ibv_alloc_ucontext_cmd);
		raw.driver_response_size = sizeof(struct efa_ibv_alloc_ucontext_resp);
	} else {
		raw.driver_request_size = sizeof(struct ferry_context_cmd);
		raw.driver_response_size = sizeof(struct ferry_context_resp);
		ROCE_REQUEST(raw, context_cmd)->interface_version = FERRY_INTERFACE_VERSION;
	}
	return raw;
}

struct raw_command raw_alloc_pd(struct endpoint *ep)
{
	struct raw_command raw =
		NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_ALLOC_PD, alloc_pd);

	/* This is the size of EFA's response, whichever device the guest has. */
	raw.driver_response_size = sizeof(struct efa_ibv_alloc_pd_resp);
	return raw;
}

struct raw_command raw_create_ah(struct endpoint *ep)
{
	struct raw_command raw =
		NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_CREATE_AH, create_ah);
	struct ib_uverbs_create_ah *core = CORE_REQUEST(raw, create_ah);

	core->pd_handle = ep->pd->handle;
	core->attr.is_global = 1;
	core->attr.port_num = PORT_NUM;
	memcpy(core->attr.grh.dgid, &ep->gid, sizeof(ep->gid));
	if (device_kind == EFA)
		raw.driver_response_size = sizeof(struct efa_ibv_create_ah_resp);
	else
		raw.driver_response_size = sizeof(struct ferry_create_ah_resp);
	return raw;
}

struct raw_command raw_create_cq(struct endpoint *ep)
{
	struct raw_command raw =
		NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_CREATE_CQ, create_cq);

	CORE_REQUEST(raw, create_cq)->cqe = RAW_DEPTH;
	/* The CQ has no completion channel. */
	CORE_REQUEST(raw, create_cq)->comp_channel = -1;
	if (device_kind == EFA) {
		raw.driver_request_size = sizeof(struct efa_ibv_create_cq);
		raw.driver_response_size = sizeof(struct efa_ibv_create_cq_resp);
		EFA_REQUEST(raw, create_cq)->cq_entry_size = EFA_CQE_SIZE;
		EFA_REQUEST(raw, create_cq)->num_sub_cqs = 1;
	} else {
		raw.by_write = true;
		raw.driver_request_size = sizeof(struct ferry_ring_cmd);
		ROCE_QUEUE_ADDRESS(raw) = (uintptr_t)fresh_memory(PAGE);
	}
	return raw;
}

struct raw_command raw_create_qp(struct endpoint *ep)
{
	struct raw_command raw =
		NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_CREATE_QP, create_qp);

	*CORE_REQUEST(raw, create_qp) = (struct ib_uverbs_create_qp){
		.pd_handle = ep->pd->handle,
		.send_cq_handle = ep->cq->handle,
		.recv_cq_handle = ep->cq->handle,
		.max_send_wr = RAW_DEPTH,
		.max_recv_wr = RAW_DEPTH,
		.max_send_sge = 1,
		.max_recv_sge = 1,
		.qp_type = device_kind == EFA ? IBV_QPT_DRIVER : IBV_QPT_RC,
	};
	if (device_kind == EFA) {
		raw.driver_request_size = sizeof(struct efa_ibv_create_qp);
		raw.driver_response_size = sizeof(struct efa_ibv_create_qp_resp);
		EFA_REQUEST(raw, create_qp)->sq_ring_size = RAW_DEPTH * EFA_SEND_WQE_SIZE;
		EFA_REQUEST(raw, create_qp)->rq_ring_size = RAW_DEPTH * EFA_RECV_WQE_SIZE;
	} else {
		raw.driver_request_size = sizeof(struct ferry_create_qp_cmd);
		ROCE_QUEUE_ADDRESS(raw) = (uintptr_t)fresh_memory(PAGE);
	}
	return raw;
}

/* Only the RoCE device has SRQs. */
struct raw_command raw_create_srq(struct endpoint *ep)
{
	struct raw_command raw =
		NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_CREATE_SRQ, create_srq);
	struct ib_uverbs_create_srq *core = CORE_REQUEST(raw, create_srq);

	core->pd_handle = ep->pd->handle;
	core->max_wr = RAW_DEPTH;
	core->max_sge = 1;
	raw.driver_request_size = sizeof(struct ferry_create_srq_cmd);
	raw.driver_response_size = sizeof(struct ferry_create_srq_resp);
	ROCE_QUEUE_ADDRESS(raw) = (uintptr_t)fresh_memory(PAGE);
	return raw;
}

struct raw_command raw_reg_mr(struct endpoint *ep)
{
	struct raw_command raw = NEW_COMMAND(ep->context->cmd_fd, IB_USER_VERBS_CMD_REG_MR, reg_mr);
	struct ib_uverbs_reg_mr *core = CORE_REQUEST(raw, reg_mr);

	core->start = (uintptr_t)ep->buffer;
	core->hca_va = (uintptr_t)ep->buffer;
	core->length = PAGE;
	core->pd_handle = ep->pd->handle;
	return raw;
}

/*
 * Returns an ioctl attribute for the kernel to read. Up to 8 bytes are held in the attribute
 * itself.
 */
static struct ib_uverbs_attr input_attr(uint16_t attr_id, const void *data, uint16_t length)
{
	struct ib_uverbs_attr attr = { .attr_id = attr_id, .len = length, .data = (uintptr_t)data };

	if (length <= sizeof(attr.data))
		memcpy(&attr.data, data, length);
	return attr;
}

/* Returns an ioctl attribute for the kernel to write. */
static struct ib_uverbs_attr output_attr(uint16_t attr_id, void *data, uint16_t length)
{
	return (struct ib_uverbs_attr){ .attr_id = attr_id,
					.len = length,
					.data = (uintptr_t)data };
}

/*
 * Runs a command that creates a CQ on EFA. With the kernel's own efa driver, ib_core accepts this
 * command only by ioctl(), and not by write().
 */
static int create_cq_by_ioctl(struct raw_command raw, uint8_t *response)
{
	struct ib_uverbs_create_cq *core = CORE_REQUEST(raw, create_cq);
	struct ib_uverbs_attr attrs[] = {
		{ .attr_id = UVERBS_ATTR_CREATE_CQ_HANDLE },
		input_attr(UVERBS_ATTR_CREATE_CQ_CQE, &core->cqe, sizeof(core->cqe)),
		input_attr(UVERBS_ATTR_CREATE_CQ_USER_HANDLE, &core->user_handle,
			   sizeof(core->user_handle)),
		input_attr(UVERBS_ATTR_CREATE_CQ_COMP_VECTOR, &core->comp_vector,
			   sizeof(core->comp_vector)),
		input_attr(UVERBS_ATTR_UHW_IN, DRIVER_BYTES(raw), raw.driver_request_size),
		output_attr(UVERBS_ATTR_CREATE_CQ_RESP_CQE, response, sizeof(core->cqe)),
		output_attr(UVERBS_ATTR_UHW_OUT, response + raw.core_response_size,
			    raw.driver_response_size),
	};
	struct ib_uverbs_ioctl_hdr header = {
		.length = sizeof(header) + sizeof(attrs),
		.object_id = UVERBS_OBJECT_CQ,
		.method_id = UVERBS_METHOD_CQ_CREATE,
		.num_attrs = COUNT(attrs),
		.driver_id = RDMA_DRIVER_EFA,
	};
	uint8_t message[sizeof(header) + sizeof(attrs)];

	memcpy(message, &header, sizeof(header));
	memcpy(message + sizeof(header), attrs, sizeof(attrs));
	if (ioctl(raw.fd, RDMA_VERBS_IOCTL, message) != 0)
		return errno;
	return 0;
}

static int run_by_write(struct raw_command raw, void *response)
{
	uint64_t response_address = (uintptr_t)response;
	struct {
		struct ib_uverbs_cmd_hdr header;
		uint8_t request[sizeof(raw.request)];
	} message;
	size_t message_size =
		sizeof(message.header) + raw.core_request_size + raw.driver_request_size;
	size_t response_size = raw.core_response_size + raw.driver_response_size;

	message.header.command = raw.command;
	message.header.in_words = message_size / sizeof(uint32_t);
	message.header.out_words = response_size / sizeof(uint32_t);
	memcpy(message.request, raw.request, sizeof(raw.request));
	/* The request of a command that has a response starts with the response's address. */
	if (raw.core_response_size)
		memcpy(message.request, &response_address, sizeof(response_address));

	if (write(raw.fd, &message, message_size) < 0)
		return errno;
	return 0;
}

int raw_run(struct raw_command raw, void *response)
{
	/* These 512 bytes have room for the response of any command. */
	uint64_t ignored_response[64];

	if (!response)
		response = ignored_response;
	if (raw.command == IB_USER_VERBS_CMD_CREATE_CQ && !raw.by_write)
		return create_cq_by_ioctl(raw, response);
	return run_by_write(raw, response);
}
