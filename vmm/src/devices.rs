//! Opens the devices that a configuration names, for our own bus or for vhost-user.

use crate::config::{Disk, VmConfig};
use crate::error::{During, Result};
use crate::virtio::{Balloon, Block, Device, Entropy, Fs, Net, Vsock};

pub fn disk(disk: &Disk) -> Result<Box<dyn Device>> {
    Ok(Box::new(Block::open(disk).during(format_args!("open {}", disk.path.display()))?))
}

pub fn network(config: &slipway_net::Config) -> Result<Box<dyn Device>> {
    Ok(Box::new(Net::new(config.clone()).during("listen for port forwards")?))
}

pub fn vsock(config: &crate::Vsock) -> Result<Box<dyn Device>> {
    Ok(Box::new(
        Vsock::listen(config).during(format_args!("listen at {}", config.socket.display()))?,
    ))
}

pub fn share(config: &slipway_share::Config) -> Result<Box<dyn Device>> {
    Ok(Box::new(Fs::open(config).during(format_args!("share {}", config.root.display()))?))
}

/// Opens all devices in the order of their PCI slots, on which a saved guest depends.
pub(crate) fn all(config: &VmConfig) -> Result<Vec<Box<dyn Device>>> {
    let plain: [Box<dyn Device>; 2] = [Box::new(Entropy), Box::new(Balloon)];
    (config.disks.iter().map(disk))
        .chain(config.network.iter().map(network))
        .chain(config.vsock.iter().map(vsock))
        .chain(config.shares.iter().map(share))
        .chain(plain.map(Ok))
        .collect()
}
