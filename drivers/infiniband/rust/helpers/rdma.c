// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for the RDMA core's inline functions and macros, and for the few others that the
 * crate's verbs need.
 */

#include <linux/mmu_notifier.h>
#include <linux/netdevice.h>
#include <linux/scatterlist.h>
#include <linux/workqueue.h>
#include <net/netlink.h>
#include <rdma/ib_addr.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>
#include <rdma/uverbs_types.h>

__rust_helper struct ib_device *rust_helper_ib_alloc_device_sized(size_t size)
{
	return _ib_alloc_device(size, &init_net);
}

__rust_helper struct device *rust_helper_ib_device_dev(struct ib_device *ibdev)
{
	return &ibdev->dev;
}

__rust_helper struct ib_ucontext *rust_helper_ib_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

__rust_helper struct ib_ucontext *rust_helper_ib_uverbs_file_context(struct ib_uverbs_file *ufile)
{
	return ufile->ucontext;
}

__rust_helper struct uverbs_attr_bundle *
rust_helper_rdma_udata_to_uverbs_attr_bundle(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata);
}

__rust_helper struct ib_udata *
rust_helper_uverbs_attr_bundle_udata(struct uverbs_attr_bundle *attrs)
{
	return &attrs->driver_udata;
}

__rust_helper bool rust_helper_uverbs_attr_is_valid(const struct uverbs_attr_bundle *attrs, u16 id)
{
	return uverbs_attr_is_valid(attrs, id);
}

__rust_helper void *rust_helper_uverbs_attr_get_obj(const struct uverbs_attr_bundle *attrs, u16 id)
{
	return uverbs_attr_get_obj(attrs, id);
}

__rust_helper struct ib_umem *
rust_helper_ib_umem_get_va(struct ib_device *ibdev, unsigned long start, size_t size, int access)
{
	return ib_umem_get_va(ibdev, start, size, access);
}

__rust_helper dma_addr_t rust_helper_ib_umem_start_dma_addr(struct ib_umem *umem)
{
	return ib_umem_start_dma_addr(umem);
}

__rust_helper bool rust_helper_ib_umem_is_contiguous(struct ib_umem *umem)
{
	return ib_umem_is_contiguous(umem);
}

__rust_helper bool rust_helper_ib_access_writable(int access)
{
	return ib_access_writable(access);
}

__rust_helper size_t rust_helper_ib_umem_num_dma_blocks(struct ib_umem *umem, unsigned long size)
{
	return ib_umem_num_dma_blocks(umem, size);
}

/* Copies the DMA address and length of @count entries to @ranges. Returns the next entry. */
__rust_helper struct scatterlist *rust_helper_rdma_sg_read(struct scatterlist *sg, size_t count,
							   u64 (*ranges)[2])
{
	for (size_t i = 0; i < count; i++) {
		ranges[i][0] = sg_dma_address(sg);
		ranges[i][1] = sg_dma_len(sg);
		sg = sg_next(sg);
	}
	return sg;
}

__rust_helper enum ib_mtu rust_helper_ib_mtu_int_to_enum(int mtu)
{
	return ib_mtu_int_to_enum(mtu);
}

__rust_helper struct net_device *rust_helper_netdev_notifier_info_to_dev(const void *info)
{
	return netdev_notifier_info_to_dev(info);
}

/*
 * Returns whether @netdev is the physical interface whose permanent address is @mac. A virtual one,
 * which has rtnl_link_ops, can inherit that address from the interface below it.
 */
__rust_helper bool rust_helper_rdma_netdev_is_port(const struct net_device *netdev, const u8 *mac)
{
	return !netdev->rtnl_link_ops && netdev->addr_len == ETH_ALEN &&
	       !memcmp(netdev->perm_addr, mac, ETH_ALEN);
}

__rust_helper enum ib_port_state rust_helper_ib_get_curr_port_state(struct net_device *netdev)
{
	return ib_get_curr_port_state(netdev);
}

/* Returns the largest InfiniBand MTU that fits a frame of @netdev, in bytes, or -1 if none does. */
__rust_helper int rust_helper_rdma_netdev_mtu(const struct net_device *netdev)
{
	return ib_mtu_enum_to_int(iboe_get_mtu(netdev->mtu));
}

__rust_helper struct nlattr *rust_helper_nla_nest_start(struct sk_buff *message, int type)
{
	return nla_nest_start(message, type);
}

__rust_helper void rust_helper_nla_nest_end(struct sk_buff *message, struct nlattr *start)
{
	nla_nest_end(message, start);
}

/* Maps all of @entry, whose device pages start at @pfn. */
__rust_helper int rust_helper_rdma_user_mmap_entry_io(struct ib_ucontext *context,
						      struct vm_area_struct *vma, unsigned long pfn,
						      bool write_combining,
						      struct rdma_user_mmap_entry *entry)
{
	unsigned long size = entry->npages << PAGE_SHIFT;
	pgprot_t prot;

	if (write_combining)
		prot = pgprot_writecombine(vma->vm_page_prot);
	else
		prot = pgprot_noncached(vma->vm_page_prot);
	return rdma_user_mmap_io(context, vma, pfn, size, prot, entry);
}

/* Initializes the work that calls a CQ's completion handler. */
__rust_helper void rust_helper_rdma_init_notify_work(struct work_struct *work, work_func_t function)
{
	INIT_WORK(work, function);
}

/* Runs CQs' completion handlers. Storage I/O completes there, so reclaim can wait for it. */
__rust_helper struct workqueue_struct *rust_helper_rdma_alloc_notify_queue(void)
{
	return alloc_workqueue("rdma_notify", WQ_MEM_RECLAIM | WQ_HIGHPRI | WQ_PERCPU, 0);
}

__rust_helper bool rust_helper_queue_work(struct workqueue_struct *queue, struct work_struct *work)
{
	return queue_work(queue, work);
}

#ifdef CONFIG_INFINIBAND_ON_DEMAND_PAGING

__rust_helper bool rust_helper_mmu_notifier_range_blockable(const struct mmu_notifier_range *range)
{
	return mmu_notifier_range_blockable(range);
}

__rust_helper void rust_helper_mmu_interval_set_seq(struct mmu_interval_notifier *notifier,
						    unsigned long sequence)
{
	mmu_interval_set_seq(notifier, sequence);
}

/* Not shared with rdma_init_notify_work(): each INIT_WORK() has its own lockdep class. */
__rust_helper void rust_helper_rdma_init_fault_work(struct work_struct *work, work_func_t function)
{
	INIT_WORK(work, function);
}

__rust_helper bool rust_helper_rdma_queue_fault_work(struct work_struct *work)
{
	return queue_work(system_dfl_wq, work);
}

#endif
