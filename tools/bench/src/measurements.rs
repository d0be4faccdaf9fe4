// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The list of measurements, in the order in which they are taken.
//!
//! A host's speed drifts, so measurements that are compared with each other come close together.
//!
//! A measurement is one experiment, usually a `ferry run` whose guests call a function, or *part*,
//! of `tools/bench/guest/bench.sh`.

use crate::{first_use, guests, host, idle, samples::Samples};
use std::{env, path::Path};

/// The emulated devices, as `--device` names them.
const DEVICES: [&str; 2] = ["efa", "roce"];
/// Raises the device's limit on QPs for the measurements that create thousands.
const MANY_QPS: &str = "--set max-qp=4096";
/// Lets an AH have a destination GID that belongs to no guest. `tools/bench/guest/control.c` gives
/// each thread such a GID.
const ANY_GID: &str = "--set check-ah-gid=off";

/// Takes the measurement `name`: a `ferry run` with `options`, whose guests run `part` of
/// `bench.sh`.
fn in_guests(samples: &mut Samples, name: &str, options: &str, part: &str) {
    samples.measure(name, |recorder| guests::run(options, part, recorder));
}

/// Measures latency, message rate and bandwidth between two guests, and their references.
fn transfers(samples: &mut Samples) {
    for device in ["rxe", "siw"] {
        let name = format!("transfer/{device}");
        let options = format!("--guests 2 --device {device}");
        in_guests(samples, &name, &options, "small_messages");
    }
    // The floor is the latency between two guests through a shared page, with no device.
    let options = "--guests 2 --shared-page";
    in_guests(samples, "transfer/floor", options, "floor");

    // memcpy is measured before, between and after the devices, so that its samples cover the same
    // stretch of time as theirs.
    for device in DEVICES {
        samples.measure("transfer/memcpy", host::memcpy);
        // With the default `--doorbell auto`, the device polls its queues. With `trap`, QEMU traps
        // each doorbell write.
        let name = format!("transfer/{device}/auto");
        let options = format!("--guests 2 --device {device}");
        in_guests(samples, &name, &options, "transfers");
        let name = format!("transfer/{device}/trap");
        let options = format!("{options} --doorbell trap");
        in_guests(samples, &name, &options, "trapped_doorbells");
    }
    samples.measure("transfer/memcpy", host::memcpy);
    in_guests(samples, "neighbours", "--nics 4", "neighbours");
}

/// Takes the measurements that are only for the RoCE device: packets, NVMe-oF and on-demand paging.
fn roce(samples: &mut Samples) {
    let on_rxe = "--guests 2 --device rxe";
    let on_roce = "--guests 2 --device roce";
    in_guests(samples, "packets/rxe", on_rxe, "bandwidth");
    // By default the device copies between the guests' memory. With `--link packets` it sends RoCE
    // v2 packets over their Ethernet, as rxe does.
    let over_packets = format!("{on_roce} --link packets");
    in_guests(samples, "packets/roce", &over_packets, "bandwidth");
    in_guests(samples, "nvme/rxe", on_rxe, "nvme");
    in_guests(samples, "nvme/roce", on_roce, "nvme");
    // The measurement `provider` compares on-demand paging with a pinned MR.
    in_guests(samples, "provider", "--device roce --memory 2G", "odp");
}

/// Measures the cost of creating and destroying objects, with `ferry.ko` and with the kernel's C
/// driver.
fn control_path(samples: &mut Samples) {
    // The guest starts with both NICs bound to the C driver, and `bench.sh` then binds one to
    // `ferry.ko`. The guest's memory must hold the largest MR, of 1 GiB.
    let options = format!("--driver efa --nics 2 --memory 3G {MANY_QPS} {ANY_GID}");
    in_guests(samples, "control", &options, "control");
}

/// Measures how costs grow with the number of QPs, MRs and guests.
fn scaling(samples: &mut Samples) {
    for device in DEVICES {
        let options = format!("--device {device}");
        samples.measure(&format!("idle/{device}"), |recorder| {
            idle::measure(&options, "idle", recorder)
        });
        let options = format!("{options} --memory 2G {MANY_QPS}");
        in_guests(samples, &format!("scale/{device}"), &options, "scale");
        let options = format!("--guests 2 {options}");
        let name = format!("crowd/{device}");
        in_guests(samples, &name, &options, "beside_idle_qps");
    }
    // The costs with 20 guests are compared with those with a tenth as many.
    for count in [2, 20] {
        let options = format!("--guests {count}");
        samples.measure(&format!("guests/{count}"), |recorder| {
            idle::measure(&options, "many_guests", recorder)
        });
    }
}

/// Measures how soon a user has a first result. The environment variable `BASELINE` names another
/// build of `ferry` to compare a fresh guest with.
fn first_results(samples: &mut Samples) {
    samples.measure("first_use/bundle", first_use::archive_to_demo);
    match env::var_os("BASELINE") {
        Some(baseline) => samples.measure("first_use/guest", |recorder| {
            first_use::fresh_guest(Path::new(&baseline), recorder)
        }),
        None => eprintln!("bench: BASELINE is not set, so first_use/guest is left out"),
    }
}

/// Takes every measurement that the user has selected.
pub(crate) fn take_all(samples: &mut Samples) {
    transfers(samples);
    roce(samples);
    control_path(samples);
    scaling(samples);
    // Measures the speed of a host directory that is mounted in a guest by `--share`.
    in_guests(samples, "share", "", "share");
    samples.measure("start", host::start_many_guests);
    first_results(samples);
}
