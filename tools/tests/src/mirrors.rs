// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Where Debian's packages come from: a mirror, a folder, or the snapshot that `debian.lock` names.

use crate::{
    ferry::{Outcome, ferry, outcome, scratch, shell},
    kernels::expect_one_line,
    plan::Plan,
};
use std::{
    fs,
    io::{self, BufRead, BufReader, Write},
    net::{TcpListener, TcpStream},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

/// Lays out a cache in `$dir/cache` that has all but the kernel's packages, and has those as a
/// dated copy of the archive in `$dir/mirror` and as a folder in `$dir/my debs`.
const COPIES: &str = r#"
    cache=$(build/ferry path cache) release=$(build/ferry prepare -- -s kernelrelease)
    debs=$(dirname "$(ls -t "$cache"/debs-*/lists/*InRelease | head -n 1)")/..
    suite=$dir/mirror/dists/trixie-backports
    mkdir -p "$dir/cache" "$dir/my debs" "$suite/main/binary-amd64"
    ln -s "$(build/ferry path toolchain)" "$cache"/debian-????????????/ "$dir/cache"
    cp "$debs"/lists/*InRelease "$suite/InRelease"
    build/ferry toolchain --read-only "$debs/lists" /mnt -- \
        sh -c '/usr/lib/apt/apt-helper cat-file /mnt/*_Packages*' >"$suite/main/binary-amd64/Packages"
    for deb in "$debs"/*.deb; do
        name=$(basename "$deb" .deb)
        ln -s "$deb" "$dir/my debs/$name (1).DEB"
        for file in $(sed -n "s|^Filename: \(.*/${name}_.*\)|\1|p" "$suite/main/binary-amd64/Packages"); do
            mkdir -p "$dir/mirror/${file%/*}" && ln -s "$deb" "$dir/mirror/$file"
        done
    done
    mkdir "$dir/snapshots"
    ln -s ../mirror "$dir/snapshots/$(sed -n 's/^date=//p' debian.lock)"
    echo "$release"
"#;

/// The mirror's user and password, in a URL and in a request.
const LOGIN: &str = "me:secret";
const AUTHORIZATION: &str = "Authorization: Basic bWU6c2VjcmV0";

enum Answer {
    File(PathBuf),
    Redirect(String),
    NeedsLogin,
}

fn answer(mut stream: TcpStream, route: &impl Fn(&str, bool) -> Answer) -> io::Result<()> {
    let lines = BufReader::new(&stream).lines().map_while(Result::ok);
    let request = Vec::from_iter(lines.take_while(|line| !line.is_empty())).concat();
    let path = request.split(' ').nth(1).unwrap_or_default();
    let path = path
        .trim_start_matches('/')
        .replace("%2b", "+")
        .replace("%7e", "~");
    let mut body = Vec::new();
    let head = match route(&path, request.contains(AUTHORIZATION)) {
        Answer::NeedsLogin => "401 Unauthorized".into(),
        Answer::Redirect(url) => format!("302 Found\r\nLocation: {url}"),
        Answer::File(file) if file.is_file() => {
            body = fs::read(file)?;
            "200 OK".into()
        }
        Answer::File(_) => "404 Not Found".into(),
    };
    write!(
        stream,
        "HTTP/1.0 {head}\r\nContent-Length: {}\r\n\r\n",
        body.len()
    )?;
    stream.write_all(&body)
}

/// Serves on the loopback interface for as long as the tests run, and returns its address. `route`
/// is given each path, and whether the request has the login.
fn serve(route: impl Fn(&str, bool) -> Answer + Send + 'static) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").expect("cannot listen");
    let address = listener
        .local_addr()
        .expect("it has no address")
        .to_string();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let _ = answer(stream, &route);
        }
    });
    address
}

/// Serves `dir`, of which only `mirror` needs the login.
fn serve_files(dir: &Path) -> String {
    let dir = dir.to_owned();
    serve(
        move |path, has_login| match path.starts_with("mirror") && !has_login {
            true => Answer::NeedsLogin,
            false => Answer::File(dir.join(path)),
        },
    )
}

fn locked(name: &str) -> String {
    let lock = fs::read_to_string("debian.lock").expect("cannot read the lock file");
    let value = lock
        .lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    value.expect("the lock file lacks it").into()
}

#[track_caller]
fn expect_refusal(result: Outcome, texts: &[&str]) {
    assert!(!result.err.contains(LOGIN), "{result}");
    expect_one_line(result, texts);
}

fn kernel_origins() {
    let dir = scratch();
    let release = shell(dir.path(), COPIES).out;
    let address = serve_files(dir.path());
    let mirror = format!("http://{LOGIN}@{address}/mirror");
    let snapshots = format!("http://{address}/snapshots");
    let with = |mut command: Command, variable: &str, place: &str| {
        command
            .env("FERRY_CACHE", dir.path().join("cache"))
            .env("FERRY_SNAPSHOT", &snapshots);
        outcome(command.env(variable, place))
    };
    let from = |variable, place: &str| with(ferry("prepare -- -s kernelrelease"), variable, place);

    let fetched = from("FERRY_MIRROR", &mirror)
        .expect_status(0)
        .expect_err("fetching Debian's");
    assert!(
        fetched.out == release && !fetched.err.contains("snapshots"),
        "{fetched}"
    );
    let kept = shell(
        dir.path(),
        &format!(r#"grep -rlI {LOGIN} "$dir"/cache/debs-* || true"#),
    );
    assert_eq!(kept.out, "", "the cache has the mirror's password");

    let folder = dir.path().join("my debs");
    let folder = folder.to_str().expect("it is text");
    assert_eq!(
        from("FERRY_KERNEL_DEBS", folder).expect_status(0).out,
        release
    );
    let way_out = "such as a dated snapshot, or FERRY_KERNEL_DEBS to a folder";
    shell(dir.path(), r#"rm "$dir/my debs"/linux-kbuild*"#);
    expect_refusal(
        from("FERRY_KERNEL_DEBS", folder),
        &["has no linux-kbuild-", way_out],
    );

    // This mirror has dropped its backports.
    let notice = format!(
        "has no Linux 7.3; taking Debian as it was, from trixie-backports at {snapshots}/{}",
        locked("date")
    );
    let fetched = from("FERRY_MIRROR", &format!("{mirror}/gone")).expect_status(0);
    assert_eq!(fetched.expect_err(&notice).out, release);

    // A mirror that cannot be read may well have the series, so no snapshot takes its place.
    let without_login = format!("http://{address}/mirror/private");
    expect_refusal(
        from("FERRY_MIRROR", &without_login),
        &["cannot read", "401", way_out],
    );

    // Neither the mirror nor the snapshot has this series.
    let older =
        r#"cp -a scripts debian.lock build/ferry "$dir" && echo 5.1 >"$dir/scripts/kernel-series""#;
    shell(dir.path(), older);
    let mut prepare = Command::new(dir.path().join("ferry"));
    prepare.args(["prepare", "--", "kernelrelease"]);
    expect_refusal(
        with(prepare, "FERRY_MIRROR", &mirror),
        &["has no Linux 5.1, nor has", way_out],
    );
}

/// Runs mmdebstrap's hook on unsigned archives, and prints where each would take the kernel from.
const CHOICES: &str = r#"
    archive() {
        for suite in trixie trixie-backports; do mkdir -p "$dir/$1/dists/$suite/main/binary-amd64"; done
        touch "$dir/$1/dists/trixie/main/binary-amd64/Packages"
        printf 'Package: linux-source-%s\nVersion: 1\nArchitecture: all\nFilename: a.deb\nSize: 1\n' "$2" \
            >"$dir/$1/dists/trixie-backports/main/binary-amd64/Packages"
    }
    archive current 7.3
    archive later 7.30
    archive closed 7.3
    rm -r "$dir/closed/dists/trixie-backports"
    archive "snapshots/$(sed -n 's/^date=//p' debian.lock)" 7.3
    cat >"$dir/try" <<'END'
    root=$(mktemp -d)
    mkdir -p $root/etc/apt/sources.list.d $root/var/lib/apt/lists $root/var/cache/apt
    echo "deb http://$1/$2 trixie main" >$root/etc/apt/sources.list
    printf 'Dir "%s"; Acquire::AllowInsecureRepositories "1"; APT::Sandbox::User "root";' $root >$root/conf
    export MMDEBSTRAP_APT_CONFIG=$root/conf APT_CONFIG=$root/conf FERRY_SNAPSHOT=http://$1/snapshots
    scripts/choose-archive $root 2>&1 &&
        apt-get --print-uris --allow-unauthenticated download linux-source-7.3 | cut -d"'" -f2
END
"#;

fn archive_of_a_root() {
    let dir = scratch();
    shell(dir.path(), CHOICES);
    let address = serve_files(dir.path());
    let choose = |mirror: &str| {
        let mut hook = ferry("toolchain --read-only");
        outcome(
            hook.arg(dir.path())
                .args(["/mnt", "--", "sh", "/mnt/try", &address, mirror]),
        )
    };
    assert_eq!(
        choose("current").out,
        format!("http://{address}/current/a.deb\n")
    );
    let snapshot = format!("http://{address}/snapshots/{}", locked("date"));
    for mirror in ["later", "closed"] {
        let notice =
            format!("{mirror} no longer has Linux 7.3; taking Debian as it was, from {snapshot}");
        assert_eq!(
            choose(mirror).out,
            format!("ferry: http://{address}/{notice}\n{snapshot}/a.deb\n")
        );
    }
    let result = choose("absent").expect_status(1);
    assert!(
        result.out.contains("FERRY_MIRROR names another mirror"),
        "{result}"
    );
}

fn versions_are_printed() {
    let printed = outcome(&mut ferry("--version")).expect_status(0).out;
    let mut lines = printed.lines();
    assert_eq!(
        lines.next(),
        Some(concat!("ferry ", env!("CARGO_PKG_VERSION")))
    );
    let versions = Vec::from_iter(lines.filter_map(|line| line.split_once(' ')));
    let lock = fs::read_to_string("debian.lock").expect("cannot read the lock file");
    let locked_names = lock.lines().skip_while(|line| !line.starts_with("linux="));
    let locked_names =
        Vec::from_iter(locked_names.filter_map(|line| Some(line.split_once('=')?.0)));
    assert_eq!(
        Vec::from_iter(versions.iter().map(|(name, _)| *name)),
        locked_names
    );

    let qemu = outcome(&mut ferry("toolchain -- qemu-system-x86_64 --version")).out;
    assert!(qemu.contains(versions[1].1), "{qemu} is not in {printed}");
    let kernel = crate::ferry::script("--cpus 1", "uname -v").out;
    assert!(
        kernel.contains(versions[0].1),
        "{kernel} is not in {printed}"
    );
}

/// A whole setup from a mirror whose backports lack the kernel. Both that and the snapshot lead on
/// to the real mirror, where another suite stands in for such backports.
fn whole_setup_from_the_snapshot() {
    let find =
        r#"grep -om 1 '[a-z]*://[^ ]*' "$(build/ferry path toolchain)/etc/apt/sources.list""#;
    let real = shell(Path::new(""), find).out.trim().to_owned();
    let snapshot = format!("snapshots/{}/", locked("date"));
    let address =
        serve(
            move |path, _| match (path.strip_prefix(&snapshot), path.strip_prefix("later/")) {
                (Some(path), _) => Answer::Redirect(format!("{real}/{path}")),
                (_, Some(path)) if path.starts_with("dists/") => {
                    Answer::Redirect(format!("{real}/{}", path.replace("-backports", "-updates")))
                }
                _ => Answer::File(PathBuf::new()),
            },
        );
    let setup = format!(
        r#"git ls-files -z --cached --others --exclude-standard | xargs -0 cp -a --parents -t "$dir"
        export FERRY_CACHE=$dir/cache FERRY_MIRROR=http://{address}/later FERRY_SNAPSHOT=http://{address}/snapshots
        make -C "$dir" demo"#
    );
    let result =
        shell(scratch().path(), &setup).expect_err("no longer has Linux 7.3; taking Debian");
    assert!(result.out.contains("t_typical"), "{result}");
}

pub(crate) fn plan(plan: &mut Plan) {
    plan.test("mirrors/kernel_origins", kernel_origins);
    plan.test("mirrors/archive_of_a_root", archive_of_a_root);
    plan.test("mirrors/versions_are_printed", versions_are_printed);
}

pub(crate) fn stress(plan: &mut Plan) {
    plan.test(
        "stress/mirrors/whole_setup_from_the_snapshot",
        whole_setup_from_the_snapshot,
    );
}
