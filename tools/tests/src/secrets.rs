// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The host's settings for the network reach apt and cargo. Their passwords reach nothing else.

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
    inside() { build/ferry toolchain "${@:2}" --read-only "$dir" /mnt -- sh -c "$1"; }
    inside 'grep -q bwrap /proc/1/cmdline && ! grep -f /mnt/password /proc/1/cmdline'
    inside 'printenv http_proxy | grep -qf /mnt/password'
    inside 'apt-config dump | grep -qf /mnt/password'
    [ "$(inside 'cat /etc/apt/auth.conf')" = "machine http://127.0.0.1:9/debian login me password @$password" ]

    # A command without a network gets none of them.
    inside '! { env; apt-config dump; cat /etc/apt/auth.conf; } | grep -f /mnt/password' --offline

    # The roots themselves have none of the host's settings.
    unset FERRY_MIRROR
    for place in toolchain root-files; do
        root=$(build/ferry path $place)
        [ -d "$root/etc/apt" ]
        [ ! -s "$root/etc/apt/auth.conf" ]
        [ -z "$(grep -lE '^Acquire::(Check-|Retries|http)' "$root"/etc/apt/apt.conf.d/*)" ]
    done
"#;

/// Of a cargo configuration, only what says where to fetch from carries over.
const CARGO: &str = r#"
    cat >"$dir/config.toml" <<'END'
build.rustc-wrapper = "sccache"
net.offline = true
[target.x86_64-unknown-linux-gnu]
rustflags = [
    "-Clink-arg=-fuse-ld=mold",
]
  [source.crates-io]
replace-with = "own"
[network]
other = 1
[registries.own]
index = "sparse+https://127.0.0.1:9/"
END
    CARGO_HOME=$dir build/ferry toolchain -- cat /.cargo/config.toml
"#;

fn cargo_configuration() {
    let kept = shell(scratch().path(), CARGO).out;
    let expected = [
        "net.offline = true",
        "  [source.crates-io]",
        r#"replace-with = "own""#,
        "[registries.own]",
        r#"index = "sparse+https://127.0.0.1:9/""#,
    ];
    assert_eq!(Vec::from_iter(kept.lines()), expected);
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("workbench/passwords", || {
        drop(shell(scratch().path(), PASSWORDS))
    });
    plan.test("workbench/cargo_configuration", cargo_configuration);
}
