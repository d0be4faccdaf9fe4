// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-bench [WORD...]`: takes the measurements whose names contain a word, or all, and writes
//! a table, JSON and a plot to `build/bench`. It runs from the checkout's top directory.
//! `BASELINE` names another build of `ferry` to compare a guest's start with.

mod figure;
mod first_use;
mod host;
mod plot;
mod rows;
mod samples;
mod table;

use anyhow::{Result, ensure};
use samples::Samples;
use std::{env, fs, path::Path};

const OUT: &str = "build/bench";
const DEVICES: [&str; 2] = ["efa", "roce"];
/// Room for the counts of the tests of scale.
const MANY_QPS: &str = "--set max-qp=4096";
/// Each thread makes AHs for an address of its own, which no guest has.
const ANY_ADDRESS: &str = "--set check-ah-gid=off";

/// Figures that are compared are taken one after the other, since a host's speed drifts.
fn measure(samples: &mut Samples) {
    for device in ["rxe", "siw"] {
        let options = format!("--guests 2 --device {device}");
        samples.in_guests(&format!("transfer/{device}"), &options, "small");
    }
    samples.in_guests("transfer/floor", "--guests 2 --shared-page", "floor");
    for device in DEVICES {
        let options = format!("--guests 2 --device {device}");
        samples.on_host("transfer/memcpy", host::memcpy);
        samples.in_guests(&format!("transfer/{device}/auto"), &options, "transfer");
        let trapped = format!("{options} --doorbell trap");
        samples.in_guests(&format!("transfer/{device}/trap"), &trapped, "trapped");
    }
    samples.on_host("transfer/memcpy", host::memcpy);
    samples.in_guests("neighbours", "--nics 4", "neighbours");
    samples.in_guests("packets/rxe", "--guests 2 --device rxe", "bandwidth");
    samples.in_guests(
        "packets/roce",
        "--guests 2 --device roce --link packets",
        "bandwidth",
    );
    samples.in_guests("nvme/rxe", "--guests 2 --device rxe", "nvme");
    samples.in_guests("nvme/roce", "--guests 2 --device roce", "nvme");
    samples.in_guests("provider", "--device roce --memory 2G", "provider");
    let options = format!("--driver efa --nics 2 --memory 3G {MANY_QPS} {ANY_ADDRESS}");
    samples.in_guests("control", &options, "control");
    for device in DEVICES {
        let options = format!("--device {device}");
        samples.on_host(&format!("idle/{device}"), |add| {
            host::idle(&options, "idle", add)
        });
        let options = format!("{options} --memory 2G {MANY_QPS}");
        samples.in_guests(&format!("scale/{device}"), &options, "scale");
        samples.in_guests(
            &format!("crowd/{device}"),
            &format!("--guests 2 {options}"),
            "crowd",
        );
    }
    for count in [2, 20] {
        let options = format!("--guests {count}");
        samples.on_host(&format!("guests/{count}"), |add| {
            host::idle(&options, "guests", add)
        });
    }
    samples.in_guests("share", "", "share");
    samples.on_host("start", host::start);
    samples.on_host("first_use/bundle", first_use::from_the_archive);
    match env::var_os("BASELINE") {
        Some(baseline) => {
            let baseline = Path::new(&baseline);
            samples.on_host("first_use/guest", |add| first_use::against(baseline, add));
        }
        None => eprintln!("bench: BASELINE is not set, so first_use/guest is left out"),
    }
}

fn main() -> Result<()> {
    let mut samples = Samples::new(env::args().skip(1).collect());
    measure(&mut samples);
    let rows = rows::all(&samples);
    let table = table::text(&rows);
    let json = serde_json::json!({ "rows": rows, "samples": samples.values });
    fs::create_dir_all(OUT)?;
    fs::write(format!("{OUT}/results.txt"), &table)?;
    fs::write(
        format!("{OUT}/results.json"),
        serde_json::to_string_pretty(&json)? + "\n",
    )?;
    fs::write(format!("{OUT}/results.svg"), plot::svg(&rows))?;
    print!("{table}");
    eprintln!("bench: wrote results.txt, results.json and results.svg to {OUT}");
    ensure!(
        samples.failed.is_empty(),
        "not measured: {}",
        samples.failed.join(", ")
    );
    Ok(())
}
