//! Runs a program on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::libc;
use nix::pty::{Winsize, openpty};

pub struct Terminal {
    screen: File,
    child: Child,
    seen: String,
}

fn size(rows: u16, columns: u16) -> Winsize {
    Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }
}

impl Terminal {
    /// Starts `command` on a terminal with 24 rows of 80 columns.
    pub fn run(mut command: Command) -> Self {
        let pty = openpty(&size(24, 80), None).unwrap();
        command
            .env("TERM", "xterm")
            .stdin(pty.slave.try_clone().unwrap())
            .stdout(pty.slave.try_clone().unwrap())
            .stderr(pty.slave);
        // SAFETY: between fork and exec this makes two system calls, and allocates nothing.
        unsafe {
            command.pre_exec(|| {
                libc::setsid();
                libc::ioctl(0, libc::TIOCSCTTY as _, 0);
                Ok(())
            });
        }
        Self { child: command.spawn().unwrap(), screen: pty.master.into(), seen: String::new() }
    }

    #[track_caller]
    pub fn expect(&mut self, text: &str) {
        let mut buffer = [0; 4096];
        while !self.seen.contains(text) {
            let count = self.screen.read(&mut buffer).unwrap_or(0);
            assert!(count > 0, "the program ended without {text:?}:\n{}", self.seen);
            self.seen.push_str(&String::from_utf8_lossy(&buffer[..count]));
        }
    }

    /// All that has been read since `text` first appeared.
    pub fn seen_after(&self, text: &str) -> &str {
        self.seen.split_once(text).unwrap().1
    }

    pub fn type_in(&mut self, keys: &str) {
        self.screen.write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        // SAFETY: this request reads one `winsize`.
        let result =
            unsafe { libc::ioctl(self.screen.as_raw_fd(), libc::TIOCSWINSZ, &size(rows, columns)) };
        assert_eq!(result, 0);
    }

    pub fn exit_code(mut self) -> Option<i32> {
        let _ = self.screen.read_to_end(&mut Vec::new());
        self.child.wait().unwrap().code()
    }
}
