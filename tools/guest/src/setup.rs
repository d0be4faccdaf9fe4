// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Makes a guest ready for commands: its network, its RDMA device and their environment.

use super::{
    check, cpus, device_nodes, inode_cache, job::Context, modules, mounts, mpi, netlink, network,
    provider, retry::retry,
};
use anyhow::{Context as _, Result, anyhow, ensure};
use ferry_protocol::wire::{Boot, Device, PATH};
use rustix::process::{Resource, Rlimit, setrlimit};
use std::{ffi::OsString, fs, io, path::PathBuf, thread};

const DEVICES: &str = "/sys/class/infiniband";
/// Emulated, the string functions that use AVX2 are slower than the older ones.
const PREFER_SSE: &str = "glibc.cpu.hwcaps=-AVX_Fast_Unaligned_Load";

fn set_up_devices(boot: &Boot) -> Result<()> {
    modules::load(&[boot.module.clone()])?;
    let kind = boot.device.name();
    for unit in (0..boot.nics).filter(|_| matches!(boot.device, Device::Rxe | Device::Siw)) {
        netlink::add_rdma_link(&format!("{kind}{unit}"), kind, &format!("eth{unit}"))
            .with_context(|| format!("cannot add {kind}{unit}"))?;
    }
    let devices = Vec::from_iter(fs::read_dir(DEVICES)?.flatten());
    ensure!(!devices.is_empty(), "the driver made no RDMA device");
    let (made, wanted) = (devices.len(), boot.nics);
    ensure!(
        made >= wanted,
        "the driver made only {made} of {wanted} RDMA devices"
    );
    devices.iter().try_for_each(|device| {
        let active =
            || match fs::read_to_string(device.path().join("ports/1/state"))?.contains("ACTIVE") {
                true => Ok(()),
                false => Err(io::ErrorKind::NotConnected.into()),
            };
        retry(io::ErrorKind::NotConnected, active).context("the RDMA port did not become active")
    })
}

pub(super) fn set_up(boot: &Boot) -> Result<Context> {
    // Booting was kept quiet for speed. From here on the host sees all but debugging messages.
    fs::write("/proc/sys/kernel/printk", "7")?;
    setrlimit(
        Resource::Memlock,
        Rlimit {
            current: None,
            maximum: None,
        },
    )?;
    modules::load(&boot.modules)?;
    let rdma_modules = boot.rdma_modules.clone();
    let libibverbs = boot.libibverbs.clone().map(PathBuf::from);
    let core = thread::spawn(move || {
        modules::load(&rdma_modules)?;
        provider::install(&libibverbs)
    });
    if let Some(open_files) = boot.root_open_files {
        inode_cache::limit(open_files);
    }
    mounts::add_optional()?;
    device_nodes::make()?;
    network::set_up(boot)?;
    core.join()
        .map_err(|_| anyhow!("cannot load the RDMA core"))??;
    // Loading a module waits for every CPU many times, and on a busy host each has to wait for a
    // core. Only the driver needs to see them all, since it has a completion vector for each.
    cpus::start()?;
    set_up_devices(boot)?;
    fs::create_dir_all("/root")?;
    let mut environment = mpi::set_up(boot)?;
    if boot.is_checked {
        environment.extend(check::start().context("cannot set --check up")?);
    }
    mounts::share(&boot.shares)?;
    environment.extend([
        ("PATH", format!("{PATH}:{}", provider::COMMANDS)),
        ("HOME", "/root".into()),
        ("USER", "root".into()),
        ("LANG", "C.UTF-8".into()),
        ("FERRY_RANK", boot.rank.to_string()),
        ("FERRY_GUESTS", boot.guests.to_string()),
    ]);
    environment.extend((!boot.kvm).then(|| ("GLIBC_TUNABLES", PREFER_SSE.into())));
    let own = environment
        .into_iter()
        .map(|(name, value)| (name.into(), OsString::from(value)));
    let environment = own.chain(boot.environment.iter().cloned()).collect();
    Ok(Context {
        environment,
        shares: boot.shares.clone(),
        has_failed: false.into(),
    })
}
