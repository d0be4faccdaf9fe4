// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Selects tests by the words of `make test TEST="word..."`.
//!
//! A test's name has the form `GROUP/NAME`. A *job* is work for one thread, such as a boot, that
//! yields the results of one or more tests.

use libtest_mimic::{Arguments, Trial};

/// Selects the tests whose names contain any of the words, or all tests if there is no word.
#[derive(Clone)]
pub(crate) struct Filter {
    words: Vec<String>,
    /// A test whose name contains one of these is never selected.
    skip: Vec<String>,
}

impl Filter {
    pub(crate) fn new(words: &[String], skip: &[String]) -> Self {
        Self {
            words: words.to_vec(),
            skip: skip.to_vec(),
        }
    }

    pub(crate) fn selects_all(&self) -> bool {
        self.words.is_empty() && self.skip.is_empty()
    }

    pub(crate) fn selects(&self, name: &str) -> bool {
        let trial = Trial::test(name, || Ok(()));
        // The library takes one word at a time.
        let is_selected_by = |word: Option<&String>| {
            let arguments = Arguments {
                filter: word.cloned(),
                skip: self.skip.clone(),
                ..Arguments::default()
            };
            !arguments.is_filtered_out(&trial)
        };
        if self.words.is_empty() {
            return is_selected_by(None);
        }
        self.words.iter().any(|word| is_selected_by(Some(word)))
    }

    /// Whether to run a job whose tests' names start with `prefix` and are otherwise unknown.
    /// `known_names` are those of the other selected tests.
    ///
    /// Such a job first has to build its tests, so it is left out if each word plainly means
    /// another group. A word such as `roce/verbs/` does: it has a slash, its group is not in
    /// `prefix`, and it matches one of `known_names`.
    pub(super) fn may_select_under(&self, prefix: &str, known_names: &[String]) -> bool {
        if self.skip.iter().any(|word| prefix.contains(word)) {
            return false;
        }
        let means_another_group = |word: &String| {
            let Some((group, _)) = word.split_once('/') else {
                return false;
            };
            let reaches_into_prefix = prefix.contains(&format!("{group}/"));
            !reaches_into_prefix && known_names.iter().any(|name| name.contains(word))
        };
        self.words.is_empty() || !self.words.iter().all(means_another_group)
    }

    /// Substring filters for a program, such as `cargo test`, that knows its tests by their names
    /// without `prefix`. Those names have no slash. The filters pass at least the selected tests,
    /// and an empty filter passes all.
    pub(crate) fn filters_after(&self, prefix: &str) -> Vec<String> {
        let mut filters = Vec::new();
        for word in &self.words {
            match word.rsplit_once('/') {
                _ if prefix.contains(word) => filters.push(String::new()),
                None => filters.push(word.clone()),
                Some((group, name)) if prefix.ends_with(&format!("{group}/")) => {
                    filters.push(name.into())
                }
                // No name has a slash, so this filter passes no test.
                Some(_) => filters.push(word.clone()),
            }
        }
        filters
    }
}

#[cfg(test)]
mod tests {
    use super::Filter;

    fn filter(words: &str) -> Filter {
        let words: Vec<String> = words.split_whitespace().map(String::from).collect();
        Filter::new(&words, &[])
    }

    #[test]
    fn filter_selects_by_any_of_its_words() {
        assert!(filter("").selects("roce/verbs/atomics"));
        assert!(filter("rping verbs/").selects("roce/verbs/atomics"));
        assert!(!filter("rping efa/").selects("roce/verbs/atomics"));
    }

    #[test]
    fn filter_spares_unit_tests_only_for_words_of_other_groups() {
        let known_names = ["faults/efa/ring_wrap".to_owned()];
        let runs_kunit = |words| filter(words).may_select_under("kunit/", &known_names);
        assert!(!runs_kunit("faults/efa"));
        for words in [
            "",
            "ring_wrap",
            "kunit/",
            "ferry_ring/",
            "faults/efa kunit/ferry_ring/",
        ] {
            assert!(runs_kunit(words), "{words}");
        }
    }

    #[test]
    fn filter_strips_the_prefix_for_cargo() {
        // `ost/` is the end of `host/`: a word may start in the middle of the prefix.
        let filters = filter("host/ ost/srq rping roce/verbs").filters_after("host/");
        assert_eq!(filters, ["", "srq", "rping", "roce/verbs"]);
    }
}
