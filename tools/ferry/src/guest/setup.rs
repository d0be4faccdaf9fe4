// SPDX-License-Identifier: GPL-2.0

//! Gives a guest its name, its network and its RDMA device.

use super::{cpus, early, job::Context, modules, mounts, mpi, netlink, owners, provider};
use crate::{
    cli::{self, Device},
    wire::{Boot, PATH},
};
use anyhow::{Context as _, Result, anyhow};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::{
    fs, io,
    net::Ipv4Addr,
    path::{Path, PathBuf},
    thread,
};

const DEVICES: &str = "/sys/class/infiniband";
/// Emulated, the string functions that use AVX2 are slower than the older ones.
const PREFER_SSE: &str = "glibc.cpu.hwcaps=-AVX_Fast_Unaligned_Load";

/// From a range that is reserved for examples, and so is no real network's.
fn address(rank: usize) -> Ipv4Addr {
    Ipv4Addr::new(192, 0, 2, rank as u8 + 1)
}

/// In a user's root the file may be a link to nowhere.
fn replace(path: &str, text: &str) -> Result<()> {
    let _ = (fs::create_dir_all("/etc"), fs::remove_file(path));
    fs::write(path, text).with_context(|| format!("cannot write {path}"))
}

fn set_up_network(boot: &Boot) -> Result<()> {
    rustix::system::sethostname(format!("guest{}", boot.rank).as_bytes())?;
    let mut hosts = String::from("127.0.0.1 localhost\n::1 localhost\n");
    hosts.extend((0..boot.guests).map(|rank| format!("{} guest{rank}\n", address(rank))));
    replace("/etc/hosts", &hosts)?;
    replace("/etc/resolv.conf", "")?;
    // No other guest can have these addresses, and looking for one takes a second.
    // A kernel without IPv6 has no such file.
    let _ = fs::write("/proc/sys/net/ipv6/conf/eth0/accept_dad", "0");
    netlink::bring_up("lo", None)
        .and_then(|()| netlink::add_address("eth0", address(boot.rank), 24))
        .and_then(|()| netlink::bring_up("eth0", Some(boot.mtu)))
        .context("cannot set the network up")
}

fn set_up_device(boot: &Boot) -> Result<()> {
    modules::load(&boot.module)?;
    if matches!(boot.device, Device::Rxe | Device::Siw) {
        let kind = cli::name(&boot.device);
        netlink::add_rdma_link(&format!("{kind}0"), &kind, "eth0")
            .with_context(|| format!("cannot add {kind}0"))?;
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
    boot.modules.iter().try_for_each(|name| modules::load(name))?;
    cpus::start()?;
    let libibverbs = boot.libibverbs.clone();
    let core = thread::spawn(move || {
        early::load_late_modules()?;
        provider::link("ferry".as_ref(), "/usr/local/bin/ferry-rsh".as_ref())?;
        provider::install(&libibverbs)
    });
    mounts::add_optional()?;
    set_up_network(boot)?;
    core.join().map_err(|_| anyhow!("cannot load the RDMA core"))??;
    owners::restore()?;
    set_up_device(boot)?;
    fs::create_dir_all("/root")?;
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
