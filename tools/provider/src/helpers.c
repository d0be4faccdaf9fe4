// SPDX-License-Identifier: GPL-2.0
/* What bindgen reads, and wrappers of the macros that it cannot translate. */

#include <infiniband/driver.h>
#include <infiniband/ferrydv.h>
#include <rdma/ferry-abi.h>
#include <rdma/ib_user_ioctl_cmds.h>

void ferry_register_driver(const struct verbs_device_ops *ops)
{
	verbs_register_driver(ops);
}

int ferry_query_context(struct ibv_context *context, void *response, size_t size)
{
	DECLARE_COMMAND_BUFFER(command, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, 1);

	fill_attr_out(command, FERRY_ATTR_QUERY_CONTEXT_RESP, response, size);
	return ibv_cmd_query_context(context, command);
}
