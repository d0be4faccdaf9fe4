// SPDX-License-Identifier: GPL-2.0
/* The init of a QEMU that a test runs itself: loads its arguments, and runs the root's /share/init. */

#include <err.h>
#include <fcntl.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	for (int i = 1; i < argc; i++)
		if (syscall(SYS_finit_module, open(argv[i], O_RDONLY), "", 0))
			err(1, "%s", argv[i]);
	if (mount("root", "/root", "9p", 0, "trans=virtio,cache=loose,msize=512000") ||
	    chroot("/root") || chdir("/") || mount("dev", "/dev", "devtmpfs", 0, NULL))
		err(1, "the root");
	execl("/bin/sh", "sh", "/share/init", NULL);
	err(1, "/bin/sh");
}
