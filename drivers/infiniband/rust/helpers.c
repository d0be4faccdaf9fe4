// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that the rdma crate needs, as functions that Rust can call.
 * The bindings are generated from this file.
 */

#include <linux/dma-mapping.h>
#include <linux/hmm.h>
#include <linux/io.h>
#include <linux/mmu_notifier.h>
#include <linux/netdevice.h>
#include <linux/pci-p2pdma.h>
#include <linux/pci.h>
#include <linux/ratelimit.h>
#include <linux/utsname.h>
#include <linux/version.h>
#include <net/netlink.h>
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

#define HELPER(type, name, ...)           \
	type rdma_rs_##name(__VA_ARGS__); \
	type rdma_rs_##name(__VA_ARGS__)

HELPER(struct ib_device *, alloc_device, size_t size)
{
	return _ib_alloc_device(size, &init_net);
}

HELPER(struct device *, device_of, struct ib_device *ibdev)
{
	return &ibdev->dev;
}

HELPER(struct ib_ucontext *, udata_context, struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

HELPER(struct ib_ucontext *, ufile_context, struct ib_uverbs_file *ufile)
{
	return ufile->ucontext;
}

HELPER(struct uverbs_attr_bundle *, udata_attrs, struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata);
}

HELPER(struct ib_udata *, attrs_udata, struct uverbs_attr_bundle *attrs)
{
	return &attrs->driver_udata;
}

HELPER(bool, attr_is_valid, const struct uverbs_attr_bundle *attrs, u16 id)
{
	return uverbs_attr_is_valid(attrs, id);
}

HELPER(void *, attr_get_obj, const struct uverbs_attr_bundle *attrs, u16 id)
{
	return uverbs_attr_get_obj(attrs, id);
}

HELPER(struct ib_umem *, umem_get_va, struct ib_device *ibdev, unsigned long start, size_t size,
       int access)
{
	return ib_umem_get_va(ibdev, start, size, access);
}

HELPER(dma_addr_t, umem_start_dma_addr, struct ib_umem *umem)
{
	return ib_umem_start_dma_addr(umem);
}

HELPER(bool, umem_is_contiguous, struct ib_umem *umem)
{
	return ib_umem_is_contiguous(umem);
}

HELPER(bool, access_writable, int access)
{
	return ib_access_writable(access);
}

HELPER(size_t, umem_num_dma_blocks, struct ib_umem *umem, unsigned long size)
{
	return ib_umem_num_dma_blocks(umem, size);
}

/* Copies the DMA addresses and lengths of `count` entries, and returns the entry after them. */
HELPER(struct scatterlist *, sg_read, struct scatterlist *sg, size_t count, u64 (*ranges)[2])
{
	for (size_t i = 0; i < count; i++, sg = sg_next(sg)) {
		ranges[i][0] = sg_dma_address(sg);
		ranges[i][1] = sg_dma_len(sg);
	}
	return sg;
}

HELPER(enum ib_mtu, mtu_int_to_enum, int mtu)
{
	return ib_mtu_int_to_enum(mtu);
}

HELPER(struct net_device *, notifier_netdev, const void *info)
{
	return netdev_notifier_info_to_dev(info);
}

/* An interface that is made by netlink can inherit the address of the one below it. */
HELPER(bool, netdev_is_port, const struct net_device *netdev, const u8 *mac)
{
	return !netdev->rtnl_link_ops && netdev->addr_len == ETH_ALEN &&
	       !memcmp(netdev->perm_addr, mac, ETH_ALEN);
}

HELPER(enum ib_port_state, netdev_state, struct net_device *netdev)
{
	return ib_get_curr_port_state(netdev);
}

HELPER(int, netdev_rdma_mtu, const struct net_device *netdev)
{
	return ib_mtu_enum_to_int(iboe_get_mtu(netdev->mtu));
}

HELPER(struct nlattr *, nla_nest_start, struct sk_buff *message, int type)
{
	return nla_nest_start(message, type);
}

HELPER(void, nla_nest_end, struct sk_buff *message, struct nlattr *start)
{
	nla_nest_end(message, start);
}

#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING
HELPER(bool, range_blockable, const struct mmu_notifier_range *range)
{
	return mmu_notifier_range_blockable(range);
}

HELPER(void, interval_set_seq, struct mmu_interval_notifier *notifier, unsigned long sequence)
{
	mmu_interval_set_seq(notifier, sequence);
}
#endif

HELPER(int, mmap_io, struct ib_ucontext *context, struct vm_area_struct *vma, unsigned long pfn,
       bool combine, struct rdma_user_mmap_entry *entry)
{
	return rdma_user_mmap_io(context, vma, pfn, entry->npages << PAGE_SHIFT,
				 combine ? pgprot_writecombine(vma->vm_page_prot) :
					   pgprot_noncached(vma->vm_page_prot),
				 entry);
}

HELPER(struct page *, virt_to_page, const void *address)
{
	return virt_to_page(address);
}

HELPER(void *, alloc_pages_exact, size_t size)
{
	return alloc_pages_exact(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN);
}

HELPER(dma_addr_t, dma_map_single, struct device *dev, void *address, size_t size)
{
	return dma_map_single(dev, address, size, DMA_BIDIRECTIONAL);
}

HELPER(void, dma_unmap_single, struct device *dev, dma_addr_t address, size_t size)
{
	dma_unmap_single(dev, address, size, DMA_BIDIRECTIONAL);
}

HELPER(int, dma_mapping_error, struct device *dev, dma_addr_t address)
{
	return dma_mapping_error(dev, address);
}

HELPER(unsigned long, pci_resource_flags, struct pci_dev *pdev, int bar)
{
	return pci_resource_flags(pdev, bar);
}

HELPER(int, pci_reset_function, struct pci_dev *pdev)
{
	/* The reset would wait a minute for a device that is gone. */
	return pci_device_is_present(pdev) ? pci_try_reset_function(pdev) : -ENODEV;
}

HELPER(void __iomem *, ioremap, phys_addr_t start, size_t size, bool combine)
{
	return combine ? ioremap_wc(start, size) : ioremap(start, size);
}

HELPER(void, iowrite64_copy, void __iomem *to, const void *from, size_t count)
{
	__iowrite64_copy(to, from, count);
}

HELPER(void, init_work, struct work_struct *work, work_func_t function)
{
	INIT_WORK(work, function);
}

/* Storage completes through it, and so reclaim waits for it. */
HELPER(struct workqueue_struct *, alloc_notify_queue, void)
{
	return alloc_workqueue("rdma_notify", WQ_MEM_RECLAIM | WQ_HIGHPRI | WQ_PERCPU, 0);
}

HELPER(bool, queue_work, struct workqueue_struct *queue, struct work_struct *work)
{
	return queue_work(queue, work);
}

/* Apart from init_work, because each INIT_WORK has a lockdep class of its own. */
HELPER(void, init_fault_work, struct work_struct *work, work_func_t function)
{
	INIT_WORK(work, function);
}

HELPER(bool, queue_long_work, struct work_struct *work)
{
	return queue_work(system_dfl_wq, work);
}

HELPER(void, init_delayed_work, struct delayed_work *work, work_func_t function,
       struct lock_class_key *key)
{
	INIT_DELAYED_WORK(work, function);
	lockdep_init_map(&work->work.lockdep_map, "(work_completion)periodic", key, 0);
}

HELPER(bool, queue_delayed_work, struct delayed_work *work, unsigned long delay)
{
	return queue_delayed_work(system_dfl_wq, work, delay);
}

HELPER(int, ratelimit, void)
{
	static DEFINE_RATELIMIT_STATE(state, DEFAULT_RATELIMIT_INTERVAL, DEFAULT_RATELIMIT_BURST);

	return ___ratelimit(&state, KBUILD_MODNAME);
}

HELPER(const struct new_utsname *, init_utsname, void)
{
	return init_utsname();
}

HELPER(unsigned int, num_online_cpus, void)
{
	return num_online_cpus();
}

HELPER(u32, linux_version_code, void)
{
	return LINUX_VERSION_CODE;
}
