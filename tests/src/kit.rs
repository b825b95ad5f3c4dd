//! A directory with all that a test needs: `bin` with Slipway and the stock clients, `cache` with
//! the built images, and `busybox.tar` to import as a container image.

use std::env;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use slipway_images::archive::TarWriter;
use slipway_images::conda::Programs;
use slipway_images::debian::Lock;
use slipway_images::debian::deb::{self, Entry};
use slipway_images::{Cache, Mirrors, Silent};

/// Set in the emulated host, where the kit is its disk.
const KIT_VARIABLE: &str = "SLIPWAY_TEST_KIT";

/// What a kit holds besides the programs.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// For each of these lists of flags, what `slipway image build` builds.
    pub images: &'a [&'a [&'a str]],
    /// Adds kubectl, and the packages that the images were built from.
    pub for_long_tests: bool,
}

pub struct Kit {
    pub directory: PathBuf,
    _scratch: Option<tempfile::TempDir>,
}

/// `target/debug` or `target/release`.
fn profile_directory() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let directory = program.ancestors().find(|directory| directory.join("slipway").is_file());
    Ok(directory.context("slipway is not built; run `cargo build --workspace`")?.to_owned())
}

/// Lasts from one run to the next.
fn cache_directory() -> Result<PathBuf> {
    Ok(profile_directory()?.with_file_name("slipway-cache"))
}

/// The tests' own Debian packages, and where they are kept.
pub fn packages() -> Result<(Lock, Cache)> {
    Ok((
        Lock::parse(include_str!("../packages.amd64.lock"))?,
        Cache::new(cache_directory()?, Mirrors::default()),
    ))
}

fn link(source: &Path, target: &Path) -> Result<()> {
    fs::create_dir_all(target.parent().context("no parent")?)?;
    if source.is_dir() {
        return fs::read_dir(source)?
            .flatten()
            .try_for_each(|entry| link(&entry.path(), &target.join(entry.file_name())));
    }
    if !target.exists() {
        fs::hard_link(source, target).or_else(|_| fs::copy(source, target).map(drop))?;
    }
    Ok(())
}

impl Kit {
    /// The kit that this process was given, if it runs in the emulated host.
    pub fn given() -> Option<Self> {
        env::var_os(KIT_VARIABLE)
            .map(|directory| Self { directory: directory.into(), _scratch: None })
    }

    pub fn prepare(options: Options) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("kit-").tempdir_in(profile_directory()?)?;
        let kit = Self { directory: scratch.path().to_owned(), _scratch: Some(scratch) };
        let (lock, cache) = packages()?;
        link(&profile_directory()?.join("slipway"), &kit.program("slipway"))?;
        kit.add_program(&lock, "docker")?;
        kit.add_program(&lock, "busybox")?;
        if options.for_long_tests {
            link(
                &Programs::built_in()?.fetch("kubectl", &cache, &Silent)?,
                &kit.program("kubectl"),
            )?;
            for (package, file) in
                Lock::built_in()?.fetch(&["base", "kernel", "guest", "docker"], &cache, &Silent)?
            {
                link(&file, &kit.cache().join("downloads").join(&package.sha256))?;
            }
        }
        kit.write_busybox_image()?;
        options.images.iter().try_for_each(|flags| kit.add_images(flags))?;
        Ok(kit)
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.directory.join("bin").join(name)
    }

    /// Adds the running program, so that it can go on in the emulated host. Returns its name there.
    pub fn add_this_program(&self) -> Result<&'static str> {
        link(&env::current_exe()?, &self.program("this-program"))?;
        Ok("this-program")
    }

    pub fn cache(&self) -> PathBuf {
        self.directory.join("cache")
    }

    pub fn busybox_image(&self) -> PathBuf {
        self.directory.join("busybox.tar")
    }

    /// Adds a program from the set of its name, or else from the package of its name.
    pub fn add_program(&self, lock: &Lock, name: &str) -> Result<()> {
        let mut lock = lock.clone();
        for package in lock.packages.iter_mut().filter(|package| package.name == name) {
            package.sets.push(name.into());
        }
        if !self.program(name).exists() {
            let files = lock.fetch(&[name], &packages()?.1, &Silent)?;
            files.iter().try_for_each(|(_, file)| self.extract_program(file, name))?;
        }
        Ok(())
    }

    fn extract_program(&self, package: &Path, name: &str) -> Result<()> {
        deb::for_each_file(package, |path, _, entry| {
            if let Entry::File { contents, .. } = entry
                && path == format!("usr/bin/{name}")
            {
                io::copy(
                    contents,
                    &mut File::options()
                        .write(true)
                        .create_new(true)
                        .mode(0o755)
                        .open(self.program(name))?,
                )?;
            }
            Ok(())
        })
    }

    fn write_busybox_image(&self) -> Result<()> {
        let mut image = TarWriter::create(&self.busybox_image())?;
        image.directory("tmp", 0o1777)?;
        image.copy("bin/busybox", 0o755, &self.program("busybox"))?;
        for applet in ["sh", "cat", "echo", "sleep"] {
            image.symlink(&format!("bin/{applet}"), "busybox")?;
        }
        Ok(image.finish()?)
    }

    /// Builds outside the emulated host, where it is one layer of emulation faster.
    pub fn add_images(&self, flags: &[&str]) -> Result<()> {
        let (home, cache) = (tempfile::tempdir()?, cache_directory()?);
        // No test reaches the makers' releases.
        fs::write(home.path().join("slipway.yaml"), "containerd_tools: []")?;
        let mut build = Command::new(self.program("slipway"));
        build.args(["image", "build"]).args(flags).current_dir(&home).stderr(Stdio::inherit());
        let output =
            build.env("SLIPWAY_HOME", home.path()).env("SLIPWAY_CACHE", &cache).output()?;
        ensure!(output.status.success(), "slipway image build failed");
        for path in String::from_utf8(output.stdout)?.lines().map(Path::new) {
            link(path, &self.cache().join(path.strip_prefix(&cache)?))?;
        }
        Ok(())
    }
}
