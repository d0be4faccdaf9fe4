// SPDX-License-Identifier: GPL-2.0

//! Reads the device's capabilities and limits, which its admin interface calls *features*.
//!
//! Two features are also written: the events that the driver wants, and a description of the host.

use super::{
    hardware::{Awaiting, CommandError, Hardware, ParentIds},
    ring::{self, Memory}, //
};
use ferry_abi::{admin::*, Split64};
use kernel::prelude::*;
use rdma::support::Utsname;

/// The deepest ring that the device's 16-bit depths and doorbells can describe.
pub(crate) const MAX_DEPTH: u32 = 1 << 15;
/// The most event queues (EQs) that the driver can use. An admin command names an EQ's MSI-X vector
/// in one byte, and vector 0 belongs to the admin queue.
const MAX_EQS: u32 = u8::MAX as u32;
/// The version of EFA's specification that the driver follows: 2.0.
const SPEC_VERSION: u16 = 0x0200;
/// The driver cannot work with a device that lacks one of these features.
const REQUIRED_FEATURES: [FeatureId; 4] = [
    FeatureId::AenqConfig,
    FeatureId::NetworkAttr,
    FeatureId::QueueAttr1,
    FeatureId::HwHints,
];

/// The device's capabilities and limits.
pub(crate) struct Features {
    pub(crate) device: DeviceAttrDesc,
    pub(crate) queues: QueueAttrDesc1,
    /// The queue limits that newer devices have added.
    pub(crate) more_queues: QueueAttrDesc2,
    pub(crate) network: NetworkAttrDesc,
    /// The number of address bits that the device can use for DMA.
    pub(crate) dma_width: u32,
    /// The number of EQs that can be created. It is 0 for a device without completion events.
    pub(crate) max_eq: usize,
    /// The depth to give each EQ. It is a power of two, unless `max_eq` is 0.
    pub(crate) eq_depth: u16,
}

/// Reads the feature that has the type `F`.
fn get<F: Feature>(hardware: &Hardware<'_>) -> Result<F> {
    hardware.run(&GetFeature::<F>::default())
}

impl Features {
    /// Reads the features, enables those of the `event_groups` that the device has, and describes
    /// the host to the device.
    ///
    /// `driver_major` is the major number that the driver reports in [`HostInfo::driver_ver`].
    pub(crate) fn read(
        hardware: &Hardware<'_>,
        dma_width: u32,
        event_groups: u32,
        driver_major: u8,
    ) -> Result<Self> {
        let device: DeviceAttrDesc = get(hardware)?;
        let supports = |id: FeatureId| device.supported_features & id.bit() != 0;
        if device.admin_api_version < 1 || !REQUIRED_FEATURES.into_iter().all(supports) {
            dev_err!(
                hardware.pci,
                "the device lacks features: it has {:#x}\n",
                device.supported_features
            );
            return Err(EOPNOTSUPP);
        }
        let hints: HwHints = get(hardware)?;
        hardware.apply_hints(&hints);

        let eq_limits: EventQueueAttrDesc = if supports(FeatureId::EventQueueAttr) {
            get(hardware)?
        } else {
            EventQueueAttrDesc::default()
        };
        let eq_depth = round_down_to_power_of_two(eq_limits.max_eq_depth.min(MAX_DEPTH)) as u16;
        let max_eq = if eq_depth == 0 {
            0
        } else {
            eq_limits.max_eq.min(MAX_EQS) as usize
        };

        let queues: QueueAttrDesc1 = get(hardware)?;
        let more_queues = if supports(FeatureId::QueueAttr2) {
            get(hardware)?
        } else {
            // A device without this feature has only one limit for inline data, so that limit also
            // stands in for `inline_buf_size_ex`.
            QueueAttrDesc2 {
                inline_buf_size_ex: queues.inline_buf_size as u16,
                ..Default::default()
            }
        };
        let network = get(hardware)?;

        enable_events(hardware, event_groups)?;
        if supports(FeatureId::HostInfo) {
            // The device works without this description, so a failure is ignored, unless the admin
            // queue has been closed.
            let result = describe_host(hardware, driver_major);
            if result.is_err() && hardware.admin.is_closed() {
                return Err(ENODEV);
            }
        }
        Ok(Self {
            device,
            queues,
            more_queues,
            network,
            dma_width,
            max_eq,
            eq_depth,
        })
    }

    /// Returns whether the device has `cap`, which is one of [`caps`].
    pub(crate) fn has(&self, cap: u32) -> bool {
        self.device.device_caps & cap != 0
    }
}

/// Returns the largest power of two that is not above `value`, or 0 for 0.
fn round_down_to_power_of_two(value: u32) -> u32 {
    value.checked_ilog2().map_or(0, |shift| 1 << shift)
}

/// Enables those groups of asynchronous events in `wanted_groups` that the device supports.
fn enable_events(hardware: &Hardware<'_>, wanted_groups: u32) -> Result {
    let present: AenqDesc = get(hardware)?;
    let command = SetFeature {
        header: FeatureHeader::new(FeatureId::AenqConfig),
        aenq: AenqDesc {
            supported_groups: 0,
            enabled_groups: present.supported_groups & wanted_groups,
        },
    };
    hardware.run(&command)
}

/// Copies as much of `text` into the zeroed `field` as leaves room for a final NUL.
fn copy_truncated(text: &CStr, field: &mut [u8]) {
    let length = text.count_bytes().min(field.len() - 1);
    field[..length].copy_from_slice(&text.to_bytes()[..length]);
}

/// Tells the device which kernel and which version of the driver it is working with.
fn describe_host(hardware: &Hardware<'_>, driver_major: u8) -> Result {
    let kernel = Utsname::get();
    let mut info = HostInfo {
        kernel_ver: kernel.version_code,
        driver_ver: HostInfo::DRIVER_MAJOR.put(driver_major),
        bdf: hardware.pci.dev_id(),
        spec_ver: SPEC_VERSION,
        ..Default::default()
    };
    copy_truncated(kernel.release, info.os_dist_str.as_flattened_mut());
    copy_truncated(kernel.version, &mut info.kernel_ver_str);

    // The description is too long for the command itself, so the device reads it by DMA.
    let memory = ring::allocate(hardware.pci.as_ref(), size_of::<HostInfo>())?;
    memory.store(0, &info)?;
    let header = FeatureHeader {
        control_buffer: CtrlBuffInfo {
            length: size_of::<HostInfo>() as u32,
            address: Split64::new(memory.dma_address()),
        },
        ..FeatureHeader::new(FeatureId::HostInfo)
    };
    let command = SetFeature {
        header,
        ..Default::default()
    };
    match hardware.execute(AqEntry::new(&command, AqEntry::CTRL_DATA)) {
        Ok(_) => Ok(()),
        Err(CommandError::Unanswered(slot, error)) => {
            // The device may yet read the memory, so keep it until the command completes or the
            // device is reset.
            hardware.defer_release(Awaiting::Completion(slot), ParentIds::default(), memory);
            Err(error)
        }
        Err(error) => Err(error.into()),
    }
}
