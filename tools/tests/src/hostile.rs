// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! A driver in safe Rust must not be able to break the kernel.

use crate::{
    ferry::{Outcome, ferry, outcome, script},
    plan::Plan,
};
use std::{fs, sync::Mutex};

const SOURCE: &str = "tools/tests/hostile";

/// Both tests build in one directory, so that the `rdma` crate is compiled once.
fn build(targets: &str) -> Outcome {
    static BUILDING: Mutex<()> = Mutex::new(());
    let _turn = BUILDING.lock();
    let arguments =
        format!("module --kernel debug --output build/hostile {SOURCE} -- -s {targets}");
    outcome(&mut ferry(&arguments))
}

/// Each load of the driver tries one way.
const WITH_CLIENT: &str = r#"
    set -e
    rmmod ferry
    for hole in 1 2 3 4 5 6; do
        insmod rdma_hostile.ko hole=$hole
        insmod hostile_client.ko hole=$hole && rmmod hostile_client || { dmesg | tail; exit 1; }
        rmmod rdma_hostile
        ip link set eth0 mtu 150$hole
    done"#;

/// The driver keeps a process's pinned page and a page of its own, and drops them at its next
/// probe. By then the device has a new IOMMU domain, which warns if they are unmapped from it.
const WITH_LATE_MEMORY: &str = r#"
    insmod rdma_hostile.ko hole=7
    # No provider knows the device, so these are the raw GET_CONTEXT, ALLOC_PD and REG_MR commands.
    perl -e '
        my ($reply, $memory) = ("\0" x 12, "\0" x 64);
        sysopen(my $file, (glob "/dev/infiniband/uverbs*")[0], 2) or die "open: $!";
        sub command {
            my ($number, $reply_words, $arguments) = @_;
            my $header = pack("LSSP", $number, 4 + length($arguments) / 4, $reply_words, $reply);
            syswrite($file, $header . $arguments) or die "command $number: $!";
        }
        command(0, 2, "");
        command(3, 1, "");
        command(9, 3, pack("PQPLL", $memory, 64, $memory, unpack("L", $reply), 1));'
    driver=/sys/bus/pci/drivers/rdma_hostile
    device=$(realpath $driver/0000:*)
    # The DMA API's checker would report the leak at this unbind, and a leak is allowed.
    echo none >/sys/kernel/debug/dma-api/driver_filter
    basename "$device" >$driver/unbind
    echo >/sys/kernel/debug/dma-api/driver_filter
    echo identity >"$device"/iommu_group/type
    echo DMA >"$device"/iommu_group/type
    basename "$device" >$driver/bind"#;

fn hostile_driver() {
    build("").expect_status(0);
    let steps = format!("{WITH_CLIENT}{WITH_LATE_MEMORY}");
    script("--kernel debug --device roce --share build/hostile", &steps).expect_status(0);
}

fn rejected_code() {
    let source = fs::read_to_string(format!("{SOURCE}/rejected.rs")).expect("cannot read");
    let result = build("rejected.o");
    let errors: Vec<&str> = result
        .err
        .lines()
        .filter(|line| line.contains(": error"))
        .collect();
    let mut expected = 0;
    for (index, line) in source.lines().enumerate() {
        let Some((_, text)) = line.split_once(" // error: ") else {
            continue;
        };
        let place = format!("rejected.rs:{}:", index + 1);
        let is_given = errors
            .iter()
            .any(|error| error.contains(&place) && error.contains(text));
        assert!(is_given, "no error {text:?} at {place} in {result}");
        expected += 1;
    }
    assert!(
        expected > 0 && errors.len() == expected,
        "not {expected} errors in {result}"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("faults/hostile_driver", hostile_driver);
    plan.test("faults/rejected_code", rejected_code);
}
