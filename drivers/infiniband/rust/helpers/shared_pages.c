// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for support/shared_pages.rs, which maps pages that a process shares for DMA.
 */

#include <linux/dma-mapping.h>
#include <linux/gfp.h>
#include <linux/mm.h>

__rust_helper struct page *rust_helper_virt_to_page(const void *address)
{
	return virt_to_page(address);
}

__rust_helper void *rust_helper_alloc_zeroed_pages_exact(size_t size)
{
	return alloc_pages_exact(size, GFP_KERNEL | __GFP_ZERO | __GFP_NOWARN);
}

__rust_helper dma_addr_t rust_helper_dma_map_single_bidirectional(struct device *dev, void *address,
								  size_t size)
{
	return dma_map_single(dev, address, size, DMA_BIDIRECTIONAL);
}

__rust_helper void rust_helper_dma_unmap_single_bidirectional(struct device *dev,
							      dma_addr_t address, size_t size)
{
	dma_unmap_single(dev, address, size, DMA_BIDIRECTIONAL);
}

__rust_helper int rust_helper_dma_mapping_error(struct device *dev, dma_addr_t address)
{
	return dma_mapping_error(dev, address);
}
