//! A guest of BusyBox on `slipway __vmm`, with a shell at the end of its vsock.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::{Value, json};
use slipway_guest::protocol;
use slipway_tests::traffic;

const ARGUMENTS: &str = "console=ttyS0 panic=-1 8250.nr_uarts=1 reboot=acpi pci=lastbus=0 \
    no_timer_check quiet cryptomgr.notests mitigations=off";

struct Guest {
    vmm: Child,
    commands: UnixStream,
}

impl Guest {
    fn start(saved: Option<&str>) -> Result<Self> {
        let config = json!({
            "cpus": 2, "memory_bytes": 256 << 20, "kernel": "/work/vmlinux", "initramfs": "/work/initramfs",
            "command_line": ARGUMENTS, "disks": [{ "path": "disk", "read_only": false }],
            "network": slipway_net::Config::default(), "vsock": { "socket": "vsock", "guest_port": 1024 },
            "shares": [], "save_directory": "saved",
        });
        let (commands, input) = UnixStream::pair()?;
        let mut vmm = Command::new("slipway");
        vmm.args(["__vmm", &config.to_string()]).args(saved).stdin(OwnedFd::from(input));
        Ok(Self { vmm: vmm.spawn()?, commands })
    }

    fn command(&self, command: &Value) -> Result<()> {
        protocol::write(&self.commands, command)?;
        protocol::read::<Result<(), String>>(&self.commands)?.map_err(|cause| anyhow!(cause))
    }

    fn wait_for_the_shell(&mut self) -> Result<()> {
        while !shell("echo up").is_ok_and(|answer| answer == "up") {
            ensure!(self.vmm.try_wait()?.is_none(), "the VMM has ended");
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(())
    }
}

fn shell(script: &str) -> Result<String> {
    let mut stream = UnixStream::connect("vsock")?;
    stream.write_all(script.as_bytes())?;
    stream.shutdown(Shutdown::Write)?;
    Ok(std::io::read_to_string(stream)?.trim().into())
}

pub fn try_each_part() -> Result<()> {
    let began = Instant::now();
    let expect = |what: &str, script: &str, wanted: &str| {
        let found = shell(script).with_context(|| what.to_owned())?;
        ensure!(found == wanted, "FAILED: {what}\nwanted: {wanted}\nfound: {found}");
        println!("ok after {} s of the host's: {what}", began.elapsed().as_secs());
        Ok(())
    };
    ensure!(fs::read_to_string("/sys/module/kvm_intel/parameters/ept")?.trim() == "Y", "no EPT");
    fs::write("disk", "from the host")?;
    File::options().write(true).open("disk")?.set_len(4 << 20)?;
    fs::create_dir("saved")?;
    let server = TcpListener::bind("127.0.0.1:0")?;
    let port = server.local_addr()?.port();
    std::thread::spawn(move || traffic::serve(&server));
    let on_both_cpus = "taskset 1 echo -n 0; taskset 2 sleep 0.01 && echo 1";
    let echo = format!("(echo -n e; seq 20000) | nc 192.168.211.1 {port} | tail -n 1");

    let mut guest = Guest::start(None)?;
    guest.wait_for_the_shell()?;
    expect("vsock, and Intel's processor", "grep -c GenuineIntel /proc/cpuinfo", "2")?;
    expect("AVX2, and no VMX", "grep -m 1 ^flags /proc/cpuinfo | grep -ow -e avx2 -e vmx", "avx2")?;
    expect("both CPUs", on_both_cpus, "01")?;
    expect("the network", &echo, "20000")?;
    expect("a read of the disk", "head -c 13 /dev/vda", "from the host")?;
    expect("a write", "echo -n saved >/mark; dd if=/mark of=/dev/vda conv=fsync status=none", "")?;
    let mut written = [0; 5];
    File::open("disk")?.read_exact(&mut written)?;
    ensure!(&written == b"saved", "the host has not got the guest's write");

    guest.command(&json!({ "Save": "saved" }))?;
    guest.command(&json!("Resume"))?;
    expect("it goes on after a save", "echo later >/mark; cat /mark", "later")?;
    guest.commands.shutdown(Shutdown::Write)?;
    guest.vmm.wait()?;

    let mut guest = Guest::start(Some("saved"))?;
    guest.command(&json!("Resume"))?;
    expect("a restore has the memory", "cat /mark", "saved")?;
    expect("and both CPUs", on_both_cpus, "01")?;
    expect("and the network", &echo, "20000")?;
    expect("and the disk", "dd if=/dev/vda count=1 iflag=direct status=none | head -c 5", "saved")?;
    expect("and new random numbers", "dmesg | grep -c 'virtual machine fork'", "1")?;
    let _ = shell("poweroff -f");
    ensure!(guest.vmm.wait()?.success(), "the guest has not powered off");
    Ok(())
}
