// SPDX-License-Identifier: GPL-2.0

//! The device's registers. They are written directly, but read through memory.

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

/// The least time that a read is given. Waiting longer than a device asks for does no harm.
const READ_TIMEOUT_MS: u32 = 500;
/// For a device that leaves it to the driver. It outlasts a stall of 30 s.
const DEFAULT_ADMIN_TIMEOUT_MS: u32 = 35_000;

/// The PCI function, which outlasts the device's resets.
pub(crate) struct Function<'a> {
    pub(crate) pci: &'a pci::Device<Bound>,
    master: BusMaster<'a>,
    /// The device has been given memory since it last confirmed a reset.
    has_addresses: Atomic<bool>,
}

impl<'a> Function<'a> {
    pub(crate) fn enable(pci: &'a pci::Device<Core<'_>>) -> Result<Arc<Self>> {
        let function = Self {
            pci,
            master: BusMaster::enable(pci)?,
            has_addresses: Atomic::new(false),
        };
        Ok(Arc::new(function, GFP_KERNEL)?)
    }

    /// Allows DMA again after a fence. A device that was only taken off the bus would go on with
    /// memory that has been freed, so that one is reset first.
    pub(crate) fn resume(&self) -> Result {
        if self.has_addresses.load(Relaxed) {
            self.master.reset_function()?;
            self.has_addresses.store(false, Relaxed);
        }
        self.master.start();
        Ok(())
    }

    /// Takes the bus from the device, and says whether that worked.
    pub(crate) fn stop_dma(&self) -> bool {
        self.master.stop()
    }
}

/// What the registers say about the device.
pub(crate) struct Basics {
    pub(crate) format: AdminApiVersion,
    pub(crate) dma_width: u32,
    pub(crate) admin_timeout_ms: u32,
}

pub(crate) struct Registers<'a> {
    pci: &'a pci::Device<Bound>,
    bar: pci::Bar<'a, { regs::SIZE }>,
    response: Leakable<Dma>,
    /// The id of the last read. The lock gives one read at a time the response buffer.
    sequence: Pin<KBox<Mutex<u16>>>,
    read_timeout_ms: Atomic<u32>,
    function: Arc<Function<'a>>,
}

impl<'a> Registers<'a> {
    pub(crate) fn new(function: &Arc<Function<'a>>) -> Result<Self> {
        let pci = function.pci;
        Ok(Self {
            function: function.clone(),
            bar: pci.iomap_region_sized(regs::REG_BAR, c"ferry")?,
            response: Leakable::new(ring::allocate(pci.as_ref(), size_of::<MmioReadResp>())?),
            sequence: KBox::pin_init(new_mutex!(0), GFP_KERNEL)?,
            read_timeout_ms: Atomic::new(READ_TIMEOUT_MS),
            pci,
        })
    }

    /// Writes a register, after all earlier writes to memory.
    #[inline(always)]
    pub(crate) fn write(&self, offset: usize, value: u32) {
        self.bar.write32(value, offset);
    }

    #[inline(always)]
    pub(crate) fn write_address(&self, offset: usize, address: u64) {
        let [low, high] = Split64::new(address).halves();
        self.write(offset, low);
        self.write(offset + size_of::<u32>(), high);
    }

    /// The halves are in the C driver's order, which for this address alone is the high one first.
    fn write_response_address(&self) {
        let [low, high] = Split64::new(self.response.dma_address()).halves();
        self.write(regs::MMIO_RESP + size_of::<u32>(), high);
        self.write(regs::MMIO_RESP, low);
    }

    pub(crate) fn read(&self, offset: usize) -> Result<u32> {
        let mut sequence = self.sequence.lock();
        *sequence = sequence.wrapping_add(1);
        let (id, offset) = (*sequence, offset as u16);
        self.response.store(
            0,
            &MmioReadResp {
                req_id: !id,
                ..Default::default()
            },
        )?;
        self.write(
            regs::MMIO_REG_READ,
            regs::MMIO_REG_READ_REQ_ID.put(id) | regs::MMIO_REG_READ_REG_OFF.put(offset),
        );

        let fetch = || -> Result<MmioReadResp> { Ok(zerocopy::transmute!(self.response.word(0)?)) };
        let timeout = Delta::from_millis(self.read_timeout_ms.load(Relaxed).into());
        read_poll_timeout(
            fetch,
            |response| response.req_id == id,
            Delta::from_micros(50),
            timeout,
        )?;
        dma_mb(Read);
        let response = fetch()?;
        if response.reg_off == offset {
            Ok(response.reg_val)
        } else {
            Err(EIO)
        }
    }

    pub(crate) fn set_read_timeout(&self, milliseconds: u32) {
        self.read_timeout_ms
            .store(milliseconds.max(READ_TIMEOUT_MS), Relaxed);
    }

    /// Waits up to `units` of time for the device to have begun its reset, or to have ended it.
    ///
    /// A device need not answer reads while it resets, so an unanswered one means that it does.
    fn await_resetting(&self, wanted: bool, units: u32) -> Result {
        for _ in 0..=units {
            let status = self
                .read(regs::DEV_STS)
                .unwrap_or(regs::DEV_STS_RESET_IN_PROGRESS);
            if (status & regs::DEV_STS_RESET_IN_PROGRESS != 0) == wanted {
                return Ok(());
            }
            fsleep(Delta::from_millis(regs::CAPS_TIME_UNIT_MS.into()));
        }
        Err(ETIMEDOUT)
    }

    /// Makes the device forget all objects and queues, and so every address that it was given.
    pub(crate) fn reset(&self, reason: ResetReason) -> Result {
        // As in the C driver, the time that unanswered reads take is not part of the timeout.
        let units = regs::CAPS_RESET_TIMEOUT.get(self.read(regs::CAPS)?).max(1);
        self.write(
            regs::DEV_CTL,
            regs::DEV_CTL_DEV_RESET | regs::DEV_CTL_RESET_REASON.put(reason as u8),
        );
        self.write_response_address();
        self.await_resetting(true, units)?;
        self.write(regs::DEV_CTL, 0);
        self.await_resetting(false, units)?;
        self.function.has_addresses.store(false, Relaxed);
        Ok(())
    }

    /// Takes the bus from the device, and says whether that worked. No register can be read after.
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
    pub(crate) fn start(&self) -> Result<Basics> {
        self.write_response_address();
        self.check_ready()?;
        self.reset(ResetReason::Normal).map_err(|why| {
            dev_err!(self.pci, "the device did not reset: {:?}\n", why);
            EPROBE_DEFER
        })?;
        self.check_ready()?;

        let (version, caps) = (self.read(regs::VERSION)?, self.read(regs::CAPS)?);
        let controller = self.read(regs::CONTROLLER_VERSION)? & 0xff_ffff;
        let Some(format) = AdminApiVersion::from_register(version).filter(|_| controller > 0)
        else {
            dev_err!(
                self.pci,
                "interface {:#x} of controller {:#x} is too old\n",
                version,
                controller
            );
            return Err(EOPNOTSUPP);
        };
        let dma_width = regs::CAPS_DMA_ADDR_WIDTH.get(caps);
        if !(32..=64).contains(&dma_width) {
            dev_err!(self.pci, "the device claims {} address bits\n", dma_width);
            return Err(EINVAL);
        }
        let admin_timeout_ms = match regs::CAPS_ADMIN_CMD_TO.get(caps) {
            0 => DEFAULT_ADMIN_TIMEOUT_MS,
            units => units * regs::CAPS_TIME_UNIT_MS,
        };
        self.function.has_addresses.store(true, Relaxed);
        Ok(Basics {
            format,
            dma_width,
            admin_timeout_ms,
        })
    }
}

impl Drop for Registers<'_> {
    fn drop(&mut self) {
        if !self.stop_dma() {
            self.response.leak();
        }
    }
}
