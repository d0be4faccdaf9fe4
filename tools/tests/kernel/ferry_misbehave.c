// SPDX-License-Identifier: GPL-2.0
/*
 * A module that has a deliberate bug when it is loaded: modprobe ferry_misbehave how=BUG
 *
 * Tests use the module to show that a guest kernel with debugging options (such as KASAN) reports
 * such bugs, and that a report makes `ferry run` fail.
 */

#include <linux/module.h>
#include <linux/slab.h>
#include <linux/spinlock.h>

static char *how = "";
module_param(how, charp, 0);
MODULE_PARM_DESC(how, "The bug: warn, use-after-free or sleep");

static int __init read_after_free(void)
{
	char *block = kzalloc(32, GFP_KERNEL);
	char *stale_pointer = block;

	if (!block)
		return -ENOMEM;
	/* The compiler must not see the bug, or it would warn of it or remove it. */
	OPTIMIZER_HIDE_VAR(stale_pointer);
	kfree(block);
	pr_info("read %d\n", *stale_pointer);
	return 0;
}

static void __init sleep_under_spinlock(void)
{
	static DEFINE_SPINLOCK(lock);

	guard(spinlock)(&lock);
	might_sleep();
}

static int __init misbehave_init(void)
{
	if (!strcmp(how, "warn")) {
		WARN(true, "as asked");
		return 0;
	}
	if (!strcmp(how, "use-after-free"))
		return read_after_free();
	if (!strcmp(how, "sleep")) {
		sleep_under_spinlock();
		return 0;
	}
	return -EINVAL;
}
module_init(misbehave_init);

MODULE_DESCRIPTION("Has deliberate bugs, for Ferry's tests");
MODULE_LICENSE("GPL");
