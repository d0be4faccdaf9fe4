// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Ferry refuses in one line that names the cause.

use crate::ferry::Outcome;

/// The program must have failed with one line, which has each of `words`. What make adds does not
/// count.
#[track_caller]
pub(crate) fn expect_refusal(result: &Outcome, words: &[&str]) {
    assert!(
        result.status.is_some_and(|status| status != 0),
        "expected a failure, got {result}"
    );
    let lines: Vec<&str> = result
        .err
        .lines()
        .filter(|line| !line.starts_with("make: "))
        .collect();
    let [line] = lines[..] else {
        panic!("expected one line, got {result}")
    };
    assert!(
        line.starts_with("ferry: "),
        "the line is not Ferry's: {line}"
    );
    for word in words {
        assert!(line.contains(word), "no {word:?} in: {line}");
    }
}
