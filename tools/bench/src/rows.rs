// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The comparisons, and their targets.

use crate::{
    figure::{
        Figure,
        Target::{self, AtLeast, AtMost, Below},
        Verdict,
    },
    host::{self, MANY_GUESTS},
    samples::Samples,
};
use serde::{Serialize, Serializer};

/// How much a cost may grow with ten times as many of a thing.
const GROWTH: Target = AtMost(1.3);
/// The cores for a guest's CPU, the device's polling and its copying.
const CORES_FOR_NEIGHBOURS: usize = 3;

#[derive(Serialize)]
pub(crate) struct Row {
    pub(crate) work: String,
    pub(crate) unit: &'static str,
    #[serde(serialize_with = "median")]
    pub(crate) ours: Figure,
    pub(crate) against: String,
    #[serde(serialize_with = "median")]
    pub(crate) theirs: Figure,
    #[serde(serialize_with = "median")]
    pub(crate) ratio: Figure,
    pub(crate) target: Target,
    pub(crate) verdict: Option<Verdict>,
    met: Option<bool>,
    /// Those of `ours`, `theirs` and `ratio`.
    ranges: [Figure; 3],
}

fn median<S: Serializer>(figure: &Figure, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_f64(figure.median)
}

/// A figure to stand against, and what to call it.
type Rival = Option<(Figure, String)>;

struct Rows<'a> {
    samples: &'a Samples,
    rows: Vec<Row>,
}

impl Rows<'_> {
    fn rival(&self, name: &str, label: &str) -> Rival {
        Some((self.samples.figure(name)?, label.into()))
    }

    /// The better of `rxe` and `siw`.
    fn software(&self, figure: &str, is_time: bool) -> Rival {
        let both = ["rxe", "siw"].map(|it| self.rival(&format!("transfer/{it}/{figure}"), it));
        let merit = |(it, _): &(Figure, _)| if is_time { -it.median } else { it.median };
        both.into_iter()
            .flatten()
            .max_by(|one, other| merit(one).total_cmp(&merit(other)))
    }

    /// Adds a row, unless one of its figures has not been measured.
    fn add(&mut self, work: &str, unit: &'static str, ours: &str, rival: Rival, target: Target) {
        let Some((ours, (theirs, against))) = self.samples.figure(ours).zip(rival) else {
            return;
        };
        let (work, ratio) = (work.into(), ours.over(theirs));
        let (verdict, ranges) = (target.judge(ratio), [ours, theirs, ratio]);
        let met = verdict.map(|verdict| verdict == Verdict::Met);
        let row = Row {
            work,
            unit,
            ours,
            against,
            theirs,
            ratio,
            target,
            verdict,
            met,
            ranges,
        };
        self.rows.push(row);
    }

    fn pair(&mut self, work: &str, unit: &'static str, names: [&str; 3], target: Target) {
        let [ours, theirs, label] = names;
        self.add(work, unit, ours, self.rival(theirs, label), target);
    }

    fn transfers(&mut self, device: &str, transport: &str, [latency, rate]: [f64; 2]) {
        let ours = |figure: &str| format!("transfer/{device}/auto/{figure}");
        let work = |what: &str| format!("{transport} {what}");
        let (send, median) = (work("64 B send latency"), ours("latency"));
        self.add(
            &send,
            "µs",
            &median,
            self.software("latency", true),
            AtMost(latency),
        );
        self.pair(
            &send,
            "µs",
            [&median, "transfer/floor/latency", "floor"],
            Target::None,
        );
        let p99 = work("64 B send latency, p99");
        self.pair(&p99, "µs", [&ours("p99"), &median, "median"], AtMost(10.0));
        let writes = self.software("rate", false);
        self.add(
            &work("64 B write rate"),
            "1/s",
            &ours("rate"),
            writes,
            AtLeast(rate),
        );
        for (set, place) in [("", "in cache"), ("/far", "beyond it")] {
            for verb in ["write", "read"] {
                let (own, copy) = (
                    ours(&format!("{verb}{set}")),
                    format!("transfer/memcpy/bandwidth{set}"),
                );
                let work = work(&format!("1 MiB {verb}, {place}"));
                self.pair(&work, "MiB/s", [&own, &copy, "memcpy"], AtLeast(0.85));
            }
        }
    }

    /// The default is `poll`, so only `trap` can be better.
    fn modes(&mut self, device: &str, transport: &str) {
        for (what, unit, figure, target) in [
            ("64 B send latency", "µs", "latency", AtMost(1.25)),
            ("64 B write rate", "1/s", "rate", AtLeast(0.8)),
            ("1 MiB write", "MiB/s", "write", AtLeast(0.8)),
            ("1 MiB read", "MiB/s", "read", AtLeast(0.8)),
        ] {
            let [auto, trap] =
                ["auto", "trap"].map(|it| format!("transfer/{device}/{it}/{figure}"));
            self.pair(
                &format!("{transport} {what}"),
                unit,
                [&auto, &trap, "trap"],
                target,
            );
        }
    }

    fn control(&mut self) {
        let mut compare = |work: &str, unit, figure: &str, limit| {
            let [ours, theirs] =
                ["ferry", "efa"].map(|driver| format!("control/{driver}/{figure}"));
            self.pair(work, unit, [&ours, &theirs, "C efa"], AtMost(limit));
        };
        let kinds = [
            ("pd", "PD"),
            ("cq", "CQ"),
            ("qp", "QP"),
            ("ah", "AH"),
            ("context", "context"),
            ("mr4k", "4 KiB MR"),
            ("mr2m", "2 MiB MR"),
            ("mr1g", "1 GiB MR"),
        ];
        for (threads, words) in [(1, ""), (8, ", 8 threads")] {
            for (figure, kind) in kinds {
                let limit = if threads == 1 && figure != "mr1g" {
                    0.7
                } else {
                    1.0
                };
                let work = format!("Make and destroy: {kind}{words}");
                compare(&work, "µs", &format!("{figure}/{threads}"), limit);
            }
        }
        compare("Kernel memory for a QP", "B", "qp_bytes", 1.0);
        compare("Kernel memory for an MR", "B", "mr_bytes", 1.0);
    }

    fn scale(&mut self, device: &str) {
        for (work, unit, figure) in [
            ("a QP among 4000", "µs", "qp"),
            ("memory for each of 4000 QPs", "B", "qp_bytes"),
            ("an MR among 20,000", "µs", "mr"),
            ("memory for each of 20,000 MRs", "B", "mr_bytes"),
            ("a MiB of a 250 MiB MR", "µs", "size"),
        ] {
            let [many, few] =
                ["many", "few"].map(|count| format!("scale/{device}/{figure}/{count}"));
            self.pair(
                &format!("{device}: {work}"),
                unit,
                [&many, &few, "a tenth"],
                GROWTH,
            );
        }
        let [many, few] = ["many", "none"].map(|count| format!("crowd/{device}/{count}"));
        let work = format!("{device}: 64 B write rate beside 2000 idle QPs");
        self.pair(&work, "1/s", [&many, &few, "alone"], AtLeast(0.77));
        self.idle(
            &format!("{device}: idle CPU"),
            "%",
            &format!("idle/{device}/cpu"),
            2.0,
        );
        self.idle(
            &format!("{device}: idle memory"),
            "MiB",
            &format!("idle/{device}/memory"),
            50.0,
        );
    }

    fn idle(&mut self, work: &str, unit: &'static str, name: &str, limit: f64) {
        self.add(
            work,
            unit,
            name,
            Some((Figure::exactly(limit), "limit".into())),
            Below(1.0),
        );
    }

    fn guests(&mut self) {
        for (work, unit, figure, target) in [
            ("SRD latency among 20 guests", "µs", "latency", GROWTH),
            (
                "SRD write rate among 20 guests",
                "1/s",
                "rate",
                AtLeast(0.77),
            ),
            (
                "Memory for each of 20 guests",
                "MiB",
                "guest_memory",
                GROWTH,
            ),
        ] {
            let [many, few] = [20, 2].map(|count| format!("guests/{count}/{figure}"));
            self.pair(work, unit, [&many, &few, "a tenth"], target);
        }
        self.idle(
            "The device's idle CPU with 20 guests",
            "%",
            "guests/20/cpu",
            2.0,
        );
        let work = format!("Starting {MANY_GUESTS} guests");
        self.pair(
            &work,
            "s",
            ["start/many", "start/fair", "in turn"],
            AtMost(1.0),
        );
    }

    fn first_use(&mut self) {
        let limit = Some((Figure::exactly(60.0), "limit".into()));
        let work = "From the archive to the demo's end";
        self.add(work, "s", "first_use/bundle/demo", limit, AtMost(1.0));
        for (work, figure, limit) in [
            ("Boot one guest", "boot", 0.7),
            ("First command: import pyverbs", "python", 0.5),
            ("First command: cc of a sample", "cc", 0.5),
            ("First command: mpirun -n 2", "mpirun", 0.5),
        ] {
            let ours = format!("first_use/guest/ours/{figure}");
            let theirs = format!("first_use/guest/baseline/{figure}");
            self.pair(work, "s", [&ours, &theirs, "baseline"], AtMost(limit));
        }
    }
}

pub(crate) fn all(samples: &Samples) -> Vec<Row> {
    let mut rows = Rows {
        samples,
        rows: Vec::new(),
    };
    rows.transfers("efa", "SRD", [0.1, 100.0]);
    rows.transfers("roce", "RC", [0.05, 150.0]);
    rows.modes("efa", "SRD");
    rows.modes("roce", "RC");
    let target = if host::cores() < CORES_FOR_NEIGHBOURS {
        Target::None
    } else {
        AtMost(2.0)
    };
    let names = ["neighbours/beside", "neighbours/alone", "alone"];
    rows.pair("SRD 64 B send while other NICs copy", "µs", names, target);
    for verb in ["write", "read"] {
        let [ours, theirs] = ["roce", "rxe"].map(|device| format!("packets/{device}/{verb}"));
        let work = format!("RC 1 MiB {verb} over packets");
        rows.pair(&work, "MiB/s", [&ours, &theirs, "rxe"], AtLeast(10.0));
    }
    let names = ["nvme/roce/reads", "nvme/rxe/reads", "rxe"];
    rows.pair(
        "NVMe-oF 4 KiB reads at depth 32",
        "1/s",
        names,
        AtLeast(8.0),
    );
    let names = ["provider/odp", "provider/pinned", "pinned"];
    rows.pair(
        "256 MiB, first touch by implicit ODP",
        "ms",
        names,
        AtMost(3.0),
    );
    for (work, figure) in [
        ("Share: compile 4 C files", "compile"),
        ("Share: read 256 MiB", "read"),
        ("Share: write 256 MiB", "write"),
    ] {
        let [shared, local] = ["shared", "tmpfs"].map(|place| format!("share/{place}/{figure}"));
        rows.pair(work, "ms", [&shared, &local, "tmpfs"], Target::None);
    }
    rows.control();
    rows.scale("efa");
    rows.scale("roce");
    rows.guests();
    rows.first_use();
    rows.rows
}
