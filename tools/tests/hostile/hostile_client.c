// SPDX-License-Identifier: GPL-2.0
/*
 * An ordinary client for the hostile driver. Loading it fails unless each request ends once, and
 * no handler is called too soon. A request is freed as it ends, so KASAN sees whatever comes after.
 */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

#define UNLUCKY 13
#define TIMEOUT (30 * HZ)
#define EXPECT(condition) \
	((condition) ? (void)0 : (void)(failed = true, pr_err("failed: %s\n", #condition)))

/* The driver's holes that have steps of their own here. */
enum {
	HOLE_EARLY_EVENTS = 5,
	HOLE_BORROWS = 6,
};

static unsigned int hole;
module_param(hole, uint, 0444);
MODULE_PARM_DESC(hole, "The way that the driver tries");

static bool failed, has_run, has_modified;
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
	EXPECT(has_modified);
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

	EXPECT(!post_send(qp, lost, IB_SEND_SIGNALED));
	has_modified = true;
	EXPECT(!ib_modify_qp(qp, &reset, IB_QP_STATE));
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

static void use_device(struct ib_device *device)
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
}

/* Objects with handlers of our own. The second QP takes its receives from the SRQ. */
struct queues {
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_srq *srq;
	struct ib_qp *qp[2];
};

static int events[IB_EVENT_SRQ_ERR + 1];
static DECLARE_COMPLETION(cq_handled);

static void count_event(struct ib_event *event, void *context)
{
	if (event->event < ARRAY_SIZE(events))
		events[event->event]++;
}

static void poll_until_empty(struct ib_cq *cq, void *context)
{
	struct ib_wc wc;

	do {
		while (ib_poll_cq(cq, 1, &wc) > 0)
			wc.wr_cqe->done(cq, &wc);
	} while (ib_req_notify_cq(cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS) > 0);
	complete(&cq_handled);
}

static int create_qp(struct queues *q, int index)
{
	struct ib_qp_init_attr init = {
		.event_handler = count_event,
		.send_cq = q->cq,
		.recv_cq = q->cq,
		.srq = index ? q->srq : NULL,
		.cap = { 4, 4, 1, 1 },
		.qp_type = IB_QPT_RC,
	};

	q->qp[index] = ib_create_qp(q->pd, &init);
	return PTR_ERR_OR_ZERO(q->qp[index]);
}

static int modify_qp(struct ib_qp *qp)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_INIT };

	return ib_modify_qp(qp, &attr, IB_QP_STATE);
}

/* The driver takes this verb as its chance to report an event of every object. */
static void provoke_events(struct queues *q)
{
	struct ib_port_attr port;

	EXPECT(!ib_query_port(q->pd->device, 1, &port));
}

/* Each event must wait until its object has been used, and must not be lost. */
static void take_early_events(struct queues *q)
{
	struct ib_recv_wr recv = {};
	struct ib_wc wc;

	provoke_events(q);
	EXPECT(events[IB_EVENT_SRQ_ERR] == 0);
	if (create_qp(q, 1))
		return;
	EXPECT(events[IB_EVENT_SRQ_ERR] == 1);

	/* The completion of a shared receive would name the QP too. */
	recv.wr_cqe = new_request();
	EXPECT(!ib_post_srq_recv(q->srq, &recv, NULL));
	EXPECT(ib_poll_cq(q->cq, 1, &wc) == 0);

	provoke_events(q);
	EXPECT(events[IB_EVENT_QP_FATAL] == 0);
	EXPECT(events[IB_EVENT_CQ_ERR] == 0);
	EXPECT(!completion_done(&cq_handled));
	EXPECT(!modify_qp(q->qp[1]));
	EXPECT(events[IB_EVENT_QP_FATAL] == 1);
	EXPECT(events[IB_EVENT_CQ_ERR] == 1);
	EXPECT(wait_for_completion_timeout(&cq_handled, TIMEOUT));
	EXPECT(ended == 1);

	provoke_events(q);
	EXPECT(events[IB_EVENT_QP_FATAL] == 2);
	EXPECT(events[IB_EVENT_CQ_ERR] == 2);
	EXPECT(events[IB_EVENT_SRQ_ERR] == 3);
	has_run = true;
}

/* A request that is freed together with all that it refers to, as many clients' are. */
struct whole_request {
	struct ib_cqe cqe;
	struct ib_send_wr send;
	struct ib_recv_wr recv;
	struct ib_sge sge;
	char data[8];
	struct task_struct *poster;
};

static DECLARE_COMPLETION(request_freed);

static void free_whole_request(struct ib_cq *cq, struct ib_wc *wc)
{
	struct whole_request *request = container_of(wc->wr_cqe, struct whole_request, cqe);

	/* The poster runs a handler only from inside its post. */
	EXPECT(current != request->poster);
	kfree_sensitive(request);
	complete(&request_freed);
}

static struct whole_request *new_whole_request(int send_flags)
{
	struct whole_request *request = kzalloc(sizeof(*request), GFP_KERNEL | __GFP_NOFAIL);

	request->cqe.done = free_whole_request;
	request->poster = current;
	strscpy(request->data, "payload");
	request->sge.addr = (uintptr_t)request->data;
	request->sge.length = sizeof(request->data);
	request->send = (struct ib_send_wr){
		.wr_cqe = &request->cqe,
		.sg_list = &request->sge,
		.num_sge = 1,
		.opcode = IB_WR_SEND,
		.send_flags = IB_SEND_SIGNALED | send_flags,
	};
	request->recv = (struct ib_recv_wr){
		.wr_cqe = &request->cqe,
		.sg_list = &request->sge,
		.num_sge = 1,
	};
	return request;
}

static bool request_ends(void)
{
	return wait_for_completion_timeout(&request_freed, TIMEOUT);
}

/* Each request must end only after its post, and without a further event from the driver. */
static void lend_requests(struct queues *q)
{
	if (create_qp(q, 0) || create_qp(q, 1) || modify_qp(q->qp[0]) || modify_qp(q->qp[1]))
		return;
	EXPECT(!ib_post_send(q->qp[0], &new_whole_request(0)->send, NULL) && request_ends());
	EXPECT(!ib_post_send(q->qp[0], &new_whole_request(IB_SEND_INLINE)->send, NULL) &&
	       request_ends());
	EXPECT(!ib_post_recv(q->qp[0], &new_whole_request(0)->recv, NULL) && request_ends());
	EXPECT(!ib_post_srq_recv(q->srq, &new_whole_request(0)->recv, NULL) && request_ends());
	has_run = true;
}

static void with_queues(struct ib_device *device, void (*use)(struct queues *q))
{
	struct ib_srq_init_attr srq_attr = { .event_handler = count_event, .attr = { 4, 1 } };
	struct ib_cq_init_attr cq_attr = { .cqe = 16 };
	struct queues q = { .pd = ib_alloc_pd(device, 0) };

	if (IS_ERR(q.pd))
		return;
	q.cq = ib_create_cq(device, poll_until_empty, count_event, NULL, &cq_attr);
	q.srq = ib_create_srq(q.pd, &srq_attr);
	if (!IS_ERR(q.cq) && !IS_ERR(q.srq) && !ib_req_notify_cq(q.cq, IB_CQ_NEXT_COMP))
		use(&q);

	for (int i = 0; i < ARRAY_SIZE(q.qp); i++)
		if (!IS_ERR_OR_NULL(q.qp[i]))
			ib_destroy_qp(q.qp[i]);
	if (!IS_ERR(q.srq))
		ib_destroy_srq(q.srq);
	if (!IS_ERR(q.cq))
		ib_destroy_cq(q.cq);
	ib_dealloc_pd(q.pd);
}

static int hostile_add(struct ib_device *device)
{
	if (hole == HOLE_EARLY_EVENTS)
		with_queues(device, take_early_events);
	else if (hole == HOLE_BORROWS)
		with_queues(device, lend_requests);
	else
		use_device(device);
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
