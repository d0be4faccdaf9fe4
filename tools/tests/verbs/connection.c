// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/* Takes QPs through their states. */

#include "endpoint.h"

struct ibv_qp_attr usual_attributes(const struct endpoint *ep)
{
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = QKEY,
		.rnr_retry = ep->wishes.limit_rnr ? ep->wishes.rnr_retry : RNR_FOREVER,
	};

	if (device_kind == EFA)
		return attr;
	attr.qp_access_flags = ROCE_ACCESS & ~IBV_ACCESS_LOCAL_WRITE;
	attr.ah_attr = (struct ibv_ah_attr){ .is_global = 1,
					     .port_num = 1,
					     .grh = { .dgid = ep->gid, .hop_limit = 1 } };
	attr.path_mtu = IBV_MTU_1024;
	/* So that every connection's numbers wrap. */
	attr.sq_psn = attr.rq_psn = 0xfffffe;
	attr.max_rd_atomic = attr.max_dest_rd_atomic = 4;
	/* 0.64 ms, and 0.5 s. */
	attr.min_rnr_timer = 12;
	attr.timeout = 17;
	attr.retry_cnt = 7;
	return attr;
}

int set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
	return ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE);
}

enum ibv_qp_state state_of(struct ibv_qp *qp)
{
	struct ibv_qp_attr attr;

	EQUAL(ibv_query_qp(qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){}), 0);
	return attr.qp_state;
}

static bool is_connected(enum ibv_qp_type type)
{
	return type != IBV_QPT_UD && type != IBV_QPT_DRIVER;
}

int mask_for(enum ibv_qp_type type, enum ibv_qp_state state)
{
	const int path =
		IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
	bool asks = type == IBV_QPT_RC || type == IBV_QPT_XRC_SEND;
	bool answers = type == IBV_QPT_RC || type == IBV_QPT_XRC_RECV;

	if (state == IBV_QPS_INIT)
		return is_connected(type) ? (TO_INIT & ~IBV_QP_QKEY) | IBV_QP_ACCESS_FLAGS :
					    TO_INIT;
	if (state == IBV_QPS_RTR && answers)
		return path | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
	if (state == IBV_QPS_RTR)
		return is_connected(type) ? path : IBV_QP_STATE;
	if (asks)
		return TO_RTS | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
		       IBV_QP_MAX_QP_RD_ATOMIC;
	return TO_RTS | (answers ? IBV_QP_TIMEOUT : 0);
}

int step_qp(struct endpoint *ep, struct ibv_qp *qp, enum ibv_qp_state state)
{
	struct ibv_qp_attr attr = ep->attr;
	int mask = mask_for(qp->qp_type, state);

	attr.qp_state = state;
	attr.dest_qp_num = qp->qp_type == IBV_QPT_XRC_RECV ? ep->peer_initiator : ep->peer_qpn;
	if (state == IBV_QPS_RTS && ep->wishes.limit_rnr)
		mask |= IBV_QP_RNR_RETRY;
	return ibv_modify_qp(qp, &attr, mask);
}

int start_qp(struct endpoint *ep)
{
	int error = 0;

	for (enum ibv_qp_state state = IBV_QPS_INIT; !error && state <= IBV_QPS_RTS; state++)
		error = step_qp(ep, ep->qp, state) ?:
				ep->target	   ? step_qp(ep, ep->target, state) :
						     0;
	return error;
}

int restart_qp(struct endpoint *ep)
{
	int error = ep->target ? set_state(ep->target, IBV_QPS_RESET) : 0;

	return error ?: set_state(ep->qp, IBV_QPS_RESET) ?: start_qp(ep);
}

void aim(struct endpoint *ep, struct endpoint *at)
{
	ep->peer_qpn = (at->target ?: at->qp)->qp_num;
	ep->peer_initiator = at->qp->qp_num;
	if (at->xrcd)
		EQUAL(ibv_get_srq_num(at->srq, &ep->peer_srq), 0);
}

int try_join(struct endpoint *one, struct endpoint *other)
{
	aim(one, other);
	aim(other, one);
	return is_connected(one->qp->qp_type) ? restart_qp(one) ?: restart_qp(other) : 0;
}

void join(struct endpoint *one, struct endpoint *other)
{
	EQUAL(try_join(one, other), 0);
}
