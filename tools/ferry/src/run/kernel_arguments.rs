// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The command line of the guests' kernel.

use crate::cpu;
use ferry_protocol::wire::INIT_VARIABLE;
use ferry_setup::Config;

const ALWAYS: &str = "console=ttyS0 loglevel=5 oops=panic panic=-1 no_timer_check tsc=reliable \
    nokaslr 8250.nr_uarts=1";

/// What a distribution's kernel does at a cost that an emulated CPU multiplies, and no test needs:
/// hardening, self-tests, the sampling of memory, huge pages that no one asked for, niceties of
/// tracing, and the keys for the signatures of modules.
const EMULATED: &str = "mitigations=off randomize_kstack_offset=off \
    hardened_usercopy=off lsm=landlock,bpf audit=0 nowatchdog cryptomgr.notests \
    damon_stat.enabled=0 transparent_hugepage=madvise \
    initcall_blacklist=btf_module_init,trace_eval_init,ftrace_check_for_weak_functions,\
    crypto_kdf108_init,load_system_certificate_list";

pub(super) fn all(config: &Config, kvm: bool, has_virtiofs: bool) -> String {
    let mut words = vec![format!("{ALWAYS} {INIT_VARIABLE}=1")];
    if !kvm {
        // Init starts the other CPUs, once `ferry_retranslate` has made that safe.
        words.push(format!("{EMULATED} maxcpus=1"));
        // virtiofsd fills the guest's pages from another process, so QEMU would keep what it has
        // translated from their last use, and a program from there would run that old code.
        // When the guest's own CPU clears each page that it allocates, QEMU drops those translations.
        words.push(format!("init_on_alloc={}", u8::from(has_virtiofs)));
        // This saves a walk of all page tables. A kernel that checks memory keeps its protection.
        if config.value("DEBUG_WX") == "y" && config.value("KASAN") != "y" {
            words.push("rodata=off".into());
        }
        let (khz, hz) = (cpu::tsc_khz(), config.value("HZ").parse().unwrap_or(250));
        words.push(format!("tsc_early_khz={khz} lpj={}", khz * 1000 / hz));
    }
    words.join(" ")
}
