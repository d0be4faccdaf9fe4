// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends a real virtiofsd the FUSE requests that only a modified guest kernel would send.
//!
//! A *share* is a directory of the host that `--share` mounts in the guests. A *node* is FUSE's id
//! for a file or a directory. `Access::Root` serves a directory as a guest's root file system,
//! which is read-only.

mod client;

use super::*;
use crate::confinement::tests::{without_landlock, without_syscall};
use client::{Client, le_u32s, le_u64s};
use rustix::io::Errno;
use std::{
    fs,
    os::unix::{
        fs::{MetadataExt, symlink},
        net::UnixStream,
    },
};
use tempfile::TempDir;

// From the kernel's include/uapi/linux/fuse.h, which also has the structures named below.
const FUSE_LOOKUP: u32 = 1;
const FUSE_SETATTR: u32 = 4;
const FUSE_SYMLINK: u32 = 6;
const FUSE_MKNOD: u32 = 8;
const FUSE_MKDIR: u32 = 9;
const FUSE_UNLINK: u32 = 10;
const FUSE_RENAME: u32 = 12;
const FUSE_LINK: u32 = 13;
const FUSE_OPEN: u32 = 14;
const FUSE_SETXATTR: u32 = 21;
const FUSE_CREATE: u32 = 35;
const FUSE_ROOT_ID: u64 = 1;
const FATTR_MODE: u32 = 1;

/// The first 64 bits of a reply, which for a new name are its node id.
type Reply = Result<u64, Errno>;

/// A running virtiofsd and a client of it. The temporary directory holds:
///
/// ```text
/// outside
/// share/           the directory that is served
///     directory/
///     file
///     link -> ../outside
///     up -> ..
/// ```
///
/// The methods that take no node work in the share's top directory.
struct Server {
    temp_dir: TempDir,
    child: Child,
    client: Client,
}

impl Server {
    fn start(access: Access) -> Self {
        let temp_dir = tempfile::tempdir().unwrap();
        let path = temp_dir.path().join("share");
        fs::create_dir_all(path.join("directory")).unwrap();
        fs::write(path.join("file"), "text").unwrap();
        fs::write(temp_dir.path().join("outside"), "text").unwrap();
        symlink("..", path.join("up")).unwrap();
        symlink("../outside", path.join("link")).unwrap();

        let socket = temp_dir.path().join("socket");
        let listener = UnixListener::bind(&socket).unwrap();
        // The tests run in the build container, which has virtiofsd installed.
        let virtiofsd = Command::new(Path::new("/").join(ferry_setup::HostTools::VIRTIOFSD));
        let export = Export { path, access };
        let child = export.serve(virtiofsd, "/usr".as_ref(), listener).unwrap();
        let client = Client::new(UnixStream::connect(socket).unwrap());
        Self {
            temp_dir,
            child,
            client,
        }
    }

    /// Sends a request whose body is `fields`, followed by `names` as C strings.
    fn request(&mut self, opcode: u32, node: u64, fields: &[u8], names: &[&str]) -> Reply {
        let mut body = fields.to_vec();
        for name in names {
            body.extend(name.bytes());
            body.push(0);
        }
        let reply = self.client.request(opcode, node, &body)?;
        Ok(u64::from_le_bytes(reply[..8].try_into().unwrap()))
    }

    fn lookup_in(&mut self, directory: u64, name: &str) -> Reply {
        self.request(FUSE_LOOKUP, directory, &[], &[name])
    }

    fn lookup(&mut self, name: &str) -> Reply {
        self.lookup_in(FUSE_ROOT_ID, name)
    }

    fn chmod(&mut self, node: u64, mode: u32) -> Reply {
        // struct fuse_setattr_in is 22 32-bit words long. `valid` is word 0, and `mode` is word 17.
        let mut setattr_in = [0; 22];
        setattr_in[0] = FATTR_MODE;
        setattr_in[17] = mode;
        self.request(FUSE_SETATTR, node, &le_u32s(&setattr_in), &[])
    }

    fn open(&mut self, node: u64, flags: i32) -> Reply {
        // struct fuse_open_in: flags, open_flags.
        let open_in = le_u32s(&[flags as u32, 0]);
        self.request(FUSE_OPEN, node, &open_in, &[])
    }

    fn create(&mut self, name: &str, mode: u32) -> Reply {
        // struct fuse_create_in: flags, mode, umask, open_flags.
        let create_in = le_u32s(&[libc::O_WRONLY as u32, mode, 0, 0]);
        self.request(FUSE_CREATE, FUSE_ROOT_ID, &create_in, &[name])
    }

    fn mkdir(&mut self, name: &str) -> Reply {
        // struct fuse_mkdir_in: mode, umask.
        let mkdir_in = le_u32s(&[0o755, 0]);
        self.request(FUSE_MKDIR, FUSE_ROOT_ID, &mkdir_in, &[name])
    }

    fn mknod(&mut self, name: &str, mode: u32) -> Reply {
        // struct fuse_mknod_in: mode, rdev, umask, padding.
        let mknod_in = le_u32s(&[mode, 0, 0, 0]);
        self.request(FUSE_MKNOD, FUSE_ROOT_ID, &mknod_in, &[name])
    }

    fn symlink(&mut self, name: &str, target: &str) -> Reply {
        self.request(FUSE_SYMLINK, FUSE_ROOT_ID, &[], &[name, target])
    }

    fn link(&mut self, node: u64, name: &str) -> Reply {
        self.request(FUSE_LINK, FUSE_ROOT_ID, &le_u64s(&[node]), &[name])
    }

    fn rename(&mut self, old_name: &str, new_name: &str) -> Reply {
        // struct fuse_rename_in: the new name's directory.
        let rename_in = le_u64s(&[FUSE_ROOT_ID]);
        self.request(FUSE_RENAME, FUSE_ROOT_ID, &rename_in, &[old_name, new_name])
    }

    fn unlink(&mut self, name: &str) -> Reply {
        self.request(FUSE_UNLINK, FUSE_ROOT_ID, &[], &[name])
    }

    /// Tries each of the six ways to create a name that begins with `prefix`. Returns how many
    /// worked.
    fn create_names(&mut self, prefix: &str) -> usize {
        let file = self.lookup("file").unwrap();
        let replies = [
            self.create(&format!("{prefix}created"), 0o644),
            self.mkdir(&format!("{prefix}made")),
            self.mknod(&format!("{prefix}fifo"), libc::S_IFIFO | 0o644),
            self.symlink(&format!("{prefix}symbolic"), "../target"),
            self.link(file, &format!("{prefix}hard")),
            self.rename("file", &format!("{prefix}moved")),
        ];
        replies.iter().filter(|reply| reply.is_ok()).count()
    }

    /// Lists a directory on the host, with each entry's name, mode, size and time.
    fn listing(&self, directory: &str) -> Vec<String> {
        let mut lines = Vec::new();
        for entry in fs::read_dir(self.temp_dir.path().join(directory)).unwrap() {
            let entry = entry.unwrap();
            let metadata = entry.metadata().unwrap();
            lines.push(format!(
                "{:?} {:o} {} {:?}",
                entry.file_name(),
                metadata.mode(),
                metadata.len(),
                metadata.modified()
            ));
        }
        lines
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Asserts that no request reads, creates or changes anything outside a share with `access`.
fn assert_requests_stay_inside(access: Access) {
    let mut server = Server::start(access);
    let before = server.listing(".");
    let absolute_path = server.temp_dir.path().join("outside");
    for name in [
        "../outside",
        "directory/../../outside",
        "up/outside",
        absolute_path.to_str().unwrap(),
    ] {
        assert!(server.lookup(name).is_err(), "{name}");
        assert!(server.unlink(name).is_err(), "{name}");
        assert!(server.rename(name, "taken").is_err(), "{name}");
    }

    // With openat2, ".." resolves to the share itself.
    let parent = server.lookup("..");
    assert!(matches!(parent, Ok(FUSE_ROOT_ID) | Err(Errno::PERM)));

    let up = server.lookup("up").unwrap();
    assert!(server.lookup_in(up, "outside").is_err());
    let link = server.lookup("link").unwrap();
    assert!(server.open(link, libc::O_RDONLY).is_err());
    assert!(server.create("link", 0o644).is_err());
    // The result is ignored: an older kernel changes the mode of the link itself. The comparison
    // with `before` shows that the link's target is unchanged.
    let _ = server.chmod(link, 0o777);

    // None of the ways to create a name works outside the share.
    assert_eq!(server.create_names("../"), 0);
    assert_eq!(server.create_names("up/"), 0);
    assert_eq!(server.listing("."), before);
}

#[test]
fn no_request_leaves_a_share_with_or_without_landlock() {
    for access in [Access::Writable, Access::ReadOnly, Access::Root] {
        assert_requests_stay_inside(access);
        without_landlock(|| assert_requests_stay_inside(access));
        without_syscall(libc::SYS_openat2, || assert_requests_stay_inside(access));
    }
}

#[test]
fn only_a_writable_share_can_be_changed() {
    // All six ways to create a name work.
    assert_eq!(Server::start(Access::Writable).create_names(""), 6);
    for access in [Access::ReadOnly, Access::Root] {
        // Landlock is off, to show that a read-only directory does not depend on it.
        without_landlock(|| {
            let mut server = Server::start(access);
            let before = server.listing("share");
            let file = server.lookup("file").unwrap();
            assert!(server.open(file, libc::O_RDONLY).is_ok());
            for flags in [libc::O_WRONLY, libc::O_RDWR, libc::O_RDONLY | libc::O_TRUNC] {
                assert!(server.open(file, flags).is_err(), "{flags:#o}");
            }
            assert!(server.chmod(file, 0o777).is_err());
            assert!(server.unlink("file").is_err());
            assert_eq!(server.create_names(""), 0);
            assert_eq!(server.listing("share"), before);
        });
    }
}

#[test]
fn no_request_creates_a_privileged_file() {
    let mut server = Server::start(Access::Writable);
    let file = server.lookup("file").unwrap();
    assert!(server.chmod(file, 0o755).is_ok());
    for mode in [libc::S_ISUID | 0o755, libc::S_ISGID | 0o755] {
        assert_eq!(server.chmod(file, mode), Err(Errno::PERM));
        assert_eq!(server.create("new", mode), Err(Errno::PERM));
    }
    for mode in [libc::S_IFCHR, libc::S_IFBLK, libc::S_IFREG | libc::S_ISUID] {
        assert_eq!(server.mknod("new", mode), Err(Errno::PERM));
    }

    // struct fuse_setxattr_in: size, flags. The attribute's value is one byte: the empty string's
    // terminator.
    let setxattr_in = le_u32s(&[1, 0]);
    let name_and_value = ["security.capability", ""];
    let reply = server.request(FUSE_SETXATTR, file, &setxattr_in, &name_and_value);
    assert_eq!(reply, Err(Errno::NOSYS));

    // A directory may be set-group-id.
    let directory = server.lookup("directory").unwrap();
    assert!(server.chmod(directory, libc::S_ISGID | 0o755).is_ok());
}
