// SPDX-License-Identifier: GPL-2.0

//! The JUnit form: a suite for each round with a case for each guest, and one for the run itself.

use super::Results;
use anyhow::Result;
use quick_junit::{NonSuccessKind, Property, Report, TestCase, TestCaseStatus, TestSuite};

/// XML 1.0 has no way to write these two. The library drops the control characters.
fn text(text: &str) -> String {
    text.replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn failed(kind: NonSuccessKind, message: &str, details: &[String]) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(text(message)).set_description(text(&details.join("\n")));
    status
}

fn run_itself(Results { outcome, .. }: &Results) -> TestSuite {
    let status = outcome.abort.as_ref().map_or(TestCaseStatus::success(), |abort| {
        failed(NonSuccessKind::Error, &abort.reason, &outcome.explanation)
    });
    let mut case = TestCase::new("run", status);
    let findings = outcome.findings.iter();
    let lines = findings.map(|it| format!("{}: {}: {}\n", it.kind, it.guest, it.message));
    case.set_classname("ferry").set_system_err(text(&Vec::from_iter(lines).concat()));
    let mut suite = TestSuite::new("ferry");
    suite.add_property(Property::new("seed", outcome.seed.to_string()));
    suite.add_property(Property::new("status", outcome.status().to_string()));
    for (nic, counters) in &outcome.counters {
        let each =
            |(name, value): (_, &u64)| Property::new(format!("{nic}.{name}"), value.to_string());
        suite.add_properties(counters.iter().map(each));
    }
    suite.add_test_case(case);
    for (number, (_, finding)) in (1..).zip(&outcome.mistakes) {
        let status =
            failed(NonSuccessKind::Failure, &finding.summary, &Vec::from_iter(finding.lines()));
        let mut case = TestCase::new(format!("{} {number}", finding.kind), status);
        case.set_classname("ferry.check");
        suite.add_test_case(case);
    }
    suite
}

pub(super) fn write(results: &Results) -> Result<String> {
    let mut report = Report::new("ferry");
    report.set_time(results.outcome.time).add_test_suite(run_itself(results));
    for (number, round) in results.outcome.rounds.iter().enumerate() {
        // A CI follows a test by its name, so the seed, which varies, is only a property.
        let name = format!("ferry.round{}", number + 1);
        let mut suite = TestSuite::new(&*name);
        suite.set_time(round.time).add_property(Property::new("seed", round.seed.to_string()));
        for (index, guest, status) in results.guests(round) {
            let (seed, details) = (round.seed, &round.explanation);
            let status = match status {
                Some(0) => TestCaseStatus::success(),
                Some(status) => failed(
                    NonSuccessKind::Failure,
                    &format!("status {status}, seed {seed}"),
                    details,
                ),
                None => {
                    failed(NonSuccessKind::Error, &format!("did not end, seed {seed}"), details)
                }
            };
            let mut case = TestCase::new(guest, status);
            case.set_classname(&*name).set_time(round.time);
            if let [Some(out), Some(err)] = results.captures.texts(number, index) {
                case.set_system_out(text(&out)).set_system_err(text(&err));
            }
            suite.add_test_case(case);
        }
        report.add_test_suite(suite);
    }
    Ok(report.to_string()?)
}
