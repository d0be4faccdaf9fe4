// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * Takes an endpoint's QPs through their states. endpoint.h documents the public functions.
 *
 * An endpoint is what a test works with: an open device with a QP, a CQ and a registered buffer.
 */

#include "endpoint.h"

struct ibv_qp_attr default_qp_attr(const struct endpoint *ep)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT_NUM,
		.qkey = QKEY,
		.rnr_retry = ep->options.set_rnr_retry ? ep->options.rnr_retry : RNR_RETRY_FOREVER,
	};

	/* EFA has only datagram QPs, which need no path. */
	if (device_kind == EFA)
		return attr;

	attr.qp_access_flags = ROCE_ACCESS & ~IBV_ACCESS_LOCAL_WRITE;
	attr.ah_attr.port_num = PORT_NUM;
	attr.ah_attr.is_global = 1;
	attr.ah_attr.grh.dgid = ep->gid;
	attr.ah_attr.grh.hop_limit = 1;
	attr.path_mtu = IBV_MTU_1024;
	/* The PSNs start just below their maximum, so that they wrap on every connection. */
	attr.sq_psn = PSN_MASK - 1;
	attr.rq_psn = PSN_MASK - 1;
	/*
	 * The value is arbitrary, but mismatches.c relies on four reads being outstanding at once.
	 */
	attr.max_rd_atomic = 4;
	attr.max_dest_rd_atomic = 4;
	attr.min_rnr_timer = 12; /* 0.64 ms */
	attr.timeout = 17; /* 0.5 s */
	attr.retry_cnt = 7;
	return attr;
}

int set_qp_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = { .qp_state = state };

	return ibv_modify_qp(qp, &attr, IBV_QP_STATE);
}

enum ibv_qp_state query_qp_state(struct ibv_qp *qp)
{
	struct ibv_qp_init_attr init_attr = {};
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(qp, &attr, IBV_QP_STATE, &init_attr), 0);
	return attr.qp_state;
}

/* The datagram transports are UD and EFA's SRD, whose QP type is IBV_QPT_DRIVER. */
static bool is_connected(enum ibv_qp_type type)
{
	return type != IBV_QPT_UD && type != IBV_QPT_DRIVER;
}

int required_attr_mask(enum ibv_qp_type type, enum ibv_qp_state state)
{
	bool is_reliable_requester = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
	bool is_reliable_responder = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;
	int mask = IBV_QP_STATE;

	if (state == IBV_QPS_INIT) {
		mask |= IBV_QP_PKEY_INDEX | IBV_QP_PORT;
		mask |= is_connected(type) ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY;
	} else if (state == IBV_QPS_RTR) {
		if (is_connected(type))
			mask |= IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
		if (is_reliable_responder)
			mask |= IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	} else {
		mask |= IBV_QP_SQ_PSN;
		if (is_reliable_requester || is_reliable_responder)
			mask |= IBV_QP_TIMEOUT;
		if (is_reliable_requester)
			mask |= IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
	}
	return mask;
}

int move_qp(struct endpoint *ep, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = ep->attr;
	int mask = required_attr_mask(qp->qp_type, state);

	attr.qp_state = state;
	if (qp->qp_type == IBV_QPT_XRC_RECV)
		attr.dest_qp_num = ep->peer_xrc_send_qp_num;
	else
		attr.dest_qp_num = ep->dest_qp_num;
	/* For SRD, rnr_retry is optional, and so is not in the required mask. */
	if (state == IBV_QPS_RTS && ep->options.set_rnr_retry)
		mask |= IBV_QP_RNR_RETRY;
	return ibv_modify_qp(qp, &attr, mask);
}

int move_to_rts(struct endpoint *ep)
{
	for (enum ibv_qp_state state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
		int error = move_qp(ep, ep->qp, state);

		if (!error && ep->xrc_recv_qp)
			error = move_qp(ep, ep->xrc_recv_qp, state);
		if (error)
			return error;
	}
	return 0;
}

int reset_and_move_to_rts(struct endpoint *ep)
{
	int error;

	if (ep->xrc_recv_qp) {
		error = set_qp_state(ep->xrc_recv_qp, IBV_QPS_RESET);
		if (error)
			return error;
	}
	error = set_qp_state(ep->qp, IBV_QPS_RESET);
	if (error)
		return error;
	return move_to_rts(ep);
}

void set_destination(struct endpoint *ep, struct endpoint *peer)
{
	struct ibv_qp *receiving_qp = peer->xrc_recv_qp ?: peer->qp;

	ep->dest_qp_num = receiving_qp->qp_num;
	ep->peer_xrc_send_qp_num = peer->qp->qp_num;
	if (peer->xrcd)
		EQUAL(ibv_get_srq_num(peer->srq, &ep->remote_srqn), 0);
}

int try_connect_endpoints(struct endpoint *first, struct endpoint *second)
{
	int error;

	set_destination(first, second);
	set_destination(second, first);
	if (!is_connected(first->qp->qp_type))
		return 0;

	error = reset_and_move_to_rts(first);
	if (error)
		return error;
	return reset_and_move_to_rts(second);
}

void connect_endpoints(struct endpoint *first, struct endpoint *second)
{
	EQUAL(try_connect_endpoints(first, second), 0);
}
