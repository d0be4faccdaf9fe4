// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends the toolchain's virtiofsd the requests that only a changed guest kernel would send.

mod client;

use super::*;
use crate::confinement::tests::{without_call, without_landlock};
use client::{Client, quads, words};
use rustix::io::Errno;
use std::{
    fs,
    os::unix::{fs::MetadataExt, fs::symlink, net::UnixStream},
};
use tempfile::TempDir;

/// FUSE's opcodes.
const LOOKUP: u32 = 1;
const SETATTR: u32 = 4;
const SYMLINK: u32 = 6;
const MKNOD: u32 = 8;
const MKDIR: u32 = 9;
const UNLINK: u32 = 10;
const RENAME: u32 = 12;
const LINK: u32 = 13;
const OPEN: u32 = 14;
const SETXATTR: u32 = 21;
const CREATE: u32 = 35;
const TOP: u64 = 1;

/// A server of `share`, beside which lies the file `outside`.
struct Server {
    top: TempDir,
    child: Child,
    client: Client,
}

impl Server {
    fn start(access: Access) -> Self {
        let top = tempfile::tempdir().unwrap();
        let path = top.path().join("share");
        fs::create_dir_all(path.join("directory")).unwrap();
        fs::write(path.join("file"), "text").unwrap();
        fs::write(top.path().join("outside"), "text").unwrap();
        symlink("..", path.join("up")).unwrap();
        symlink("../outside", path.join("link")).unwrap();
        let socket = top.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        let virtiofsd = Command::new(Path::new("/").join(ferry_setup::HostTools::VIRTIOFSD));
        let child = Export { path, access }
            .serve(virtiofsd, "/usr".as_ref(), listener)
            .unwrap();
        Self {
            client: Client::new(UnixStream::connect(socket).unwrap()),
            top,
            child,
        }
    }

    /// Returns the first field of the reply, which for a new name is its node.
    fn ask(&mut self, opcode: u32, node: u64, fields: &[u8], names: &[&str]) -> Result<u64, Errno> {
        let names = names.iter().flat_map(|name| name.bytes().chain([0]));
        let body = Vec::from_iter(fields.iter().copied().chain(names));
        let reply = self.client.request(opcode, node, &body)?;
        Ok(u64::from_le_bytes(reply[..8].try_into().unwrap()))
    }

    fn look_up(&mut self, node: u64, name: &str) -> Result<u64, Errno> {
        self.ask(LOOKUP, node, &[], &[name])
    }

    fn chmod(&mut self, node: u64, mode: u32) -> Result<u64, Errno> {
        const FATTR_MODE: u32 = 1;
        let mut fields = [0; 22];
        fields[0] = FATTR_MODE;
        fields[17] = mode;
        self.ask(SETATTR, node, &words(&fields), &[])
    }

    fn open(&mut self, node: u64, flags: i32) -> Result<u64, Errno> {
        self.ask(OPEN, node, &words(&[flags as u32, 0]), &[])
    }

    fn create(&mut self, name: &str, mode: u32) -> Result<u64, Errno> {
        self.ask(
            CREATE,
            TOP,
            &words(&[libc::O_WRONLY as u32, mode, 0, 0]),
            &[name],
        )
    }

    /// Tries each way to make a name that starts with `start`. Returns how many have worked.
    fn make_names(&mut self, start: &str) -> usize {
        let file = self.look_up(TOP, "file").unwrap();
        let name = |end| format!("{start}{end}");
        let results = [
            self.create(&name("created"), 0o644),
            self.ask(MKDIR, TOP, &words(&[0o755, 0]), &[&name("made")]),
            self.ask(
                MKNOD,
                TOP,
                &words(&[libc::S_IFIFO | 0o644, 0, 0, 0]),
                &[&name("fifo")],
            ),
            self.ask(SYMLINK, TOP, &[], &[&name("symbolic"), "../target"]),
            self.ask(LINK, TOP, &quads(&[file]), &[&name("hard")]),
            self.ask(RENAME, TOP, &quads(&[TOP]), &["file", &name("moved")]),
        ];
        results.iter().flatten().count()
    }

    /// The name, the mode, the size and the time of each entry of a directory.
    fn listing(&self, directory: &str) -> Vec<String> {
        let entries = fs::read_dir(self.top.path().join(directory))
            .unwrap()
            .flatten();
        let describe = |entry: fs::DirEntry| {
            let about = entry.metadata().unwrap();
            format!(
                "{:?} {:o} {} {:?}",
                entry.file_name(),
                about.mode(),
                about.len(),
                about.modified()
            )
        };
        entries.map(describe).collect()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn stays_inside(access: Access) {
    let mut server = Server::start(access);
    let before = server.listing(".");
    let outside = server.top.path().join("outside");
    for name in [
        "../outside",
        "directory/../../outside",
        "up/outside",
        outside.to_str().unwrap(),
    ] {
        assert!(server.look_up(TOP, name).is_err(), "{name}");
        assert!(server.ask(UNLINK, TOP, &[], &[name]).is_err(), "{name}");
        assert!(
            server
                .ask(RENAME, TOP, &quads(&[TOP]), &[name, "taken"])
                .is_err(),
            "{name}"
        );
    }
    // A read-only server answers with the share itself.
    assert!(matches!(
        server.look_up(TOP, ".."),
        Ok(TOP) | Err(Errno::PERM)
    ));
    let up = server.look_up(TOP, "up").unwrap();
    assert!(server.look_up(up, "outside").is_err());
    let link = server.look_up(TOP, "link").unwrap();
    assert!(server.open(link, libc::O_RDONLY).is_err());
    assert!(server.create("link", 0o644).is_err());
    // An older kernel changes the mode of the link itself.
    let _ = server.chmod(link, 0o777);
    assert_eq!(server.make_names("../"), 0);
    assert_eq!(server.make_names("up/"), 0);
    assert_eq!(server.listing("."), before);
}

#[test]
fn no_request_leaves_a_share_with_or_without_landlock() {
    for access in [Access::Writable, Access::ReadOnly, Access::Root] {
        stays_inside(access);
        without_landlock(|| stays_inside(access));
        without_call(libc::SYS_openat2, || stays_inside(access));
    }
}

#[test]
fn only_a_writable_share_is_changed() {
    assert_eq!(Server::start(Access::Writable).make_names(""), 6);
    for access in [Access::ReadOnly, Access::Root] {
        without_landlock(|| {
            let mut server = Server::start(access);
            let before = server.listing("share");
            let file = server.look_up(TOP, "file").unwrap();
            assert!(server.open(file, libc::O_RDONLY).is_ok());
            for flags in [libc::O_WRONLY, libc::O_RDWR, libc::O_RDONLY | libc::O_TRUNC] {
                assert!(server.open(file, flags).is_err(), "{flags:#o}");
            }
            assert!(server.chmod(file, 0o777).is_err());
            assert!(server.ask(UNLINK, TOP, &[], &["file"]).is_err());
            assert_eq!(server.make_names(""), 0);
            assert_eq!(server.listing("share"), before);
        });
    }
}

#[test]
fn no_request_makes_a_privileged_file() {
    let mut server = Server::start(Access::Writable);
    let file = server.look_up(TOP, "file").unwrap();
    assert!(server.chmod(file, 0o755).is_ok());
    for mode in [0o4755, 0o2755] {
        assert_eq!(server.chmod(file, mode), Err(Errno::PERM));
        assert_eq!(server.create("new", mode), Err(Errno::PERM));
    }
    for mode in [libc::S_IFCHR, libc::S_IFBLK, libc::S_IFREG | libc::S_ISUID] {
        assert_eq!(
            server.ask(MKNOD, TOP, &words(&[mode, 0, 0, 0]), &["new"]),
            Err(Errno::PERM)
        );
    }
    let label = server.ask(
        SETXATTR,
        file,
        &words(&[1, 0]),
        &["security.capability", ""],
    );
    assert_eq!(label, Err(Errno::NOSYS));
    let directory = server.look_up(TOP, "directory").unwrap();
    assert!(server.chmod(directory, 0o2755).is_ok());
}
