//! The TUN device.

use std::{
    io::{self, IoSlice},
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::atomic::{AtomicU16, Ordering},
};

use gotatun::packet::Packet;
use nix::{errno::Errno, libc};
use tun_rs::{DeviceBuilder, SyncDevice};

use crate::offload::Frame;

/// A TUN device with checksum and segmentation offload. The kernel removes it when this is dropped.
pub struct Tun {
    /// The kernel puts each flow in one of these, by its hash.
    queues: Vec<SyncDevice>,
    /// A detached queue, which is only written to. Writing to another would pull the flow's
    /// opposite direction there, ahead of its packets that still wait.
    device: SyncDevice,
    mtu: AtomicU16,
}

#[derive(Clone, Copy)]
pub struct Queue<'a>(BorrowedFd<'a>);

const DEFAULT_MTU: u16 = 1420;
/// The kernel's 500 overflow when the engine misses a few turns on the processor.
const QUEUE_LENGTH: u32 = 2048;

impl Tun {
    pub fn create(name: &str, queues: usize) -> io::Result<Tun> {
        // The kernel would add our queues to another engine's device.
        if nix::net::if_::if_nametoindex(name).is_ok() {
            return Err(Errno::EBUSY.into());
        }
        let device = DeviceBuilder::new()
            .name(name)
            .mtu(DEFAULT_MTU)
            .with(|linux| {
                linux.tx_queue_len(QUEUE_LENGTH);
            })
            .offload(true)
            .multi_queue(true)
            .enable(false)
            .build_sync()?;
        let queues = (0..queues).map(|_| device.try_clone()).collect::<io::Result<Vec<_>>>()?;
        detach(&device)?;
        queues.iter().chain([&device]).try_for_each(|queue| queue.set_nonblocking(true))?;
        Ok(Tun { queues, device, mtu: AtomicU16::new(DEFAULT_MTU) })
    }

    pub fn queues(&self) -> impl Iterator<Item = Queue<'_>> {
        self.queues.iter().map(|queue| Queue(queue.as_fd()))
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

    /// Hands `packets` to the kernel in order, in as few frames as they can be joined into.
    pub fn write(&self, mut packets: &[Packet]) {
        while let Some(frame) = Frame::join(packets, self.device.udp_gso()) {
            let (joined, rest) = packets.split_at(frame.packets);
            let payloads = joined.iter().map(|packet| &packet[frame.payload_offset..]);
            let slices: Vec<_> =
                [frame.header()].into_iter().chain(payloads).map(IoSlice::new).collect();
            // A device that is down refuses packets, and the reading thread notices one that is gone.
            let _ = nix::sys::uio::writev(&self.device, &slices);
            packets = rest;
        }
    }
}

impl Queue<'_> {
    /// Reads one frame, if one is waiting.
    pub fn read(&self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        match nix::unistd::read(self, frame) {
            Ok(length) => Ok(Some(length.min(frame.len()))),
            Err(Errno::EBADFD) => Err(io::Error::other("its device was deleted")),
            // Any other error concerns one packet, which the kernel has dropped.
            Err(_) => Ok(None),
        }
    }
}

impl AsFd for Queue<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0
    }
}

#[expect(unsafe_code, reason = "tun-rs cannot detach a queue")]
fn detach(queue: &SyncDevice) -> nix::Result<()> {
    let ifr_ifru =
        libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_DETACH_QUEUE as libc::c_short };
    let request = libc::ifreq { ifr_name: [0; _], ifr_ifru };
    // SAFETY: TUNSETQUEUE reads one `ifreq`, which outlives the call, and uses only its flags.
    Errno::result(unsafe { libc::ioctl(queue.as_raw_fd(), libc::TUNSETQUEUE, &raw const request) })
        .map(drop)
}
