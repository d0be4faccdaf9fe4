// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for support/system.rs, which tells facts about the running kernel.
 */

#include <linux/cpumask.h>
#include <linux/ratelimit.h>
#include <linux/utsname.h>
#include <linux/version.h>

__rust_helper const struct new_utsname *rust_helper_init_utsname(void)
{
	return init_utsname();
}

__rust_helper unsigned int rust_helper_num_online_cpus(void)
{
	return num_online_cpus();
}

__rust_helper u32 rust_helper_linux_version_code(void)
{
	return KERNEL_VERSION(LINUX_VERSION_MAJOR, LINUX_VERSION_PATCHLEVEL,
			      LINUX_VERSION_SUBLEVEL);
}

/* Returns nonzero if a message may be printed. All callers share one limit. */
__rust_helper int rust_helper_rdma_ratelimit(void)
{
	static DEFINE_RATELIMIT_STATE(state, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);

	return ___ratelimit(&state, "rdma");
}
