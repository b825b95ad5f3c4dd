//! The images that a node starts with, so that a cluster needs no registry.
//!
//! They are named `slipway.local/NAME:node`; the node tags each as its kubeadm expects.

use std::path::Path;

use anyhow::Result;

use super::container::{self, Image, Layer};
use super::{Binaries, Sources};
use crate::archive::TarWriter;
use crate::conda::Programs;

pub const SETS: [&str; 5] = ["busybox", "etcd", "kube-proxy", "libc", "pause"];
pub const ARCHIVES: [&str; 2] = ["every-node.tar", "control-plane.tar"];
pub const ETCD_WRAPPER: &str = include_str!("../../recipes/node/etcd.sh");
pub const IPTABLES_WRAPPER: &str = include_str!("../../recipes/node/iptables.sh");
pub const COREDNS_WRAPPER: &str = include_str!("../../recipes/node/coredns.sh");

/// Writes the [`ARCHIVES`] into `scratch`.
pub fn write_archives(scratch: &Path, binaries: &Binaries, from: &Sources) -> Result<()> {
    let layer = |name: &str, fill: &dyn Fn(&mut TarWriter) -> Result<()>| {
        Layer::write(scratch.join(format!("{name}.tar")), fill)
    };
    let packages = |set: &str, tar: &mut TarWriter| -> Result<()> {
        for directory in ["bin", "sbin", "lib", "lib64"] {
            tar.symlink(directory, &format!("usr/{directory}"))?;
        }
        let files = from.lock.fetch(&[set], from.cache, from.progress)?;
        // Packages that only an installer would use are left out.
        let wanted = |name: &str| !["adduser", "passwd", "login.defs"].contains(&name);
        files.iter().filter(|(p, _)| wanted(&p.name)).try_for_each(|(_, file)| tar.package(file))
    };
    let program = |name: &str| {
        layer(name, &|tar| {
            tar.copy(&format!("usr/local/bin/{name}"), 0o755, &binaries.path(name, from)?)
        })
    };
    let image = |name: &str, layers: Vec<Layer>, entrypoint: &[&'static str]| {
        Image::new(format!("slipway.local/{name}:node"), layers, entrypoint.to_vec())
    };

    let busybox = layer("busybox", &|tar| {
        packages("busybox", tar)?;
        tar.directory("tmp", 0o1777)?;
        Ok(tar.symlink("usr/bin/sh", "busybox")?)
    })?;
    let libc = layer("libc", &|tar| packages("libc", tar))?;
    let pause = layer("pause", &|tar| packages("pause", tar))?;
    let etcd = layer("etcd", &|tar| {
        packages("etcd", tar)?;
        Ok(tar.file("usr/local/bin/etcd", 0o755, ETCD_WRAPPER.as_bytes())?)
    })?;
    let coredns = layer("coredns", &|tar| {
        let binary = Programs::built_in()?.fetch("coredns", from.cache, from.progress)?;
        tar.copy("usr/bin/coredns", 0o755, &binary)?;
        Ok(tar.file("coredns", 0o755, COREDNS_WRAPPER.as_bytes())?)
    })?;
    let netfilter = layer("netfilter", &|tar| {
        packages("kube-proxy", tar)?;
        for family in ["iptables", "ip6tables"] {
            for suffix in ["", "-save", "-restore"] {
                tar.symlink(&format!("usr/sbin/{family}{suffix}"), "iptables-wrapper")?;
            }
        }
        Ok(tar.file("usr/sbin/iptables-wrapper", 0o755, IPTABLES_WRAPPER.as_bytes())?)
    })?;

    let every_node = [
        image("pause", vec![pause], &["/usr/bin/catatonit", "-P"]),
        image("busybox", vec![busybox.clone()], &["/usr/bin/sh"]),
        image("coredns", vec![libc.clone(), busybox.clone(), coredns], &["/coredns"]),
        image(
            "kube-proxy",
            vec![busybox.clone(), netfilter, program("kube-proxy")?],
            &["kube-proxy"],
        ),
    ];
    let mut control_plane = vec![image("etcd", vec![busybox, etcd], &["etcd"])];
    for name in ["kube-apiserver", "kube-controller-manager", "kube-scheduler"] {
        control_plane.push(image(name, vec![libc.clone(), program(name)?], &[name]));
    }
    container::write_archive(&scratch.join(ARCHIVES[0]), &every_node)?;
    container::write_archive(&scratch.join(ARCHIVES[1]), &control_plane)
}
