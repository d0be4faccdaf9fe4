// SPDX-License-Identifier: GPL-2.0
/*
 * Inline functions and macros that the rdma crate needs, as functions that Rust can call.
 * The bindings are generated from this file.
 */

#include <linux/dma-mapping.h>
#include <linux/io.h>
#include <linux/pci.h>
#include <linux/ratelimit.h>
#include <linux/utsname.h>
#include <linux/version.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_verbs.h>
#include <rdma/iter.h>
#include <rdma/uverbs_ioctl.h>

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

HELPER(size_t, umem_num_dma_blocks, struct ib_umem *umem, unsigned long size)
{
	return ib_umem_num_dma_blocks(umem, size);
}

HELPER(void, block_iter_start, struct ib_block_iter *iter, struct ib_umem *umem, unsigned long size)
{
	__rdma_umem_block_iter_start(iter, umem, size);
}

HELPER(bool, block_iter_next, struct ib_block_iter *iter)
{
	return __rdma_umem_block_iter_next(iter);
}

HELPER(dma_addr_t, block_iter_address, struct ib_block_iter *iter)
{
	return rdma_block_iter_dma_address(iter);
}

HELPER(enum ib_mtu, mtu_int_to_enum, int mtu)
{
	return ib_mtu_int_to_enum(mtu);
}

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

HELPER(bool, queue_work, struct work_struct *work)
{
	return queue_work(system_highpri_wq, work);
}

HELPER(void, init_delayed_work, struct delayed_work *work, work_func_t function)
{
	INIT_DELAYED_WORK(work, function);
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
