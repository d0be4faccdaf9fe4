// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Other people's packages: servers in the guests, registries in `ferry exec`, and DKMS.

use crate::{
    ferry::{ferry, outcome, scratch, shell},
    plan::Plan,
    suite::Suite,
};
use std::path::Path;

const SERVERS: &str = "--package nfs-kernel-server --package postgresql --package valkey-server";

/// Fetches from a server on the loopback interface, which only the "host's" certificates vouch for.
const REGISTRIES: &str = r#"
    ferry=$PWD/build/ferry
    cd "$dir"
    cat >setup <<'END'
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out certificate \
        -subj /CN=localhost -addext subjectAltName=DNS:localhost
    mkdir -p a-1.dist-info b-1.0.0/src 1 user/src
    printf 'Metadata-Version: 2.1\nName: a\nVersion: 1\n' >a-1.dist-info/METADATA
    printf 'Wheel-Version: 1.0\n' >a-1.dist-info/WHEEL
    python3 -m zipfile -c a-1-py3-none-any.whl a-1.dist-info
    printf '[package]\nname = "b"\nversion = "1.0.0"\n' >b-1.0.0/Cargo.toml
    printf '[package]\nname = "user"\n[dependencies]\nb = { version = "1", registry = "own" }\n' >user/Cargo.toml
    touch b-1.0.0/src/lib.rs user/src/lib.rs
    tar -czf b.crate b-1.0.0
    echo "{\"name\":\"b\",\"vers\":\"1.0.0\",\"deps\":[],\"features\":{},\"cksum\":\"$(sha256sum b.crate | cut -c-64)\"}" >1/b
END
    cat >fetch <<'END'
    openssl s_server -WWW -accept 127.0.0.1:0 -cert certificate -key key >log &
    until grep -q ACCEPT log; do sleep 0.1; done
    url=https://localhost:$(sed -n 's/^ACCEPT.*://p' log)
    echo "{\"dl\":\"$url/{crate}.crate\"}" >config.json
    pip download --retries 0 --no-index --dest user $url/a-1-py3-none-any.whl && echo pip works
    CARGO_NET_RETRY=0 CARGO_REGISTRIES_OWN_INDEX=sparse+$url/ env -C user cargo fetch && echo cargo works
    rm log
END
    "$ferry" exec -- sh -e setup
    echo untrusted && "$ferry" exec --package cargo -- sh fetch
    echo trusted && SSL_CERT_FILE=$dir/certificate "$ferry" exec --package cargo -- sh fetch
"#;

fn host_certificates() {
    let result = shell(scratch().path(), REGISTRIES);
    let said = result
        .out
        .lines()
        .filter(|line| line.ends_with("trusted") || line.ends_with("works"));
    assert_eq!(
        Vec::from_iter(said),
        ["untrusted", "trusted", "pip works", "cargo works"],
        "{result}"
    );
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("packages/host_certificates", host_certificates);
    Suite::new("packages/servers", "--package valkey-server")
        .cases("guest/servers.sh", &["valkey"])
        .add_to(plan);
}

pub(crate) fn stress(plan: &mut Plan) {
    Suite::new("stress/packages/servers", SERVERS)
        .files(&["guest/servers.sh"])
        .add_to(plan);
}

pub(crate) fn dkms(plan: &mut Plan) {
    let name = "stress/packages";
    if !plan.wants(&format!("{name}/dkms_installs_a_driver_that_works")) {
        return;
    }
    shell(Path::new(""), "make deb");
    let depends = shell(
        Path::new(""),
        "dpkg-deb --field build/ferry-dkms_*.deb Depends",
    )
    .out;
    let release = outcome(&mut ferry("prepare -- -s kernelrelease"))
        .expect_status(0)
        .out;
    let packages =
        format!("{}, linux-headers-{release}", depends.trim_end()).replace(',', " --package");
    let options = format!("--memory 4G --timeout 14400 --package {packages}");
    let suite = Suite::new(name, &options).environment("CASE_TIMEOUT=14000");
    suite.files(&["guest/dkms.sh"]).add_to(plan);
}
