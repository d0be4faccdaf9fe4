// SPDX-License-Identifier: GPL-2.0

//! `ferry-bench [WORD...]`: takes the measurements whose names contain a word, or all, and writes
//! a table, JSON and a plot to `build/bench`. It runs from the checkout's top directory.

mod host;
mod plot;
mod rows;
mod samples;

use anyhow::{Result, ensure};
use samples::Samples;
use std::fs;

const OUT: &str = "build/bench";
const MODES: [&str; 2] = ["trap", "poll"];
/// Room for the counts of the tests of scale.
const MANY_QPS: &str = "--set max-qp=4096";
/// Each thread makes AHs for an address of its own, which no guest has.
const ANY_ADDRESS: &str = "--set check-ah-gid=off";

fn measure(samples: &mut Samples) {
    samples.in_guests(
        "control",
        &format!("--driver efa --doorbell trap --memory 3G {MANY_QPS} {ANY_ADDRESS}"),
        "control",
    );
    for device in ["rxe", "siw"] {
        samples.in_guests(
            &format!("transfer/{device}"),
            &format!("--guests 2 --device {device}"),
            "transfer",
        );
    }
    for device in ["efa", "roce"] {
        for mode in MODES {
            let options = format!("--device {device} --doorbell {mode}");
            samples.in_guests(
                &format!("transfer/{device}/{mode}"),
                &format!("--guests 2 {options}"),
                "transfer",
            );
            samples.on_host(&format!("idle/{device}/{mode}"), |add| host::idle(&options, add));
        }
        let options = format!("--device {device} --memory 2G {MANY_QPS}");
        samples.in_guests(
            &format!("scale/{device}"),
            &format!("--doorbell trap {options}"),
            "scale",
        );
        samples.in_guests(
            &format!("crowd/{device}"),
            &format!("--guests 2 --doorbell poll {options}"),
            "crowd",
        );
    }
    samples.in_guests("packets/rxe", "--guests 2 --device rxe", "bandwidth");
    samples.in_guests("packets/roce", "--guests 2 --device roce --link packets", "bandwidth");
    samples.on_host("transfer/memcpy", host::memcpy);
    samples.in_guests("nvme/rxe", "--guests 2 --device rxe", "nvme");
    samples.in_guests("nvme/roce", "--guests 2 --device roce --doorbell trap", "nvme");
    samples.in_guests("provider", "--device roce --doorbell trap --memory 2G", "provider");
}

fn main() -> Result<()> {
    let mut samples = Samples::new(std::env::args().skip(1).collect());
    measure(&mut samples);
    let rows = rows::all(&samples);
    let table = rows::table(&rows);
    let json = serde_json::json!({ "rows": rows, "samples": samples.values });
    fs::create_dir_all(OUT)?;
    fs::write(format!("{OUT}/results.txt"), &table)?;
    fs::write(format!("{OUT}/results.json"), serde_json::to_string_pretty(&json)? + "\n")?;
    fs::write(format!("{OUT}/results.svg"), plot::svg(&rows))?;
    print!("{table}");
    eprintln!("bench: wrote results.txt, results.json and results.svg to {OUT}");
    ensure!(samples.failed.is_empty(), "not measured: {}", samples.failed.join(", "));
    Ok(())
}
