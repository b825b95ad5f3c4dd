//! Prepares a builder VM's inputs, and follows its work on the console.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::archive::TarWriter;
use crate::cpio::Initramfs;
use crate::debian::{Lock, Package, deb, unpack};
use crate::kernel::{Kernel, KernelFlavor};
use crate::progress::Subtask;
use crate::{Cache, Progress, digest};

pub(crate) const INIT: &str = include_str!("../recipes/builder/init.sh");
const ANNOUNCEMENT: &str = "slipway-builder: ";
/// The package set that the host unpacks. It is enough to install the other sets.
const BOOTSTRAP: &str = "base";
/// Raise this when a change to the code, rather than to a recipe, changes what is built.
pub(crate) const REVISION: &str = "3";
const OUTPUT_DISK_BYTES: u64 = 4 << 30;
const CONSOLE_LINES_ON_FAILURE: usize = 25;

/// A machine with two disks and no network, which powers itself off.
#[derive(Debug)]
pub struct BuilderJob {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// The first disk, read-only.
    pub input: PathBuf,
    /// The second disk.
    pub output: PathBuf,
    pub memory_bytes: u64,
}

impl BuilderJob {
    /// Creates the output disk, filled with zeroes.
    pub fn clear_output(&self) -> std::io::Result<()> {
        File::create(&self.output)?.set_len(OUTPUT_DISK_BYTES)
    }
}

/// Runs builder machines on whatever the host offers.
pub trait BuilderVm {
    /// Returns when the machine has stopped, having passed on each line of its console.
    fn run(&self, job: &BuilderJob, on_line: &mut dyn FnMut(&str)) -> Result<()>;
}

/// A Debian system to install, and the script that then writes it to the output disk.
pub(crate) struct Installation<'a> {
    /// The image's name in progress messages.
    pub title: &'a str,
    pub lock: &'a Lock,
    pub flavor: KernelFlavor,
    pub sets: &'a [&'a str],
    pub finish_script: &'a str,
    pub with_kernel_modules: bool,
    /// A set that is too large to install, and the paths to take from it.
    pub excerpt: Option<(&'a str, &'a [String])>,
}

impl Installation<'_> {
    fn all_sets(&self) -> Vec<&str> {
        [&[BOOTSTRAP, self.flavor.set()], self.sets, self.excerpt.map(|(set, _)| set).as_slice()]
            .concat()
    }

    fn excerpted_paths(&self) -> &[String] {
        self.excerpt.map(|(_, paths)| paths).unwrap_or_default()
    }

    pub fn cache_key(&self) -> String {
        let packages = self.lock.select(&self.all_sets());
        let hashes = packages.into_iter().map(|package| package.sha256.as_str());
        let paths = self.excerpted_paths().iter().map(String::as_str);
        digest::cache_key(
            [REVISION, INIT, self.finish_script].into_iter().chain(hashes).chain(paths),
        )
    }

    /// Builds the system into `output`, a sparse file, and returns the kernel that it ran on.
    pub fn run(
        &self,
        output: &Path,
        vm: &dyn BuilderVm,
        cache: &Cache,
        progress: &dyn Progress,
    ) -> Result<Kernel> {
        let progress = &Subtask { title: &format!("Building {}", self.title), progress };
        let mut packages = self.lock.fetch(&self.all_sets(), cache, progress)?;
        packages.retain(|(package, _)| !package.is_in(self.flavor.set()));
        progress.step("Unpacking the packages");
        let kernel = Kernel::fetch(self.lock, self.flavor, cache, progress)?;

        let scratch = tempfile::tempdir_in(output.parent().context("the output has no parent")?)?;
        let mut job = BuilderJob {
            kernel: scratch.path().join("vmlinux"),
            initramfs: scratch.path().join("initramfs"),
            input: scratch.path().join("input.tar"),
            output: output.to_owned(),
            memory_bytes: 0,
        };
        kernel.write(&job.kernel)?;
        write_initramfs(&job.initramfs, &packages, &kernel)?;
        self.write_input(&job.input, &packages, &kernel, progress)?;
        job.clear_output()?;
        // The packages and the installed system are both held in memory.
        job.memory_bytes =
            (2 * fs::metadata(&job.input)?.len() + (512 << 20)).next_multiple_of(256 << 20);

        progress.step("Starting the builder machine");
        follow(vm, &job, packages.len(), progress)?;
        Ok(kernel)
    }

    fn write_input(
        &self,
        path: &Path,
        packages: &[(&Package, PathBuf)],
        kernel: &Kernel,
        progress: &dyn Progress,
    ) -> Result<()> {
        let mut input = TarWriter::create(path)?;
        let mut statuses = BTreeMap::from(["base", "rest"].map(|stage| (stage, String::new())));
        for (position, (package, file)) in packages.iter().enumerate() {
            progress.detail(&package.name);
            if self.excerpt.is_some_and(|(set, _)| package.is_in(set)) {
                self.write_excerpt(file, &mut input)?;
                continue;
            }
            let stage = if package.is_in(BOOTSTRAP) { "base" } else { "rest" };
            if let Some(status) = unpack::add_to(&mut input, file)? {
                statuses.entry(stage).or_default().push_str(&status);
                continue;
            }
            let name = format!("build/{stage}/{position:04}_{}.deb", package.name);
            input.file(&name, 0o644, &deb::decompress(file)?)?;
        }
        for (stage, status) in statuses {
            input.file(&format!("build/{stage}/status"), 0o644, status.as_bytes())?;
        }
        input.file("build/finish.sh", 0o755, self.finish_script.as_bytes())?;
        if self.with_kernel_modules {
            for (name, contents) in &kernel.module_tree {
                input.file(name, 0o644, contents)?;
            }
        }
        Ok(input.finish()?)
    }

    fn write_excerpt(&self, package: &Path, input: &mut TarWriter) -> Result<()> {
        deb::for_each_file(package, |path, mode, entry| match entry {
            _ if !self.excerpted_paths().iter().any(|wanted| wanted == path) => Ok(()),
            deb::Entry::File { size, contents } => Ok(input.stream(path, mode, size, contents)?),
            deb::Entry::Symlink { target } => Ok(input.symlink(path, &target)?),
            deb::Entry::Directory => Ok(()),
        })
    }
}

fn write_initramfs(path: &Path, packages: &[(&Package, PathBuf)], kernel: &Kernel) -> Result<()> {
    let mut archive = Initramfs::new(BufWriter::with_capacity(1 << 18, File::create(path)?));
    for (_, file) in packages.iter().filter(|(package, _)| package.is_in(BOOTSTRAP)) {
        archive.package(file)?;
    }
    archive.modules("build/modules", &kernel.modules(&["virtio_blk"])?)?;
    archive.file("etc/dpkg/dpkg.cfg.d/slipway", 0o644, unpack::filters().as_bytes())?;
    archive.file("init", 0o755, INIT.as_bytes())?;
    archive.finish()?;
    Ok(())
}

fn follow(
    vm: &dyn BuilderVm,
    job: &BuilderJob,
    package_count: usize,
    progress: &dyn Progress,
) -> Result<()> {
    let mut tail: Vec<String> = Vec::new();
    let mut configured = 0;
    let mut finished = false;
    vm.run(job, &mut |line| {
        match line.strip_prefix(ANNOUNCEMENT) {
            Some("done") => finished = true,
            Some(title) => progress.step(title),
            None if line.starts_with("Setting up ") => {
                configured += 1;
                let position = package_count.min(configured);
                progress.detail(&format!("Setting up package {position} of {package_count}"));
            }
            None if line.starts_with("Unpacking ") => progress.detail(line),
            None => {}
        }
        if tail.len() == CONSOLE_LINES_ON_FAILURE {
            tail.remove(0);
        }
        tail.push(line.to_owned());
    })?;
    ensure!(
        finished,
        "the builder machine stopped before the image was complete. Check that the host has free \
         disk space and {} MiB of free memory, then run the command again. Its last console \
         lines:\n  {}",
        job.memory_bytes >> 20,
        tail.join("\n  ")
    );
    Ok(())
}
