// SPDX-License-Identifier: GPL-2.0
/*
 * Helpers for support/bus_master.rs, which turns a PCI device's DMA on and off.
 */

#include <linux/pci.h>

#ifdef CONFIG_PCI

__rust_helper int rust_helper_pci_try_reset_if_present(struct pci_dev *pdev)
{
	/* The reset would wait a minute for a device that is gone. */
	if (!pci_device_is_present(pdev))
		return -ENODEV;
	return pci_try_reset_function(pdev);
}

#endif
