// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Generates the bindings to libibverbs' interface for providers, and compiles `src/helpers.c`.
//!
//! rdma-core does not install the headers of that interface, so they are taken from its source
//! tree, which the variable `RDMA_CORE` names.

use std::{
    env,
    error::Error,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const DEFAULT_RDMA_CORE: &str = "/usr/src/rdma-core";
/// For each supported release of rdma-core, a line with its number and that of its private ABI,
/// which is its interface for providers.
const SUPPORTED_RELEASES: &str = include_str!("releases");
const HELPERS: &str = "src/helpers.c";
/// Ferry's own headers.
const INCLUDE_DIR: &str = "../../include";
/// The C items that bindgen translates, along with the types that they refer to.
const ALLOWED_ITEMS: &str = "_?(ibv|IBV|verbs|VERBS|ferry|FERRY|ferrydv|FERRYDV)_.*";

/// A release of rdma-core that libferry can be built for.
#[derive(Clone, Copy)]
struct Release {
    /// The major number of its version.
    number: &'static str,
    /// The version of its interface for providers, `IBVERBS_PABI_VERSION`.
    private_abi: &'static str,
}

fn supported_releases() -> Vec<Release> {
    let mut releases = Vec::new();
    for line in SUPPORTED_RELEASES.lines() {
        if line.starts_with('#') {
            continue;
        }
        if let Some((number, private_abi)) = line.split_once(' ') {
            releases.push(Release {
                number,
                private_abi,
            });
        }
    }
    releases
}

/// Returns the value from the line `set(NAME "VALUE")` of a `CMakeLists.txt`, or `?` if it has
/// none.
fn cmake_setting<'a>(cmake_lists: &'a str, name: &str) -> &'a str {
    let prefix = format!("set({name} \"");
    let value = cmake_lists
        .lines()
        .find_map(|line| line.strip_prefix(&prefix)?.split('"').next());
    value.unwrap_or("?")
}

/// Returns the release of the source tree `rdma_core`, or fails if that is not a supported one.
fn find_release(rdma_core: &Path) -> Result<Release> {
    let dir = rdma_core.display();
    let path = rdma_core.join("CMakeLists.txt");
    println!("cargo::rerun-if-changed={}", path.display());
    let cmake_lists = fs::read_to_string(&path)
        .map_err(|_| format!("{dir} is not rdma-core's source; name that with RDMA_CORE"))?;
    let version = cmake_setting(&cmake_lists, "PACKAGE_VERSION");
    let private_abi = cmake_setting(&cmake_lists, "IBVERBS_PABI_VERSION");
    let number = version.split('.').next().unwrap_or_default();

    let mut supported = Vec::new();
    for release in supported_releases() {
        if release.number == number && release.private_abi == private_abi {
            return Ok(release);
        }
        supported.push(format!(
            "{} with private ABI {}",
            release.number, release.private_abi
        ));
    }
    let message = format!(
        "{dir} is rdma-core {version} with private ABI {private_abi}, but libferry supports only \
         rdma-core {}",
        supported.join(", and ")
    );
    Err(message.into())
}

/// Runs `command`, and fails unless it succeeds.
fn run(command: &mut Command) -> Result {
    let program = command.get_program().to_string_lossy().into_owned();
    let status = command
        .status()
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    if !status.success() {
        return Err(format!("{program} failed").into());
    }
    Ok(())
}

/// Returns a command for the program that the environment `variable` names, or else for `default`.
fn tool(variable: &str, default: &str) -> Command {
    println!("cargo::rerun-if-env-changed={variable}");
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

/// Fills `dir` with the headers of `rdma_core`, under the names that its own build gives them.
fn stage_headers(rdma_core: &Path, release: Release, dir: &Path) -> Result {
    /// Pairs of a path in `dir` and the path in the source tree that it links to.
    const LINKS: [(&str, &str); 9] = [
        ("ccan", "ccan"),
        ("infiniband/cmd_ioctl.h", "libibverbs/cmd_ioctl.h"),
        ("infiniband/driver.h", "libibverbs/driver.h"),
        (
            "infiniband/ib_user_ioctl_verbs.h",
            "kernel-headers/rdma/ib_user_ioctl_verbs.h",
        ),
        ("infiniband/kern-abi.h", "libibverbs/kern-abi.h"),
        ("infiniband/verbs.h", "libibverbs/verbs.h"),
        ("infiniband/verbs_api.h", "libibverbs/verbs_api.h"),
        ("rdma", "kernel-headers/rdma"),
        ("util", "util"),
    ];

    // The directory exists only if the script has run before, so an error is ignored.
    let _ = fs::remove_dir_all(dir);
    fs::create_dir_all(dir.join("infiniband"))?;
    for (link, target) in LINKS {
        symlink(rdma_core.join(target), dir.join(link))?;
    }

    // rdma-core's headers include the `config.h` that its CMake would generate. These are the
    // settings that they and `helpers.c` need.
    let config = format!(
        "#define IBVERBS_PABI_VERSION {}\n\
         #define RDMA_CORE_RELEASE {}\n\
         #define HAVE_BUILTIN_TYPES_COMPATIBLE_P 1\n\
         #define HAVE_STATEMENT_EXPR 1\n\
         #define HAVE_TYPEOF 1\n",
        release.private_abi, release.number
    );
    fs::write(dir.join("config.h"), config)?;

    // rdma-core's build generates the macros behind its uverbs command structures from the kernel's
    // header, so its generator is run here too.
    fs::create_dir(dir.join("kernel-abi"))?;
    run(Command::new("python3")
        .arg(rdma_core.join("buildlib/make_abi_structs.py"))
        .arg(dir.join("rdma/ib_user_verbs.h"))
        .arg(dir.join("kernel-abi/ib_user_verbs.h")))
}

/// Runs bindgen on `header` with one more `option`, and gives the path of the result to the crate
/// in the environment `variable`.
fn generate_bindings(
    header: &str,
    option: &str,
    variable: &str,
    cflags: &[String],
    out_dir: &Path,
) -> Result {
    let bindings = out_dir.join(variable.to_lowercase()).with_extension("rs");
    run(tool("BINDGEN", "bindgen")
        .arg(header)
        .arg(option)
        .args(["--allowlist-item", ALLOWED_ITEMS])
        .arg("--rust-target=1.82")
        .arg("--no-derive-debug")
        .arg("--no-prepend-enum-name")
        .arg("--no-doc-comments")
        .arg("--wrap-unsafe-ops")
        .arg("--output")
        .arg(&bindings)
        .arg("--")
        .args(cflags))?;
    println!("cargo::rustc-env={variable}={}", bindings.display());
    Ok(())
}

/// Compiles `helpers.c` to a static library, and has cargo link that.
fn compile_helpers(cflags: &[String], out_dir: &Path) -> Result {
    let object = out_dir.join("helpers.o");
    run(tool("CC", "cc")
        .args(["-O2", "-fPIC", "-Wall", "-Wextra", "-Werror"])
        .args(["-c", HELPERS, "-o"])
        .arg(&object)
        .args(cflags))?;
    run(tool("AR", "ar")
        .arg("crs")
        .arg(out_dir.join("libhelpers.a"))
        .arg(&object))?;
    println!("cargo::rustc-link-search={}", out_dir.display());
    println!("cargo::rustc-link-lib=static=helpers");
    Ok(())
}

fn build() -> Result {
    println!("cargo::rerun-if-changed={HELPERS}");
    println!("cargo::rerun-if-changed={INCLUDE_DIR}");
    println!("cargo::rerun-if-env-changed=RDMA_CORE");
    let rdma_core = PathBuf::from(env::var_os("RDMA_CORE").unwrap_or(DEFAULT_RDMA_CORE.into()));
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    let headers_dir = out_dir.join("include");
    let release = find_release(&rdma_core)?;
    stage_headers(&rdma_core, release, &headers_dir)?;

    let cflags = [
        format!("-isystem{}", headers_dir.display()),
        format!("-I{INCLUDE_DIR}"),
        format!("-I{INCLUDE_DIR}/uapi"),
    ];
    // For `src/bindings.rs`.
    generate_bindings(
        HELPERS,
        "--with-derive-default",
        "FERRY_BINDINGS",
        &cflags,
        &out_dir,
    )?;
    // For `scripts/check_abi.rs`.
    generate_bindings(
        &format!("{INCLUDE_DIR}/uapi/rdma/ferry-abi.h"),
        "--no-layout-tests",
        "FERRY_ABI_BINDINGS",
        &cflags,
        &out_dir,
    )?;
    compile_helpers(&cflags, &out_dir)
}

fn main() -> ExitCode {
    // Returning the error from `main` would print it in quotes, with its `Debug` format.
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
