//! The guest image: a kernel, a read-only system disk, and what the agent needs to mount it.

use std::fs::{File, OpenOptions};
use std::io::{self, BufWriter};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::builder::Installation;
use crate::cpio::Initramfs;
use crate::kernel::KernelFlavor;
use crate::{Architecture, BuilderVm, Cache, Progress, RecipeFile, prebuilt, recipe_files};

pub(crate) const FINISH: &str = include_str!("../recipes/guest/finish.sh");
/// What the agent loads before there is a root file system.
const EARLY_MODULES: [&str; 3] = ["virtio_blk", "erofs", "overlay"];
/// Modules that the agent loads before the early ones, unless the kernel has them built in.
const BUILT_IN_OR_EARLY: [&str; 2] = ["crc32c_generic", "ext4"];

/// As in `packages.toml`.
pub const SUITE: &str = "trixie";

/// Files that overlay the system disk at each boot, so that changing them needs no new disk.
pub const BOOT_FILES: &[RecipeFile] = recipe_files! { "guest":
    "add-swap.sh" => "usr/libexec/slipway/add-swap", 0o755;
    "buildkit.service" => "etc/systemd/system/buildkit.service", 0o644;
    "buildkit.socket" => "etc/systemd/system/buildkit.socket", 0o644;
    "containerd.conf" => "etc/systemd/system/containerd.service.d/slipway.conf", 0o644;
    "containers.conf" => "etc/containers/containers.conf.d/slipway.conf", 0o644;
    "delegate.conf" => "etc/systemd/system/user@.service.d/delegate.conf", 0o644;
    "dpkg.conf" => "etc/dpkg/dpkg.cfg.d/slipway", 0o644;
    "install-tool.sh" => "usr/libexec/slipway/install-tool", 0o755;
    "journald.conf" => "etc/systemd/journald.conf.d/slipway.conf", 0o644;
    "keep-packages.sh" => "usr/libexec/slipway/keep-packages", 0o755;
    "limits.conf" => "etc/security/limits.d/slipway.conf", 0o644;
    "modules.conf" => "etc/modules-load.d/slipway.conf", 0o644;
    "no-watchdog.conf" => "etc/systemd/system/service.d/slipway.conf", 0o644;
    "node-limits.conf" => "etc/slipway/node-limits.conf", 0o644;
    "own-home.conf" => "etc/systemd/system/podman.service.d/home.conf", 0o644;
    "own-home.conf" => "etc/systemd/system/podman-restart.service.d/home.conf", 0o644;
    "podman.conf" => "etc/systemd/system/podman.service.d/slipway.conf", 0o644;
    "podman.conf" => "etc/systemd/user/podman.service.d/slipway.conf", 0o644;
    "podman-restart.conf" => "etc/systemd/user/podman-restart.service.d/slipway.conf", 0o644;
    "rotate-logs.sh" => "usr/libexec/slipway/rotate-logs", 0o755;
    "slipway-agent.service" => "etc/systemd/system/slipway-agent.service", 0o644;
    "slipway-engine.service" => "etc/systemd/system/slipway-engine.service", 0o644;
    "slipway-engine.socket" => "etc/systemd/system/slipway-engine.socket", 0o644;
    "slipway-images.service" => "etc/systemd/system/slipway-images.service", 0o644;
    "slipway-images.socket" => "etc/systemd/system/slipway-images.socket", 0o644;
    "slipway-logs.service" => "etc/systemd/system/slipway-logs.service", 0o644;
    "slipway-logs.timer" => "etc/systemd/system/slipway-logs.timer", 0o644;
    "slipway-origins.service" => "etc/systemd/system/slipway-origins.service", 0o644;
    "slipway-packages.service" => "etc/systemd/system/slipway-packages.service", 0o644;
    "slipway-registry.service" => "etc/systemd/system/slipway-registry.service", 0o644;
    "slipway-ssh.socket" => "etc/systemd/system/slipway-ssh.socket", 0o644;
    "slipway-ssh@.service" => "etc/systemd/system/slipway-ssh@.service", 0o644;
    "slipway-swap.service" => "etc/systemd/system/slipway-swap.service", 0o644;
    "sshd_config" => "etc/ssh/sshd_config", 0o644;
    "sudoers" => "etc/sudoers.d/slipway", 0o440;
    "sysctl.conf" => "etc/sysctl.d/90-slipway.conf", 0o644;
    "system.conf" => "etc/systemd/system.conf.d/slipway.conf", 0o644;
    "system.conf" => "etc/systemd/user.conf.d/slipway.conf", 0o644;
};

#[derive(Clone, Debug)]
pub struct GuestImage {
    directory: PathBuf,
}

impl GuestImage {
    /// The image with the packages of the set `engine`, built unless the cache or a release has it.
    pub fn ensure(
        engine: &str,
        flavor: KernelFlavor,
        vm: &dyn BuilderVm,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Self> {
        let lock = cache.packages()?;
        let emulators = Architecture::HOST.foreign().iter().flat_map(|name| {
            [
                format!("usr/bin/qemu-{name}"),
                format!("usr/libexec/qemu-binfmt/{name}-binfmt-P"),
                format!("usr/share/qemu/binfmt.d/qemu-{name}.conf"),
            ]
        });
        let emulators: Vec<String> = emulators.collect();
        let installation = Installation {
            title: &format!("the guest's image for {engine}"),
            lock: &lock,
            flavor,
            sets: &["guest", engine],
            finish_script: FINISH,
            with_kernel_modules: true,
            excerpt: Some(("emulators", &emulators)),
        };
        let name = format!("guest-{engine}-{}", installation.cache_key());
        let list = prebuilt::OF_THIS_BUILD.unwrap_or_default();
        if let Err(cause) = cache.fetch_prebuilt(list, &name, progress) {
            let lines: Vec<String> = cause.to_string().lines().take(2).map(String::from).collect();
            progress.step(&format!(
                "Cannot get the release's image; building it locally ({})",
                lines.concat()
            ));
        }
        let directory = cache.entry(&name, progress, |directory| {
            let image = Self { directory: directory.to_owned() };
            let kernel = installation.run(&image.system_disk(), vm, cache, progress)?;
            trim_to_file_system(&image.system_disk())?;
            kernel.write(&image.kernel())?;
            let mut archive = Initramfs::new(BufWriter::new(File::create(image.early_modules())?));
            let further =
                BUILT_IN_OR_EARLY.into_iter().filter(|name| kernel.module(name).is_some());
            let names: Vec<&str> = further.chain(EARLY_MODULES).collect();
            archive.modules("modules", &kernel.modules(&names)?)?;
            archive.finish()?;
            Ok(())
        })?;
        Ok(Self { directory })
    }

    /// The image in this [`directory`](Self::directory), if the cache still has it.
    pub fn at(directory: &Path) -> Option<Self> {
        Some(Self { directory: directory.into() }).filter(|image| image.system_disk().exists())
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    /// Uncompressed: on x86-64 an ELF file with a PVH entry point, and on ARM an `Image`.
    pub fn kernel(&self) -> PathBuf {
        self.directory.join("vmlinux")
    }

    pub fn system_disk(&self) -> PathBuf {
        self.directory.join("system.erofs")
    }

    fn early_modules(&self) -> PathBuf {
        self.directory.join("modules.cpio")
    }

    /// Starts an initramfs in `file` with the early modules; the caller adds the agent and its files.
    pub fn begin_initramfs(&self, mut file: File) -> io::Result<Initramfs<BufWriter<File>>> {
        // Linux unpacks archives that follow each other as one.
        io::copy(&mut File::open(self.early_modules())?, &mut file)?;
        Ok(Initramfs::new(BufWriter::new(file)))
    }
}

/// Cuts the builder's output disk down to the EROFS file system on it.
fn trim_to_file_system(disk: &Path) -> Result<()> {
    let file = OpenOptions::new().read(true).write(true).open(disk)?;
    let mut superblock = [0; 40];
    file.read_exact_at(&mut superblock, 1024)?;
    let [magic @ .., block_bits] = [0, 1, 2, 3, 12].map(|at| superblock[at]);
    let blocks = u32::from_le_bytes([36, 37, 38, 39].map(|at| superblock[at]));
    ensure!(
        u32::from_le_bytes(magic) == 0xe0f5_e1e2 && block_bits == 12,
        "the builder machine wrote no file system"
    );
    Ok(file.set_len(u64::from(blocks) << block_bits)?)
}
