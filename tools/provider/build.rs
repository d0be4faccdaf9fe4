// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Generates bindings to the headers that rdma-core keeps for its providers, and compiles
//! `helpers.c`. `RDMA_CORE` names rdma-core's source.

use std::{
    env,
    error::Error,
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, ExitCode},
};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const DEFAULT_SOURCE: &str = "/usr/src/rdma-core";
const RELEASES: &str = include_str!("releases");
const HELPERS: &str = "src/helpers.c";
const INCLUDE: &str = "../../include";
const ITEMS: &str = "_?(ibv|IBV|verbs|VERBS|ferry|FERRY|ferrydv|FERRYDV)_.*";

fn run(command: &mut Command) -> Result {
    let program = command.get_program().to_string_lossy().into_owned();
    let status = command
        .status()
        .map_err(|why| format!("cannot run {program}: {why}"))?;
    status
        .success()
        .then_some(())
        .ok_or_else(|| format!("{program} failed").into())
}

fn tool(variable: &str, default: &str) -> Command {
    println!("cargo::rerun-if-env-changed={variable}");
    Command::new(env::var_os(variable).unwrap_or(default.into()))
}

/// Returns the release and its private ABI.
fn check_version(source: &Path) -> Result<(&'static str, &'static str)> {
    let (file, dir) = (source.join("CMakeLists.txt"), source.display());
    println!("cargo::rerun-if-changed={}", file.display());
    let text = fs::read_to_string(&file)
        .map_err(|_| format!("{dir} is not rdma-core's source; name that with RDMA_CORE"))?;
    let setting = |name: &str| {
        let start = format!("set({name} \"");
        text.lines()
            .find_map(|line| line.strip_prefix(&start)?.split('"').next())
            .unwrap_or("?")
    };
    let (version, abi) = (setting("PACKAGE_VERSION"), setting("IBVERBS_PABI_VERSION"));
    let known = RELEASES.lines().filter(|line| !line.starts_with('#'));
    let known = Vec::from_iter(known.filter_map(|line| line.split_once(' ')));
    let wanted = (version.split('.').next().unwrap_or_default(), abi);
    known
        .iter()
        .copied()
        .find(|&pair| pair == wanted)
        .ok_or_else(|| {
            let names = known
                .iter()
                .map(|(release, abi)| format!("{release} with private ABI {abi}"));
            format!(
                "{dir} is rdma-core {version} with private ABI {abi}, but libferry supports only \
             rdma-core {}",
                Vec::from_iter(names).join(", and ")
            )
            .into()
        })
}

/// Lays the headers out as rdma-core's own build would.
fn stage_headers(source: &Path, dir: &Path, (release, abi): (&str, &str)) -> Result {
    let _ = fs::remove_dir_all(dir);
    fs::create_dir_all(dir.join("kernel-abi"))?;
    fs::create_dir(dir.join("infiniband"))?;
    for name in [
        "cmd_ioctl.h",
        "driver.h",
        "kern-abi.h",
        "verbs.h",
        "verbs_api.h",
    ] {
        symlink(
            source.join("libibverbs").join(name),
            dir.join("infiniband").join(name),
        )?;
    }
    let name = "ib_user_ioctl_verbs.h";
    symlink(
        source.join("kernel-headers/rdma").join(name),
        dir.join("infiniband").join(name),
    )?;
    for (name, target) in [
        ("ccan", "ccan"),
        ("util", "util"),
        ("rdma", "kernel-headers/rdma"),
    ] {
        symlink(source.join(target), dir.join(name))?;
    }
    let config = format!(
        "#define IBVERBS_PABI_VERSION {abi}\n\
         #define RDMA_CORE_RELEASE {release}\n\
         #define HAVE_BUILTIN_TYPES_COMPATIBLE_P 1\n\
         #define HAVE_STATEMENT_EXPR 1\n\
         #define HAVE_TYPEOF 1\n"
    );
    fs::write(dir.join("config.h"), config)?;
    run(Command::new("python3")
        .arg(source.join("buildlib/make_abi_structs.py"))
        .args(["rdma", "kernel-abi"].map(|part| dir.join(part).join("ib_user_verbs.h"))))
}

fn build() -> Result {
    for input in [HELPERS, INCLUDE] {
        println!("cargo::rerun-if-changed={input}");
    }
    println!("cargo::rerun-if-env-changed=RDMA_CORE");
    let source = PathBuf::from(env::var_os("RDMA_CORE").unwrap_or(DEFAULT_SOURCE.into()));
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let headers = out.join("include");
    stage_headers(&source, &headers, check_version(&source)?)?;

    let flags = [
        format!("-isystem{}", headers.display()),
        format!("-I{INCLUDE}"),
        format!("-I{INCLUDE}/uapi"),
    ];
    let user_abi = format!("{INCLUDE}/uapi/rdma/ferry-abi.h");
    for (variable, header, options) in [
        ("FERRY_BINDINGS", HELPERS, "--with-derive-default"),
        ("FERRY_ABI_BINDINGS", &user_abi, "--no-layout-tests"),
    ] {
        let bindings = out.join(variable.to_lowercase()).with_extension("rs");
        run(tool("BINDGEN", "bindgen")
            .args([
                header,
                options,
                "--allowlist-item",
                ITEMS,
                "--rust-target=1.82",
            ])
            .args([
                "--no-derive-debug",
                "--no-prepend-enum-name",
                "--no-doc-comments",
            ])
            .args(["--wrap-unsafe-ops", "--output"])
            .arg(&bindings)
            .arg("--")
            .args(&flags))?;
        println!("cargo::rustc-env={variable}={}", bindings.display());
    }

    let object = out.join("helpers.o");
    run(tool("CC", "cc")
        .args([
            "-O2", "-fPIC", "-Wall", "-Wextra", "-Werror", "-c", HELPERS, "-o",
        ])
        .arg(&object)
        .args(&flags))?;
    run(tool("AR", "ar")
        .arg("crs")
        .arg(out.join("libhelpers.a"))
        .arg(&object))?;
    println!("cargo::rustc-link-search={}", out.display());
    println!("cargo::rustc-link-lib=static=helpers");
    Ok(())
}

fn main() -> ExitCode {
    match build() {
        Ok(()) => ExitCode::SUCCESS,
        Err(why) => {
            eprintln!("{why}");
            ExitCode::FAILURE
        }
    }
}
