// SPDX-License-Identifier: GPL-2.0

//! The passwords of the host's proxy and mirror reach apt and cargo, and nothing else.

use crate::{
    ferry::{scratch, shell},
    plan::Plan,
};

/// Nothing here connects to the proxy or the mirror.
const PASSWORDS: &str = r#"
    # The password must not be in this script, which is on a command line itself.
    password=$(mktemp -u XXXXXXXXXXXX)
    echo "$password" >"$dir/password"
    export http_proxy=http://me:$password@127.0.0.1:9 FERRY_MIRROR=http://me:%40$password@127.0.0.1:9/debian
    export APT_CONFIG=$dir/apt.conf
    echo "Acquire::http::Proxy \"$http_proxy\";" >"$APT_CONFIG"

    # The sandbox's first process is bubblewrap.
    inside() { scripts/root enter "${@:2}" --ro-bind "$dir" /mnt -- sh -c "$1"; }
    inside 'grep -q bwrap /proc/1/cmdline && ! grep -f /mnt/password /proc/1/cmdline'
    inside 'printenv http_proxy | grep -qf /mnt/password'
    inside 'apt-config dump | grep -qf /mnt/password'
    [ "$(inside 'cat /etc/apt/auth.conf')" = "machine http://127.0.0.1:9/debian login me password @$password" ]

    # QEMU and virtiofsd run without a network.
    inside '! { env; apt-config dump; cat /etc/apt/auth.conf; } | grep -f /mnt/password' --unshare-net

    # The root itself has none of the host's settings.
    root=$(scripts/root path)
    [ ! -s "$root/etc/apt/auth.conf" ]
    [ -z "$(grep -lE '^(Acquire::(Check-|Retries|http)|// none)' "$root"/etc/apt/apt.conf.d/*)" ]
"#;

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("workbench/passwords", || drop(shell(scratch().path(), PASSWORDS)));
}
