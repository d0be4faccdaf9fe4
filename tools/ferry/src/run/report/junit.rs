// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The JUnit form: a suite for each round with a case for each guest, and one for the run itself.

use super::Results;
use anyhow::Result;
use quick_junit::{NonSuccessKind, Property, Report, TestCase, TestCaseStatus, TestSuite};
use regex_lite::Regex;
use std::sync::LazyLock;

/// A whole escape sequence of a terminal, or else a lone escape character. The library would take
/// everything after an unterminated sequence for a part of it, and drop that.
const ESCAPE_SEQUENCE: &str = r"(?x) \x1b (?:
    \[ [0-?]* [\x20-/]* [@-~]                       # a colour, or a cursor movement
    | [\]PX^_] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )   # a string, such as a window's title
    | [()] [0-~]                                    # a character set
)?";

/// The library drops tabs and carriage returns, which would join a table's columns. Each passes
/// through it as a character that XML 1.0 does not allow, and then becomes a reference.
const STAND_INS: [(char, char, &str); 2] =
    [('\t', '\u{fffe}', "&#9;"), ('\r', '\u{ffff}', "&#13;")];

/// Prepares a program's output for the library, which drops the other control characters.
fn text(text: &str) -> String {
    static ESCAPES: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(ESCAPE_SEQUENCE).expect("the pattern is valid"));
    let mut text = ESCAPES.replace_all(text, "").into_owned();
    for (character, stand_in, _) in STAND_INS {
        text = text
            .replace(stand_in, "\u{fffd}")
            .replace(character, &stand_in.to_string());
    }
    text
}

fn to_xml(report: &Report) -> Result<String> {
    let mut xml = report.to_string()?;
    for (_, stand_in, reference) in STAND_INS {
        xml = xml.replace(stand_in, reference);
    }
    Ok(xml)
}

fn failed(kind: NonSuccessKind, message: &str, details: &[String]) -> TestCaseStatus {
    let mut status = TestCaseStatus::non_success(kind);
    status
        .set_message(text(message))
        .set_description(text(&details.join("\n")));
    status
}

fn run_itself(Results { outcome, .. }: &Results) -> TestSuite {
    let status = outcome
        .abort
        .as_ref()
        .map_or(TestCaseStatus::success(), |abort| {
            failed(NonSuccessKind::Error, &abort.reason, &outcome.explanation)
        });
    let mut case = TestCase::new("run", status);
    let findings = outcome.findings.iter();
    let lines = findings.map(|it| format!("{}: {}: {}\n", it.kind, it.guest, it.message));
    case.set_classname("ferry")
        .set_system_err(text(&Vec::from_iter(lines).concat()));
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
        let status = failed(
            NonSuccessKind::Failure,
            &finding.summary,
            &Vec::from_iter(finding.lines()),
        );
        let mut case = TestCase::new(format!("{} {number}", finding.kind), status);
        case.set_classname("ferry.check");
        suite.add_test_case(case);
    }
    suite
}

pub(super) fn write(results: &Results) -> Result<String> {
    let mut report = Report::new("ferry");
    report
        .set_time(results.outcome.time)
        .add_test_suite(run_itself(results));
    for (number, round) in results.outcome.rounds.iter().enumerate() {
        // A CI follows a test by its name, so the seed, which varies, is only a property.
        let name = format!("ferry.round{}", number + 1);
        let mut suite = TestSuite::new(&*name);
        suite
            .set_time(round.time)
            .add_property(Property::new("seed", round.seed.to_string()));
        for (index, guest, status) in results.guests(round) {
            let (seed, details) = (round.seed, &round.explanation);
            let status = match status {
                Some(0) => TestCaseStatus::success(),
                Some(status) => failed(
                    NonSuccessKind::Failure,
                    &format!("status {status}, seed {seed}"),
                    details,
                ),
                None => failed(
                    NonSuccessKind::Error,
                    &format!("did not end, seed {seed}"),
                    details,
                ),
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
            ("a\x1bPb\nc", "aPb\nc"),
            ("a\x1b]b\nc\x07\x1b[0md", "a]b\ncd"),
            ("\x1bXa\x1b^b\x1b_c\x1b[1\n2\x1b", "Xa^b_c[1\n2"),
            ("2\t1000\r\n\u{fffe}", "2&#9;1000&#13;\n\u{fffd}"),
        ] {
            let mut case = TestCase::new("case", TestCaseStatus::success());
            case.set_system_out(text(output));
            let mut suite = TestSuite::new("suite");
            suite.add_test_case(case);
            let xml = to_xml(Report::new("report").add_test_suite(suite))?;
            assert!(
                xml.contains(&format!("<system-out>{expected}</system-out>")),
                "{xml}"
            );
        }
        Ok(())
    }
}
