//! A machine on QEMU that has virtiofsd's share and passt's network as further devices, so that the guest
//! is the same. Under emulation ours are that machine's too. With hardware virtualization they are on our VMM.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Stdio};

use anyhow::Result;
use slipway_tests::{Kit, Run, Sandbox, free_port, has_hardware_kvm};

/// A wrapper for QEMU that adds the peers' devices.
const QEMU: &str = r#"#!/bin/bash
PATH=${PATH#*:}
[[ $1 != -nodefaults ]] && exec qemu-system-x86_64 "$@"
[[ -z $SLIPWAY_TEST_ON_KVM ]] || set -- "${@/#tcg,*/kvm}" -cpu host
cd "$HOME"
exec qemu-system-x86_64 "$@" \
    -chardev socket,id=peer,path=virtiofsd.sock -device vhost-user-fs-pci,chardev=peer,tag=peer,queue-size=512 \
    -chardev socket,id=passt,path=passt.sock -netdev vhost-user,id=passt,chardev=passt \
    -device virtio-net-pci,netdev=passt,romfile=
"#;
const JOIN: &str = "mkdir /peer; mount -t virtiofs peer /peer
    ip address add 10.0.3.15/24 dev eth1; ip link set eth1 up mtu 65520";
pub const PASSTS_GATEWAY: &str = "10.0.3.2";
/// The guest measures the times, so its clock must not be slowed.
pub const SETTINGS: &str = "{clock_slowdown: 1, ports: loopback, cpus: 1, memory: 2GiB}";

pub const PASSTS_GUEST: &str = "10.0.3.15";

pub struct Helper(pub Child);

impl Drop for Helper {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

pub struct Peers {
    pub home: Sandbox,
    own_machine: Option<Sandbox>,
    /// passt forwards the first port, on the host, to the second, in the guest.
    pub ports: [u16; 2],
    _helpers: Vec<Helper>,
}

/// Starts the peers. They listen at `virtiofsd.sock` and `passt.sock`, and virtiofsd serves the new
/// directory `peer`.
pub fn start_helpers(
    kit: &Kit,
    home: &Sandbox,
    [on_host, in_guest]: [u16; 2],
) -> Result<Vec<Helper>> {
    kit.add_with_libraries("peers", "usr/libexec/virtiofsd", "virtiofsd")?;
    kit.add_with_libraries("peers", "usr/bin/passt.avx2", "passt.avx2")?;
    fs::create_dir(home.path("peer"))?;
    let user = nix::unistd::getuid();
    let helpers = [
        // With extended attributes, which ours has, and told that it may spare the guest their checks.
        // Without file handles, which need root, it needs a descriptor for each file of the trees.
        "virtiofsd --socket-path virtiofsd.sock --shared-dir peer --sandbox none --cache auto --xattr --killpriv-v2 --inode-file-handles=prefer".into(),
        format!("passt.avx2 -f -4 --vhost-user -s passt.sock --runas {user} -a {PASSTS_GUEST} -n 24 -g {PASSTS_GATEWAY} -t 127.0.0.1/{on_host}:{in_guest}"),
    ];
    let start = |line: &String| home.words(line).stderr(Stdio::null()).spawn().map(Helper);
    let mut helpers = helpers.iter().map(start).collect::<Result<Vec<_>, _>>()?;
    home.eventually("the peers listen", || {
        assert!(
            helpers.iter_mut().all(|helper| matches!(helper.0.try_wait(), Ok(None))),
            "a peer has ended"
        );
        ["virtiofsd.sock", "passt.sock"].iter().all(|name| home.path(name).exists())
    });
    Ok(helpers)
}

impl Peers {
    pub fn start(kit: &Kit) -> Result<Self> {
        let home = Sandbox::new(kit);
        let ports = [free_port(), free_port()];
        let helpers = start_helpers(kit, &home, ports)?;
        let qemu = home.path("bin/qemu-system-x86_64");
        fs::create_dir(home.path("bin")).and_then(|()| fs::write(&qemu, QEMU))?;
        fs::set_permissions(qemu, Permissions::from_mode(0o755))?;
        home.configure("", SETTINGS);
        let mut up =
            home.shell("PATH=$HOME/bin:$PATH slipway up --backend qemu --mount ~/peer:off");
        up.env("SLIPWAY_TEST_ON_KVM", if has_hardware_kvm() { "1" } else { "" }).text();
        home.in_guest(JOIN).text();
        let own_machine = has_hardware_kvm().then(|| Sandbox::new(kit));
        if let Some(machine) = &own_machine {
            machine.configure("", SETTINGS);
            machine.words("slipway up --backend kvm").text();
        }
        Ok(Self { home, own_machine, ports, _helpers: helpers })
    }

    /// The machine with our devices, and the one with the peers'.
    pub fn homes(&self) -> [&Sandbox; 2] {
        [self.own_machine.as_ref().unwrap_or(&self.home), &self.home]
    }
}
