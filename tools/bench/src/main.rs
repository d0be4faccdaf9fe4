// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry-bench [WORD...]`, which `make bench` runs from the top of the checkout.
//!
//! It takes the measurements whose names contain one of the words, or all of them, in the module
//! `measurements`. It then compares each of Ferry's figures, such as a latency or a rate, with a
//! reference and a target, in the module `comparisons`, and writes a table, JSON and a plot to
//! `build/bench`.

mod comparisons;
mod figure;
mod first_use;
mod guests;
mod host;
mod idle;
mod measurements;
mod plot;
mod row;
mod samples;
mod table;

use anyhow::{Result, ensure};
use samples::Samples;
use std::{env, fs, path::Path};

const OUTPUT_DIR: &str = "build/bench";

fn main() -> Result<()> {
    let mut samples = Samples::new(env::args().skip(1).collect());
    measurements::take_all(&mut samples);

    let rows = comparisons::rows(&samples);
    let table = table::render(&rows);
    let json = serde_json::json!({ "rows": rows, "samples": samples.values });
    let json = serde_json::to_string_pretty(&json)? + "\n";

    let dir = Path::new(OUTPUT_DIR);
    fs::create_dir_all(dir)?;
    fs::write(dir.join("results.txt"), &table)?;
    fs::write(dir.join("results.json"), json)?;
    fs::write(dir.join("results.svg"), plot::render(&rows))?;
    print!("{table}");
    eprintln!("bench: wrote results.txt, results.json and results.svg to {OUTPUT_DIR}");

    ensure!(
        samples.failed.is_empty(),
        "not measured: {}",
        samples.failed.join(", ")
    );
    Ok(())
}
