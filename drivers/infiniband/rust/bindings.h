/* SPDX-License-Identifier: GPL-2.0 */
/*
 * The headers that the rdma crate needs bindings for, beyond those that the kernel crate has.
 */

#include <linux/hmm.h>
#include <linux/mmu_notifier.h>
#include <linux/netdevice.h>
#include <linux/pci-p2pdma.h>
#include <linux/utsname.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_cache.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_pma.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_umem_odp.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_verbs.h>
#include <rdma/rdma_netlink.h>
#include <rdma/uverbs_ioctl.h>
#include <rdma/uverbs_types.h>
