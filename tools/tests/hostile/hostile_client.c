// SPDX-License-Identifier: GPL-2.0
/*
 * An ordinary client for the hostile driver. Loading it fails unless each request ends once, and
 * no handler is called. A request is freed as it ends, so KASAN sees whatever comes after.
 */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

#define UNLUCKY 13
#define EXPECT(condition) \
	((condition) ? (void)0 : (void)(failed = true, pr_err("failed: %s\n", #condition)))

static bool failed, has_run;
static int ended;

static void request_done(struct ib_cq *cq, struct ib_wc *wc)
{
	EXPECT(cq == wc->qp->send_cq);
	kfree(wc->wr_cqe);
	ended++;
}

static struct ib_cqe *new_request(void)
{
	struct ib_cqe *cqe = kzalloc(sizeof(*cqe), GFP_KERNEL | __GFP_NOFAIL);

	cqe->done = request_done;
	return cqe;
}

static void poll_at_once(struct ib_cq *cq, void *context)
{
	struct ib_wc wc;

	EXPECT(!"a CQ's handler is called");
	ib_poll_cq(cq, 1, &wc);
}

static void take_event(struct ib_event *event, void *context)
{
	EXPECT(!"an event comes");
}

static int post_send(struct ib_qp *qp, struct ib_cqe *cqe, int flags)
{
	struct ib_send_wr wr = { .wr_cqe = cqe, .opcode = IB_WR_SEND, .send_flags = flags };

	return ib_post_send(qp, &wr, NULL);
}

static void use_qp(struct ib_qp *qp, struct ib_cq *other)
{
	struct ib_cqe *refused = new_request(), *unsignaled = new_request(), *lost = new_request();
	struct ib_recv_wr recv = { .wr_cqe = new_request() };
	struct ib_qp_attr reset = { .qp_state = IB_QPS_RESET };

	EXPECT(post_send(qp, refused, IB_SEND_SIGNALED | IB_SEND_FENCE) == -EINVAL);
	kfree(refused);
	EXPECT(!post_send(qp, unsignaled, 0) && !post_send(qp, new_request(), IB_SEND_SIGNALED));
	EXPECT(!ib_post_recv(qp, &recv, NULL));
	EXPECT(ib_process_cq_direct(other, 16) == 0);
	EXPECT(ib_process_cq_direct(qp->send_cq, 16) == 2 && ended == 2);
	kfree(unsignaled);

	EXPECT(!post_send(qp, lost, IB_SEND_SIGNALED) && !ib_modify_qp(qp, &reset, IB_QP_STATE));
	kfree(lost);
	EXPECT(ib_process_cq_direct(qp->send_cq, 16) == 0);
}

static void use_cqs(struct ib_pd *pd, struct ib_cq *own, struct ib_cq *other)
{
	struct ib_qp_init_attr init = {
		.event_handler = take_event,
		.send_cq = own,
		.recv_cq = own,
		.cap = { UNLUCKY, 4, 1, 1 },
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};
	struct ib_qp *qp;

	EXPECT(ib_create_qp(pd, &init) == ERR_PTR(-EIO));
	init.cap.max_send_wr = 4;
	qp = ib_create_qp(pd, &init);
	EXPECT(!IS_ERR(qp));
	if (!IS_ERR(qp)) {
		use_qp(qp, other);
		ib_destroy_qp(qp);
	}
}

static int hostile_add(struct ib_device *device)
{
	struct ib_cq_init_attr unlucky = { .cqe = UNLUCKY };
	struct ib_pd *pd = ib_alloc_pd(device, 0);
	struct ib_cq *cqs[] = {
		ib_alloc_cq(device, NULL, 16, 0, IB_POLL_DIRECT),
		ib_alloc_cq(device, NULL, 16, 0, IB_POLL_DIRECT),
		ib_alloc_cq(device, NULL, 16, 0, IB_POLL_WORKQUEUE),
	};
	struct ib_port_attr port;

	EXPECT(IS_ERR(ib_create_cq(device, poll_at_once, take_event, NULL, &unlucky)));
	EXPECT(!ib_query_port(device, 1, &port) && port.gid_tbl_len == 1 && port.pkey_tbl_len == 1);
	if (!IS_ERR(pd) && !IS_ERR(cqs[0]) && !IS_ERR(cqs[1]) && !IS_ERR(cqs[2])) {
		use_cqs(pd, cqs[0], cqs[1]);
		has_run = true;
	}
	for (int i = 0; i < ARRAY_SIZE(cqs); i++)
		if (!IS_ERR(cqs[i]))
			ib_free_cq(cqs[i]);
	if (!IS_ERR(pd))
		ib_dealloc_pd(pd);
	return -EOPNOTSUPP;
}

static struct ib_client client = { .name = "hostile_client", .add = hostile_add };

static int __init hostile_init(void)
{
	if (!ib_register_client(&client))
		ib_unregister_client(&client);
	return has_run && !failed ? 0 : -EINVAL;
}
module_init(hostile_init);

static void __exit hostile_exit(void)
{
}
module_exit(hostile_exit);

MODULE_DESCRIPTION("A client for the hostile driver");
MODULE_LICENSE("GPL");
