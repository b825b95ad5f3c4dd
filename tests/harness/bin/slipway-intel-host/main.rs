//! Tests the VMM on an emulated Intel host. This program starts the host, then runs again in it.

mod guest;

use std::fs::{self, File};
use std::io::BufWriter;
use std::process::ExitCode;

use anyhow::Result;
use slipway_images::cpio::Initramfs;
use slipway_images::{Architecture, Silent};
use slipway_tests::{Kit, System, bochs, packages};

const MODULES: [&str; 3] = ["virtio_blk", "virtio_net", "vmw_vsock_virtio_transport"];
const GUEST_INIT: &str = "#!/usr/bin/busybox sh
/usr/bin/busybox --install -s /usr/bin
mkdir /proc
mount -t proc proc /proc
mount -t devtmpfs devtmpfs /dev
for module in /modules/*; do insmod $module; done
ip address add 192.168.211.2/24 dev eth0
ip link set eth0 up
exec /probe vsock-shell 1024
";

fn main() -> Result<ExitCode> {
    if Kit::given().is_some() {
        return guest::try_each_part().map(|()| ExitCode::SUCCESS);
    }
    let scratch = tempfile::tempdir()?;
    let file = |name: &str| scratch.path().join(name);
    let this_program = std::env::current_exe()?;
    let kernel = System::Bare.kernel(Architecture::Amd64)?;
    fs::write(file("vmlinux"), kernel.uncompressed()?)?;

    let mut initramfs = Initramfs::new(BufWriter::new(File::create(file("initramfs"))?));
    let (lock, cache) = packages()?;
    for directory in ["bin", "lib", "lib64"] {
        initramfs.symlink(directory, &format!("usr/{directory}"))?;
    }
    for (_, package) in lock.fetch(&["busybox", "libc"], &cache, &Silent)? {
        initramfs.package(&package)?;
    }
    initramfs.modules("modules", &kernel.modules(&MODULES)?)?;
    initramfs.file("probe", 0o755, &fs::read(this_program.with_file_name("slipway-probe"))?)?;
    initramfs.file("init", 0o755, GUEST_INIT.as_bytes())?;
    initramfs.finish()?;

    let files = [
        ("vmlinux", file("vmlinux")),
        ("initramfs", file("initramfs")),
        ("bin/slipway", this_program.with_file_name("slipway")),
        ("bin/this-program", this_program),
    ];
    Ok(bochs::run(&files, &["this-program".into()])?.into())
}
