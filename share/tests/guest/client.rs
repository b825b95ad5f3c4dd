//! A guest's kernel, as far as its FUSE requests go. The layouts are those of `linux/fuse.h`.

use std::fs;
use std::path::{Path, PathBuf};

use slipway_guest::replay::{Change, Intent, Query};
use slipway_share::{Access, Config, Share, Transport, relay};

pub const ROOT: u64 = 1;
pub const LOOKUP: u32 = 1;
pub const FORGET: u32 = 2;
pub const GETATTR: u32 = 3;
pub const SETATTR: u32 = 4;
pub const SYMLINK: u32 = 6;
pub const MKNOD: u32 = 8;
pub const MKDIR: u32 = 9;
pub const UNLINK: u32 = 10;
pub const RMDIR: u32 = 11;
pub const RENAME: u32 = 12;
pub const LINK: u32 = 13;
pub const OPEN: u32 = 14;
pub const WRITE: u32 = 16;
pub const RELEASE: u32 = 18;
pub const SETXATTR: u32 = 21;
pub const GETXATTR: u32 = 22;
pub const LISTXATTR: u32 = 23;
pub const REMOVEXATTR: u32 = 24;
pub const FLUSH: u32 = 25;
pub const OPENDIR: u32 = 27;
pub const SETLK: u32 = 32;
pub const SETLKW: u32 = 33;
pub const CREATE: u32 = 35;
pub const INTERRUPT: u32 = 36;
pub const BATCH_FORGET: u32 = 42;
pub const READDIRPLUS: u32 = 44;
pub const RENAME2: u32 = 45;
pub const TMPFILE: u32 = 51;
pub const STATX: u32 = 52;

/// In place of an error number, for a request that has no answer yet.
pub const WAITS: i32 = 0;

pub type Reply = Result<Vec<u8>, i32>;

pub struct Client {
    pub share: Share,
    pub user: u32,
    pub group: u32,
    pub thread: u32,
    scratch: tempfile::TempDir,
}

pub fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

pub fn number(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().unwrap())
}

/// The same tests are compiled a second time, for the implementation that a Mac uses.
pub fn is_portable() -> bool {
    env!("CARGO_CRATE_NAME").starts_with("portable")
}

fn serve(scratch: &Path, rule: Option<(&str, Access)>) -> Share {
    let rules = [("fixed", Access::ReadOnly), ("secret", Access::Hidden)].into_iter().chain(rule);
    let config = Config {
        transport: if is_portable() { Transport::Relay } else { Transport::default() },
        exceptions: rules.map(|(name, access)| (name.into(), access)).collect(),
        owner: (1234, 1234),
        any_owner: vec![("anyones".into(), true), ("anyones/usual".into(), false)],
        is_temporary: scratch.join("temporary").exists(),
        owner_log: Some(scratch.join("owners")),
        ..Config::new("tag", scratch.join("share"), Access::Writable, scratch.join("changes"))
    };
    Share::open(&config).unwrap()
}

impl Client {
    /// Shares `share`, in which `fixed` is read-only and `secret` is hidden. `outside` lies beside
    /// it.
    pub fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let path = |name: &str| scratch.path().join(name);
        for directory in ["outside", "share/fixed", "share/secret", "share/free"] {
            fs::create_dir_all(path(directory)).unwrap();
            fs::write(path(directory).join("file"), directory).unwrap();
        }
        std::os::unix::fs::symlink(path("outside"), path("share/out")).unwrap();
        std::os::unix::fs::symlink(path("outside/file"), path("share/file")).unwrap();
        Self { share: serve(scratch.path(), None), user: 0, group: 0, thread: 1, scratch }
    }

    /// Like `new`, but the share is one of the host's temporary directories.
    pub fn of_a_temporary_directory() -> Self {
        let mut client = Self::new();
        fs::write(client.path("temporary"), "").unwrap();
        client.share = serve(client.scratch.path(), None);
        client
    }

    /// Saves, runs `meanwhile`, and restores into a new server with one more rule.
    pub fn restore(&mut self, rule: Option<(&str, Access)>, meanwhile: impl FnOnce(&Self)) {
        let saved = self.share.save();
        self.share = serve(self.scratch.path(), rule);
        meanwhile(self);
        self.share.restore(saved);
    }

    /// Replaces the server, as a restart of the machine does.
    pub fn restart(&mut self) {
        self.share = serve(self.scratch.path(), None);
    }

    /// Returns when the server has applied the host's changes, and sent what it can.
    pub fn catch_up(&self) {
        let lag = if is_portable() { 20 } else { 1 };
        for _ in 0..lag {
            while let Some(pause) = self.share.poll() {
                std::thread::sleep(pause);
            }
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// `names` follow `fixed`, each with a zero.
    pub fn ask(&mut self, opcode: u32, node: u64, fixed: &[u8], names: &[&str]) -> Reply {
        let body: Vec<u8> = fixed
            .iter()
            .copied()
            .chain(names.iter().flat_map(|name| name.bytes().chain([0])))
            .collect();
        let low = node as u32;
        let high = (node >> 32) as u32;
        let header = words(&[
            40 + body.len() as u32,
            opcode,
            7,
            0,
            low,
            high,
            self.user,
            self.group,
            self.thread,
            0,
        ]);
        let reply = relay::answer(&self.share, &[header, body].concat()).ok_or(WAITS)?;
        if [FORGET, INTERRUPT, BATCH_FORGET].contains(&opcode) {
            return Ok(reply);
        }
        assert_eq!((number(&reply, 0) as u32 as usize, number(&reply, 8)), (reply.len(), 7));
        match (number(&reply, 0) >> 32) as i32 {
            0 => Ok(reply[16..].to_vec()),
            error => Err(-error),
        }
    }

    pub fn query(&mut self, query: Query) -> Vec<u8> {
        let group = std::mem::replace(&mut self.group, Intent::Invalidate as u32);
        let answer = self.ask(
            GETXATTR,
            ROOT,
            &words(&[Query::MAX_ANSWER_BYTES as u32, 0]),
            &[&query.name()],
        );
        self.group = group;
        answer.unwrap()
    }

    /// Makes a pass as the agent does, and returns its changes.
    pub fn invalidate(&mut self, query: Query) -> Vec<String> {
        let answers: Vec<u8> =
            std::iter::from_fn(|| Some(self.query(query)).filter(|answer| !answer.is_empty()))
                .flatten()
                .collect();
        let mut rest = &answers[..];
        std::iter::from_fn(|| Change::read(&mut rest).ok())
            .map(|change| format!("{:?} {}", change.kind, change.path.display()))
            .collect()
    }

    pub fn look_up(&mut self, path: &str) -> Result<u64, i32> {
        path.split('/')
            .try_fold(ROOT, |at, name| Ok(number(&self.ask(LOOKUP, at, &[], &[name])?, 0)))
    }

    pub fn open(&mut self, node: u64, flags: i32) -> Reply {
        self.ask(OPEN, node, &words(&[flags as u32, 0]), &[])
    }

    pub fn create(&mut self, parent: u64, name: &str, mode: u32) -> Result<u64, i32> {
        let asked = words(&[(libc::O_WRONLY | libc::O_TRUNC) as u32, libc::S_IFREG | mode, 0, 0]);
        Ok(number(&self.ask(CREATE, parent, &asked, &[name])?, 0))
    }

    /// Writes `X` and a zero at the start of the file that `opened` is the answer for.
    pub fn write(&mut self, node: u64, opened: &[u8]) -> Reply {
        self.ask(WRITE, node, &[&opened[..8], &words(&[0, 0, 2, 0, 0, 0, 0, 0])].concat(), &["X"])
    }

    pub fn rename(&mut self, from: (u64, &str), to: (u64, &str)) -> Reply {
        self.ask(RENAME, from.0, &to.0.to_le_bytes(), &[from.1, to.1])
    }

    /// Truncates the file, and sets its mode to 777.
    pub fn spoil(&mut self, node: u64) -> Reply {
        let mut asked = [0; 22];
        (asked[0], asked[17]) = (1 | 8, 0o777);
        self.ask(SETATTR, node, &words(&asked), &[])
    }

    /// The mode and the user.
    pub fn owner(&mut self, node: u64) -> (u32, u32) {
        let reply = self.ask(GETATTR, node, &[0; 16], &[]).unwrap();
        (number(&reply, 76) as u32 & 0o7777, number(&reply, 84) as u32)
    }
}
