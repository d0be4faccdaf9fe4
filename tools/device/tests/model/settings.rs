// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The parsing of device settings and of faults, as users write them for `ferry run --set` and
//! `ferry run --fault`.

use ferry_abi::admin::*;
use ferry_device::{Config, Fault, Model};
use ferry_rig::Rig;

#[test]
fn the_error_for_a_bad_setting_names_it() {
    for (setting, expected) in [
        ("mtu", "'mtu' is not of the form KEY=VALUE"),
        ("mut=1", "there is no setting 'mut'"),
        ("mtu=255", "mtu takes 256 to 65000, not '255'"),
        ("reorder=yes", "reorder takes off|on, not 'yes'"),
        (
            "max-sq-depth=48",
            "max-sq-depth takes a power of two, 2 to 16384, not '48'",
        ),
        (
            "min-sq-depth=8192",
            "min-sq-depth must not exceed max-sq-depth",
        ),
    ] {
        let error = Config::new(Model::Efa, &["max-qp=1", setting]).unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}

#[test]
fn each_line_of_the_help_starts_with_a_default_setting() {
    let defaults = Config::new::<&str>(Model::Efa, &[]).unwrap();
    let help = defaults.clone().help();
    let settings: Vec<&str> = help
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    let from_help = Config::new(Model::Efa, &settings).unwrap();
    assert_eq!(format!("{from_help:?}"), format!("{defaults:?}"));
}

#[test]
fn settings_reach_the_driver_and_the_last_one_wins() {
    // The rig has two emulated NICs with these settings. `admin(0, ..)` runs a command on NIC 0.
    let mut rig = Rig::new("max-qp=3 max-qp=5 mtu=1024 rdma-write=off max-eq=0");
    let queues = rig.admin(0, GetFeature::<QueueAttrDesc1>::default());
    assert_eq!(queues.max_qp, 5);
    let network = rig.admin(0, GetFeature::<NetworkAttrDesc>::default());
    assert_eq!(network.mtu, 1024);
    let device = rig.admin(0, GetFeature::<DeviceAttrDesc>::default());
    assert_eq!(
        device.device_caps,
        caps::RDMA_READ | caps::RNR_RETRY | caps::EVENT_COUNTERS
    );
    let get_eq_attr = GetFeature::<EventQueueAttrDesc>::default();
    assert_eq!(rig.admin_error(0, get_eq_attr), Status::UnsupportedOpcode);
    let remotely_writable = RegMr {
        permissions: access::REMOTE_WRITE,
        ..Default::default()
    };
    assert_eq!(
        rig.admin_error(0, remotely_writable),
        Status::UnsupportedOpcode
    );
}

#[test]
fn the_error_for_a_bad_fault_names_it() {
    for (fault, expected) in [
        ("fire", "there is no fault 'fire'"),
        ("rnr,twice", "'twice' is not of the form KEY=VALUE"),
        (
            "fatal,count=2",
            "the fault fatal takes no 'count'; it takes guest, nic, nth",
        ),
        ("rnr,nth=0", "'0' is no value for nth"),
        ("rnr,percent=NaN", "'nan' is no value for percent"),
        ("request-fail,err=16", "'16' is no value for err"),
        ("admin-fail,op=make-qp", "'make-qp' is no value for op"),
        ("delay", "the fault delay needs ms="),
        ("rnr,guest=2", "there is no guest 2"),
        ("unreachable,peer=5", "there is no guest 5"),
    ] {
        let existing_guests = 0..2;
        let error = Fault::parse(fault, existing_guests).unwrap_err();
        assert!(error.to_string().starts_with(expected), "{error}");
    }
}
