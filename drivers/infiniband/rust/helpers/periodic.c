// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for support/periodic.rs, which runs work that repeats.
 */

#include <linux/workqueue.h>

__rust_helper void rust_helper_init_periodic_work(struct delayed_work *work, work_func_t function,
						  struct lock_class_key *key)
{
	INIT_DELAYED_WORK(work, function);
	/* INIT_DELAYED_WORK() gives every caller one lockdep class, so replace it with @key. */
	lockdep_init_map(&work->work.lockdep_map, "(work_completion)periodic", key, 0);
}

__rust_helper bool rust_helper_queue_periodic_work(struct delayed_work *work, unsigned long delay)
{
	return queue_delayed_work(system_dfl_wq, work, delay);
}
