// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The boot parameters of the guests' kernel. Most of them only make an emulated CPU boot faster.

use crate::cpu;
use ferry_protocol::wire::INIT_VARIABLE;
use ferry_setup::Config;

/// The kernel's default `CONFIG_HZ`, for a configuration that does not give one.
const DEFAULT_HZ: u64 = 250;

/// The parameters for every guest, under KVM or not.
const ALWAYS: &[&str] = &[
    "console=ttyS0",
    // Only warnings and worse reach the serial console, which is slow.
    "loglevel=5",
    // An oops reboots the guest at once, which ends QEMU, since QEMU has `-no-reboot`.
    "oops=panic",
    "panic=-1",
    // On a busy host, the kernel's checks of its clocks fail for no good reason.
    "no_timer_check",
    "tsc=reliable",
    // `ferry gdb` needs the addresses of the kernel's symbols.
    "nokaslr",
    // The guest has one serial port, so the kernel need not probe for others.
    "8250.nr_uarts=1",
];

/// Turns off what a distribution's kernel does that is slow on an emulated CPU, and that no test
/// needs.
const FOR_TCG: &[&str] = &[
    // Hardening.
    "mitigations=off",
    "randomize_kstack_offset=off",
    "hardened_usercopy=off",
    "lsm=landlock,bpf",
    "audit=0",
    // Self-tests and monitoring.
    "nowatchdog",
    "cryptomgr.notests",
    "damon_stat.enabled=0",
    // Huge pages that no program has asked for.
    "transparent_hugepage=madvise",
    // Details of tracing, one more self-test, and the keys for the signatures of modules.
    "initcall_blacklist=btf_module_init,trace_eval_init,ftrace_check_for_weak_functions,\
        crypto_kdf108_init,load_system_certificate_list",
    // Ferry's agent in the guest starts the other CPUs, once it has loaded the module
    // `ferry_retranslate`. `tools/retranslate/ferry_retranslate.c` explains why several emulated
    // CPUs need it.
    "maxcpus=1",
];

/// Returns the parameters that every guest gets.
pub(super) fn common() -> Vec<String> {
    let mut arguments: Vec<String> = ALWAYS.iter().map(|&text| text.into()).collect();
    arguments.push(format!("{INIT_VARIABLE}=1"));
    arguments
}

/// Returns the further parameters for an emulated CPU, for a kernel with `config` in a guest that
/// has `virtiofs_count` virtiofs devices.
pub(super) fn for_tcg(config: &Config, virtiofs_count: usize) -> Vec<String> {
    let mut arguments: Vec<String> = FOR_TCG.iter().map(|&text| text.into()).collect();

    // virtiofsd fills the guest's pages from outside QEMU. So QEMU would keep the code that it has
    // translated from a page's earlier contents, and a program in a shared directory would run that
    // stale code. If the guest's own CPU clears each page that it allocates, QEMU drops the
    // translations.
    let init_on_alloc = if virtiofs_count > 0 { 1 } else { 0 };
    arguments.push(format!("init_on_alloc={init_on_alloc}"));

    // `rodata=off` skips DEBUG_WX's walk of all page tables. A KASAN kernel is for finding bugs,
    // and keeps its write protection.
    if config.value("DEBUG_WX") == "y" && config.value("KASAN") != "y" {
        arguments.push("rodata=off".into());
    }

    // `tsc_early_khz` and `lpj` (loops per jiffy) replace the kernel's calibration of the TSC and
    // of its delay loop.
    let tsc_khz = cpu::tsc_khz();
    let hz = config.value("HZ").parse().unwrap_or(DEFAULT_HZ);
    arguments.push(format!("tsc_early_khz={tsc_khz}"));
    arguments.push(format!("lpj={}", tsc_khz * 1000 / hz));
    arguments
}
