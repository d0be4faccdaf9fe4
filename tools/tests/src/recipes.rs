// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The recipes for CI: the composite action, and the jobs of the manual.

use crate::{
    bundle,
    ferry::{Outcome, outcome, scratch, shell},
    plan::Plan,
    refusal::expect_refusal,
};
use std::{env, fs, path::Path, process::Command};
use tempfile::TempDir;

/// What a runner gives the action, and a small archive that is laid out as a bundle is.
struct Runner {
    dir: TempDir,
    url: String,
    sha256: String,
}

/// The first `run` block of the action is its download. The second changes the host, and is not run.
const PREPARE_RUNNER: &str = r#"
    awk '/run: \|$/ { inside = 1; next } inside && !NF { exit } inside' action.yml >"$dir/step"
    cd "$dir"
    mkdir -p temp ferry-1-x86_64/bin
    printf '#!/bin/sh\necho the unpacked ferry\n' >ferry-1-x86_64/bin/ferry
    chmod +x ferry-1-x86_64/bin/ferry
    tar --create --zstd --file bundle.tar.zst ferry-1-x86_64
    touch path
    sha256sum <bundle.tar.zst | cut -c-64"#;

fn file_url(path: &Path) -> String {
    format!("file://{}", path.display()).replace(' ', "%20")
}

impl Runner {
    fn new() -> Self {
        let dir = scratch();
        let sha256 = shell(dir.path(), PREPARE_RUNNER).out.trim_end().into();
        let url = file_url(&dir.path().join("bundle.tar.zst"));
        Self { dir, url, sha256 }
    }

    /// Runs the action's download step as GitHub does.
    fn download(&self, url: &str, sha256: &str) -> Outcome {
        let dir = self.dir.path();
        let mut step = Command::new("bash");
        step.args(["--noprofile", "--norc", "-eo", "pipefail", "step"])
            .current_dir(dir);
        step.env(
            "GITHUB_ACTION_PATH",
            env::current_dir().expect("the checkout is gone"),
        );
        step.env("GITHUB_PATH", dir.join("path"))
            .env("RUNNER_TEMP", dir.join("temp"));
        outcome(step.env("BUNDLE_URL", url).env("BUNDLE_SHA256", sha256))
    }

    /// The step must refuse, and leave no file and no directory on the `PATH`.
    #[track_caller]
    fn expect_refusal(&self, url: &str, sha256: &str, words: &[&str]) {
        expect_refusal(&self.download(url, sha256), words);
        let left = shell(
            self.dir.path(),
            r#"cat "$dir/path"; find "$dir/temp" ! -type d"#,
        );
        assert_eq!(left.out, "");
    }
}

fn action_puts_ferry_on_the_path() {
    let runner = Runner::new();
    runner
        .download(&runner.url, &runner.sha256.to_uppercase())
        .expect_status(0);
    let next_step = shell(runner.dir.path(), r#"PATH=$(cat "$dir/path") ferry"#);
    assert_eq!(next_step.out, "the unpacked ferry\n");
}

fn action_refuses_bad_input() {
    let runner = Runner::new();
    let Runner { url, sha256, .. } = &runner;
    runner.expect_refusal(url, &"0".repeat(64), &["SHA-256", sha256]);
    runner.expect_refusal(url, "", &["64 hexadecimal digits"]);
    runner.expect_refusal(
        url,
        &format!("{sha256}  bundle.tar.zst"),
        &["64 hexadecimal digits"],
    );
    runner.expect_refusal("", sha256, &["URL is empty"]);
    runner.expect_refusal(&format!("{url}.missing"), sha256, &["cannot download"]);

    let command = "$(touch${IFS}ran)";
    runner.expect_refusal(&format!("{url}{command}"), sha256, &["cannot download"]);
    runner.expect_refusal(url, command, &["64 hexadecimal digits"]);
    assert!(
        !runner.dir.path().join("ran").exists(),
        "an input was run as a command"
    );
}

/// The commands of the job under `heading` in the manual.
fn commands_of_job(heading: &str) -> Vec<String> {
    let manual = fs::read_to_string("Documentation/guides/ci.rst").expect("cannot read the manual");
    let (_, section) = manual
        .split_once(&format!("\n{heading}\n="))
        .expect("no such heading");
    let lines = section
        .lines()
        .skip(1)
        .take_while(|line| !line.starts_with('='));
    let items = lines.filter_map(|line| line.trim_start().strip_prefix("- "));
    let commands = items.filter(|item| !item.starts_with("uses: "));
    commands
        .map(|item| item.trim_start_matches("run: ").into())
        .collect()
}

/// Runs GitLab's job on the real archive, in a root whose `/usr/local` and `/tmp` are the test's.
fn jobs_of_the_manual() {
    let mut commands = commands_of_job("GitLab");
    assert!(
        commands.ends_with(&commands_of_job("GitHub Actions")),
        "the two jobs differ"
    );
    commands.retain(|command| !command.starts_with("apt-get "));

    let dir = scratch();
    let job = format!("BUNDLE_URL=file:///archive\n{}\n", commands.join("\n"));
    fs::write(dir.path().join("job"), job).expect("cannot write the job");
    std::os::unix::fs::symlink(bundle::archive(), dir.path().join("archive")).expect("cannot link");
    let run = r#"
        mkdir "$dir/local" "$dir/tmp" "$dir/project"
        cp samples/srd_transfer.c "$dir/project"
        sha256=$(cut -c-64 "$(readlink "$dir/archive").sha256")
        tools/tests/bwrap --die-with-parent --unshare-all --unshare-user --disable-userns --uid 0 --gid 0 \
            --ro-bind /usr /usr --ro-bind /etc /etc --symlink usr/bin /bin --symlink usr/lib /lib \
            --symlink usr/lib64 /lib64 --dev /dev --proc /proc --dir /root \
            --bind "$dir/local" /usr/local --bind "$dir/tmp" /tmp --bind "$dir/project" /project \
            --ro-bind "$dir/archive" /archive --ro-bind "$dir/job" /job --chdir /project --cap-drop ALL \
            --clearenv --setenv PATH /usr/local/bin:/usr/bin --setenv HOME /root \
            --setenv BUNDLE_SHA256 "$sha256" bash -eo pipefail /job
        grep -c '<testcase name="guest' "$dir/project/ferry.xml""#;
    let result = shell(dir.path(), run);
    assert!(
        result.out.matches("verified 2000 messages").count() == 5,
        "{result}"
    );
    assert!(result.out.ends_with("\n10\n"), "{result}");
}

/// The recipes take these two programs from their CI service's image.
fn with_curl_and_zstd(plan: &mut Plan, add: impl FnOnce(&mut Plan)) {
    let is_installed = |program| Command::new(program).arg("--version").output().is_ok();
    if is_installed("curl") && is_installed("zstd") {
        add(plan);
    } else {
        plan.skip("curl or zstd is not installed", add);
    }
}

pub(crate) fn plan(plan: &mut Plan) {
    with_curl_and_zstd(plan, |plan| {
        plan.test(
            "recipes/action_puts_ferry_on_the_path",
            action_puts_ferry_on_the_path,
        );
        plan.test("recipes/action_refuses_bad_input", action_refuses_bad_input);
    });
}

pub(crate) fn stress(plan: &mut Plan) {
    with_curl_and_zstd(plan, |plan| {
        plan.test("stress/recipes/jobs_of_the_manual", jobs_of_the_manual);
    });
}
