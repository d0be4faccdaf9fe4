// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The recipes for using Ferry in CI: the GitHub action in `action.yml`, and the jobs in the
//! manual.
//!
//! The *bundle* is the self-contained build of Ferry that `make bundle` makes.

use crate::{
    bundle,
    runner::{Plan, add_tests},
    support::{Outcome, Run, Steps, read, scratch},
};
use std::{env, fs, os::unix::fs::symlink, process::Command};
use tempfile::TempDir;

/// The file in `tools/tests/steps` with the shell functions (*steps*) that these tests call.
const STEPS: Steps = Steps("recipes.sh");

/// What one of GitHub's machines gives the action, and a small archive that is laid out as a
/// bundle.
struct GithubRunner {
    dir: TempDir,
    archive_url: String,
    archive_sha256: String,
}

impl GithubRunner {
    fn new() -> Self {
        let dir = scratch();
        let sha256 = STEPS.run_with(&dir, "prepare_github_runner").stdout;
        let url = format!("file://{}/bundle.tar.zst", dir.path().display());
        Self {
            dir,
            archive_url: url.replace(' ', "%20"),
            archive_sha256: sha256.trim_end().into(),
        }
    }

    /// Runs the action's download step as GitHub does, with the action's two inputs.
    fn download(&self, url: &str, sha256: &str) -> Outcome {
        let dir = self.dir.path();
        Command::new("bash")
            .args(["--noprofile", "--norc", "-eo", "pipefail", "step"])
            .current_dir(dir)
            .env(
                "GITHUB_ACTION_PATH",
                env::current_dir().expect("the checkout is gone"),
            )
            .env("GITHUB_PATH", dir.join("path"))
            .env("RUNNER_TEMP", dir.join("temp"))
            .env("BUNDLE_URL", url)
            .env("BUNDLE_SHA256", sha256)
            .outcome()
    }

    /// The download must fail with `texts`, leave no file, and add nothing to the `PATH`.
    #[track_caller]
    fn expect_refusal(&self, url: &str, sha256: &str, texts: &[&str]) {
        self.download(url, sha256).expect_refusal(texts);
        STEPS
            .run_with(&self.dir, "print_path_and_temporary_files")
            .expect_exact_stdout("");
    }
}

fn action_puts_ferry_on_the_path() {
    let runner = GithubRunner::new();
    runner
        // The action must accept a checksum in upper case too.
        .download(&runner.archive_url, &runner.archive_sha256.to_uppercase())
        .expect_status(0);
    STEPS
        .run_with(&runner.dir, "run_ferry_from_the_path")
        .expect_exact_stdout("the unpacked ferry\n");
}

fn action_refuses_bad_input() {
    let runner = GithubRunner::new();
    let url = &runner.archive_url;
    let sha256 = &runner.archive_sha256;
    // The arguments of `expect_refusal` are the URL, the SHA-256, and what the error must contain.
    runner.expect_refusal(url, &"0".repeat(64), &["SHA-256", sha256]);
    runner.expect_refusal(url, "", &["64 hexadecimal digits"]);
    runner.expect_refusal(
        url,
        &format!("{sha256}  bundle.tar.zst"),
        &["64 hexadecimal digits"],
    );
    runner.expect_refusal("", sha256, &["URL is empty"]);
    runner.expect_refusal(&format!("{url}.missing"), sha256, &["cannot download"]);

    // If the action let a shell expand an input, this would make the file `ran`.
    let substitution = "$(touch${IFS}ran)";
    runner.expect_refusal(
        &format!("{url}{substitution}"),
        sha256,
        &["cannot download"],
    );
    runner.expect_refusal(url, substitution, &["64 hexadecimal digits"]);
    assert!(
        !runner.dir.path().join("ran").exists(),
        "an input was run as a command"
    );
}

/// The commands of the CI job in the section `heading` of `Documentation/guides/ci.rst`: the items
/// of its YAML lists.
fn commands_of_job(heading: &str) -> Vec<String> {
    let page = read("Documentation/guides/ci.rst");
    let (_, from_underline) = page
        .split_once(&format!("\n{heading}\n="))
        .expect("the page has no such heading");
    let mut commands = Vec::new();
    for line in from_underline.lines().skip(1) {
        let is_next_underline = line.starts_with('=');
        if is_next_underline {
            break;
        }
        let Some(item) = line.trim_start().strip_prefix("- ") else {
            continue;
        };
        if !item.starts_with("uses: ") {
            commands.push(item.trim_start_matches("run: ").into());
        }
    }
    commands
}

/// GitLab's job works with the real archive, and ends with the same commands as GitHub's.
fn jobs_of_the_manual() {
    let mut commands = commands_of_job("GitLab");
    assert!(
        commands.ends_with(&commands_of_job("GitHub Actions")),
        "the two jobs differ"
    );
    // The step's sandbox has no network, but has the host's curl and zstd. So the job need not
    // install them.
    commands.retain(|command| !command.starts_with("apt-get "));

    let dir = scratch();
    let job = format!("BUNDLE_URL=file:///archive\n{}\n", commands.join("\n"));
    fs::write(dir.path().join("job"), job).expect("cannot write the job");
    symlink(bundle::archive(), dir.path().join("archive")).expect("cannot make a link");
    // The job runs its sample five times in two guests, so its report has ten test cases.
    let outcome = STEPS
        .run_with(&dir, "run_job_and_count_its_test_cases")
        .expect_stdout_count("verified 2000 messages", 5);
    assert!(outcome.stdout.ends_with("\n10\n"), "{outcome}");
}

/// Calls `add`, whose tests are skipped unless the host has curl and zstd, which the recipes take
/// from their CI service's image.
fn with_curl_and_zstd(plan: &mut Plan, add: impl FnOnce(&mut Plan)) {
    let is_installed = |program| Command::new(program).arg("--version").output().is_ok();
    if is_installed("curl") && is_installed("zstd") {
        add(plan);
    } else {
        plan.skip("curl or zstd is not installed", add);
    }
}

/// Adds this file's tests of `make test` to `plan`, the runner's list of tests.
pub(crate) fn plan(plan: &mut Plan) {
    with_curl_and_zstd(plan, |plan| {
        add_tests!(
            plan,
            "recipes",
            [action_puts_ferry_on_the_path, action_refuses_bad_input]
        );
    });
}

/// Adds this file's tests of `make stress PART=install`.
pub(crate) fn stress(plan: &mut Plan) {
    with_curl_and_zstd(plan, |plan| {
        add_tests!(plan, "stress/recipes", [jobs_of_the_manual]);
    });
}
