/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * Direct verbs for Ferry's RoCE device: functions that a program calls in the device's provider,
 * libferry, and not through libibverbs' table of operations. They take ordinary verbs objects. See
 * ferrydv(7).
 */
#ifndef INFINIBAND_FERRYDV_H
#define INFINIBAND_FERRYDV_H

#include <infiniband/verbs.h>

#ifdef __cplusplus
extern "C" {
#endif

/*
 * The resource_type that a parent domain's allocator is called with, for each kind of queue. The
 * upper 32 bits are the driver's ID, 0x4652, as libibverbs asks.
 */
#define FERRYDV_RES_TYPE_CQ 0x465200000001ULL
#define FERRYDV_RES_TYPE_QP 0x465200000002ULL
#define FERRYDV_RES_TYPE_SRQ 0x465200000003ULL

/*
 * Calls skip the procedure linkage table (PLT) where the compiler can. A jump through the PLT would
 * cost what is saved by not going through libibverbs' table of operations.
 */
#ifdef __has_attribute
#if __has_attribute(__noplt__)
#define FERRYDV_CALL __attribute__((__noplt__))
#endif
#endif
#ifndef FERRYDV_CALL
#define FERRYDV_CALL
#endif

/*
 * The data path. ferrydv_poll_cq_array() is the same as ibv_poll_cq(), ferrydv_arm_cq() as
 * ibv_req_notify_cq(), and each function that posts as the ibv_ function of the same name. The QP,
 * SRQ or CQ must belong to a ferry device, which is not checked.
 */
FERRYDV_CALL int ferrydv_post_send(struct ibv_qp *qp, struct ibv_send_wr *wr,
				   struct ibv_send_wr **bad_wr);
FERRYDV_CALL int ferrydv_post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr,
				   struct ibv_recv_wr **bad_wr);
FERRYDV_CALL int ferrydv_post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr,
				       struct ibv_recv_wr **bad_wr);
FERRYDV_CALL int ferrydv_poll_cq_array(struct ibv_cq *cq, int num_entries, struct ibv_wc *wc);
FERRYDV_CALL int ferrydv_arm_cq(struct ibv_cq *cq, int solicited_only);

/*
 * ferrydv_modify_qp(), ferrydv_get_qp_state() and ferrydv_query_device() return 0 or an error
 * number, which is EOPNOTSUPP for an object of another device.
 *
 * ferrydv_get_qp_state() needs no system call, except for an XRC target QP. ferrydv_query_device()
 * needs none either: it returns the attributes that the device had when it was opened.
 */
FERRYDV_CALL int ferrydv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int attr_mask);
FERRYDV_CALL int ferrydv_get_qp_state(struct ibv_qp *qp, enum ibv_qp_state *state);
FERRYDV_CALL int ferrydv_query_device(struct ibv_context *context,
				      struct ibv_device_attr *device_attr);

#undef FERRYDV_CALL

#ifdef __cplusplus
}
#endif

#endif /* INFINIBAND_FERRYDV_H */
