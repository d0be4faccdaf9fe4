// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The rows of the results: which figures are compared, and the target for each ratio.
//!
//! A *figure* is a quantity that is measured, such as a latency. Its full name is
//! `MEASUREMENT/FIGURE`, such as `transfer/efa/auto/latency`, and `tools/bench/src/measurements.rs`
//! lists the measurements. A target is for the ratio of Ferry's figure to a reference, so
//! `AtMost(0.1)` means at most a tenth of the reference. The targets are goals that the project has
//! set itself. A row is left out if one of its figures has not been measured.

use crate::{
    figure::{
        Figure,
        Target::{self, AtLeast, AtMost, Below},
    },
    host::{self, MANY_GUESTS},
    row::{Reference, Row},
    samples::Samples,
};

/// With ten times as many QPs, MRs or guests, the cost of each may grow by 30%.
const COST_AT_SCALE: Target = AtMost(1.3);
/// `COST_AT_SCALE` as a target for a rate: 1 / 1.3.
const RATE_AT_SCALE: Target = AtLeast(0.77);
/// The limits for the host's process that emulates the NICs, while the guests are idle.
const IDLE_CPU_PERCENT: f64 = 2.0;
const IDLE_MEMORY_MIB: f64 = 50.0;
/// The limit for the time from unpacking the archive of a ready-built Ferry to the end of
/// `samples/demo.sh`.
const FIRST_USE_SECONDS: f64 = 60.0;
/// Sends beside a busy NIC have a target only on a host with at least three cores: one for the
/// guest's CPU, one for the device's polling, and one for the device's copying.
const CORES_FOR_NEIGHBOURS: usize = 3;

/// An emulated device, and the targets for its small messages against the kernel's software
/// devices.
struct Device {
    /// The device's name in the names of measurements.
    name: &'static str,
    /// The type of QP that is measured.
    transport: &'static str,
    latency_target: Target,
    rate_target: Target,
}

const DEVICES: [Device; 2] = [
    Device {
        name: "efa",
        transport: "SRD",
        latency_target: AtMost(0.1),
        rate_target: AtLeast(100.0),
    },
    Device {
        name: "roce",
        transport: "RC",
        latency_target: AtMost(0.05),
        rate_target: AtLeast(150.0),
    },
];

/// Which way a figure improves.
#[derive(Clone, Copy)]
enum Better {
    Lower,
    Higher,
}

/// The rows that have been added so far, and the samples that they are made from.
struct Table<'a> {
    samples: &'a Samples,
    rows: Vec<Row>,
}

/// Returns a fixed limit as a reference.
fn limit(value: f64) -> Option<Reference> {
    Some(Reference {
        label: "limit".into(),
        figure: Figure::exactly(value),
    })
}

impl Table<'_> {
    /// Returns the measured `figure` as a reference with `label`.
    fn reference(&self, label: &str, figure: &str) -> Option<Reference> {
        Some(Reference {
            label: label.into(),
            figure: self.samples.figure(figure)?,
        })
    }

    /// Returns `figure` of whichever of the kernel's software devices, `rxe` and `siw`, is better.
    fn best_software_device(&self, figure: &str, better: Better) -> Option<Reference> {
        let candidates = ["rxe", "siw"]
            .into_iter()
            .filter_map(|device| self.reference(device, &format!("transfer/{device}/{figure}")));
        let by_median = |a: &Reference, b: &Reference| a.figure.median.total_cmp(&b.figure.median);
        match better {
            Better::Lower => candidates.min_by(by_median),
            Better::Higher => candidates.max_by(by_median),
        }
    }

    /// Adds the row `work`, which compares Ferry's figure named `ours` with `reference`. `work` is
    /// the row's description, and `target` is for the ratio of the two figures.
    fn add(
        &mut self,
        work: &str,
        unit: &'static str,
        ours: &str,
        reference: Option<Reference>,
        target: Target,
    ) {
        if let (Some(ours), Some(reference)) = (self.samples.figure(ours), reference) {
            let row = Row::new(work, unit, ours, reference, target);
            self.rows.push(row);
        }
    }

    /// Adds the latency and the rate of 64-byte messages.
    fn small_messages(&mut self, device: &Device) {
        let transport = device.transport;
        // `auto` is the default of `ferry run --doorbell`, with which the device polls its queues.
        let measurement = format!("transfer/{}/auto", device.name);

        let work = format!("{transport} 64 B send latency");
        let latency = format!("{measurement}/latency");
        let software = self.best_software_device("latency", Better::Lower);
        self.add(&work, "µs", &latency, software, device.latency_target);
        // The floor is the latency between two guests through shared memory, with no device.
        let floor = self.reference("floor", "transfer/floor/latency");
        self.add(&work, "µs", &latency, floor, Target::None);

        let work = format!("{transport} 64 B send latency, p99");
        let p99 = format!("{measurement}/p99");
        let median = self.reference("median", &latency);
        self.add(&work, "µs", &p99, median, AtMost(10.0));

        let work = format!("{transport} 64 B write rate");
        let rate = format!("{measurement}/rate");
        let software = self.best_software_device("rate", Better::Higher);
        self.add(&work, "1/s", &rate, software, device.rate_target);
    }

    /// Adds the bandwidth of RDMA writes and reads, with buffers that fit the CPU's cache and with
    /// buffers that do not.
    fn bandwidth(&mut self, device: &Device) {
        for (suffix, placement) in [("", "in cache"), ("/far", "uncached")] {
            for operation in ["write", "read"] {
                let work = format!("{} 1 MiB {operation}, {placement}", device.transport);
                let ours = format!("transfer/{}/auto/{operation}{suffix}", device.name);
                let memcpy = format!("transfer/memcpy/bandwidth{suffix}");
                let memcpy = self.reference("memcpy", &memcpy);
                self.add(&work, "MiB/s", &ours, memcpy, AtLeast(0.85));
            }
        }
    }

    /// Adds rows which check that the default mode, in which the device polls its queues, is not
    /// much slower than `--doorbell trap`, in which QEMU traps each doorbell write.
    fn doorbell_modes(&mut self, device: &Device) {
        let mut compare = |work: &str, unit, figure: &str, target| {
            let work = format!("{} {work}", device.transport);
            let polled = format!("transfer/{}/auto/{figure}", device.name);
            let trapped = format!("transfer/{}/trap/{figure}", device.name);
            let trapped = self.reference("trap", &trapped);
            self.add(&work, unit, &polled, trapped, target);
        };
        compare("64 B send latency", "µs", "latency", AtMost(1.25));
        compare("64 B write rate", "1/s", "rate", AtLeast(0.8));
        compare("1 MiB write", "MiB/s", "write", AtLeast(0.8));
        compare("1 MiB read", "MiB/s", "read", AtLeast(0.8));
    }

    /// Adds the latency of two NICs while two other NICs, which the same process emulates, are
    /// busy.
    fn neighbours(&mut self) {
        let target = if host::cores() < CORES_FOR_NEIGHBOURS {
            Target::None
        } else {
            AtMost(2.0)
        };
        let work = "SRD 64 B send while other NICs copy";
        let alone = self.reference("alone", "neighbours/alone");
        self.add(work, "µs", "neighbours/beside", alone, target);
    }

    /// Adds what is measured only on the RoCE device: RoCE v2 packets over the guests' Ethernet,
    /// NVMe-oF and on-demand paging.
    fn roce(&mut self) {
        for operation in ["write", "read"] {
            let work = format!("RC 1 MiB {operation} over packets");
            let ours = format!("packets/roce/{operation}");
            let rxe = self.reference("rxe", &format!("packets/rxe/{operation}"));
            self.add(&work, "MiB/s", &ours, rxe, AtLeast(10.0));
        }

        let work = "NVMe-oF 4 KiB reads at depth 32";
        let rxe = self.reference("rxe", "nvme/rxe/reads");
        self.add(work, "1/s", "nvme/roce/reads", rxe, AtLeast(8.0));

        let work = "256 MiB, first touch by implicit ODP";
        let pinned = self.reference("pinned", "provider/pinned");
        self.add(work, "ms", "provider/odp", pinned, AtMost(3.0));
    }

    /// Adds the speed of a directory that is shared with the host, against the guest's own tmpfs.
    fn shares(&mut self) {
        for (work, figure) in [
            ("Share: compile 4 C files", "compile"),
            ("Share: read 256 MiB", "read"),
            ("Share: write 256 MiB", "write"),
        ] {
            let shared = format!("share/shared/{figure}");
            let tmpfs = self.reference("tmpfs", &format!("share/tmpfs/{figure}"));
            self.add(work, "ms", &shared, tmpfs, Target::None);
        }
    }

    /// Adds the cost of verbs objects with `ferry.ko` as the driver, against the kernel's C driver
    /// on the same emulated EFA.
    fn control_path(&mut self) {
        // The name of each workload in `tools/bench/guest/control.c`, and its text in the table.
        const OBJECTS: [(&str, &str); 8] = [
            ("pd", "PD"),
            ("cq", "CQ"),
            ("qp", "QP"),
            ("ah", "AH"),
            ("context", "context"),
            ("mr4k", "4 KiB MR"),
            ("mr2m", "2 MiB MR"),
            ("mr1g", "1 GiB MR"),
        ];
        let mut compare = |work: &str, unit, figure: &str, target| {
            let ours = format!("control/ferry/{figure}");
            let c_driver = self.reference("C efa", &format!("control/efa/{figure}"));
            self.add(work, unit, &ours, c_driver, target);
        };
        // `control.c` ends the name of each time in the number of threads: `/1` or `/8`.
        for (figure, object) in OBJECTS {
            // The time for a 1 GiB MR goes to pinning its pages, which is the same for both
            // drivers. So its target is only to be no slower.
            let target = AtMost(if figure == "mr1g" { 1.0 } else { 0.7 });
            let work = format!("Make and destroy: {object}");
            compare(&work, "µs", &format!("{figure}/1"), target);
        }
        for (figure, object) in OBJECTS {
            let work = format!("Make and destroy: {object}, 8 threads");
            compare(&work, "µs", &format!("{figure}/8"), AtMost(1.0));
        }
        compare("Kernel memory for a QP", "B", "qp_bytes", AtMost(1.0));
        compare("Kernel memory for an MR", "B", "mr_bytes", AtMost(1.0));
    }

    /// Adds the costs with many objects, against those with a tenth as many.
    fn many_objects(&mut self, device: &Device) {
        let name = device.name;
        let mut compare = |work: &str, unit, figure: &str| {
            let many = format!("scale/{name}/{figure}/many");
            let few = self.reference("a tenth", &format!("scale/{name}/{figure}/few"));
            self.add(&format!("{name}: {work}"), unit, &many, few, COST_AT_SCALE);
        };
        // The numbers in these texts are those of `measure_scaling()` in `control.c`.
        compare("a QP among 4000", "µs", "qp");
        compare("memory for each of 4000 QPs", "B", "qp_bytes");
        compare("an MR among 20,000", "µs", "mr");
        compare("memory for each of 20,000 MRs", "B", "mr_bytes");
        compare("a MiB of a 250 MiB MR", "µs", "size");

        let work = format!("{name}: 64 B write rate beside 2000 idle QPs");
        let beside_idle_qps = format!("crowd/{name}/many");
        let alone = self.reference("alone", &format!("crowd/{name}/none"));
        self.add(&work, "1/s", &beside_idle_qps, alone, RATE_AT_SCALE);
    }

    /// Adds the CPU time and the memory of the device's process while its guest is idle.
    fn idle_device(&mut self, device: &Device) {
        let name = device.name;
        let work = format!("{name}: idle CPU");
        let cpu = format!("idle/{name}/cpu");
        self.add(&work, "%", &cpu, limit(IDLE_CPU_PERCENT), Below(1.0));
        let work = format!("{name}: idle memory");
        let memory = format!("idle/{name}/memory");
        self.add(&work, "MiB", &memory, limit(IDLE_MEMORY_MIB), Below(1.0));
    }

    /// Adds the costs with 20 guests against those with 2, and the time to start many guests.
    fn many_guests(&mut self) {
        let mut compare = |work: &str, unit, figure: &str, target| {
            let few = self.reference("a tenth", &format!("guests/2/{figure}"));
            self.add(work, unit, &format!("guests/20/{figure}"), few, target);
        };
        let work = "SRD latency among 20 guests";
        compare(work, "µs", "latency", COST_AT_SCALE);
        let work = "SRD write rate among 20 guests";
        compare(work, "1/s", "rate", RATE_AT_SCALE);
        let work = "Memory for each of 20 guests";
        compare(work, "MiB", "guest_memory", COST_AT_SCALE);

        let work = "The device's idle CPU with 20 guests";
        let cpu_limit = limit(IDLE_CPU_PERCENT);
        self.add(work, "%", "guests/20/cpu", cpu_limit, Below(1.0));

        let work = format!("Starting {MANY_GUESTS} guests");
        // The reference is the time for each core to boot its part of the guests one by one.
        let in_turn = self.reference("in turn", "start/fair");
        self.add(&work, "s", "start/many", in_turn, AtMost(1.0));
    }

    /// Adds the time to a first result, and that of a fresh guest against another build of `ferry`,
    /// which the environment variable `BASELINE` names.
    fn first_use(&mut self) {
        let work = "From the archive to the demo's end";
        let time_limit = limit(FIRST_USE_SECONDS);
        self.add(work, "s", "first_use/bundle/demo", time_limit, AtMost(1.0));

        let mut compare = |work: &str, figure: &str, target| {
            let ours = format!("first_use/guest/ours/{figure}");
            let baseline = format!("first_use/guest/baseline/{figure}");
            let baseline = self.reference("baseline", &baseline);
            self.add(work, "s", &ours, baseline, target);
        };
        compare("Boot one guest", "boot", AtMost(0.7));
        compare("First command: import pyverbs", "python", AtMost(0.5));
        compare("First command: cc of a sample", "cc", AtMost(0.5));
        compare("First command: mpirun -n 2", "mpirun", AtMost(0.5));
    }
}

/// Returns every row for which `samples` has the figures, in the order of the table.
pub(crate) fn rows(samples: &Samples) -> Vec<Row> {
    let mut table = Table {
        samples,
        rows: Vec::new(),
    };
    for device in &DEVICES {
        table.small_messages(device);
        table.bandwidth(device);
    }
    for device in &DEVICES {
        table.doorbell_modes(device);
    }
    table.neighbours();
    table.roce();
    table.shares();
    table.control_path();
    for device in &DEVICES {
        table.many_objects(device);
        table.idle_device(device);
    }
    table.many_guests();
    table.first_use();
    table.rows
}
