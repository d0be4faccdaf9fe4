// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Files of known findings, in the format of the compilers' sanitizers: `KIND:PATTERN` on each line.

use crate::checks::kinds;
use ferry_device::Check;
use ferry_protocol::check::Finding;
use wildmatch::WildMatch;

#[derive(Clone, Debug, Default)]
pub(crate) struct Suppressions(Vec<(Vec<Check>, WildMatch)>);

fn rule(line: &str) -> Result<(Vec<Check>, WildMatch), String> {
    let (kind, pattern) = line
        .split_once(':')
        .ok_or("it is not of the form KIND:PATTERN")?;
    let (kinds, pattern) = (
        kinds(if kind.trim() == "*" { "all" } else { kind })?,
        pattern.trim(),
    );
    if pattern.is_empty() {
        return Err("it has no pattern; * matches all".into());
    }
    let start = pattern
        .strip_prefix('^')
        .map_or(format!("*{pattern}"), Into::into);
    Ok((
        kinds,
        WildMatch::new(
            &start
                .strip_suffix('$')
                .map_or(format!("{start}*"), Into::into),
        ),
    ))
}

impl Suppressions {
    fn parse(text: &str) -> Result<Self, String> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let lines = text
            .split(['\n', '\r'])
            .map(|line| line.split('#').next().unwrap_or(line).trim());
        let rules = (1..).zip(lines).filter(|(_, line)| !line.is_empty());
        let rules =
            rules.map(|(number, line)| rule(line).map_err(|why| format!("line {number}: {why}")));
        rules.collect::<Result<_, _>>().map(Self)
    }

    pub(crate) fn read(path: &str) -> Result<Self, String> {
        Self::parse(&std::fs::read_to_string(path).map_err(|why| why.to_string())?)
    }

    pub(crate) fn cover(&self, finding: &Finding) -> bool {
        let callers = finding.callers.iter();
        let names = callers.flat_map(|it| [&it.process, &it.file].into_iter().chain(&it.function));
        // `*` also matches a finding that has no caller.
        let names = Vec::from_iter(names.map(String::as_str).chain([""]));
        self.0.iter().any(|(kinds, pattern)| {
            kinds.iter().any(|kind| kind.name() == finding.kind)
                && names.iter().any(|name| pattern.matches(name))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferry_protocol::check::Caller;

    fn covers(text: &str) -> Result<bool, String> {
        let (process, file, function) =
            ("app".into(), "/lib/libx.so.1".into(), Some("x_send".into()));
        let callers = vec![Caller {
            process,
            file,
            function,
            ..Default::default()
        }];
        let finding = Finding {
            kind: "data-race".into(),
            callers,
            ..Default::default()
        };
        Suppressions::parse(text).map(|rules| rules.cover(&finding))
    }

    #[test]
    fn a_rule_names_a_kind_and_a_function_a_file_or_a_process() {
        let typed = "\u{feff}# known\r\n\r\n Data_Race : libx.so  # theirs\r\n";
        for text in [
            "data-race:send",
            "data-race:^app$",
            "*:x_*d$",
            "data-race:*",
            typed,
        ] {
            assert_eq!(covers(text), Ok(true), "{text}");
        }
        for text in [
            "",
            "cq-overrun:*",
            "data-race:^send",
            "data-race:libx.so$",
            "# data-race:*",
        ] {
            assert_eq!(covers(text), Ok(false), "{text}");
        }
    }

    #[test]
    fn a_wrong_line_is_named() {
        for (text, words) in [
            ("data-race", "form"),
            ("race:x", "no check 'race'"),
            ("data-race:", "pattern"),
        ] {
            let why = covers(&format!("\r\n{text}")).expect_err(text);
            assert!(why.starts_with("line 2: ") && why.contains(words), "{why}");
        }
    }
}
