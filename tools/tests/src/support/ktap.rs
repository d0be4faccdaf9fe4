// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Parses KTAP, in which KUnit and `tools/tests/guest/run.sh` report their results.
//!
//! The format is that of the kernel's `Documentation/dev-tools/ktap.rst`:
//!
//! ```text
//! KTAP version 1
//! 1..1
//!     KTAP version 1
//!     1..2
//!     ok 1 first_case
//!     # A diagnostic line, which belongs to the next result.
//!     not ok 2 second_case
//! not ok 1 suite
//! ```

const VERSION_LINE: &str = "KTAP version ";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Status {
    Passed,
    Failed,
    /// The result has the `SKIP` directive.
    Skipped,
}

/// The result of one test.
#[derive(Debug)]
pub(crate) struct TestResult {
    pub(crate) name: String,
    pub(crate) status: Status,
    /// The lines between the previous result and this one, without the `# ` of diagnostic lines.
    pub(crate) log: String,
    /// The report that is indented above this result.
    pub(crate) subtests: Option<Report>,
}

/// What follows one version line, at one level of indentation.
#[derive(Debug, Default)]
pub(crate) struct Report {
    /// The `N` of the plan line, `1..N`.
    pub(crate) planned: Option<usize>,
    pub(crate) results: Vec<TestResult>,
}

impl Report {
    /// The result of the test `name` at this level, and not in a nested report.
    pub(crate) fn result_of(&self, name: &str) -> Option<&TestResult> {
        self.results.iter().find(|result| result.name == name)
    }

    /// Whether there is a plan with as many tests as there are results, at each level.
    pub(crate) fn is_complete(&self) -> bool {
        let mut nested = self
            .results
            .iter()
            .filter_map(|result| result.subtests.as_ref());
        self.planned == Some(self.results.len()) && nested.all(Self::is_complete)
    }
}

/// Finds the reports in a program's output. KUnit's files in debugfs have one for each suite.
pub(crate) fn parse(output: &str) -> Vec<Report> {
    parse_lines(output.lines().collect())
}

fn parse_lines(lines: Vec<&str>) -> Vec<Report> {
    let mut reports = Vec::new();
    let mut since_last_result = Vec::new();
    for line in lines {
        if line.starts_with(VERSION_LINE) {
            reports.push(Report::default());
            since_last_result.clear();
            continue;
        }
        // What comes before the first version line is not KTAP.
        let Some(report) = reports.last_mut() else {
            continue;
        };
        if let Some(count) = parse_plan(line) {
            report.planned = Some(count);
        } else if let Some((name, status)) = parse_result(line) {
            report.results.push(TestResult {
                name: name.into(),
                status,
                log: log_of(&since_last_result),
                subtests: parse_nested(&since_last_result),
            });
            since_last_result.clear();
        } else {
            since_last_result.push(line);
        }
    }
    reports
}

/// Parses `1..N`, which a comment may follow.
fn parse_plan(line: &str) -> Option<usize> {
    let count = line.strip_prefix("1..")?.split(' ').next()?;
    count.parse().ok()
}

/// Parses `ok|not ok NUMBER [NAME][ # DIRECTIVE or comment]`.
fn parse_result(line: &str) -> Option<(&str, Status)> {
    let (mut status, after_verdict) = match line.strip_prefix("not ok ") {
        Some(text) => (Status::Failed, text),
        None => (Status::Passed, line.strip_prefix("ok ")?),
    };
    let (description, comment) = after_verdict.split_once('#').unwrap_or((after_verdict, ""));
    let (number, name) = description.split_once(' ').unwrap_or((description, ""));
    number.parse::<usize>().ok()?;
    if comment.trim_start().to_uppercase().starts_with("SKIP") {
        status = Status::Skipped;
    }
    Some((name.trim(), status))
}

/// Parses the indented report among `lines`. Its version line shows how far it is indented.
fn parse_nested(lines: &[&str]) -> Option<Report> {
    let version_line = lines
        .iter()
        .find(|line| line.trim_start().starts_with(VERSION_LINE))?;
    let (indentation, _) = version_line.split_once(VERSION_LINE)?;
    let nested_lines = lines
        .iter()
        .filter_map(|line| line.strip_prefix(indentation));
    parse_lines(nested_lines.collect()).pop()
}

fn log_of(lines: &[&str]) -> String {
    let mut log = String::new();
    for line in lines {
        log += line.strip_prefix("# ").unwrap_or(line);
        log += "\n";
    }
    log
}

#[cfg(test)]
mod tests {
    use super::*;

    fn only_report(lines: &[&str]) -> Report {
        let mut reports = parse(&lines.join("\n"));
        assert_eq!(reports.len(), 1);
        reports.remove(0)
    }

    fn status_of(report: &Report, name: &str) -> Option<Status> {
        report.result_of(name).map(|result| result.status)
    }

    #[test]
    fn ktap_results_are_found_by_name() {
        let report = only_report(&[
            "ok 1 before_the_version_line",
            "KTAP version 1",
            "1..3",
            "not ok 1 b # status 1",
            "ok 2 a",
            "ok 3 c # SKIP no device",
        ]);
        assert!(report.is_complete());
        assert_eq!(status_of(&report, "a"), Some(Status::Passed));
        assert_eq!(status_of(&report, "b"), Some(Status::Failed));
        assert_eq!(status_of(&report, "c"), Some(Status::Skipped));
        assert_eq!(status_of(&report, "before_the_version_line"), None);
    }

    #[test]
    fn ktap_diagnostics_belong_to_the_next_result() {
        let report = only_report(&[
            "KTAP version 1",
            "1..2",
            "ok 1 a",
            "# ok 2 quoted",
            "ok then",
            "not ok 2 b",
        ]);
        assert!(report.is_complete());
        assert_eq!(report.results[0].log, "");
        assert_eq!(report.results[1].log, "ok 2 quoted\nok then\n");
    }

    #[test]
    fn ktap_report_is_incomplete_unless_its_plan_matches() {
        for lines in [
            &["KTAP version 1", "1..2", "ok 1 a"][..],
            &["KTAP version 1", "1..1", "ok 1 a", "ok 2 b"],
            &["KTAP version 1", "ok 1 a"],
            &[
                "KTAP version 1",
                "1..1",
                "  KTAP version 1",
                "  1..2",
                "  ok 1 a",
                "ok 1 suite",
            ],
        ] {
            assert!(!only_report(lines).is_complete(), "{lines:?}");
        }
    }

    #[test]
    fn ktap_of_kunit_has_a_report_for_each_suite() {
        let file_in_debugfs = [
            "KTAP version 1",
            "1..1",
            "    KTAP version 1",
            "    # Subtest: ring",
            "    1..2",
            "    ok 1 wraps",
            "    # fills: ASSERTION FAILED",
            "    not ok 2 fills",
            "# ring: pass:1 fail:1 skip:0 total:2",
            "not ok 1 ring\n",
        ];
        let reports = parse(&file_in_debugfs.join("\n").repeat(2));
        assert_eq!(reports.len(), 2);
        assert!(reports[1].is_complete());
        let suite = reports[1].result_of("ring").unwrap();
        let cases = suite.subtests.as_ref().unwrap();
        assert_eq!(status_of(cases, "wraps"), Some(Status::Passed));
        assert_eq!(status_of(cases, "fills"), Some(Status::Failed));
        assert_eq!(cases.results[1].log, "fills: ASSERTION FAILED\n");
    }
}
