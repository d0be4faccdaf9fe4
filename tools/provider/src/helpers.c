// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * The provider's only C. bindgen reads this file for libibverbs' declarations. Its functions wrap
 * the macros that bindgen cannot translate, and the functions whose arguments differ between
 * releases of rdma-core. build.rs defines RDMA_CORE_RELEASE in config.h.
 */

#include <infiniband/driver.h>
#include <infiniband/ferrydv.h>
#include <rdma/ferry-abi.h>
#include <rdma/ib_user_ioctl_cmds.h>

/* verbs_register_driver is a macro that appends the number of the private ABI. */
void ferry_register_driver(const struct verbs_device_ops *ops)
{
	verbs_register_driver(ops);
}

/* Calls ibv_cmd_get_context(), with none of the arguments that only some releases have. */
int ferry_get_context(struct verbs_context *context, struct ibv_get_context *cmd, size_t cmd_size,
		      struct ib_uverbs_get_context_resp *resp, size_t resp_size)
{
#if RDMA_CORE_RELEASE >= 65
	return ibv_cmd_get_context(context, cmd, cmd_size, NULL, resp, resp_size);
#else
	return ibv_cmd_get_context(context, cmd, cmd_size, resp, resp_size);
#endif
}

/* Calls ibv_cmd_create_cq_ex(), with none of the arguments that only some releases have. */
int ferry_create_cq(struct ibv_context *context, const struct ibv_cq_init_attr_ex *attr,
		    struct verbs_cq *cq, struct ibv_create_cq_ex *cmd, size_t cmd_size,
		    struct ib_uverbs_ex_create_cq_resp *resp, size_t resp_size)
{
	const uint32_t cmd_flags = 0;

#if RDMA_CORE_RELEASE >= 65
	return ibv_cmd_create_cq_ex(context, attr, NULL, cq, cmd, cmd_size, resp, resp_size,
				    cmd_flags);
#else
	return ibv_cmd_create_cq_ex(context, attr, cq, cmd, cmd_size, resp, resp_size, cmd_flags);
#endif
}

/* Reads the struct ferry_context_resp of an imported context into resp. */
int ferry_query_context(struct ibv_context *context, void *resp, size_t resp_size)
{
	/* The 1 is the number of attributes that the command has room for. */
	DECLARE_COMMAND_BUFFER(cmd, UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_CONTEXT, 1);

	fill_attr_out(cmd, FERRY_ATTR_QUERY_CONTEXT_RESP, resp, resp_size);
	return ibv_cmd_query_context(context, cmd);
}
