//! Turns a description into the framework's objects.
//!
//! The bindings mark every call as unsafe. These objects belong to one thread until the machine has
//! copied them, and each call gets objects of the classes that it asks for.

use std::os::fd::{IntoRawFd, RawFd};

use anyhow::{Context, Result};
use objc2::rc::Retained;
use objc2::{AnyThread, Message};
use objc2_foundation::{NSArray, NSFileHandle, NSString};
use objc2_virtualization::*;

use super::{failure, url};
use crate::description::{Caching, Description, Disk, Network, Share, Synchronization};
use crate::services;

fn array<T: Message>(items: impl IntoIterator<Item = Retained<T>>) -> Retained<NSArray<T>> {
    NSArray::from_retained_slice(&Vec::from_iter(items))
}

/// The descriptor stays open for the life of the process.
fn file_handle(descriptor: RawFd) -> Retained<NSFileHandle> {
    NSFileHandle::initWithFileDescriptor_closeOnDealloc(NSFileHandle::alloc(), descriptor, false)
}

pub fn build(
    machine: &Description,
    identifier: &VZGenericMachineIdentifier,
) -> Result<Retained<VZVirtualMachineConfiguration>> {
    let disks = machine.disks.iter().map(disk).collect::<Result<Vec<_>>>()?;
    let shares = machine.shares.iter().map(share).chain(machine.rosetta.as_deref().map(rosetta));
    let shares = shares.collect::<Result<Vec<_>>>()?;
    let network = machine.network.as_ref().map(network_card).transpose()?;
    // SAFETY: see the top of this file.
    unsafe {
        let loader =
            VZLinuxBootLoader::initWithKernelURL(VZLinuxBootLoader::alloc(), &url(&machine.kernel));
        loader.setInitialRamdiskURL(Some(&url(&machine.initramfs)));
        loader.setCommandLine(&NSString::from_str(&machine.command_line));
        let platform = VZGenericPlatformConfiguration::new();
        platform.setMachineIdentifier(identifier);
        let vsock = machine.vsock.as_ref().map(|_| VZVirtioSocketDeviceConfiguration::new());
        let balloon = VZVirtioTraditionalMemoryBalloonDeviceConfiguration::new();

        let whole = VZVirtualMachineConfiguration::new();
        whole.setCPUCount(machine.cpus);
        whole.setMemorySize(machine.memory_bytes);
        whole.setPlatform(&platform);
        whole.setBootLoader(Some(&loader));
        whole.setSerialPorts(&array([console()]));
        whole.setStorageDevices(&array(disks));
        whole.setDirectorySharingDevices(&array(shares));
        whole.setNetworkDevices(&array(network));
        whole.setSocketDevices(&array(vsock.map(Retained::into_super)));
        whole.setEntropyDevices(&array([VZVirtioEntropyDeviceConfiguration::new().into_super()]));
        whole.setMemoryBalloonDevices(&array([balloon.into_super()]));
        whole.validateWithError().map_err(failure).context("macOS refuses the machine")?;
        Ok(whole)
    }
}

fn console() -> Retained<VZSerialPortConfiguration> {
    // SAFETY: see the top of this file. The guest needs no input.
    unsafe {
        let attachment =
            VZFileHandleSerialPortAttachment::initWithFileHandleForReading_fileHandleForWriting(
                VZFileHandleSerialPortAttachment::alloc(),
                None,
                Some(&file_handle(libc::STDOUT_FILENO)),
            );
        let port = VZVirtioConsoleDeviceSerialPortConfiguration::new();
        port.setAttachment(Some(&attachment));
        port.into_super()
    }
}

fn disk(disk: &Disk) -> Result<Retained<VZStorageDeviceConfiguration>> {
    type Attachment = VZDiskImageStorageDeviceAttachment;
    type Device = VZVirtioBlockDeviceConfiguration;
    let caching = match disk.caching {
        Caching::Cached => VZDiskImageCachingMode::Cached,
    };
    let synchronization = match disk.synchronization {
        Synchronization::Full => VZDiskImageSynchronizationMode::Full,
        Synchronization::Fsync => VZDiskImageSynchronizationMode::Fsync,
    };
    // SAFETY: see the top of this file.
    unsafe {
        let attachment = Attachment::initWithURL_readOnly_cachingMode_synchronizationMode_error(
            Attachment::alloc(),
            &url(&disk.path),
            disk.read_only,
            caching,
            synchronization,
        );
        let attachment = attachment
            .map_err(failure)
            .with_context(|| format!("cannot open {}", disk.path.display()))?;
        Ok(Device::initWithAttachment(Device::alloc(), &attachment).into_super())
    }
}

fn network_card(network: &Network) -> Result<Retained<VZNetworkDeviceConfiguration>> {
    type Attachment = VZFileHandleNetworkDeviceAttachment;
    let cable = file_handle(services::network(network)?.into_raw_fd());
    // SAFETY: see the top of this file. The cable is a connected datagram socket, as it must be.
    unsafe {
        let address = VZMACAddress::initWithString(
            VZMACAddress::alloc(),
            &NSString::from_str(&network.mac_address),
        );
        let card = VZVirtioNetworkDeviceConfiguration::new();
        card.setMACAddress(&*address.context("macOS refuses the guest's Ethernet address")?);
        let attachment = Attachment::initWithFileHandle(Attachment::alloc(), &cable);
        attachment.setMaximumTransmissionUnit(slipway_net::cable::MTU as isize);
        card.setAttachment(Some(&attachment));
        Ok(card.into_super())
    }
}

fn share(share: &Share) -> Result<Retained<VZDirectorySharingDeviceConfiguration>> {
    // SAFETY: see the top of this file.
    let contents = unsafe {
        let directory = VZSharedDirectory::initWithURL_readOnly(
            VZSharedDirectory::alloc(),
            &url(&share.root),
            share.read_only,
        );
        VZSingleDirectoryShare::initWithDirectory(VZSingleDirectoryShare::alloc(), &directory)
    };
    file_system(&share.tag, &contents)
}

fn rosetta(tag: &str) -> Result<Retained<VZDirectorySharingDeviceConfiguration>> {
    type Rosetta = VZLinuxRosettaDirectoryShare;
    // SAFETY: see the top of this file. Only a Mac that has this class is described with Rosetta.
    let contents = unsafe { Rosetta::initWithError(Rosetta::alloc()) }.map_err(failure);
    let contents = contents.context("cannot use Rosetta, which `rosetta: false` does without")?;
    file_system(tag, &contents)
}

fn file_system(
    tag: &str,
    contents: &VZDirectoryShare,
) -> Result<Retained<VZDirectorySharingDeviceConfiguration>> {
    type Device = VZVirtioFileSystemDeviceConfiguration;
    let tag = NSString::from_str(tag);
    // SAFETY: see the top of this file. The tag is checked first, as a bad one raises an exception.
    unsafe {
        Device::validateTag_error(&tag).map_err(failure)?;
        let device = Device::initWithTag(Device::alloc(), &tag);
        device.setShare(Some(contents));
        Ok(device.into_super())
    }
}
