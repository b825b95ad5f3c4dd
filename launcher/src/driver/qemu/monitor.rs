//! The supervisor's two connections to QEMU: its monitor (QMP), and its test protocol (qtest),
//! which reads and writes device registers. They are socket pairs, so nobody else can open them.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use command_fds::CommandFdExt;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::driver::commands::Stopped;

const MAX_LINE_BYTES: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Width {
    Byte,
    Word,
    Long,
}

impl Width {
    fn suffix(self) -> char {
        match self {
            Self::Byte => 'b',
            Self::Word => 'w',
            Self::Long => 'l',
        }
    }
}

struct Line(BufReader<UnixStream>);

impl Line {
    /// The other end becomes QEMU's character device `name`.
    fn attach(qemu: &mut Command, name: &str) -> Result<Self> {
        let (ours, qemus) = UnixStream::pair()?;
        qemu.args(["-chardev", &format!("socket,id={name},fd={}", qemus.as_raw_fd())]);
        qemu.preserved_fds(vec![qemus.into()]);
        Ok(Self(BufReader::new(ours)))
    }

    fn send(&mut self, text: impl std::fmt::Display) -> Result<()> {
        self.0.get_mut().write_all(format!("{text}\n").as_bytes()).context(Stopped)
    }

    fn receive(&mut self) -> Result<String> {
        let mut text = String::new();
        let count = self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut text).context(Stopped)?;
        ensure!(count > 0, Stopped);
        Ok(text)
    }
}

pub struct Monitor {
    qmp: Line,
    qtest: Line,
    /// QEMU accepts no other command, and sends no event, before `qmp_capabilities`.
    has_negotiated: bool,
}

impl Monitor {
    pub fn attach(qemu: &mut Command) -> Result<Self> {
        let qmp = Line::attach(qemu, "qmp")?;
        let qtest = Line::attach(qemu, "qtest")?;
        qemu.args(["-mon", "chardev=qmp,mode=control"]);
        qemu.args(["-object", "qtest,id=registers,chardev=qtest,log=none"]);
        Ok(Self { qmp, qtest, has_negotiated: false })
    }

    pub fn execute(&mut self, command: &str, arguments: Value) -> Result<Value> {
        if !self.has_negotiated {
            self.has_negotiated = true;
            self.execute("qmp_capabilities", json!({}))?;
        }
        self.qmp.send(json!({ "execute": command, "arguments": arguments }))?;
        loop {
            // The greeting and the events have neither key.
            let mut message: Value = serde_json::from_str(&self.qmp.receive()?)?;
            if let Some(cause) = message["error"]["desc"].as_str() {
                bail!("QEMU refuses `{command}`: {cause}");
            }
            if let Some(answer) = message.get_mut("return") {
                return Ok(answer.take());
            }
        }
    }

    fn access(&mut self, request: String) -> Result<String> {
        self.qtest.send(&request)?;
        let answer = self.qtest.receive()?;
        let rest = answer.strip_prefix("OK").map(|rest| rest.trim().to_owned());
        rest.with_context(|| format!("QEMU refuses `{request}`: {}", answer.trim()))
    }

    /// `address` is a guest physical address.
    pub fn read(&mut self, address: u64, width: Width) -> Result<u32> {
        let digits = self.access(format!("read{} {address}", width.suffix()))?;
        Ok(u32::from_str_radix(digits.trim_start_matches("0x"), 16)?)
    }

    pub fn write(&mut self, address: u64, width: Width, value: u32) -> Result<()> {
        self.access(format!("write{} {address} {value}", width.suffix())).map(drop)
    }
}
