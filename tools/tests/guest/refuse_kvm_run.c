// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
/*
 * refuse_kvm_run COMMAND...: runs COMMAND on a KVM that makes machines, but cannot run their CPUs.
 * QEMU then neither boots its guest nor ends, as under a hypervisor whose nesting is broken.
 */

#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/kvm.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	/* ioctl(fd, KVM_RUN) fails with EIO, and every other system call is allowed. */
	struct sock_filter rules[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 0, 3),
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, KVM_RUN, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EIO),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};
	struct sock_fprog filter = { .len = sizeof(rules) / sizeof(*rules), .filter = rules };

	if (argc < 2)
		errx(2, "usage: refuse_kvm_run COMMAND...");
	if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
		err(1, "cannot load the filter");
	execvp(argv[1], argv + 1);
	err(127, "cannot run %s", argv[1]);
}
