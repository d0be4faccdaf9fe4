// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! What a device does with a driver that is built for another version of the RoCE interface.
//!
//! `rig` is the test bench: two emulated NICs and a simulated clock. A method that acts on one NIC
//! takes its index, 0 or 1, first, as in `rig.admin(0, command)`.

use ferry_abi::{
    Split64,
    admin::{
        AqEntry, CtrlBuffInfo, FeatureHeader, FeatureId, GetFeature, HostInfo, SetFeature, Status,
    },
    roce::{VERSION, admin::RoceAttrDesc},
};
use ferry_rig::Rig;
use std::sync::{Arc, mpsc};
use zerocopy::IntoBytes;

/// Returns a channel that gets each message which the device has for the user about a driver of the
/// wrong version.
fn watch_messages(rig: &Rig) -> mpsc::Receiver<String> {
    let (sender, messages) = mpsc::channel();
    let report = move |message: &str| sender.send(message.to_owned()).unwrap();
    rig.network.on_driver_mismatch(Arc::new(report));
    messages
}

/// Describes the host to NIC 0, as a driver that is built for `version` does when it starts.
fn set_host_info(rig: &mut Rig, version: u8) -> Result<(), Status> {
    let info = HostInfo {
        driver_ver: HostInfo::DRIVER_MAJOR.put(version),
        ..Default::default()
    };
    let control_buffer = CtrlBuffInfo {
        length: size_of::<HostInfo>() as u32,
        address: Split64::new(rig.ram[0].alloc_with(info.as_bytes())),
    };
    let command = SetFeature {
        header: FeatureHeader {
            control_buffer,
            ..FeatureHeader::new(FeatureId::HostInfo)
        },
        ..Default::default()
    };
    rig.try_admin_with_flags(0, command, AqEntry::CTRL_DATA)
}

#[test]
fn a_driver_of_another_version_is_refused_with_one_message_to_rebuild_it() {
    // Drivers for version 1 leave `driver_ver` at 0.
    for version in [0, VERSION + 1] {
        let mut rig = Rig::roce("");
        let messages = watch_messages(&rig);
        // The second refusal must not repeat the message.
        for _ in 0..2 {
            let result = set_host_info(&mut rig, version);
            assert_eq!(result, Err(Status::UnsupportedOpcode));
        }
        let messages: Vec<String> = messages.try_iter().collect();
        assert_eq!(messages.len(), 1, "{messages:?}");
        assert!(messages[0].starts_with("guest0: "), "{messages:?}");
        assert!(messages[0].contains("rebuild ferry.ko"), "{messages:?}");

        // The device still reports its own version, from which the driver learns that it must give
        // up.
        let attr: RoceAttrDesc = rig.admin(0, GetFeature::default());
        assert_eq!(attr.version, VERSION);
    }
}

#[test]
fn a_driver_of_the_devices_version_is_accepted_silently() {
    let mut rig = Rig::roce("");
    let messages = watch_messages(&rig);
    assert_eq!(set_host_info(&mut rig, VERSION), Ok(()));
    assert!(messages.try_recv().is_err());
}

#[test]
fn efa_accepts_a_driver_of_any_version() {
    let mut rig = Rig::new("");
    let messages = watch_messages(&rig);
    assert_eq!(set_host_info(&mut rig, 0), Ok(()));
    assert!(messages.try_recv().is_err());
}
