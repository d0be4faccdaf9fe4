// SPDX-License-Identifier: GPL-2.0
/*
 * An ordinary kernel client for the driver in hostile.rs, which misbehaves in the way that its
 * parameter "hole" picks. tools/tests/steps/hostile.sh gives this module the same "hole". Loading
 * it fails unless each WR that is due a completion gets exactly one, no other WR gets any, and no
 * handler is called too early. A WR is freed as soon as it completes, so KASAN reports a later use.
 */

#include <linux/module.h>
#include <rdma/ib_verbs.h>

/* The driver fails to create a CQ or a send queue of this size, which is otherwise arbitrary. */
#define FAILING_SIZE 13
/* CQ_SIZE and QUEUE_DEPTH are arbitrary, but have room for all the WRs of a test. */
#define CQ_SIZE 16
#define QUEUE_DEPTH 4
/* An arbitrary limit on the wait for a handler, long enough for a slow guest. */
#define TIMEOUT (30 * HZ)
/* The device has one port and one completion vector. */
#define PORT_NUM 1
#define COMP_VECTOR 0

/* The values of "hole" that have tests of their own here. All others get test_completions(). */
enum {
	/* The driver reports events of objects that this client has not used yet. */
	HOLE_EARLY_EVENTS = 5,
	/* The driver completes a WR in the middle of its post, and then reads the WR again. */
	HOLE_BORROWED_WRS = 6,
};

static unsigned int hole;
module_param(hole, uint, 0444);
MODULE_PARM_DESC(hole, "The way in which the driver misbehaves");

static bool has_failed;
/* Set when a test reaches its end, so that a test that gives up early counts as failed. */
static bool has_finished;
static bool has_modified_qp;
static int completed_wrs;

static void expect(bool condition, const char *text)
{
	if (condition)
		return;
	has_failed = true;
	pr_err("failed: %s\n", text);
}

#define EXPECT(condition) expect(condition, #condition)

static const struct ib_qp_cap qp_cap = {
	.max_send_wr = QUEUE_DEPTH,
	.max_recv_wr = QUEUE_DEPTH,
	.max_send_sge = 1,
	.max_recv_sge = 1,
};

static void count_and_free_cqe(struct ib_cq *cq, struct ib_wc *wc)
{
	EXPECT(cq == wc->qp->send_cq);
	kfree(wc->wr_cqe);
	completed_wrs++;
}

/* Allocates the ib_cqe of a WR. It is freed when the WR completes. */
static struct ib_cqe *new_cqe(void)
{
	struct ib_cqe *cqe = kzalloc(sizeof(*cqe), GFP_KERNEL | __GFP_NOFAIL);

	cqe->done = count_and_free_cqe;
	return cqe;
}

/* The completion handler of a CQ whose creation fails, so it must never run. */
static void unexpected_completion_event(struct ib_cq *cq, void *context)
{
	struct ib_wc wc;

	expect(false, "the handler of a CQ that does not exist is not called");
	/* A real client would poll, and so use a CQ that is only half set up. */
	ib_poll_cq(cq, 1, &wc);
}

/* The rdma crate must hold every event back until the client has first modified the QP. */
static void expect_event_after_modify(struct ib_event *event, void *context)
{
	EXPECT(has_modified_qp);
}

/* Posts a send that has no data. With @send_flags of 0, it is unsignaled. */
static int post_send(struct ib_qp *qp, struct ib_cqe *cqe, int send_flags)
{
	struct ib_send_wr wr = { .wr_cqe = cqe, .opcode = IB_WR_SEND, .send_flags = send_flags };

	return ib_post_send(qp, &wr, NULL);
}

/* Only the signaled send and the receive may complete, only once, and only on the QP's own CQ. */
static void check_completions(struct ib_qp *qp, struct ib_cq *other_cq)
{
	struct ib_cqe *refused = new_cqe();
	struct ib_cqe *unsignaled = new_cqe();
	struct ib_cqe *lost_in_reset = new_cqe();
	struct ib_recv_wr recv_wr = { .wr_cqe = new_cqe() };
	struct ib_qp_attr reset = { .qp_state = IB_QPS_RESET };

	/* The driver refuses a WR with the fence flag. */
	EXPECT(post_send(qp, refused, IB_SEND_SIGNALED | IB_SEND_FENCE) == -EINVAL);
	kfree(refused);

	EXPECT(post_send(qp, unsignaled, 0) == 0);
	EXPECT(post_send(qp, new_cqe(), IB_SEND_SIGNALED) == 0);
	EXPECT(ib_post_recv(qp, &recv_wr, NULL) == 0);
	/* ib_process_cq_direct() handles up to CQ_SIZE completions, and returns how many. */
	EXPECT(ib_process_cq_direct(other_cq, CQ_SIZE) == 0);
	/* The two completions are those of the signaled send and of the receive. */
	EXPECT(ib_process_cq_direct(qp->send_cq, CQ_SIZE) == 2);
	EXPECT(completed_wrs == 2);
	kfree(unsignaled);

	/* A reset discards this WR, so the client frees it, and it must never complete. */
	EXPECT(post_send(qp, lost_in_reset, IB_SEND_SIGNALED) == 0);
	/* The modify below releases held events, so expect_event_after_modify() may now run. */
	has_modified_qp = true;
	EXPECT(ib_modify_qp(qp, &reset, IB_QP_STATE) == 0);
	kfree(lost_in_reset);
	EXPECT(ib_process_cq_direct(qp->send_cq, CQ_SIZE) == 0);
}

/* Has the creation of one QP fail, and then checks the completions of another. */
static void check_qps(struct ib_pd *pd, struct ib_cq *qp_cq, struct ib_cq *other_cq)
{
	struct ib_qp_init_attr init_attr = {
		.event_handler = expect_event_after_modify,
		.send_cq = qp_cq,
		.recv_cq = qp_cq,
		.cap = qp_cap,
		.sq_sig_type = IB_SIGNAL_REQ_WR,
		.qp_type = IB_QPT_RC,
	};
	struct ib_qp *qp;

	init_attr.cap.max_send_wr = FAILING_SIZE;
	qp = ib_create_qp(pd, &init_attr);
	EXPECT(qp == ERR_PTR(-EIO));

	init_attr.cap.max_send_wr = QUEUE_DEPTH;
	qp = ib_create_qp(pd, &init_attr);
	EXPECT(!IS_ERR(qp));
	if (IS_ERR(qp))
		return;
	check_completions(qp, other_cq);
	ib_destroy_qp(qp);
}

static void check_failing_cq(struct ib_device *device)
{
	struct ib_cq_init_attr attr = { .cqe = FAILING_SIZE };
	struct ib_cq *cq;

	cq = ib_create_cq(device, unexpected_completion_event, expect_event_after_modify, NULL,
			  &attr);
	EXPECT(IS_ERR(cq));
}

/* The GID and P_Key tables must keep the lengths that they had at the device's registration. */
static void check_table_lengths(struct ib_device *device)
{
	struct ib_port_attr port_attr;

	EXPECT(ib_query_port(device, PORT_NUM, &port_attr) == 0);
	/*
	 * The driver reports one entry for each table at its first query, and may claim more later.
	 */
	EXPECT(port_attr.gid_tbl_len == 1);
	EXPECT(port_attr.pkey_tbl_len == 1);
}

static void free_cq_unless_error(struct ib_cq *cq)
{
	if (!IS_ERR(cq))
		ib_free_cq(cq);
}

/*
 * Checks that failed creations call no handler, that the GID and P_Key tables keep their lengths,
 * and that only the right WRs complete.
 */
static void test_completions(struct ib_device *device)
{
	struct ib_pd *pd = ib_alloc_pd(device, 0);
	struct ib_cq *qp_cq = ib_alloc_cq(device, NULL, CQ_SIZE, COMP_VECTOR, IB_POLL_DIRECT);
	struct ib_cq *other_cq = ib_alloc_cq(device, NULL, CQ_SIZE, COMP_VECTOR, IB_POLL_DIRECT);
	/* Creating this CQ is a test: the core arms it before the CQ's handler is ready to run. */
	struct ib_cq *armed_cq = ib_alloc_cq(device, NULL, CQ_SIZE, COMP_VECTOR, IB_POLL_WORKQUEUE);

	check_failing_cq(device);
	check_table_lengths(device);
	if (!IS_ERR(pd) && !IS_ERR(qp_cq) && !IS_ERR(other_cq) && !IS_ERR(armed_cq)) {
		check_qps(pd, qp_cq, other_cq);
		has_finished = true;
	}

	free_cq_unless_error(qp_cq);
	free_cq_unless_error(other_cq);
	free_cq_unless_error(armed_cq);
	if (!IS_ERR(pd))
		ib_dealloc_pd(pd);
}

/* The objects of the tests that use this module's own handlers. A test creates the QPs. */
struct queues {
	struct ib_pd *pd;
	struct ib_cq *cq;
	struct ib_srq *srq;
	/* A QP with a receive queue of its own. */
	struct ib_qp *plain_qp;
	/* A QP that takes its receives from the SRQ. */
	struct ib_qp *srq_qp;
};

/* How many events have arrived, by type. The driver reports none above IB_EVENT_SRQ_ERR. */
static int event_counts[IB_EVENT_SRQ_ERR + 1];
static DECLARE_COMPLETION(cq_handler_has_run);

static void count_event(struct ib_event *event, void *context)
{
	if (event->event < ARRAY_SIZE(event_counts))
		event_counts[event->event]++;
}

/* A typical completion handler: it polls and arms the CQ until it has missed nothing. */
static void poll_until_empty(struct ib_cq *cq, void *context)
{
	struct ib_wc wc;
	int missed;

	do {
		while (ib_poll_cq(cq, 1, &wc) > 0)
			wc.wr_cqe->done(cq, &wc);
		missed = ib_req_notify_cq(cq, IB_CQ_NEXT_COMP | IB_CQ_REPORT_MISSED_EVENTS);
	} while (missed > 0);
	complete(&cq_handler_has_run);
}

/* Creates a QP, which takes its receives from @srq unless that is NULL. */
static struct ib_qp *create_qp(struct queues *queues, struct ib_srq *srq)
{
	struct ib_qp_init_attr init_attr = {
		.event_handler = count_event,
		.send_cq = queues->cq,
		.recv_cq = queues->cq,
		.srq = srq,
		.cap = qp_cap,
		.qp_type = IB_QPT_RC,
	};

	return ib_create_qp(queues->pd, &init_attr);
}

static int modify_qp_to_init(struct ib_qp *qp)
{
	struct ib_qp_attr attr = { .qp_state = IB_QPS_INIT };

	return ib_modify_qp(qp, &attr, IB_QP_STATE);
}

/* Whenever its port is queried, the driver reports an event of every CQ, QP and SRQ. */
static void provoke_events(struct queues *queues)
{
	struct ib_port_attr port_attr;

	EXPECT(ib_query_port(queues->pd->device, PORT_NUM, &port_attr) == 0);
}

/*
 * The rdma crate must hold each event back until the first use of its object, and then deliver it.
 * Held events of the same type arrive as one.
 */
static void test_early_events(struct queues *queues)
{
	struct ib_recv_wr recv_wr = {};
	struct ib_wc wc;

	/* Creating a QP on the SRQ is the SRQ's first use. */
	provoke_events(queues);
	EXPECT(event_counts[IB_EVENT_SRQ_ERR] == 0);
	queues->srq_qp = create_qp(queues, queues->srq);
	if (IS_ERR(queues->srq_qp))
		return;
	EXPECT(event_counts[IB_EVENT_SRQ_ERR] == 1);

	/* This receive must not complete yet: its completion would point to the unused QP. */
	recv_wr.wr_cqe = new_cqe();
	EXPECT(ib_post_srq_recv(queues->srq, &recv_wr, NULL) == 0);
	EXPECT(ib_poll_cq(queues->cq, 1, &wc) == 0);

	/* Modifying the QP is the first use of both the QP and its CQ. */
	provoke_events(queues);
	EXPECT(event_counts[IB_EVENT_QP_FATAL] == 0);
	EXPECT(event_counts[IB_EVENT_CQ_ERR] == 0);
	EXPECT(!completion_done(&cq_handler_has_run));
	EXPECT(modify_qp_to_init(queues->srq_qp) == 0);
	EXPECT(event_counts[IB_EVENT_QP_FATAL] == 1);
	EXPECT(event_counts[IB_EVENT_CQ_ERR] == 1);
	EXPECT(wait_for_completion_timeout(&cq_handler_has_run, TIMEOUT));
	EXPECT(completed_wrs == 1);

	/* From here on, every event arrives at once. */
	provoke_events(queues);
	EXPECT(event_counts[IB_EVENT_QP_FATAL] == 2);
	EXPECT(event_counts[IB_EVENT_CQ_ERR] == 2);
	/*
	 * Each of the three calls of provoke_events() has given an SRQ event. The QP did not exist
	 * at the first call, and the CQ's two held events were delivered as one.
	 */
	EXPECT(event_counts[IB_EVENT_SRQ_ERR] == 3);
	has_finished = true;
}

/* A WR that is freed together with its SGE and its data, as those of many clients are. */
struct test_request {
	struct ib_cqe cqe;
	struct ib_send_wr send_wr;
	struct ib_recv_wr recv_wr;
	struct ib_sge sge;
	/* Has room for the arbitrary text that new_request() stores. */
	char data[8];
	/* The task that posts the WR. */
	struct task_struct *poster;
};

static DECLARE_COMPLETION(request_freed);

static void free_request(struct ib_cq *cq, struct ib_wc *wc)
{
	struct test_request *request = container_of(wc->wr_cqe, struct test_request, cqe);

	/* The posting task could only get here from inside its post, which is too early. */
	EXPECT(current != request->poster);
	/* This wipes the request, so that the driver notices if it reads the WR afterwards. */
	kfree_sensitive(request);
	complete(&request_freed);
}

/* Allocates a request to post as a receive, or as a signaled send that also has @send_flags. */
static struct test_request *new_request(int send_flags)
{
	struct test_request *request = kzalloc(sizeof(*request), GFP_KERNEL | __GFP_NOFAIL);

	request->cqe.done = free_request;
	request->poster = current;
	strscpy(request->data, "payload");
	request->sge.addr = (uintptr_t)request->data;
	request->sge.length = sizeof(request->data);
	request->send_wr = (struct ib_send_wr){
		.wr_cqe = &request->cqe,
		.sg_list = &request->sge,
		.num_sge = 1,
		.opcode = IB_WR_SEND,
		.send_flags = IB_SEND_SIGNALED | send_flags,
	};
	request->recv_wr = (struct ib_recv_wr){
		.wr_cqe = &request->cqe,
		.sg_list = &request->sge,
		.num_sge = 1,
	};
	return request;
}

/* Checks that a post has succeeded, and that its request then completes. */
static void expect_completion(int post_status)
{
	EXPECT(post_status == 0);
	if (post_status == 0)
		EXPECT(wait_for_completion_timeout(&request_freed, TIMEOUT));
}

/*
 * The driver completes each WR in the middle of its post. The WR must complete only after the post
 * has returned, and without a further event from the driver.
 */
static void test_borrowed_wrs(struct queues *queues)
{
	struct test_request *request;

	queues->plain_qp = create_qp(queues, NULL);
	if (IS_ERR(queues->plain_qp))
		return;
	queues->srq_qp = create_qp(queues, queues->srq);
	if (IS_ERR(queues->srq_qp))
		return;
	if (modify_qp_to_init(queues->plain_qp))
		return;
	if (modify_qp_to_init(queues->srq_qp))
		return;

	request = new_request(0);
	expect_completion(ib_post_send(queues->plain_qp, &request->send_wr, NULL));
	request = new_request(IB_SEND_INLINE);
	expect_completion(ib_post_send(queues->plain_qp, &request->send_wr, NULL));
	request = new_request(0);
	expect_completion(ib_post_recv(queues->plain_qp, &request->recv_wr, NULL));
	request = new_request(0);
	expect_completion(ib_post_srq_recv(queues->srq, &request->recv_wr, NULL));
	has_finished = true;
}

/* Runs @test with a PD, an armed CQ and an SRQ, and then destroys them and the test's QPs. */
static void run_with_queues(struct ib_device *device, void (*test)(struct queues *queues))
{
	struct ib_srq_init_attr srq_attr = {
		.event_handler = count_event,
		.attr = { .max_wr = QUEUE_DEPTH, .max_sge = 1 },
	};
	struct ib_cq_init_attr cq_attr = { .cqe = CQ_SIZE };
	struct queues queues = {};

	queues.pd = ib_alloc_pd(device, 0);
	if (IS_ERR(queues.pd))
		return;
	queues.cq = ib_create_cq(device, poll_until_empty, count_event, NULL, &cq_attr);
	if (IS_ERR(queues.cq))
		goto dealloc_pd;
	queues.srq = ib_create_srq(queues.pd, &srq_attr);
	if (IS_ERR(queues.srq))
		goto destroy_cq;
	if (ib_req_notify_cq(queues.cq, IB_CQ_NEXT_COMP))
		goto destroy_srq;

	test(&queues);

	if (!IS_ERR_OR_NULL(queues.plain_qp))
		ib_destroy_qp(queues.plain_qp);
	if (!IS_ERR_OR_NULL(queues.srq_qp))
		ib_destroy_qp(queues.srq_qp);
destroy_srq:
	ib_destroy_srq(queues.srq);
destroy_cq:
	ib_destroy_cq(queues.cq);
dealloc_pd:
	ib_dealloc_pd(queues.pd);
}

static int hostile_client_add(struct ib_device *device)
{
	if (hole == HOLE_EARLY_EVENTS)
		run_with_queues(device, test_early_events);
	else if (hole == HOLE_BORROWED_WRS)
		run_with_queues(device, test_borrowed_wrs);
	else
		test_completions(device);

	/* The test is over, so the client need not stay attached to the device. */
	return -EOPNOTSUPP;
}

static struct ib_client client = { .name = "hostile_client", .add = hostile_client_add };

static int __init hostile_client_init(void)
{
	/* This runs the test, through hostile_client_add(). */
	int err = ib_register_client(&client);

	if (err)
		return err;
	ib_unregister_client(&client);
	if (has_failed || !has_finished)
		return -EINVAL;
	return 0;
}
module_init(hostile_client_init);

/* There is nothing to undo, but a module without an exit function cannot be unloaded. */
static void __exit hostile_client_exit(void)
{
}
module_exit(hostile_client_exit);

MODULE_DESCRIPTION("A client for the hostile driver");
MODULE_LICENSE("GPL");
