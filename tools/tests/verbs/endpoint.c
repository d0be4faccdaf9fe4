// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Makes and destroys an endpoint's objects. */

#include "endpoint.h"

#include <fcntl.h>
#include <sys/mman.h>

struct endpoint *near, *far;

struct ibv_context *open_device(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;
	int error = ENODEV;

	if (devices && devices[0]) {
		context = ibv_open_device(devices[0]);
		error = errno;
	}
	if (devices)
		ibv_free_device_list(devices);
	errno = error;
	return context;
}

static enum ibv_qp_type type_of(const struct wishes *wishes)
{
	if (wishes->ud)
		return IBV_QPT_UD;
	if (wishes->uc)
		return IBV_QPT_UC;
	if (wishes->xrc)
		return IBV_QPT_XRC_SEND;
	return device_kind == EFA ? IBV_QPT_DRIVER : IBV_QPT_RC;
}

static uint64_t operations_of(const struct wishes *wishes)
{
	uint64_t operations = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;

	if (wishes->ud || wishes->no_rdma)
		return operations;
	operations |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (wishes->uc)
		return operations;
	operations |= IBV_QP_EX_WITH_RDMA_READ;
	if (device_kind == EFA)
		return operations;
	return operations | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
	       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_WRITE |
	       IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_BIND_MW |
	       IBV_QP_EX_WITH_SEND_WITH_INV;
}

struct ibv_qp *create_qp(struct endpoint *ep)
{
	const struct wishes *wishes = &ep->wishes;
	struct efadv_qp_init_attr efa = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = wishes->efa_flags |
			 (wishes->unsolicited ? EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV : 0),
	};
	struct ibv_qp_init_attr_ex init = {
		.qp_type = type_of(wishes),
		.send_cq = ep->cq,
		.recv_cq = ep->cq,
		.srq = wishes->xrc ? NULL : ep->srq,
		.cap = { wishes->depth, wishes->depth, wishes->sges ?: 2, wishes->sges ?: 3,
			 wishes->inline_bytes ?: 32 },
		.sq_sig_all = !wishes->selective,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = ep->pd,
		.send_ops_flags = operations_of(wishes),
	};

	if (init.qp_type == IBV_QPT_DRIVER)
		return efadv_create_qp_ex(ep->context, &init, &efa, sizeof(efa));
	return ibv_create_qp_ex(ep->context, &init);
}

struct ibv_srq *create_srq(struct endpoint *ep)
{
	struct ibv_srq_attr attr = { .max_wr = ep->wishes.depth, .max_sge = 3 };
	struct ibv_srq_init_attr_ex xrc = {
		.attr = attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = ep->pd,
		.xrcd = ep->xrcd,
		.cq = ep->cq,
	};

	if (ep->xrcd)
		return ibv_create_srq_ex(ep->context, &xrc);
	return ibv_create_srq(ep->pd, &(struct ibv_srq_init_attr){ .attr = attr });
}

struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int flags)
{
	struct ibv_xrcd_init_attr init = { IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd,
					   flags };

	return ibv_open_xrcd(context, &init);
}

struct ibv_qp *create_target(struct endpoint *ep)
{
	struct ibv_qp_init_attr_ex init = { .qp_type = IBV_QPT_XRC_RECV,
					    .comp_mask = IBV_QP_INIT_ATTR_XRCD,
					    .xrcd = ep->xrcd };

	return ibv_create_qp_ex(ep->context, &init);
}

struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid gid)
{
	return ibv_create_ah(
		pd, &(struct ibv_ah_attr){ .is_global = 1, .port_num = 1, .grh.dgid = gid });
}

union ibv_gid gid_of(const struct endpoint *ep, int guest)
{
	union ibv_gid gid = ep->gid;

	gid.raw[14] = (guest + 1) >> 8;
	gid.raw[15] = guest + 1;
	return gid;
}

static bool create_cq(struct endpoint *ep)
{
	struct efadv_cq_init_attr efa = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_init_attr_ex init = {
		.cqe = ep->wishes.cqe ?: 4 * ep->wishes.depth,
		.comp_vector = ep->wishes.vector,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
	};

	if (ep->wishes.timestamps)
		init.wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
	if (ep->wishes.unsolicited)
		efa.wc_flags |= EFADV_WC_EX_WITH_IS_UNSOLICITED;
	if (ep->wishes.channel &&
	    !(init.channel = ep->channel = ibv_create_comp_channel(ep->context)))
		return false;
	ep->cq_ex = device_kind == EFA ? efadv_create_cq(ep->context, &init, &efa, sizeof(efa)) :
					 ibv_create_cq_ex(ep->context, &init);
	ep->cq = ibv_cq_ex_to_cq(ep->cq_ex);
	return ep->cq;
}

static struct ibv_mr *register_buffer(struct endpoint *ep)
{
	int access = device_kind == EFA ? ALL_ACCESS : ROCE_ACCESS;

	if (ep->wishes.no_rdma)
		access = IBV_ACCESS_LOCAL_WRITE;
	if (ep->wishes.implicit)
		return ibv_reg_mr(ep->pd, NULL, SIZE_MAX, access | IBV_ACCESS_ON_DEMAND);
	if (ep->wishes.on_demand)
		access |= IBV_ACCESS_ON_DEMAND;
	return ibv_reg_mr(ep->pd, ep->buffer, ep->wishes.size, access);
}

static bool create_receiver(struct endpoint *ep)
{
	if (ep->wishes.xrc)
		return (ep->xrcd = open_xrcd(ep->context, -1, O_CREAT)) &&
		       (ep->srq = create_srq(ep)) && (ep->target = create_target(ep));
	return !ep->wishes.srq || (ep->srq = create_srq(ep));
}

struct endpoint *try_endpoint(struct wishes wishes)
{
	struct endpoint *ep = MADE(calloc(1, sizeof(*ep)));

	wishes.depth = wishes.depth ?: 64;
	wishes.size = wishes.size ?: 64 << 10;
	ep->wishes = wishes;
	ep->buffer = fresh_memory(wishes.size);
	if (!(ep->context = open_device()) || ibv_query_gid(ep->context, 1, 0, &ep->gid) ||
	    !(ep->pd = ibv_alloc_pd(ep->context)) || !(ep->mr = register_buffer(ep)) ||
	    !create_cq(ep) || !create_receiver(ep) || !(ep->qp = create_qp(ep)))
		return NULL;
	ep->attr = usual_attributes(ep);
	aim(ep, ep);
	if ((errno = start_qp(ep)) || (!wishes.no_ah && !(ep->ah = create_ah(ep->pd, ep->gid))))
		return NULL;
	return ep;
}

struct endpoint *open_endpoint(struct wishes wishes)
{
	return MADE(try_endpoint(wishes));
}

void close_endpoint(struct endpoint *ep)
{
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	EQUAL(ep->target ? ibv_destroy_qp(ep->target) : 0, 0);
	EQUAL(ep->srq ? ibv_destroy_srq(ep->srq) : 0, 0);
	EQUAL(ep->xrcd ? ibv_close_xrcd(ep->xrcd) : 0, 0);
	EQUAL(ibv_destroy_cq(ep->cq), 0);
	EQUAL(ep->channel ? ibv_destroy_comp_channel(ep->channel) : 0, 0);
	EQUAL(ep->ah ? ibv_destroy_ah(ep->ah) : 0, 0);
	EQUAL(ibv_dereg_mr(ep->mr), 0);
	EQUAL(ibv_dealloc_pd(ep->pd), 0);
	EQUAL(ibv_close_device(ep->context), 0);
	munmap(ep->buffer, ep->wishes.size);
	free(ep);
}

void open_pair(struct wishes wishes)
{
	near = open_endpoint(wishes);
	far = open_endpoint(wishes);
	join(near, far);
}

void close_pair(void)
{
	close_endpoint(near);
	close_endpoint(far);
}
