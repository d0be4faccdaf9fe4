// SPDX-License-Identifier: GPL-2.0
/*
 * Tests of the kernel verbs, on loopback: modprobe ferry_kverbs_test case=NAME [rounds=N]
 *
 * Loading fails unless the case passes. "key" and "load" go on until the module or the device is
 * removed, and report through the read-only parameters.
 */

#include "kverbs.h"

#include <linux/kthread.h>

#define CANARY 0xc5
#define HELD_SENDS 4
#define RUNNING 1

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
MODULE_PARM_DESC(fast_key, "key: the key of a region from ib_alloc_mr() (output)");

static unsigned long long address;
module_param(address, ullong, 0444);
MODULE_PARM_DESC(address, "key: the DMA address of the canary (output)");

static unsigned int fatal_events;
module_param(fatal_events, uint, 0444);
MODULE_PARM_DESC(fatal_events, "load: IB_EVENT_DEVICE_FATAL events so far (output)");

/* Keeps the canary in place while it is read. */
static DEFINE_MUTEX(canary_lock);
static const u8 *canary;
static int result;
static int verdict = -ENODEV;
static struct task_struct *loader;
static struct ib_event_handler event_handler;

static int completed_get(char *buffer, const struct kernel_param *param)
{
	return sysfs_emit(buffer, "%ld\n", atomic_long_read(&rig.completed));
}

static int output_set(const char *value, const struct kernel_param *param)
{
	return -EPERM;
}

static const struct kernel_param_ops completed_ops = { .get = completed_get, .set = output_set };
module_param_cb(completed, &completed_ops, NULL, 0444);
MODULE_PARM_DESC(completed, "Completions so far (output)");

static void check_canary(void)
{
	if (canary && memchr_inv(canary, CANARY, MEMORY_SIZE))
		WRITE_ONCE(result, -EILSEQ);
}

static int result_get(char *buffer, const struct kernel_param *param)
{
	guard(mutex)(&canary_lock);
	check_canary();
	return sysfs_emit(buffer, "%d\n", READ_ONCE(result));
}

static const struct kernel_param_ops result_ops = { .get = result_get, .set = output_set };
module_param_cb(result, &result_ops, NULL, 0444);
MODULE_PARM_DESC(result, "0 if all is well, 1 while load runs, or a negative errno (output)");

static int case_key(void)
{
	memset(rig.memory, CANARY, MEMORY_SIZE);
	lkey = rig.pd->local_dma_lkey;
	fast_key = rig.mr->rkey;
	address = rig.dma;
	guard(mutex)(&canary_lock);
	canary = rig.memory;
	return 0;
}

static int load_until_stopped(void)
{
	bool stranded;
	int err;

	do {
		err = exchange(rig.qp[0], 16);
	} while (!err && !READ_ONCE(rig.stopping));

	ib_drain_qp(rig.qp[0]);
	/* That fences a dead device, and then the driver must give back all requests unasked. */
	for (int i = 0; i < 300 && READ_ONCE(fatal_events) && pending(0, REQUESTS); i++)
		msleep(10);
	stranded = READ_ONCE(fatal_events) && pending(0, REQUESTS);
	ib_drain_qp(rig.qp[1]);

	CHECK(!stranded);
	CHECK_EQ(pending(0, REQUESTS), 0);
	CHECK_EQ(atomic_read(&rig.surplus), 0);
	if (err != -EIO && err != -ECANCELED)
		TRY(err);
	for (int i = FIRST_SPARE; i < FIRST_SPARE + HELD_SENDS; i++)
		CHECK(rig.requests[i].wc.status != IB_WC_SUCCESS);
	return 0;
}

static int load_thread(void *unused)
{
	int err = load_until_stopped();

	rig_close();
	WRITE_ONCE(result, err);
	/* Only kthread_stop() may end the thread, or it could outlive the module's code. */
	wait_event_idle(rig.wait, kthread_should_stop());
	return 0;
}

static int case_load(void)
{
	struct task_struct *thread;

	TRY(open_cq(CQ_SOFTIRQ, REQUESTS));
	TRY(open_qp(0, rig.reliable, 32, 32));
	/* This one never gets a receive, so only a flush ends its sends. */
	TRY(open_qp(1, rig.reliable, 32, 32));
	TRY(post_sends(rig.qp[1], FIRST_SPARE, HELD_SENDS, 0));
	result = RUNNING;
	thread = kthread_run(load_thread, NULL, "kverbs_load");
	TRY(PTR_ERR_OR_ZERO(thread));
	loader = thread;
	return 0;
}

static const struct test_case {
	const char *name;
	int (*run)(void);
	bool lasting;
} cases[] = {
	{ "ud", case_ud },
	{ "errors", case_errors },
	{ "chain", case_chain },
	{ "packed", case_packed },
	{ "drain", case_drain },
	{ "stale", case_stale },
	{ "wrap", case_wrap },
	{ "storm", case_storm },
	{ "key", case_key, true },
	{ "load", case_load, true },
	{ "registration", case_registration },
	{ "atomics", case_atomics },
	{ "masked_atomics", case_masked_atomics },
	{ "query_ah", case_query_ah },
	{ "unsignalled", case_unsignalled },
	{ "srq", case_srq },
	{ "port", case_port },
};

static const struct test_case *chosen;

static void count_event(struct ib_event_handler *handler, struct ib_event *event)
{
	if (event->event == IB_EVENT_DEVICE_FATAL) {
		WRITE_ONCE(fatal_events, fatal_events + 1);
		WRITE_ONCE(rig.stopping, true);
	}
}

static int run_case(struct ib_device *device)
{
	int err = rig_open(device) ?: chosen->run();

	if (!err && chosen->lasting)
		return 0;
	rig_close();
	CHECK_EQ(atomic_read(&rig.surplus), 0);
	return err;
}

/* The case runs once, on the first device, which cannot go away during this call. */
static int kverbs_add(struct ib_device *device)
{
	static atomic_t taken;

	if (!device->dma_device || atomic_xchg(&taken, 1))
		return -EOPNOTSUPP;
	INIT_IB_EVENT_HANDLER(&event_handler, device, count_event);
	ib_register_event_handler(&event_handler);
	verdict = run_case(device);
	return 0;
}

static void kverbs_remove(struct ib_device *device, void *data)
{
	WRITE_ONCE(rig.stopping, true);
	if (loader)
		kthread_stop(loader);
	scoped_guard(mutex, &canary_lock)
	{
		check_canary();
		canary = NULL;
	}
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
			chosen = &cases[i];
	CHECK(chosen);
	TRY(ib_register_client(&kverbs_client));
	if (verdict) {
		pr_err("%s failed: %pe\n", chosen->name, ERR_PTR(verdict));
		ib_unregister_client(&kverbs_client);
	}
	return verdict;
}
module_init(kverbs_init);

static void __exit kverbs_exit(void)
{
	ib_unregister_client(&kverbs_client);
}
module_exit(kverbs_exit);

MODULE_DESCRIPTION("Tests of Ferry's kernel verbs");
MODULE_LICENSE("GPL");
