// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Settings and faults as people write them.

use ferry_abi::admin::*;
use ferry_device::{Config, Fault, Model};
use ferry_rig::Rig;

#[test]
fn a_bad_setting_is_named() {
    for (setting, message) in [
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
        let error = Config::new(Model::Efa, &["max-qp=1", setting])
            .unwrap_err()
            .to_string();
        assert!(error.starts_with(message), "{error}");
    }
}

#[test]
fn the_help_shows_the_defaults_as_settings() {
    let help = Config::new::<&str>(Model::Efa, &[]).unwrap().help();
    let settings: Vec<_> = help
        .lines()
        .filter_map(|line| line.split(' ').next())
        .collect();
    let config = Config::new(Model::Efa, &settings).unwrap();
    assert_eq!(
        format!("{config:?}"),
        format!("{:?}", Config::new::<&str>(Model::Efa, &[]).unwrap())
    );
}

#[test]
fn settings_reach_the_driver_and_the_last_one_wins() {
    let mut rig = Rig::new("max-qp=3 max-qp=5 mtu=1024 rdma-write=off max-eq=0");
    assert_eq!(
        rig.admin(0, GetFeature::<QueueAttrDesc1>::default()).max_qp,
        5
    );
    assert_eq!(
        rig.admin(0, GetFeature::<NetworkAttrDesc>::default()).mtu,
        1024
    );
    let device = rig.admin(0, GetFeature::<DeviceAttrDesc>::default());
    assert_eq!(
        device.device_caps,
        caps::RDMA_READ | caps::RNR_RETRY | caps::EVENT_COUNTERS
    );
    assert_eq!(
        rig.refusal(0, GetFeature::<EventQueueAttrDesc>::default()),
        Status::UnsupportedOpcode
    );
    let writable = RegMr {
        permissions: access::REMOTE_WRITE,
        ..Default::default()
    };
    assert_eq!(rig.refusal(0, writable), Status::UnsupportedOpcode);
}

#[test]
fn a_bad_fault_is_named() {
    for (fault, message) in [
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
        let error = Fault::parse(fault, 0..2).unwrap_err().to_string();
        assert!(error.starts_with(message), "{error}");
    }
}
