//! A directory with all that a test needs: `bin` with Slipway and the stock clients, `cache` with
//! the built images, and `busybox.tar` to import as a container image.

use std::env;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use slipway_images::archive::TarWriter;
use slipway_images::conda::Programs;
use slipway_images::debian::Lock;
use slipway_images::debian::deb::{self, Entry};
use slipway_images::{Architecture, Artifact, Cache, Mirrors, Silent};

/// Set in the emulated host, where the kit is its disk.
const KIT_VARIABLE: &str = "SLIPWAY_TEST_KIT";
/// Names a `slipway` to test in place of the one beside the tests.
const PROGRAM_VARIABLE: &str = "SLIPWAY_TEST_PROGRAM";

/// On a Mac, the tests use the clients on `PATH` instead.
const HOST_RUNS_DEBIANS_PROGRAMS: bool = cfg!(target_os = "linux");
const DOCKER_GUEST: [&str; 5] = ["base", "kernel", "guest", "emulators", "docker"];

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
    pub architecture: Architecture,
    _scratch: Option<tempfile::TempDir>,
}

/// `target/debug` or `target/release`.
fn profile_directory() -> Result<PathBuf> {
    let program = env::current_exe()?;
    let directory = program.ancestors().find(|directory| directory.join("slipway").is_file());
    Ok(directory.context("slipway is not built; run `cargo build --workspace`")?.to_owned())
}

/// The cache, which is kept between test runs.
fn cache_directory() -> Result<PathBuf> {
    Ok(profile_directory()?.with_file_name("slipway-cache"))
}

/// The tests' own Debian packages, and where they are kept.
pub fn packages() -> Result<(Lock, Cache)> {
    packages_for(Architecture::HOST)
}

pub fn packages_for(architecture: Architecture) -> Result<(Lock, Cache)> {
    let lock = match architecture {
        Architecture::Amd64 => include_str!("../fixtures/packages.amd64.lock"),
        Architecture::Arm64 => include_str!("../fixtures/packages.arm64.lock"),
    };
    Ok((Lock::parse(lock)?, Cache::new(cache_directory()?, Mirrors::default())))
}

/// Downloads a file of a source package in Debian's stable release.
pub fn debian_source(path: &str, sha256: &str) -> Result<PathBuf> {
    let Mirrors { debian, debian_snapshot, .. } = Mirrors::default();
    let snapshot = &Lock::built_in()?.suites["trixie"].snapshot;
    let urls = vec![format!("{debian}/{path}"), format!("{debian_snapshot}/{snapshot}/{path}")];
    let source = Artifact { name: path.into(), urls, sha256: sha256.into(), size: None };
    Ok(packages()?.1.fetch(&[source], &Silent)?.remove(0))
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

fn create_program(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o755).open(path)
}

/// Writes the file `path` of a locked package to `target`.
pub fn extract(lock: &Lock, package: &str, path: &str, target: &Path) -> Result<()> {
    let mut lock = lock.clone();
    lock.packages.retain(|locked| locked.name == package);
    let set = &lock.packages.first().with_context(|| format!("{package} is not locked"))?.sets[0];
    let (_, archive) = lock.fetch(&[set], &packages()?.1, &Silent)?.remove(0);
    deb::for_each_file(&archive, |entry_path, _, entry| {
        if let Entry::File { contents, .. } = entry
            && entry_path == path
        {
            io::copy(contents, &mut create_program(target)?)?;
        }
        Ok(())
    })
}

impl Kit {
    /// The kit that this process was given, if it runs in the emulated host.
    pub fn given() -> Option<Self> {
        let directory = env::var_os(KIT_VARIABLE)?.into();
        Some(Self { directory, architecture: Architecture::HOST, _scratch: None })
    }

    fn empty(architecture: Architecture) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("kit-").tempdir_in(profile_directory()?)?;
        let kit =
            Self { directory: scratch.path().to_owned(), architecture, _scratch: Some(scratch) };
        fs::create_dir(kit.program(""))?;
        Ok(kit)
    }

    fn add_slipway(&self) -> Result<()> {
        let chosen = env::var_os(PROGRAM_VARIABLE).map(PathBuf::from);
        link(&chosen.unwrap_or(profile_directory()?.join("slipway")), &self.program("slipway"))
    }

    /// A kit with only the `slipway` program, which needs no download.
    pub fn of_slipway_alone() -> Result<Self> {
        let kit = Self::empty(Architecture::HOST)?;
        kit.add_slipway()?;
        Ok(kit)
    }

    fn with_busybox(architecture: Architecture) -> Result<Self> {
        let kit = Self::empty(architecture)?;
        kit.add_program(&packages_for(architecture)?.0, "busybox-static", "busybox")?;
        kit.write_busybox_image()?;
        Ok(kit)
    }

    /// A kit without Slipway or a cache. It has a Debian `mirror` and a self-contained `docker`.
    pub fn for_a_bare_host(architecture: Architecture) -> Result<Self> {
        let kit = Self::with_busybox(architecture)?;
        let lock = Lock::built_in_for(architecture)?;
        kit.add_with_libraries("docker", "usr/bin/docker", "docker")?;
        for (package, file) in lock.fetch(&DOCKER_GUEST, &packages()?.1, &Silent)? {
            let archive = if package.suite.ends_with("-security") { "debian-security" } else { "" };
            link(&file, &kit.directory.join("mirror").join(archive).join(&package.path))?;
        }
        Ok(kit)
    }

    pub fn prepare(options: Options) -> Result<Self> {
        let kit = Self::with_busybox(Architecture::HOST)?;
        let (lock, cache) = packages()?;
        kit.add_slipway()?;
        link(&profile_directory()?.join("slipway-probe"), &kit.program("slipway-probe"))?;
        if HOST_RUNS_DEBIANS_PROGRAMS {
            kit.add_program(&lock, "docker-cli", "docker")?;
        }
        if options.for_long_tests {
            kit.add_kubectl()?;
            for (package, file) in Lock::built_in()?.fetch(&DOCKER_GUEST, &cache, &Silent)? {
                link(&file, &kit.cache().join("downloads").join(&package.sha256))?;
            }
        }
        options.images.iter().try_for_each(|flags| kit.add_images(flags))?;
        Ok(kit)
    }

    pub fn add_kubectl(&self) -> Result<()> {
        let program = Programs::built_in()?.fetch("kubectl", &packages()?.1, &Silent)?;
        link(&program, &self.program("kubectl"))
    }

    pub fn program(&self, name: &str) -> PathBuf {
        self.directory.join("bin").join(name)
    }

    /// Adds the running program, so that it can go on in the emulated host. Returns its name there.
    pub fn add_this_program(&self) -> Result<&'static str> {
        link(&env::current_exe()?, &self.program("this-program"))?;
        Ok("this-program")
    }

    /// Where downloads and images are kept from one run to the next.
    pub fn lasting_cache() -> Result<PathBuf> {
        cache_directory()
    }

    pub fn cache(&self) -> PathBuf {
        self.directory.join("cache")
    }

    pub fn busybox_image(&self) -> PathBuf {
        self.directory.join("busybox.tar")
    }

    /// Adds the program `name` of the package `package`.
    pub fn add_program(&self, lock: &Lock, package: &str, name: &str) -> Result<()> {
        if self.program(name).exists() {
            return Ok(());
        }
        extract(lock, package, &format!("usr/bin/{name}"), &self.program(name))
    }

    /// Adds a program of the set `set` together with its libraries, which are newer than some hosts
    /// have.
    pub fn add_with_libraries(&self, set: &str, path: &str, name: &str) -> Result<()> {
        if !HOST_RUNS_DEBIANS_PROGRAMS {
            return Ok(());
        }
        let (lock, cache) = packages_for(self.architecture)?;
        let mut guests = Lock::built_in_for(self.architecture)?;
        let libraries = format!("usr/lib/{}-linux-gnu/", self.architecture.processor());
        let library = |name: &str| self.directory.join("lib").join(name);
        fs::create_dir_all(library(""))?;
        guests.packages.retain(|package| package.is_in("libc"));
        for (_, package) in
            [lock.fetch(&[set], &cache, &Silent)?, guests.fetch(&["libc"], &cache, &Silent)?]
                .concat()
        {
            deb::for_each_file(&package, |entry_path, _, entry| {
                let file = if entry_path == path {
                    Some(name)
                } else {
                    entry_path.strip_prefix(&libraries)
                };
                let wanted = file.filter(|file| !file.contains('/')).map(library);
                match (entry, wanted.filter(|file| file.symlink_metadata().is_err())) {
                    (Entry::File { contents, .. }, Some(file)) => {
                        io::copy(contents, &mut create_program(&file)?).map(drop)?
                    }
                    (Entry::Symlink { target }, Some(file)) => symlink(target, file)?,
                    _ => {}
                }
                Ok(())
            })?;
        }
        let script = format!(
            "#!/bin/sh\nlib=${{0%/*}}/../lib\n\
             exec \"$lib\"/ld-linux-*.so.? --library-path \"$lib\" \"$lib/{name}\" \"$@\"\n"
        );
        Ok(create_program(&self.program(name))?.write_all(script.as_bytes())?)
    }

    /// A directory that lasts from one run to the next, filled by `make` if it is not there.
    pub fn cached(name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
        packages()?.1.entry(name, &Silent, make)
    }

    fn write_busybox_image(&self) -> Result<()> {
        let mut image = TarWriter::create(&self.busybox_image())?;
        image.directory("tmp", 0o1777)?;
        image.copy("bin/busybox", 0o755, &self.program("busybox"))?;
        for applet in ["sh", "cat", "echo", "sleep"] {
            image.symlink(&format!("bin/{applet}"), "busybox")?;
        }
        // With the guest's root mounted at /guest, its programs run too.
        image.symlink("usr", "guest/usr")?;
        for directory in ["lib", "lib64"] {
            image.symlink(directory, &format!("usr/{directory}"))?;
        }
        Ok(image.finish()?)
    }

    /// Builds outside the emulated host, where it is one layer of emulation faster.
    pub fn add_images(&self, flags: &[&str]) -> Result<()> {
        self.build_images(flags).map(drop)
    }

    /// Like `add_images`, but returns the images' paths. The guest image comes first.
    pub(crate) fn build_images(&self, flags: &[&str]) -> Result<Vec<PathBuf>> {
        let home = tempfile::tempdir()?;
        let cache = cache_directory()?;
        // The tools come from upstream releases, which tests cannot download.
        fs::write(home.path().join("slipway.yaml"), "containerd_tools: []")?;
        let mut build = Command::new(self.program("slipway"));
        build.args(["image", "build"]).args(flags).current_dir(&home).stderr(Stdio::inherit());
        let output =
            build.env("SLIPWAY_HOME", home.path()).env("SLIPWAY_CACHE", &cache).output()?;
        ensure!(output.status.success(), "slipway image build failed");
        let paths: Vec<PathBuf> =
            String::from_utf8(output.stdout)?.lines().map(PathBuf::from).collect();
        for path in &paths {
            link(path, &self.cache().join(path.strip_prefix(&cache)?))?;
        }
        Ok(paths)
    }
}
