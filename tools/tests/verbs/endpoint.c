// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Creates and destroys an endpoint's objects. endpoint.h documents the public functions.
 *
 * An endpoint is what a test works with: an open device with one of each verbs object, and a
 * registered buffer.
 */

#include "endpoint.h"

#include <fcntl.h>
#include <sys/mman.h>

struct endpoint *requester;
struct endpoint *responder;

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

static enum ibv_qp_type qp_type_for(const struct endpoint_options *options)
{
	if (options->ud)
		return IBV_QPT_UD;
	if (options->uc)
		return IBV_QPT_UC;
	if (options->xrc)
		return IBV_QPT_XRC_SEND;
	/* SRD is a driver-specific QP type. */
	return device_kind == EFA ? IBV_QPT_DRIVER : IBV_QPT_RC;
}

/*
 * Returns the operations that the QP may post by ibv_wr_*(): sends on UD or with no_rdma, sends and
 * RDMA writes on UC, and otherwise also RDMA reads and, except on EFA, all the others below.
 */
static uint64_t send_ops_flags_for(const struct endpoint_options *options)
{
	uint64_t flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM;

	if (options->ud || options->no_rdma)
		return flags;
	flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (options->uc)
		return flags;
	flags |= IBV_QP_EX_WITH_RDMA_READ;
	if (device_kind == EFA)
		return flags;
	return flags | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
	       IBV_QP_EX_WITH_ATOMIC_WRITE | IBV_QP_EX_WITH_FLUSH | IBV_QP_EX_WITH_LOCAL_INV |
	       IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_SEND_WITH_INV;
}

struct ibv_qp *create_qp(struct endpoint *ep)
{
	const struct endpoint_options *options = &ep->options;
	struct ibv_qp_init_attr_ex init_attr = {
		.qp_type = qp_type_for(options),
		.send_cq = ep->cq,
		.recv_cq = ep->cq,
		.srq = options->xrc ? NULL : ep->srq,
		.cap.max_send_wr = options->depth,
		.cap.max_recv_wr = options->depth,
		.cap.max_send_sge = options->max_sge ?: DEFAULT_MAX_SEND_SGE,
		.cap.max_recv_sge = options->max_sge ?: DEFAULT_MAX_RECV_SGE,
		.cap.max_inline_data = options->max_inline_data ?: DEFAULT_MAX_INLINE_DATA,
		.sq_sig_all = !options->selective_signaling,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = ep->pd,
		.send_ops_flags = send_ops_flags_for(options),
	};
	struct efadv_qp_init_attr efa_attr = {
		.driver_qp_type = EFADV_QP_DRIVER_TYPE_SRD,
		.flags = options->efa_qp_flags,
	};

	if (init_attr.qp_type != IBV_QPT_DRIVER)
		return ibv_create_qp_ex(ep->context, &init_attr);

	if (options->unsolicited_write_recv)
		efa_attr.flags |= EFADV_QP_FLAGS_UNSOLICITED_WRITE_RECV;
	return efadv_create_qp_ex(ep->context, &init_attr, &efa_attr, sizeof(efa_attr));
}

struct ibv_qp *create_xrc_recv_qp(struct endpoint *ep)
{
	struct ibv_qp_init_attr_ex init_attr = {
		.qp_type = IBV_QPT_XRC_RECV,
		.comp_mask = IBV_QP_INIT_ATTR_XRCD,
		.xrcd = ep->xrcd,
	};

	return ibv_create_qp_ex(ep->context, &init_attr);
}

struct ibv_srq *create_srq(struct endpoint *ep)
{
	struct ibv_srq_init_attr init_attr = {
		.attr.max_wr = ep->options.depth,
		.attr.max_sge = DEFAULT_MAX_RECV_SGE,
	};
	struct ibv_srq_init_attr_ex xrc_init_attr = {
		.attr = init_attr.attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD |
			     IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ,
		.srq_type = IBV_SRQT_XRC,
		.pd = ep->pd,
		.xrcd = ep->xrcd,
		.cq = ep->cq,
	};

	if (ep->xrcd)
		return ibv_create_srq_ex(ep->context, &xrc_init_attr);
	return ibv_create_srq(ep->pd, &init_attr);
}

struct ibv_xrcd *open_xrcd(struct ibv_context *context, int fd, int oflags)
{
	struct ibv_xrcd_init_attr init_attr = {
		.comp_mask = IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
		.fd = fd,
		.oflags = oflags,
	};

	return ibv_open_xrcd(context, &init_attr);
}

struct ibv_xrcd *create_private_xrcd(struct ibv_context *context)
{
	return open_xrcd(context, -1, O_CREAT);
}

struct ibv_ah *create_ah(struct ibv_pd *pd, union ibv_gid dgid)
{
	struct ibv_ah_attr attr = { .is_global = 1, .port_num = PORT_NUM, .grh.dgid = dgid };

	return ibv_create_ah(pd, &attr);
}

union ibv_gid efa_gid_of_guest(const struct endpoint *ep, int guest)
{
	/*
	 * The guests' GIDs differ only in their last two bytes, which hold the guest's number plus
	 * 1.
	 */
	uint16_t suffix = guest + 1;
	union ibv_gid gid = ep->gid;

	gid.raw[14] = suffix >> 8;
	gid.raw[15] = suffix & 0xff;
	return gid;
}

/*
 * Each set_up_*() function is a step of try_open_endpoint(), and returns false on failure.
 */

/* Opens the device and reads the port's GID, and then allocates the PD. */
static bool set_up_pd(struct endpoint *ep)
{
	ep->context = open_device();
	if (!ep->context)
		return false;
	if (ibv_query_gid(ep->context, PORT_NUM, 0, &ep->gid))
		return false;
	ep->pd = ibv_alloc_pd(ep->context);
	return ep->pd != NULL;
}

static bool set_up_mr(struct endpoint *ep)
{
	int access = device_kind == EFA ? READ_WRITE_ACCESS : ROCE_ACCESS;

	if (ep->options.no_rdma)
		access = IBV_ACCESS_LOCAL_WRITE;
	if (ep->options.on_demand || ep->options.implicit_odp)
		access |= IBV_ACCESS_ON_DEMAND;

	if (ep->options.implicit_odp)
		ep->mr = ibv_reg_mr(ep->pd, NULL, SIZE_MAX, access);
	else
		ep->mr = ibv_reg_mr(ep->pd, ep->buffer, ep->options.buffer_size, access);
	return ep->mr != NULL;
}

static bool set_up_cq(struct endpoint *ep)
{
	struct efadv_cq_init_attr efa_attr = { .wc_flags = EFADV_WC_EX_WITH_SGID };
	struct ibv_cq_init_attr_ex init_attr = {
		/* The default leaves ample room for the completions of both work queues. */
		.cqe = ep->options.cqe ?: 4 * ep->options.depth,
		.comp_vector = ep->options.comp_vector,
		.wc_flags = IBV_WC_STANDARD_FLAGS,
	};

	if (ep->options.timestamps)
		init_attr.wc_flags |= IBV_WC_EX_WITH_COMPLETION_TIMESTAMP;
	if (ep->options.unsolicited_write_recv)
		efa_attr.wc_flags |= EFADV_WC_EX_WITH_IS_UNSOLICITED;
	if (ep->options.comp_channel) {
		ep->channel = ibv_create_comp_channel(ep->context);
		if (!ep->channel)
			return false;
		init_attr.channel = ep->channel;
	}

	if (device_kind == EFA)
		ep->cq_ex = efadv_create_cq(ep->context, &init_attr, &efa_attr, sizeof(efa_attr));
	else
		ep->cq_ex = ibv_create_cq_ex(ep->context, &init_attr);
	ep->cq = ibv_cq_ex_to_cq(ep->cq_ex);
	return ep->cq != NULL;
}

static bool set_up_work_queues(struct endpoint *ep)
{
	if (ep->options.xrc) {
		ep->xrcd = create_private_xrcd(ep->context);
		if (!ep->xrcd)
			return false;
	}
	if (ep->options.xrc || ep->options.srq) {
		ep->srq = create_srq(ep);
		if (!ep->srq)
			return false;
	}
	if (ep->options.xrc) {
		ep->xrc_recv_qp = create_xrc_recv_qp(ep);
		if (!ep->xrc_recv_qp)
			return false;
	}
	ep->qp = create_qp(ep);
	return ep->qp != NULL;
}

struct endpoint *try_open_endpoint(struct endpoint_options options)
{
	struct endpoint *ep = MADE(calloc(1, sizeof(*ep)));

	if (!options.depth)
		options.depth = DEFAULT_DEPTH;
	if (!options.buffer_size)
		options.buffer_size = DEFAULT_BUFFER_SIZE;
	ep->options = options;
	ep->buffer = fresh_memory(options.buffer_size);

	if (!set_up_pd(ep))
		return NULL;
	if (!set_up_mr(ep))
		return NULL;
	if (!set_up_cq(ep))
		return NULL;
	if (!set_up_work_queues(ep))
		return NULL;

	ep->attr = default_qp_attr(ep);
	set_destination(ep, ep);
	errno = move_to_rts(ep);
	if (errno)
		return NULL;

	if (!options.no_ah) {
		ep->ah = create_ah(ep->pd, ep->gid);
		if (!ep->ah)
			return NULL;
	}
	return ep;
}

struct endpoint *open_endpoint(struct endpoint_options options)
{
	return MADE(try_open_endpoint(options));
}

void close_endpoint(struct endpoint *ep)
{
	EQUAL(ibv_destroy_qp(ep->qp), 0);
	if (ep->xrc_recv_qp)
		EQUAL(ibv_destroy_qp(ep->xrc_recv_qp), 0);
	if (ep->srq)
		EQUAL(ibv_destroy_srq(ep->srq), 0);
	if (ep->xrcd)
		EQUAL(ibv_close_xrcd(ep->xrcd), 0);
	EQUAL(ibv_destroy_cq(ep->cq), 0);
	if (ep->channel)
		EQUAL(ibv_destroy_comp_channel(ep->channel), 0);
	if (ep->ah)
		EQUAL(ibv_destroy_ah(ep->ah), 0);
	EQUAL(ibv_dereg_mr(ep->mr), 0);
	EQUAL(ibv_dealloc_pd(ep->pd), 0);
	EQUAL(ibv_close_device(ep->context), 0);
	munmap(ep->buffer, ep->options.buffer_size);
	free(ep);
}

void open_pair(struct endpoint_options options)
{
	requester = open_endpoint(options);
	responder = open_endpoint(options);
	connect_endpoints(requester, responder);
}

void close_pair(void)
{
	close_endpoint(requester);
	close_endpoint(responder);
}
