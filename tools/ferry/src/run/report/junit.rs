// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Formats a run's results as JUnit XML.
//!
//! The suite `ferry` has one test case for the run itself and one for each finding of `--check`.
//! Each round is a further suite, with one test case for each guest.
//!
//! A *round* is one execution of the user's command in all guests; `--repeat` asks for several. A
//! *finding* is a mistake in a program's use of RDMA that `ferry run --check` has detected. An
//! *incident* is a problem that a guest's kernel or its device has reported.

use super::{CommandResult, Results};
use crate::run::outcome::{Outcome, Round, SeededFinding};
use anyhow::Result;
use quick_junit::{NonSuccessKind, Property, Report, TestCase, TestCaseStatus, TestSuite};
use regex_lite::Regex;
use std::sync::LazyLock;

/// Matches a whole terminal escape sequence, or else a lone escape character. quick-junit's own
/// filter would drop all text after a sequence that is not terminated.
const ESCAPE_SEQUENCE: &str = r"(?x) \x1b (?:
    \[ [0-?]* [\x20-/]* [@-~]                       # a colour, or a cursor movement
    | [\]PX^_] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )   # a string, such as a window's title
    | [()] [0-~]                                    # a character set
)?";

/// A control character that quick-junit would drop, but without which a table's columns would run
/// together. It passes through the library as a placeholder, and then becomes a character
/// reference.
struct Preserved {
    character: char,
    /// A character that XML 1.0 does not allow, and that therefore has no other use in a report.
    placeholder: char,
    reference: &'static str,
}

const PRESERVED: [Preserved; 2] = [
    Preserved {
        character: '\t',
        placeholder: '\u{fffe}',
        reference: "&#9;",
    },
    Preserved {
        character: '\r',
        placeholder: '\u{ffff}',
        reference: "&#13;",
    },
];

/// Prepares arbitrary text for quick-junit, which then drops the remaining control characters.
fn sanitize(text: &str) -> String {
    static ESCAPES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(ESCAPE_SEQUENCE).expect("the pattern is valid"));
    let mut text = ESCAPES.replace_all(text, "").into_owned();
    for preserved in PRESERVED {
        text = text.replace(preserved.placeholder, "\u{fffd}");
        text = text.replace(preserved.character, &preserved.placeholder.to_string());
    }
    text
}

/// Serializes a report, and turns the placeholders of [`PRESERVED`] into character references.
fn to_xml(report: &Report) -> Result<String> {
    let mut xml = report.to_string()?;
    for preserved in PRESERVED {
        xml = xml.replace(preserved.placeholder, preserved.reference);
    }
    Ok(xml)
}

fn non_success(kind: NonSuccessKind, message: &str, details: &[String]) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status.set_message(sanitize(message));
    status.set_description(sanitize(&details.join("\n")));
    status
}

/// Returns the test case that fails if the run was aborted, and that lists the incidents.
fn run_case(outcome: &Outcome) -> TestCase {
    let status = match &outcome.abort {
        Some(abort) => non_success(NonSuccessKind::Error, &abort.reason, &outcome.explanation),
        None => TestCaseStatus::success(),
    };
    let mut incidents = String::new();
    for incident in &outcome.incidents {
        incidents += &format!(
            "{}: {}: {}\n",
            incident.kind, incident.guest, incident.message
        );
    }
    let mut case = TestCase::new("run", status);
    case.set_classname("ferry");
    case.set_system_err(sanitize(&incidents));
    case
}

fn run_suite(outcome: &Outcome) -> TestSuite {
    let mut suite = TestSuite::new("ferry");
    suite.add_property(Property::new("seed", outcome.seed.to_string()));
    suite.add_property(Property::new("status", outcome.status().to_string()));
    for (nic, counters) in &outcome.counters {
        for (name, value) in counters {
            suite.add_property(Property::new(format!("{nic}.{name}"), value.to_string()));
        }
    }
    suite.add_test_case(run_case(outcome));
    for (number, SeededFinding { finding, .. }) in (1..).zip(&outcome.findings) {
        let status = non_success(NonSuccessKind::Failure, &finding.summary, &finding.lines());
        let mut case = TestCase::new(format!("{} {number}", finding.kind), status);
        case.set_classname("ferry.check");
        suite.add_test_case(case);
    }
    suite
}

fn command_case(command: &CommandResult<'_>, round: &Round) -> TestCase {
    let seed = round.seed;
    let status = match command.status {
        Some(0) => TestCaseStatus::success(),
        Some(status) => {
            let message = format!("status {status}, seed {seed}");
            non_success(NonSuccessKind::Failure, &message, &round.explanation)
        }
        None => {
            let message = format!("did not end, seed {seed}");
            non_success(NonSuccessKind::Error, &message, &round.explanation)
        }
    };
    let mut case = TestCase::new(command.guest_name, status);
    case.set_time(round.duration);
    if let Some(output) = command.output {
        case.set_system_out(sanitize(&output.stdout()));
        case.set_system_err(sanitize(&output.stderr()));
    }
    case
}

fn round_suite(results: &Results, index: usize) -> TestSuite {
    let round = &results.outcome.rounds[index];
    // A CI system follows a test by its name, so the seed, which varies, is only a property.
    let name = format!("ferry.round{}", index + 1);
    let mut suite = TestSuite::new(name.as_str());
    suite.set_time(round.duration);
    suite.add_property(Property::new("seed", round.seed.to_string()));
    for command in results.commands(index) {
        let mut case = command_case(&command, round);
        case.set_classname(name.as_str());
        suite.add_test_case(case);
    }
    suite
}

pub(super) fn format(results: &Results) -> Result<String> {
    let mut report = Report::new("ferry");
    report.set_time(results.outcome.duration);
    report.add_test_suite(run_suite(&results.outcome));
    for index in 0..results.outcome.rounds.len() {
        report.add_test_suite(round_suite(results, index));
    }
    to_xml(&report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_escape_sequences_are_dropped() -> Result<()> {
        for (output, expected) in [
            ("\x1b[1;31mred\x1b(B\x1b[m", "red"),
            ("\x1b]0;title\x07a\x1bPdata\x1b\\b", "ab"),
            // Sequences that are not terminated: only the escape character is dropped.
            ("a\x1bPb\nc", "aPb\nc"),
            ("a\x1b]b\nc\x07\x1b[0md", "a]b\ncd"),
            ("\x1bXa\x1b^b\x1b_c\x1b[1\n2\x1b", "Xa^b_c[1\n2"),
            // Tabs and carriage returns survive, and a placeholder in the output is not taken for
            // one.
            ("2\t1000\r\n\u{fffe}", "2&#9;1000&#13;\n\u{fffd}"),
        ] {
            let mut case = TestCase::new("case", TestCaseStatus::success());
            case.set_system_out(sanitize(output));
            let mut suite = TestSuite::new("suite");
            suite.add_test_case(case);
            let xml = to_xml(Report::new("report").add_test_suite(suite))?;
            let element = format!("<system-out>{expected}</system-out>");
            assert!(xml.contains(&element), "{xml}");
        }
        Ok(())
    }
}
