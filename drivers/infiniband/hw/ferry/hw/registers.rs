// SPDX-License-Identifier: GPL-2.0

//! The device's registers, and its reset.
//!
//! Registers are written by MMIO, but not read that way. To read one, the driver writes a request
//! to the register `MMIO_REG_READ`, and the device writes the value to a buffer in system RAM.

use super::ring::{self, Dma, Memory};
use ferry_abi::{
    admin::AdminApiVersion,
    regs::{self, MmioReadResp, ResetReason},
    Split64, //
};
use kernel::{
    device::{Bound, Core},
    io::{poll::read_poll_timeout, Io},
    pci,
    prelude::*,
    sync::{
        atomic::{Atomic, Relaxed},
        barrier::{dma_mb, Read},
        new_mutex,
        Arc,
        Mutex, //
    },
    time::{delay::fsleep, Delta},
};
use rdma::support::{BusMaster, Leakable};

/// The shortest timeout of a register read. Waiting longer than a device asks for does no harm.
const MIN_READ_TIMEOUT_MS: u32 = 500;
/// How often the driver looks for the answer to a register read.
const READ_POLL_INTERVAL: Delta = Delta::from_micros(50);
/// The timeout of admin commands, if the device names none. This timeout lets the driver outlast a
/// device that stalls for 30 s, as an emulated one can when the machine that runs QEMU is busy.
const DEFAULT_ADMIN_TIMEOUT_MS: u32 = 35_000;
/// The bits of the register `CONTROLLER_VERSION` that hold the version.
const CONTROLLER_VERSION_MASK: u32 = 0xff_ffff;

/// The PCI function and its bus mastering. Unlike [`Registers`], this lasts across resets.
pub(crate) struct PciFunction<'a> {
    pub(crate) pci: &'a pci::Device<Bound>,
    bus_master: BusMaster<'a>,
    /// Whether the device may have been given DMA addresses since it last confirmed a reset.
    has_dma_addresses: Atomic<bool>,
}

impl<'a> PciFunction<'a> {
    /// Enables the function and its bus mastering.
    pub(crate) fn enable(pci: &'a pci::Device<Core<'_>>) -> Result<Arc<Self>> {
        let function = Self {
            pci,
            bus_master: BusMaster::enable(pci)?,
            has_dma_addresses: Atomic::new(false),
        };
        Ok(Arc::new(function, GFP_KERNEL)?)
    }

    /// Turns bus mastering on again, so that the device can be set up anew after a reset.
    pub(crate) fn resume_dma(&self) -> Result {
        // A device that has not confirmed its reset would go on using its old DMA addresses, whose
        // memory has been freed. So such a device first gets a PCI function-level reset.
        if self.has_dma_addresses.load(Relaxed) {
            self.bus_master.reset_function()?;
            self.has_dma_addresses.store(false, Relaxed);
        }
        self.bus_master.start();
        Ok(())
    }

    /// Turns bus mastering off, and returns whether that has worked.
    pub(crate) fn stop_dma(&self) -> bool {
        self.bus_master.stop()
    }
}

/// What the driver learns from the registers, before it can send admin commands.
pub(crate) struct RegisterCaps {
    pub(crate) admin_api_version: AdminApiVersion,
    /// The number of address bits that the device can use for DMA.
    pub(crate) dma_width: u32,
    pub(crate) admin_timeout_ms: u32,
}

/// How far a reset has come, according to the status register.
#[derive(Clone, Copy, PartialEq)]
enum ResetPhase {
    InProgress,
    NotInProgress,
}

/// The device's registers. Dropping this turns bus mastering off.
pub(crate) struct Registers<'a> {
    pci: &'a pci::Device<Bound>,
    bar: pci::Bar<'a, { regs::SIZE }>,
    /// The buffer to which the device writes the answer to a register read. The buffer is leaked if
    /// the device's DMA cannot be stopped.
    response: Leakable<Dma>,
    /// The ID of the most recent read. Its lock lets only one read at a time use `response`.
    read_id: Pin<KBox<Mutex<u16>>>,
    read_timeout_ms: Atomic<u32>,
    function: Arc<PciFunction<'a>>,
}

impl<'a> Registers<'a> {
    pub(crate) fn new(function: &Arc<PciFunction<'a>>) -> Result<Self> {
        let pci = function.pci;
        Ok(Self {
            function: function.clone(),
            bar: pci.iomap_region_sized(regs::REG_BAR, c"ferry")?,
            response: Leakable::new(ring::allocate(pci.as_ref(), size_of::<MmioReadResp>())?),
            read_id: KBox::pin_init(new_mutex!(0), GFP_KERNEL)?,
            read_timeout_ms: Atomic::new(MIN_READ_TIMEOUT_MS),
            pci,
        })
    }

    /// Writes a register. The device sees all earlier writes to memory before this one.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, value: u32) {
        self.bar.write32(value, offset);
    }

    /// Writes a DMA address to a pair of registers.
    #[inline(always)]
    pub(crate) fn write_address(&self, offset: usize, address: u64) {
        let [low, high] = Split64::new(address).halves();
        self.write(offset, low);
        self.write(offset + size_of::<u32>(), high);
    }

    /// Tells the device where to write the answers to register reads.
    fn write_response_address(&self) {
        // For this address alone, the kernel's `efa` driver writes the high half first. This driver
        // keeps that order.
        let [low, high] = Split64::new(self.response.dma_address()).halves();
        self.write(regs::MMIO_RESP + size_of::<u32>(), high);
        self.write(regs::MMIO_RESP, low);
    }

    fn load_response(&self) -> Result<MmioReadResp> {
        let word = self.response.word(0)?;
        Ok(zerocopy::transmute!(word))
    }

    /// Returns the value of the register at the byte `offset`. This sleeps, and fails if the device
    /// does not answer.
    pub(crate) fn read(&self, offset: usize) -> Result<u32> {
        let offset = offset as u16;
        let mut read_id = self.read_id.lock();
        *read_id = read_id.wrapping_add(1);
        let req_id = *read_id;

        // Whatever is in the buffer now must not look like the answer.
        let not_answered = MmioReadResp {
            req_id: !req_id,
            ..Default::default()
        };
        self.response.store(0, &not_answered)?;
        let request =
            regs::MMIO_REG_READ_REQ_ID.put(req_id) | regs::MMIO_REG_READ_REG_OFF.put(offset);
        self.write(regs::MMIO_REG_READ, request);

        read_poll_timeout(
            || self.load_response(),
            |response| response.req_id == req_id,
            READ_POLL_INTERVAL,
            Delta::from_millis(self.read_timeout_ms.load(Relaxed).into()),
        )?;
        // The value must not be read before the ID that announces it.
        dma_mb(Read);
        let response = self.load_response()?;
        if response.reg_off != offset {
            return Err(EIO);
        }
        Ok(response.reg_val)
    }

    pub(crate) fn set_read_timeout(&self, timeout_ms: u32) {
        self.read_timeout_ms
            .store(timeout_ms.max(MIN_READ_TIMEOUT_MS), Relaxed);
    }

    fn reset_phase(&self) -> ResetPhase {
        match self.read(regs::DEV_STS) {
            Ok(status) if status & regs::DEV_STS_RESET_IN_PROGRESS == 0 => {
                ResetPhase::NotInProgress
            }
            // A device need not answer reads during a reset.
            Ok(_) | Err(_) => ResetPhase::InProgress,
        }
    }

    /// Waits for `phase`, for up to `timeout_units` times [`regs::CAPS_TIME_UNIT_MS`].
    ///
    /// As in the kernel's `efa` driver, the time that unanswered reads take is not part of the
    /// timeout.
    fn wait_for_reset_phase(&self, phase: ResetPhase, timeout_units: u32) -> Result {
        for _ in 0..=timeout_units {
            if self.reset_phase() == phase {
                return Ok(());
            }
            fsleep(Delta::from_millis(regs::CAPS_TIME_UNIT_MS.into()));
        }
        Err(ETIMEDOUT)
    }

    /// Makes the device forget all objects and queues, and so every DMA address that it was given.
    pub(crate) fn reset(&self, reason: ResetReason) -> Result {
        let caps = self.read(regs::CAPS)?;
        let timeout_units = regs::CAPS_RESET_TIMEOUT.get(caps).max(1);

        let request = regs::DEV_CTL_DEV_RESET | regs::DEV_CTL_RESET_REASON.put(reason as u8);
        self.write(regs::DEV_CTL, request);
        // The reset has also made the device forget where to write the answers to register reads.
        self.write_response_address();
        self.wait_for_reset_phase(ResetPhase::InProgress, timeout_units)?;

        // Clearing the reset bit lets the device leave the reset.
        self.write(regs::DEV_CTL, 0);
        self.wait_for_reset_phase(ResetPhase::NotInProgress, timeout_units)?;
        self.function.has_dma_addresses.store(false, Relaxed);
        Ok(())
    }

    /// Turns bus mastering off, and returns whether that has worked. No register can then be read,
    /// since the device answers reads by DMA.
    pub(crate) fn stop_dma(&self) -> bool {
        self.function.stop_dma()
    }

    fn check_ready(&self) -> Result {
        if self.read(regs::DEV_STS)? & regs::DEV_STS_READY == 0 {
            dev_err!(self.pci, "the device is not ready\n");
            return Err(ENODEV);
        }
        Ok(())
    }

    /// Resets the device, and checks that it is one that the driver can work with.
    pub(crate) fn reset_and_read_caps(&self) -> Result<RegisterCaps> {
        self.write_response_address();
        self.check_ready()?;
        self.reset(ResetReason::Normal).map_err(|error| {
            dev_err!(self.pci, "the device did not reset: {:?}\n", error);
            EPROBE_DEFER
        })?;
        self.check_ready()?;

        let version = self.read(regs::VERSION)?;
        let caps = self.read(regs::CAPS)?;
        let controller = self.read(regs::CONTROLLER_VERSION)? & CONTROLLER_VERSION_MASK;
        let admin_api_version = match AdminApiVersion::from_register(version) {
            Some(known_version) if controller > 0 => known_version,
            _ => {
                dev_err!(
                    self.pci,
                    "interface {:#x} of controller {:#x} is too old\n",
                    version,
                    controller
                );
                return Err(EOPNOTSUPP);
            }
        };
        let dma_width = regs::CAPS_DMA_ADDR_WIDTH.get(caps);
        // A PCI device can address at least 32 bits, and a DMA address has at most 64.
        if !(32..=64).contains(&dma_width) {
            dev_err!(self.pci, "the device claims {} address bits\n", dma_width);
            return Err(EINVAL);
        }
        let admin_timeout_ms = match regs::CAPS_ADMIN_CMD_TO.get(caps) {
            0 => DEFAULT_ADMIN_TIMEOUT_MS,
            units => units * regs::CAPS_TIME_UNIT_MS,
        };
        // The caller goes on to give the device the DMA addresses of its rings.
        self.function.has_dma_addresses.store(true, Relaxed);
        Ok(RegisterCaps {
            admin_api_version,
            dma_width,
            admin_timeout_ms,
        })
    }
}

impl Drop for Registers<'_> {
    fn drop(&mut self) {
        let dma_stopped = self.stop_dma();
        if !dma_stopped {
            self.response.leak();
        }
    }
}
