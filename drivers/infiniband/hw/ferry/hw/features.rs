// SPDX-License-Identifier: GPL-2.0

//! What the device can do, and what it is told about this machine.

use super::{
    hardware::{Failure, Hardware, Step},
    ring::{self, Memory}, //
};
use ferry_abi::{admin::*, Split64};
use kernel::prelude::*;
use rdma::support::Utsname;

/// The deepest ring that 16-bit depths and doorbells can describe.
pub(crate) const MAX_DEPTH: u32 = 1 << 15;
/// A command names an event queue's vector in one byte, and vector 0 is the admin queue's.
const MAX_EQS: u32 = u8::MAX as u32;
/// Version 2.0 of the interface's specification.
const SPEC_VERSION: u16 = 0x0200;

pub(crate) struct Features {
    pub(crate) device: DeviceAttrDesc,
    pub(crate) queues: QueueAttrDesc1,
    pub(crate) more_queues: QueueAttrDesc2,
    pub(crate) network: NetworkAttrDesc,
    pub(crate) dma_width: u32,
    pub(crate) max_eq: usize,
    /// A power of two, if `max_eq` is not 0.
    pub(crate) eq_depth: u16,
}

impl Features {
    /// Reads the features, and turns on those of the event `groups` that the device has.
    ///
    /// `driver_major` is the major number that the driver reports in [`HostInfo::driver_ver`].
    pub(crate) fn read(
        hardware: &Hardware<'_>,
        dma_width: u32,
        groups: u32,
        driver_major: u8,
    ) -> Result<Self> {
        let device: DeviceAttrDesc = hardware.run(&GetFeature::default())?;
        let offers = |id: FeatureId| device.supported_features & id.bit() != 0;
        let needed = [
            FeatureId::AenqConfig,
            FeatureId::NetworkAttr,
            FeatureId::QueueAttr1,
            FeatureId::HwHints,
        ];
        if device.admin_api_version < 1 || !needed.into_iter().all(offers) {
            dev_err!(
                hardware.pci,
                "the device lacks features: it has {:#x}\n",
                device.supported_features
            );
            return Err(EOPNOTSUPP);
        }
        hardware.take_hints(&hardware.run(&GetFeature::default())?);
        let eqs: EventQueueAttrDesc = match offers(FeatureId::EventQueueAttr) {
            true => hardware.run(&GetFeature::default())?,
            false => Default::default(),
        };
        let eq_depth = eqs
            .max_eq_depth
            .min(MAX_DEPTH)
            .checked_ilog2()
            .map_or(0, |shift| 1 << shift);
        let queues: QueueAttrDesc1 = hardware.run(&GetFeature::default())?;
        let more_queues = match offers(FeatureId::QueueAttr2) {
            true => hardware.run(&GetFeature::default())?,
            false => QueueAttrDesc2 {
                inline_buf_size_ex: queues.inline_buf_size as u16,
                ..Default::default()
            },
        };
        let features = Self {
            device,
            queues,
            more_queues,
            network: hardware.run(&GetFeature::default())?,
            dma_width,
            max_eq: if eq_depth == 0 {
                0
            } else {
                eqs.max_eq.min(MAX_EQS) as usize
            },
            eq_depth,
        };

        let events: AenqDesc = hardware.run(&GetFeature::default())?;
        let events = AenqDesc {
            supported_groups: 0,
            enabled_groups: events.supported_groups & groups,
        };
        hardware.run(&SetFeature {
            header: FeatureHeader::new(FeatureId::AenqConfig),
            aenq: events,
        })?;
        // The device works without it, unless it has stopped answering.
        if offers(FeatureId::HostInfo)
            && describe_host(hardware, driver_major).is_err()
            && hardware.admin.is_closed()
        {
            return Err(ENODEV);
        }
        Ok(features)
    }

    /// Whether the device has one of [`caps`].
    pub(crate) fn has(&self, cap: u32) -> bool {
        self.device.device_caps & cap != 0
    }
}

fn describe_host(hardware: &Hardware<'_>, driver_major: u8) -> Result {
    let copy = |text: &CStr, field: &mut [u8]| {
        let length = text.count_bytes().min(field.len() - 1);
        field[..length].copy_from_slice(&text.to_bytes()[..length]);
    };
    let kernel = Utsname::get();
    let mut info = HostInfo {
        kernel_ver: kernel.version_code,
        driver_ver: HostInfo::DRIVER_MAJOR.put(driver_major),
        bdf: hardware.pci.dev_id(),
        spec_ver: SPEC_VERSION,
        ..Default::default()
    };
    copy(kernel.release, info.os_dist_str.as_flattened_mut());
    copy(kernel.version, &mut info.kernel_ver_str);

    let memory = ring::allocate(hardware.pci.as_ref(), size_of::<HostInfo>())?;
    memory.store(0, &info)?;
    let buffer = CtrlBuffInfo {
        length: size_of::<HostInfo>() as u32,
        address: Split64::new(memory.dma_address()),
    };
    let header = FeatureHeader {
        control_buffer: buffer,
        ..FeatureHeader::new(FeatureId::HostInfo)
    };
    let command = SetFeature {
        header,
        ..Default::default()
    };
    match hardware.execute(AqEntry::new(&command, AqEntry::CTRL_DATA)) {
        Ok(_) => Ok(()),
        Err(Failure::Late(slot, why)) => {
            hardware.park(Step::Reading(slot), Default::default(), memory);
            Err(why)
        }
        Err(failure) => Err(failure.into()),
    }
}
