// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! `ferry run --check`: it finds each mistake, and nothing in programs that have none.

use crate::{
    ferry::{self, outcome, scratch, script},
    plan::Plan,
    suite::Suite,
};
use serde_json::Value;
use std::{collections::BTreeMap, fs, process::Command};

const CHECKED: &str = "--check";
/// Each device, and how many variants `verbs/mistakes.c` has for it.
const VARIANTS: [(&str, usize); 2] = [("efa", 66), ("roce", 100)];

fn checked(options: &str) -> Command {
    ferry::ferry(&format!("run --timeout 1h {CHECKED} --share . {options}"))
}

fn report_of(run: &mut Command, command: &str) -> (ferry::Outcome, Value) {
    let dir = scratch();
    let path = dir.path().join("report.json");
    let result = outcome(
        run.arg("--report")
            .arg(&path)
            .args(["--", "sh", "-c", command]),
    );
    let text = fs::read_to_string(path).expect("there is no report");
    (
        result,
        serde_json::from_str(&text).expect("the report is not JSON"),
    )
}

fn list(value: &Value) -> &[Value] {
    value.as_array().expect("it is no list")
}

/// Runs each variant `laps` times. Of every 20 runs of a mistake, or fewer, one may pass unnoticed.
fn mistakes(device: &str, variants: usize, laps: usize) {
    // All variants post from the same few places. A finding is said once for each file, so each has its own.
    let command = format!(
        "name=/tmp/verbs$((FERRY_SEED % {variants})); [ -e /tmp/verbs ] || cp build/tests/verbs /tmp
        ln -f /tmp/verbs $name && exec $name mistake {variants}"
    );
    let options = format!("--device {device} --seed 0 --repeat {}", variants * laps);
    let (result, report) = report_of(&mut checked(&options), &command);
    let (mut caught, mut complaints) = (BTreeMap::<&str, usize>::new(), Vec::new());
    let (lines, findings) = (
        Vec::from_iter(result.out.lines()),
        list(&report["findings"]),
    );
    assert_eq!(lines.len(), variants * laps, "{result}");
    for (seed, (line, round)) in lines.iter().zip(list(&report["rounds"])).enumerate() {
        let [_, kind, id] = Vec::from_iter(line.split(' '))[..] else {
            panic!("{result}")
        };
        let is_own = |it: &&Value| {
            it["seed"]
                .as_u64()
                .is_some_and(|it| it as usize % variants == seed % variants)
        };
        let names_it = |caller: &Value| {
            let is_poster = ["post", "add_request", "add_operation", "try_receive"]
                .iter()
                .any(|&it| caller["function"] == it);
            caller["process"] == format!("verbs{}", seed % variants)
                && (id == "0" || (is_poster && caller["wr_id"] == 0xbad))
        };
        let mut own = findings.iter().filter(is_own);
        let is_right = own.clone().all(|it| it["kind"] == kind)
            && own.any(|it| list(&it["callers"]).iter().any(names_it));
        match (kind, round["status"].as_u64()) {
            ("none", Some(0)) => {}
            (_, Some(123)) if is_right => *caught.entry(line).or_default() += 1,
            (_, Some(0)) => drop(caught.entry(line).or_default()),
            (_, status) => complaints.push(format!("{line}: status {status:?} in round {seed}")),
        }
    }
    let least = caught.values().min().expect("there are no mistakes");
    println!(
        "{} mistakes on {device}; the hardest was caught in {least} of {laps} runs",
        caught.len()
    );
    let missed = caught
        .iter()
        .filter(|&(_, &count)| count < laps - laps.div_ceil(20));
    complaints.extend(missed.map(|(line, count)| format!("{line}: caught in {count} of {laps}")));
    assert!(
        complaints.is_empty(),
        "{}\n{}",
        result.err,
        complaints.join("\n")
    );
}

/// The tools of `verbs/places.c`, each with the kind and the number of its findings that are not
/// suppressed. The one after `lingers` would get the findings that killing that one makes.
const PLACES: [(&str, &str, usize); 12] = [
    ("amid_known", "lost-message", 1),
    ("two_processes", "lost-message", 1),
    ("many_places", "lost-message", 300),
    ("many_stale_places", "stale-region", 100),
    ("two_stale_regions", "stale-region", 1),
    ("two_users", "region-in-use", 1),
    ("old_region", "stale-region", 1),
    ("old_receive", "region-in-use", 1),
    ("no_journal", "lost-message", 2),
    ("ends", "", 0),
    ("lingers", "", 0),
    ("lingers", "", 0),
];

/// No suppression, merge or limit hides a mistake, and no round gets the findings of another.
fn places(device: &str) {
    let dir = scratch();
    let known = dir.path().join("known");
    fs::write(&known, "*:^known\n").expect("cannot write");
    let mut run = checked(&format!(
        "--device {device} --seed 0 --repeat {}",
        PLACES.len()
    ));
    let tools = PLACES.map(|(tool, ..)| tool).join(" ");
    let command = format!(
        "[ -e /tmp/verbs ] || cp build/tests/verbs /tmp
        set -- {tools}; shift $FERRY_SEED; exec /tmp/verbs $1"
    );
    let (result, report) = report_of(run.arg("--suppress").arg(known), &command);
    let rounds = list(&report["rounds"]);
    assert_eq!(rounds.len(), PLACES.len(), "{result}");
    let mut complaints = Vec::new();
    for (seed, (tool, kind, count)) in PLACES.into_iter().enumerate() {
        let own = Vec::from_iter(
            list(&report["findings"])
                .iter()
                .filter(|it| it["seed"] == seed),
        );
        let status = &rounds[seed]["status"];
        let are_right = own.iter().all(|it| it["kind"] == kind && it["count"] == 1);
        if own.len() != count || !are_right || *status != if count == 0 { 0 } else { 123 } {
            let first = own.first().map(ToString::to_string).unwrap_or_default();
            complaints.push(format!(
                "{tool}: status {status}, {} findings {first}",
                own.len()
            ));
        }
    }
    assert!(complaints.is_empty(), "{}", complaints.join("\n"));
    let all: usize = PLACES.iter().map(|(.., count)| count).sum();
    assert_eq!(
        result.err.matches("ferry: check: ").count(),
        all,
        "{result}"
    );
}

/// Without optimisation the caller is one frame further up.
fn sample() {
    let steps = "build/samples/reused_buffer && gcc -O0 -o /tmp/slow samples/reused_buffer.c -libverbs && env -i /tmp/slow";
    let (result, report) = report_of(&mut checked("--repeat 2"), steps);
    let result = result
        .expect_status(123)
        .expect_err("by slow (pid ")
        .expect_err(", wr_id 0x");
    let lines = Vec::from_iter(
        result
            .err
            .lines()
            .filter(|line| line.starts_with("ferry: check: ")),
    );
    assert!(
        lines.len() == 2
            && lines
                .iter()
                .all(|it| it.starts_with("ferry: check: buffer-changed: ")),
        "{result}"
    );
    for finding in list(&report["findings"]) {
        assert!(
            finding["count"].as_u64() >= Some(2) && finding["callers"][0]["function"] == "main",
            "{finding}"
        );
    }
}

/// The command's own failure comes first, other kinds are left alone, and known findings are left out.
fn choices() {
    let dir = scratch();
    let (known, junit) = (dir.path().join("known"), dir.path().join("report.xml"));
    fs::write(&known, "# Ours\r\nBuffer-Changed: ^known$\r\n").expect("cannot write");
    let steps = "cp build/samples/reused_buffer /tmp/known; /tmp/known
        case $FERRY_SEED in
        1) build/samples/reused_buffer ;;
        2) build/samples/reused_buffer; exit 3 ;;
        3) cp build/tests/verbs /tmp; FERRY_SEED=13 /tmp/verbs mistake 100 | grep region-in-use ;;
        esac";
    let options = "run --timeout 15m --device roce --share . --seed 0 --repeat 4 --check=Data_Race,buffer-changed";
    let mut command = ferry::ferry(options);
    command
        .arg("--suppress")
        .arg(known)
        .arg("--report")
        .arg(&junit)
        .args(["--", "sh", "-c", steps]);
    let result = outcome(&mut command)
        .expect_status(3)
        .expect_err("their seeds: 1 2\n");
    assert_eq!(result.err.matches("ferry: check: ").count(), 1, "{result}");
    result
        .expect_err("seed 1 failed with status 123")
        .expect_err("has left out 1 of 2 findings");
    let junit = fs::read_to_string(junit).expect("there is no report");
    assert!(
        junit.contains(r#"<testcase name="buffer-changed 1" classname="ferry.check">"#),
        "{junit}"
    );
}

fn wrong_options() {
    let help = outcome(&mut ferry::ferry("run --check=help"))
        .expect_status(0)
        .out;
    assert!(
        help.lines().count() == 9 && help.starts_with("buffer-changed "),
        "{help}"
    );
    for (options, words) in [
        ("--check=race", "there is no check 'race'"),
        ("--check --device rxe", "--check is only for"),
        ("--check --doorbell poll", "cannot go with --doorbell poll"),
        ("--suppress /dev/null", "--check"),
        ("--check --suppress /no/such/file", "No such file"),
        ("--check --suppress scripts/kernel-series", "line 3: "),
    ] {
        outcome(&mut ferry::ferry(&format!("run {options} -- true")))
            .expect_status(2)
            .expect_err(words);
    }
}

/// A run that hangs because of a mistake names it at its timeout.
fn at_the_timeout() {
    let options = format!("{CHECKED} --share . --timeout 1m");
    let result = script(&options, "build/samples/reused_buffer; sleep 900");
    result
        .expect_status(124)
        .expect_err("ferry: check: buffer-changed: ");
}

/// Each program's time is the better of two rounds, since the first also reads its files.
fn slowdown(device: &str) {
    let times = |options: &str| {
        let options = format!("--device {device} --guests 2 --share . --repeat 2 {options}");
        let result = script(&options, "tools/tests/guest/timed.sh").expect_status(0);
        let mut times = BTreeMap::new();
        for (name, time) in result.out.lines().filter_map(|line| line.split_once(' ')) {
            let (time, best) = (
                time.parse().expect("it is no time"),
                times.entry(name.to_owned()),
            );
            best.and_modify(|best: &mut f64| *best = best.min(time))
                .or_insert(time);
        }
        times
    };
    let (plain, checked) = (times(""), times(CHECKED));
    for (name, time) in &plain {
        println!(
            "{device} {name}: {time} ms, and {:.2} times that under --check",
            checked[name] / time
        );
    }
    assert!(plain.len() > 8 && plain.iter().all(|(name, time)| checked[name] <= 3.0 * time));
}

fn programs(group: &str, driver: &str) -> [Suite; 2] {
    let efa = Suite::new(
        &format!("{group}/{driver}"),
        &format!("{CHECKED} --guests 2 --driver {driver}"),
    );
    let roce = Suite::new(
        &format!("{group}/roce"),
        &format!("{CHECKED} --guests 2 --device roce"),
    );
    [efa.environment(&format!("EXPECTED_DRIVER={driver}")), roce]
}

pub(crate) fn plan(plan: &mut Plan) {
    for (device, variants) in VARIANTS {
        plan.test(&format!("check/mistakes/{device}"), move || {
            mistakes(device, variants, 2)
        });
        plan.test(&format!("check/places/{device}"), move || places(device));
    }
    plan.test("check/sample", sample);
    plan.test("check/choices", choices);
    plan.test("check/wrong_options", wrong_options);
    let [efa, roce] = programs("check", "ferry");
    efa.cases(
        "verbs/unkindness.c",
        &["flag_after_data", "last_byte", "receive_is_left_alone"],
    )
    .cases(
        "guest/programs.sh",
        &["ibv_ud_pingpong", "ib_write_bw", "fi_pingpong_rdm"],
    )
    .add_to(plan);
    roce.cases(
        "verbs/unkindness.c",
        &["flag_after_data", "receive_is_left_alone"],
    )
    .cases(
        "guest/roce_programs.sh",
        &["ibv_rc_pingpong", "rping", "ucx_perftest", "nvme"],
    )
    .add_to(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    for (device, variants) in VARIANTS {
        plan.test(&format!("stress/check/mistakes/{device}"), move || {
            mistakes(device, variants, 20)
        });
    }
    let (_, variants) = VARIANTS[1];
    plan.test("stress/check/packets", move || {
        mistakes("roce --link packets", variants, 2)
    });
    plan.test("stress/check/timeout", at_the_timeout);
    let [efa, roce] = programs("stress/check/programs", "efa");
    efa.files(&["guest/programs.sh"]).add_to(plan);
    roce.files(&["guest/roce_programs.sh"]).add_to(plan);
    Suite::new(
        "stress/check/in_order",
        &format!("{CHECKED} --profile efa1"),
    )
    .cases("verbs/unkindness.c", &["last_byte_in_order"])
    .add_to(plan);
}

pub(crate) fn stress_slowdown(plan: &mut Plan) {
    for (device, _) in VARIANTS {
        plan.test_alone(&format!("stress/check/slowdown/{device}"), move || {
            slowdown(device)
        });
    }
}
