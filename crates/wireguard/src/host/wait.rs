//! Sleeping until there is work.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::atomic::{AtomicBool, Ordering},
};

use nix::{
    errno::Errno,
    poll::{PollFd, PollTimeout, poll},
    sys::eventfd::{EfdFlags, EventFd},
};

/// A boolean that threads can wait for: its descriptor is readable for as long as it is raised.
pub struct Flag {
    raised: AtomicBool,
    event: EventFd,
}

impl Flag {
    pub fn new() -> io::Result<Flag> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        Ok(Flag { raised: AtomicBool::new(false), event })
    }

    pub fn raise(&self) {
        self.raised.store(true, Ordering::SeqCst);
        // Fails only on a full counter, which is readable.
        let _ = self.event.write(1);
    }

    pub fn lower(&self) {
        self.raised.store(false, Ordering::SeqCst);
        // Fails only on an empty counter.
        let _ = self.event.read();
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::SeqCst)
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// Sleeps until one of `descriptors` is ready or has failed. A signal ends the sleep with none ready.
pub fn wait(descriptors: &mut [PollFd], timeout: PollTimeout) -> io::Result<()> {
    match poll(descriptors, timeout) {
        Ok(_) | Err(Errno::EINTR) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
