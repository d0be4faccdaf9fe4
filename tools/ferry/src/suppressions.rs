// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The files of `--suppress`, which list known *findings* to leave out: mistakes in a program's use
//! of RDMA that `ferry run --check` has detected.
//!
//! The format is that of the compilers' sanitizers: one `KIND:PATTERN` on each line, and `#` begins
//! a comment. A pattern matches a part of a function's name, of the path of an executable or a
//! library (not of a source file), or of a process's name. `*` is a wildcard, and `^` and `$`
//! anchor the pattern.

use crate::checks::parse_kinds;
use ferry_device::Check;
use ferry_protocol::check::Finding;
use std::fs;
use wildmatch::WildMatch;

const BYTE_ORDER_MARK: char = '\u{feff}';

/// One line of a suppression file.
#[derive(Clone, Debug)]
struct Rule {
    kinds: Vec<Check>,
    pattern: WildMatch,
}

/// The rules of one suppression file.
#[derive(Clone, Debug)]
pub(crate) struct Suppressions(Vec<Rule>);

/// Converts a pattern to a glob that has to match a whole name.
fn to_glob(pattern: &str) -> String {
    let glob = match pattern.strip_prefix('^') {
        Some(anchored) => anchored.into(),
        None => format!("*{pattern}"),
    };
    match glob.strip_suffix('$') {
        Some(anchored) => anchored.into(),
        None => format!("{glob}*"),
    }
}

impl Rule {
    fn parse(line: &str) -> Result<Self, String> {
        let Some((kind, pattern)) = line.split_once(':') else {
            return Err("it is not of the form KIND:PATTERN".into());
        };
        let kinds = match kind.trim() {
            "*" => parse_kinds("all")?,
            _ => parse_kinds(kind)?,
        };
        let pattern = pattern.trim();
        if pattern.is_empty() {
            return Err("it has no pattern; * matches all".into());
        }
        let pattern = WildMatch::new(&to_glob(pattern));
        Ok(Self { kinds, pattern })
    }

    fn matches(&self, finding: &Finding) -> bool {
        if !self.kinds.iter().any(|kind| kind.name() == finding.kind) {
            return false;
        }
        // With the empty name, `*` also matches a finding that has no caller.
        let mut names = vec![""];
        for caller in &finding.callers {
            names.push(&caller.process);
            names.push(&caller.file);
            names.extend(caller.function.as_deref());
        }
        names.iter().any(|name| self.pattern.matches(name))
    }
}

impl Suppressions {
    /// Parses a file's text, with any editor's line endings.
    fn parse(text: &str) -> Result<Self, String> {
        let text = text
            .trim_start_matches(BYTE_ORDER_MARK)
            .replace("\r\n", "\n");
        let mut rules = Vec::new();
        for (number, line) in (1..).zip(text.split(['\n', '\r'])) {
            let without_comment = line.split('#').next().unwrap_or_default().trim();
            if !without_comment.is_empty() {
                let rule = Rule::parse(without_comment)
                    .map_err(|error| format!("line {number}: {error}"))?;
                rules.push(rule);
            }
        }
        Ok(Self(rules))
    }

    /// Reads and parses the file at `path`.
    pub(crate) fn read(path: &str) -> Result<Self, String> {
        let text = fs::read_to_string(path).map_err(|error| error.to_string())?;
        Self::parse(&text)
    }

    /// Returns whether any rule suppresses `finding`.
    pub(crate) fn matches(&self, finding: &Finding) -> bool {
        self.0.iter().any(|rule| rule.matches(finding))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferry_protocol::check::Caller;

    /// Returns whether the file `text` suppresses a data race in `x_send` of `libx.so.1`, in `app`.
    fn suppresses(text: &str) -> Result<bool, String> {
        let caller = Caller {
            process: "app".into(),
            file: "/lib/libx.so.1".into(),
            function: Some("x_send".into()),
            ..Default::default()
        };
        let finding = Finding {
            kind: "data-race".into(),
            callers: vec![caller],
            ..Default::default()
        };
        Ok(Suppressions::parse(text)?.matches(&finding))
    }

    #[test]
    fn a_rule_matches_a_kind_and_a_function_a_file_or_a_process() {
        let from_windows_editor = "\u{feff}# known\r\n\r\n Data_Race : libx.so  # theirs\r\n";
        for text in [
            "data-race:send",
            "data-race:^app$",
            "*:x_*d$",
            "data-race:*",
            from_windows_editor,
        ] {
            assert_eq!(suppresses(text), Ok(true), "{text}");
        }
        for text in [
            "",
            "cq-overrun:*",
            "data-race:^send",
            "data-race:libx.so$",
            "# data-race:*",
        ] {
            assert_eq!(suppresses(text), Ok(false), "{text}");
        }
    }

    #[test]
    fn an_error_has_the_line_number_and_the_reason() {
        for (line, reason) in [
            ("data-race", "form"),
            ("race:x", "no check 'race'"),
            ("data-race:", "pattern"),
        ] {
            // An empty line comes first, so the error is on line 2.
            let error = suppresses(&format!("\r\n{line}")).expect_err(line);
            assert!(error.starts_with("line 2: "), "{error}");
            assert!(error.contains(reason), "{error}");
        }
    }
}
