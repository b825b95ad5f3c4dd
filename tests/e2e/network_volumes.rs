//! Volumes on NFS and CIFS, and the kernel's modules that CSI drivers load.

use anyhow::Result;
use slipway_images::Silent;
use slipway_images::archive::TarWriter;
use slipway_images::debian::Lock;
use slipway_tests::{Run, Sandbox};

use crate::Rig;

const SERVERS: &str = r#"#!/bin/sh -e
mkdir -p /run/samba /var/lib/samba/private /var/lib/nfs/v4recovery /var/log/samba /var/cache/samba /etc/samba
chmod 777 /data
touch /etc/exports /var/lib/nfs/etab
printf '[global]\nmap to guest = bad user\n[data]\npath = /data\nguest ok = yes\nwritable = yes\n' >/etc/samba/smb.conf
mount -t nfsd nfsd /proc/fs/nfsd
exportfs -o rw,fsid=0,no_root_squash,insecure '*:/data'
rpc.mountd --no-nfs-version 3
rpc.nfsd --no-nfs-version 3 --grace-time 10
exec smbd --foreground --no-process-group
"#;

/// The kernel modules for iSCSI, NVMe over TCP, Ceph, NBD, LVM, LUKS and FUSE, and the usual file
/// systems.
const MODULES: &str =
    "iscsi_tcp nvme_tcp rbd ceph nbd dm_thin_pool dm_snapshot dm_multipath dm_crypt fuse xfs btrfs";

fn import_servers(home: &Sandbox) -> Result<()> {
    let lock = Lock::parse(include_str!("../fixtures/file-servers.amd64.lock"))?;
    let mut image = TarWriter::create(&home.path("servers.tar"))?;
    for (_, package) in lock.fetch(&["file-servers"], &slipway_tests::packages()?.1, &Silent)? {
        image.package(&package)?;
    }
    for name in ["bin", "sbin", "lib", "lib64"] {
        image.symlink(name, &format!("usr/{name}"))?;
    }
    image.symlink("usr/bin/sh", "busybox")?;
    image.symlink("var/run", "/run")?;
    image.directory("tmp", 0o1777)?;
    image.file("etc/passwd", 0o644, b"root:x:0:0::/:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n")?;
    image.file("etc/group", 0o644, b"root:x:0:\nnogroup:x:65534:\n")?;
    image.file("serve", 0o755, SERVERS.as_bytes())?;
    image.finish()?;
    home.shell("docker import servers.tar servers; rm servers.tar").text();
    Ok(())
}

pub fn nfs_and_cifs_are_mounted_and_storage_drivers_load(rig: &Rig) {
    let home = rig.up();
    import_servers(home).unwrap();
    let modules = "-v /lib/modules:/lib/modules:ro";
    home.words(&format!("docker run --rm --privileged {modules} servers modprobe -a {MODULES}"))
        .text();

    home.shell(
        "docker run -d --name servers --init --privileged -v /data servers /serve
        address=$(docker inspect -f '{{.NetworkSettings.IPAddress}}' servers)
        docker volume create -o type=nfs -o o=addr=$address,vers=4 -o device=:/ nfs
        docker volume create -o type=cifs -o o=addr=$address,guest -o device=//$address/data cifs",
    )
    .text();
    home.eventually("the servers listen", || {
        let listeners = home.words("docker exec servers busybox netstat -ltn").outcome();
        assert_eq!(listeners.code, Some(0), "{:?}", home.words("docker logs servers").outcome());
        listeners.stdout.contains(":445 ")
    });
    home.shell("docker run --rm -v nfs:/data busybox sh -c 'echo shared >/data/file'").text();
    let read = home.words("docker run --rm -v cifs:/data busybox cat /data/file").text();
    assert_eq!(read, "shared");
    home.shell("docker volume rm nfs cifs; docker rm -fv servers; docker rmi servers").text();
}
