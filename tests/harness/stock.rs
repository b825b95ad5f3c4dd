//! The stock guest: Debian as it comes, under QEMU, which is how Lima and Colima work on Linux.
//! It is the benchmark's peer, and the conformance suite's reference.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use slipway_images::Silent;
use slipway_images::debian::Lock;

use crate::{Kit, free_port, has_hardware_kvm, packages};

const RECIPE: &str = include_str!("stock.sh");
/// The host's loopback, as the guest sees it.
pub const HOST: &str = "10.0.2.2";
const TIMEOUT: Duration = Duration::from_secs(7200);
/// These two match Slipway's `qemu` backend, so that emulation favours neither side.
const TCG: &str = "-accel tcg,tb-size=2047 -cpu max,erms=off,fsrm=off,la57=off,pku=off,svm=off";
const UNDER_TCG: &str = "mitigations=off systemd.default_timeout_start_sec=1h \
    systemd.default_device_timeout_sec=1h";

#[derive(Clone, Copy, PartialEq)]
pub enum Flavor {
    /// Debian's own engines, on the kernel that Slipway's guest has.
    Peer,
    /// The engines of Slipway's guest and the tests' clients, on Debian's usual kernel.
    Reference,
}

impl Flavor {
    fn packages(self) -> &'static str {
        match self {
            Self::Peer => "openssh-server docker.io docker-cli podman kind linux-image-cloud-amd64",
            Self::Reference => {
                "curl procps iproute2 nftables aardvark-dns catatonit linux-image-amd64"
            }
        }
    }

    /// The cache key, which changes with the guest's build inputs.
    pub fn key(self) -> Result<u64> {
        let locked = self.locked_packages()?;
        let names: Vec<_> = locked.iter().map(|file| file.file_name()).collect();
        Ok(BuildHasherDefault::<DefaultHasher>::new().hash_one((RECIPE, self.packages(), names)))
    }

    /// The `.deb` files that this flavor installs at their locked versions.
    fn locked_packages(self) -> Result<Vec<std::path::PathBuf>> {
        let (clients, cache) = packages()?;
        let engines =
            ["docker.io", "containerd", "runc", "tini-static", "podman", "crun", "netavark"];
        let mut files = Vec::new();
        for (mut lock, names) in
            [(Lock::built_in()?, &engines[..]), (clients, &["docker-cli", "docker-compose"])]
        {
            lock.packages.retain(|package| {
                self == Self::Reference && names.contains(&package.name.as_str())
            });
            files.extend(
                lock.fetch(&["docker", "podman"], &cache, &Silent)?
                    .into_iter()
                    .map(|(_, file)| file),
            );
        }
        Ok(files)
    }
}

pub struct Stock {
    qemu: Child,
    docker_port: u16,
    script_port: u16,
}

fn ask(port: u16, question: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(("127.0.0.1", port))?;
    let mut answer = String::new();
    stream.set_read_timeout(Some(Duration::from_secs(2)))?;
    stream.write_all(question.as_bytes())?;
    stream.read_to_string(&mut answer)?;
    Ok(answer)
}

impl Stock {
    /// Gives `directory` a stock guest that has never run.
    pub fn prepare(directory: &Path, flavor: Flavor) -> Result<()> {
        let built = Kit::cached(&format!("stock-guest-{:x}", flavor.key()?), |place| {
            std::fs::create_dir(place.join("debs"))?;
            for (index, file) in flavor.locked_packages()?.iter().enumerate() {
                std::fs::copy(file, place.join(format!("debs/{index}.deb")))?;
            }
            let mut build = Command::new("sh");
            let made = build
                .args(["-c", RECIPE, "stock", flavor.packages()])
                .current_dir(place)
                .status()?;
            ensure!(
                made.success(),
                "cannot build the stock guest; it needs mmdebstrap and fakeroot"
            );
            Ok(())
        })?;
        // The guest writes to its disk, so it gets a copy.
        let mut copy = Command::new("cp");
        copy.args(["-RT", "--sparse=always"]).arg(built).arg(directory.join("stock"));
        ensure!(copy.status()?.success(), "cannot copy the stock guest");
        Ok(())
    }

    /// Returns when docker answers.
    pub fn start(kit: &Kit, cpus: usize, memory: &str) -> Result<Self> {
        let machine = format!("-smp {cpus} -m {memory}");
        let mut stock = Self::boot(&kit.directory, &machine, "", "restrict=on")?;
        stock.wait_until(stock.docker_port, "GET /_ping HTTP/1.0\r\n\r\n")?;
        Ok(stock)
    }

    /// Returns when the guest accepts scripts. Its second disk is `payload`, and only `engine` may
    /// start.
    /// The guest has the caller's network access, so call this in a namespace with no route out.
    pub fn start_reference(directory: &Path, engine: &str, payload: &Path) -> Result<Self> {
        std::fs::copy(payload, directory.join("stock/payload"))?;
        let machine = "-smp 1 -m 4G -drive if=virtio,format=raw,file=payload";
        // Docker's firewall would drop what Podman forwards.
        let masks = if engine == "docker" {
            ""
        } else {
            "systemd.mask=docker.service systemd.mask=docker.socket"
        };
        let mut stock = Self::boot(directory, machine, masks, "restrict=off")?;
        stock.wait_until(stock.script_port, "printf OK; exit\n")?;
        Ok(stock)
    }

    fn wait_until(&mut self, port: u16, question: &str) -> Result<()> {
        let start = Instant::now();
        while !ask(port, question).is_ok_and(|answer| answer.ends_with("OK")) {
            let is_hopeless = self.qemu.try_wait()?.is_some() || start.elapsed() > TIMEOUT;
            ensure!(!is_hopeless, "the stock guest never answered");
            std::thread::sleep(Duration::from_millis(100));
        }
        Ok(())
    }

    fn boot(
        directory: &Path,
        machine: &str,
        kernel_options: &str,
        network_options: &str,
    ) -> Result<Self> {
        let docker_port = free_port();
        let script_port = free_port();
        let (accelerator, emulated) =
            if has_hardware_kvm() { ("-accel kvm -cpu host", "") } else { (TCG, UNDER_TCG) };
        let mut qemu = Command::new("qemu-system-x86_64");
        qemu.args(accelerator.split_whitespace())
            .args(["-append", &format!("root=/dev/vda rw console=ttyS0 quiet {emulated} {kernel_options}")])
            .arg("-netdev")
            .arg(format!(
                "user,id=n,{network_options},hostfwd=tcp:127.0.0.1:{docker_port}-:2375,hostfwd=tcp:127.0.0.1:{script_port}-:2376"
            ))
            .args(
                "-M q35 -nodefaults -no-reboot -display none -serial file:console.log \
                 -kernel vmlinuz -initrd initrd.img -drive if=virtio,format=raw,file=root.img \
                 -device virtio-net-pci,netdev=n,romfile= -device virtio-rng-pci"
                    .split_whitespace(),
            )
            .args(machine.split_whitespace());
        let qemu = qemu.current_dir(directory.join("stock")).stdin(Stdio::null()).spawn()?;
        Ok(Self { qemu, docker_port, script_port })
    }

    pub fn process(&self) -> std::path::PathBuf {
        format!("/proc/{}", self.qemu.id()).into()
    }

    /// For `DOCKER_HOST`.
    pub fn docker_host(&self) -> String {
        format!("tcp://127.0.0.1:{}", self.docker_port)
    }

    /// Runs a script as root, and returns all that it printed.
    pub fn run(&self, script: &str) -> Result<String> {
        let mut stream = TcpStream::connect(("127.0.0.1", self.script_port))?;
        stream.set_read_timeout(Some(TIMEOUT))?;
        write!(stream, "({script}) </dev/null\nexit\n")?;
        std::io::read_to_string(stream).context("the stock guest's script has not ended")
    }

    /// Returns the guest's `/proc/meminfo` from just before the shutdown.
    pub fn power_off(mut self) -> Result<String> {
        let memory = self.run("cat /proc/meminfo; systemctl --no-block poweroff")?;
        self.qemu.wait()?;
        Ok(memory)
    }
}

impl Drop for Stock {
    fn drop(&mut self) {
        let _ = self.qemu.kill().and_then(|()| self.qemu.wait());
    }
}
