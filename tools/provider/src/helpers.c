// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * What bindgen reads, and wrappers of the macros that it cannot translate, and of the
 * functions whose arguments differ between releases of rdma-core.
 */

#include <infiniband/driver.h>
#include <infiniband/ferrydv.h>
#include <rdma/ferry-abi.h>
#include <rdma/ib_user_ioctl_cmds.h>

void ferry_register_driver(const struct verbs_device_ops *ops)
{
	verbs_register_driver(ops);
}

int ferry_get_context(struct verbs_context *context, struct ibv_get_context *command, size_t size,
		      struct ib_uverbs_get_context_resp *response, size_t room)
{
#if RDMA_CORE_RELEASE >= 65
	return ibv_cmd_get_context(context, command, size, NULL, response, room);
#else
	return ibv_cmd_get_context(context, command, size, response, room);
#endif
}

int ferry_create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *init,
		    struct verbs_cq *cq, struct ibv_create_cq_ex *command, size_t size,
		    struct ib_uverbs_ex_create_cq_resp *response, size_t room)
{
#if RDMA_CORE_RELEASE >= 65
	return ibv_cmd_create_cq_ex(context, init, NULL, cq, command, size, response, room, 0);
#else
	return ibv_cmd_create_cq_ex(context, init, cq, command, size, response, room, 0);
#endif
}

int ferry_query_context(struct ibv_context *context, void *response, size_t size)
{
	DECLARE_COMMAND_BUFFER(command, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, 1);

	fill_attr_out(command, FERRY_ATTR_QUERY_CONTEXT_RESP, response, size);
	return ibv_cmd_query_context(context, command);
}
