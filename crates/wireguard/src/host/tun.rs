//! The TUN device.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU16, Ordering};

use gotatun::packet::Packet;
use nix::errno::Errno;
use tun_rs::{DeviceBuilder, SyncDevice};

use crate::offload::Frame;

/// A TUN device with checksum and segmentation offload. The kernel removes it when this is dropped.
pub struct Tun {
    device: SyncDevice,
    mtu: AtomicU16,
}

const DEFAULT_MTU: u16 = 1420;

impl Tun {
    pub fn create(name: &str) -> io::Result<Tun> {
        let device = DeviceBuilder::new()
            .name(name)
            .mtu(DEFAULT_MTU)
            .offload(true)
            .enable(false)
            .build_sync()?;
        device.set_nonblocking(true)?;
        Ok(Tun { device, mtu: AtomicU16::new(DEFAULT_MTU) })
    }

    /// The MTU as of the last [`Tun::refresh_mtu`]. It only limits padding, so a stale value loses no packet.
    pub fn mtu(&self) -> usize {
        self.mtu.load(Ordering::Relaxed).into()
    }

    pub fn refresh_mtu(&self) {
        if let Ok(mtu) = self.device.mtu() {
            self.mtu.store(mtu, Ordering::Relaxed);
        }
    }

    /// Reads one frame, if one is waiting.
    pub fn read(&self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        match nix::unistd::read(self, frame) {
            Ok(length) => Ok(Some(length.min(frame.len()))),
            Err(Errno::EBADFD) => Err(io::Error::other("its device was deleted")),
            // Any other error concerns one packet, which the kernel has dropped.
            Err(_) => Ok(None),
        }
    }

    /// Hands `packets` to the kernel in order, in as few frames as they can be joined into.
    pub fn write(&self, mut packets: &[Packet]) {
        while let Some(frame) = Frame::join(packets, self.device.udp_gso()) {
            let (joined, rest) = packets.split_at(frame.packets);
            let payloads = joined.iter().map(|packet| &packet[frame.payload_offset..]);
            let slices: Vec<_> =
                [frame.header()].into_iter().chain(payloads).map(IoSlice::new).collect();
            // A device that is down refuses packets, and the reading thread notices one that is gone.
            let _ = nix::sys::uio::writev(self, &slices);
            packets = rest;
        }
    }
}

impl AsFd for Tun {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.device.as_fd()
    }
}
