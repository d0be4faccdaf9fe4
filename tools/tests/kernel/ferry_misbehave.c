// SPDX-License-Identifier: GPL-2.0
/* Commits a bug on request, to show that the debug kernel sees it and that the run then fails. */

#include <linux/delay.h>
#include <linux/module.h>
#include <linux/slab.h>
#include <linux/spinlock.h>

static char *how = "";
module_param(how, charp, 0);
MODULE_PARM_DESC(how, "warn, use-after-free or sleep");

static DEFINE_SPINLOCK(lock);

static int __init misbehave(void)
{
	if (!strcmp(how, "warn")) {
		WARN(true, "as asked");
	} else if (!strcmp(how, "use-after-free")) {
		char *block = kzalloc(32, GFP_KERNEL), *stale = block;

		if (!block)
			return -ENOMEM;
		OPTIMIZER_HIDE_VAR(stale);
		kfree(block);
		pr_info("read %d\n", *stale);
	} else if (!strcmp(how, "sleep")) {
		guard(spinlock)(&lock);
		might_sleep();
	} else {
		return -EINVAL;
	}
	return 0;
}
module_init(misbehave);

MODULE_DESCRIPTION("Commits bugs for Ferry's tests");
MODULE_LICENSE("GPL");
