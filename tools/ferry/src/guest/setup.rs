// SPDX-License-Identifier: GPL-2.0

//! Gives a guest its name, its network and its RDMA device.

use super::{cpus, early, job::Context, mounts, mpi, owners};
use crate::{cli::Device, wire::Boot};
use anyhow::{Context as _, Result, anyhow, ensure};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::{
    fs,
    io::{self, Write},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
};
use walkdir::WalkDir;

const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin";
const DEVICES: &str = "/sys/class/infiniband";
/// Where the host puts the files of `libferry`.
const PROVIDER: &str = "/opt/ferry";
/// Emulated, the string functions that use AVX2 are slower than the older ones.
const PREFER_SSE: &str = "glibc.cpu.hwcaps=-AVX_Fast_Unaligned_Load";

/// From a range that is reserved for examples, and so is no real network's.
fn address(rank: usize) -> String {
    format!("192.0.2.{}", rank + 1)
}

fn run(program: &str, arguments: &[&str], input: &str) -> Result<()> {
    let mut command = Command::new(program);
    command.args(arguments).env("PATH", PATH).stdin(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    child.stdin.take().map(|mut stdin| stdin.write_all(input.as_bytes())).transpose()?;
    let output = child.wait_with_output()?;
    ensure!(
        output.status.success(),
        "{program}: {}",
        String::from_utf8_lossy(&output.stderr).trim()
    );
    Ok(())
}

fn set_up_network(boot: &Boot) -> Result<()> {
    rustix::system::sethostname(format!("guest{}", boot.rank).as_bytes())?;
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    hosts.extend((0..boot.guests).map(|rank| format!("{} guest{rank}\n", address(rank))));
    fs::write("/etc/hosts", hosts)?;
    fs::write("/etc/resolv.conf", "")?;
    // No other guest can have these addresses, and looking for one takes a second.
    // A kernel without IPv6 has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/accept_dad", "0");
    let (address, mtu) = (address(boot.rank), boot.mtu);
    let script =
        format!("link set lo up\naddress add {address}/24 dev eth0\nlink set eth0 mtu {mtu} up\n");
    run("ip", &["-batch", "-"], &script)
}

/// Makes `libferry` look installed.
fn link_provider() -> Result<()> {
    for entry in WalkDir::new(PROVIDER) {
        let entry = entry?;
        let place = Path::new("/").join(entry.path().strip_prefix(PROVIDER)?);
        match entry.file_type().is_dir() {
            true => fs::create_dir_all(&place),
            false => symlink(entry.path(), &place),
        }
        .with_context(|| format!("cannot make {}", place.display()))?;
    }
    Ok(())
}

fn set_up_device(boot: &Boot) -> Result<()> {
    run("modprobe", &[&boot.module], "")?;
    match boot.device {
        Device::Efa | Device::Roce => {}
        Device::Rxe => run("rdma", &["link", "add", "rxe0", "type", "rxe", "netdev", "eth0"], "")?,
        Device::Siw => run("rdma", &["link", "add", "siw0", "type", "siw", "netdev", "eth0"], "")?,
    }
    let device =
        fs::read_dir(DEVICES)?.flatten().next().context("the driver made no RDMA device")?;
    let active =
        || match fs::read_to_string(device.path().join("ports/1/state"))?.contains("ACTIVE") {
            true => Ok(()),
            false => Err(io::ErrorKind::NotConnected.into()),
        };
    super::retry(io::ErrorKind::NotConnected, active).context("the RDMA port did not become active")
}

pub(super) fn set_up(boot: &Boot) -> Result<Context> {
    // Booting was kept quiet for speed. From here on the host sees all but debugging messages.
    fs::write("/proc/sys/kernel/printk", "7")?;
    setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })?;
    let modules = ["--all"].into_iter().chain(boot.modules.iter().map(String::as_str));
    if !boot.modules.is_empty() {
        run("modprobe", &Vec::from_iter(modules), "")?;
    }
    cpus::start()?;
    let core = thread::spawn(|| early::load_late_modules().and_then(|()| link_provider()));
    mounts::add_optional()?;
    set_up_network(boot)?;
    core.join().map_err(|_| anyhow!("cannot load the RDMA core"))??;
    owners::restore()?;
    set_up_device(boot)?;
    let share = boot.share.as_deref().map(Path::new);
    share.map(mounts::share).transpose()?;
    let mut environment = mpi::set_up(boot)?;
    environment.extend([
        ("PATH", PATH.into()),
        ("HOME", "/root".into()),
        ("USER", "root".into()),
        ("LANG", "C.UTF-8".into()),
        ("FERRY_RANK", boot.rank.to_string()),
        ("FERRY_GUESTS", boot.guests.to_string()),
    ]);
    environment.extend((!boot.kvm).then(|| ("GLIBC_TUNABLES", PREFER_SSE.into())));
    Ok(Context { environment, directory: share.map_or(PathBuf::from("/root"), Path::to_owned) })
}
