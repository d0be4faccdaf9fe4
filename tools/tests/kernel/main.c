// SPDX-License-Identifier: GPL-2.0
/*
 * Runs one test of the kernel's verbs on the first RDMA device:
 *
 *	modprobe ferry_kverbs_test case=NAME [rounds=N]
 *
 * Loading the module fails unless the case passes. The two cases in this file, "key" and "load",
 * are different: they go on until the module or the device is removed, or "load" until the device
 * fails, while a script in tools/tests/guest acts on the device. They report through the module's
 * read-only parameters. tools/tests/guest/lib.sh has the functions that load the module.
 *
 * `rig` (kverbs.h) is the one set of verbs objects that the cases share: a PD, an MR, an AH, a CQ
 * and two QPs. It also has an array of slots, each of which holds one WR, that WR's data buffer,
 * and its completion.
 */

#include "kverbs.h"

#include <linux/kthread.h>

/* The case "key" fills its canary, the memory that nothing may change, with this byte. */
#define CANARY_BYTE 0xc5
/* The number of sends in the case "load" that never get a receive. */
#define NUM_STALLED_SENDS 4
/* The value of the parameter "result" while the case "load" runs. */
#define RESULT_RUNNING 1

static char *case_name = "";
module_param_named(case, case_name, charp, 0444);
MODULE_PARM_DESC(case, "The name of a case");

unsigned int rounds;
module_param(rounds, uint, 0444);
MODULE_PARM_DESC(rounds, "Rounds of chain, drain, stale or storm; messages of wrap");

static unsigned int lkey;
module_param(lkey, uint, 0444);
MODULE_PARM_DESC(lkey, "key: a kernel PD's local_dma_lkey (output)");

static unsigned int fast_key;
module_param(fast_key, uint, 0444);
MODULE_PARM_DESC(fast_key, "key: the rkey of an MR from ib_alloc_mr() (output)");

static unsigned long long address;
module_param(address, ullong, 0444);
MODULE_PARM_DESC(address, "key: the DMA address of the canary (output)");

static unsigned int fatal_events;
module_param(fatal_events, uint, 0444);
MODULE_PARM_DESC(fatal_events, "load: IB_EVENT_DEVICE_FATAL events so far (output)");

/*
 * The memory that the case "key" watches, or NULL. The lock keeps the memory from being freed while
 * it is read.
 */
static const u8 *canary;
static DEFINE_MUTEX(canary_lock);

/* The parameter "result", through which "key" and "load" report. */
static int background_result;
/* What loading the module returns. It stays -ENODEV if there is no device. */
static int init_result = -ENODEV;
static struct task_struct *load_task;
static struct ib_event_handler event_handler;

static int refuse_param_set(const char *value, const struct kernel_param *param)
{
	return -EPERM;
}

static int completed_param_get(char *buffer, const struct kernel_param *param)
{
	return sysfs_emit(buffer, "%ld\n", atomic_long_read(&rig.num_completions));
}

static const struct kernel_param_ops completed_ops = {
	.get = completed_param_get,
	.set = refuse_param_set,
};
module_param_cb(completed, &completed_ops, NULL, 0444);
MODULE_PARM_DESC(completed, "Completions so far (output)");

/* Fails the case "key" if its memory has changed. The caller holds canary_lock. */
static void check_canary(void)
{
	if (canary && memchr_inv(canary, CANARY_BYTE, MEMORY_SIZE))
		WRITE_ONCE(background_result, -EILSEQ);
}

static int result_param_get(char *buffer, const struct kernel_param *param)
{
	guard(mutex)(&canary_lock);
	check_canary();
	return sysfs_emit(buffer, "%d\n", READ_ONCE(background_result));
}

static const struct kernel_param_ops result_ops = {
	.get = result_param_get,
	.set = refuse_param_set,
};
module_param_cb(result, &result_ops, NULL, 0444);
MODULE_PARM_DESC(result, "0 if all is well, 1 while load runs, or a negative errno (output)");

/*
 * Publishes a kernel client's lkey and rkey, and the address of its memory. case_access_checks in
 * tools/tests/guest/faults.sh then has a process try them, and the memory must stay unchanged.
 */
static int case_key(void)
{
	memset(rig.memory, CANARY_BYTE, MEMORY_SIZE);
	lkey = rig.pd->local_dma_lkey;
	fast_key = rig.mr->rkey;
	address = rig.dma_addr;

	guard(mutex)(&canary_lock);
	canary = rig.memory;
	return 0;
}

/* Returns whether some WR is still outstanding although the device has reported a fatal error. */
static bool dead_device_holds_wrs(void)
{
	return READ_ONCE(fatal_events) && count_outstanding(0, NUM_SLOTS);
}

/* Sends until the device fails or is removed. Every WR must then complete, and exactly once. */
static int run_load(void)
{
	/* The size of a batch is arbitrary, but must fit in the queues of case_load(). */
	const int messages_per_batch = 16;
	bool wrs_were_left;
	int err;

	do {
		err = send_and_verify(rig.qp[0], messages_per_batch);
	} while (!err && !READ_ONCE(rig.stopping));

	/*
	 * On a dead device, draining rig.qp[0] makes the driver reset the device. The driver must
	 * then flush rig.qp[1]'s WRs too, within 3 s (300 waits of 10 ms) and without being asked.
	 */
	ib_drain_qp(rig.qp[0]);
	for (int i = 0; i < 300 && dead_device_holds_wrs(); i++)
		msleep(10);
	wrs_were_left = dead_device_holds_wrs();
	ib_drain_qp(rig.qp[1]);

	CHECK(!wrs_were_left);
	CHECK_EQ(count_outstanding(0, NUM_SLOTS), 0);
	CHECK_EQ(atomic_read(&rig.num_unexpected), 0);
	/*
	 * The traffic may end with a failed WR (-EIO) or a cancelled wait, but not with wrong data.
	 */
	if (err != -EIO && err != -ECANCELED)
		CHECK_OK(err);
	for (int i = 0; i < NUM_STALLED_SENDS; i++)
		CHECK(rig.slots[FIRST_SPARE_SLOT + i].wc.status != IB_WC_SUCCESS);
	return 0;
}

static int load_thread(void *unused)
{
	int err = run_load();

	rig_close();
	WRITE_ONCE(background_result, err);
	/* Only kthread_stop() may end the thread, or it could outlive the module's code. */
	wait_event_idle(rig.wait_queue, kthread_should_stop());
	return 0;
}

/* Keeps a kernel client busy in a thread, while a script injects faults or removes the device. */
static int case_load(void)
{
	const u32 queue_depth = 32;
	const u32 any_seed = 0;
	struct task_struct *task;

	CHECK_OK(open_cq(CQ_SOFTIRQ, NUM_SLOTS));
	CHECK_OK(open_qp(0, rig.reliable_qp_type, queue_depth));
	/* rig.qp[1] never gets a receive, so only a flush can end its sends to itself. */
	CHECK_OK(open_qp(1, rig.reliable_qp_type, queue_depth));
	CHECK_OK(post_sends(rig.qp[1], FIRST_SPARE_SLOT, NUM_STALLED_SENDS, any_seed));

	background_result = RESULT_RUNNING;
	task = kthread_run(load_thread, NULL, "kverbs_load");
	CHECK_OK(PTR_ERR_OR_ZERO(task));
	load_task = task;
	return 0;
}

static const struct test_case {
	const char *name;
	int (*run)(void);
	/* The case goes on after `run` has returned, so the rig stays open. */
	bool in_background;
} cases[] = {
	{ .name = "ud", .run = case_ud },
	{ .name = "errors", .run = case_errors },
	{ .name = "chain", .run = case_chain },
	{ .name = "packed", .run = case_packed },
	{ .name = "drain", .run = case_drain },
	{ .name = "stale", .run = case_stale },
	{ .name = "wrap", .run = case_wrap },
	{ .name = "storm", .run = case_storm },
	{ .name = "key", .run = case_key, .in_background = true },
	{ .name = "load", .run = case_load, .in_background = true },
	{ .name = "registration", .run = case_registration },
	{ .name = "atomics", .run = case_atomics },
	{ .name = "masked_atomics", .run = case_masked_atomics },
	{ .name = "query_ah", .run = case_query_ah },
	{ .name = "user_mr", .run = case_user_mr },
	{ .name = "unsignalled", .run = case_unsignalled },
	{ .name = "srq", .run = case_srq },
	{ .name = "port", .run = case_port },
};

static const struct test_case *chosen_case;

static void handle_device_event(struct ib_event_handler *handler, struct ib_event *event)
{
	if (event->event == IB_EVENT_DEVICE_FATAL) {
		WRITE_ONCE(fatal_events, fatal_events + 1);
		WRITE_ONCE(rig.stopping, true);
	}
}

static int run_case(struct ib_device *device)
{
	int err = rig_open(device);

	if (!err)
		err = chosen_case->run();
	if (!err && chosen_case->in_background)
		return 0;

	rig_close();
	CHECK_EQ(atomic_read(&rig.num_unexpected), 0);
	return err;
}

/* Runs the case on the first device that does DMA. The device cannot go away during this call. */
static int kverbs_add(struct ib_device *device)
{
	static atomic_t has_run;

	if (!device->dma_device)
		return -EOPNOTSUPP;
	if (atomic_xchg(&has_run, true))
		return -EOPNOTSUPP;

	INIT_IB_EVENT_HANDLER(&event_handler, device, handle_device_event);
	ib_register_event_handler(&event_handler);
	init_result = run_case(device);
	return 0;
}

static void kverbs_remove(struct ib_device *device, void *client_data)
{
	WRITE_ONCE(rig.stopping, true);
	if (load_task)
		kthread_stop(load_task);

	mutex_lock(&canary_lock);
	check_canary();
	canary = NULL;
	mutex_unlock(&canary_lock);

	rig_close();
	ib_unregister_event_handler(&event_handler);
}

static struct ib_client kverbs_client = {
	.name = TEST_NAME,
	.add = kverbs_add,
	.remove = kverbs_remove,
};

static int __init kverbs_init(void)
{
	for (int i = 0; i < ARRAY_SIZE(cases); i++)
		if (!strcmp(cases[i].name, case_name))
			chosen_case = &cases[i];
	CHECK(chosen_case);

	/* This calls kverbs_add() for each device, and so runs the case. */
	CHECK_OK(ib_register_client(&kverbs_client));
	if (init_result) {
		pr_err("%s failed: %pe\n", chosen_case->name, ERR_PTR(init_result));
		ib_unregister_client(&kverbs_client);
	}
	return init_result;
}
module_init(kverbs_init);

static void __exit kverbs_exit(void)
{
	ib_unregister_client(&kverbs_client);
}
module_exit(kverbs_exit);

MODULE_DESCRIPTION("Tests of Ferry's kernel verbs");
MODULE_LICENSE("GPL");
