// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for support/bar_window.rs, which maps parts of a PCI BAR.
 */

#include <linux/io.h>
#include <linux/pci.h>

#ifdef CONFIG_PCI

__rust_helper unsigned long rust_helper_pci_resource_flags(struct pci_dev *pdev, int bar)
{
	return pci_resource_flags(pdev, bar);
}

__rust_helper void __iomem *rust_helper_ioremap_bar(phys_addr_t start, size_t size,
						    bool write_combining)
{
	if (write_combining)
		return ioremap_wc(start, size);
	return ioremap(start, size);
}

/* @count is in 64-bit words. */
__rust_helper void rust_helper_iowrite64_burst(void __iomem *to, const void *from, size_t count)
{
	__iowrite64_copy(to, from, count);
}

#endif
