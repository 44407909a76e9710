//! Which thread carries which packets.
//!
//! Packets come from several sources: the TUN device's queues, and the sockets. A flow keeps to one source, and a
//! source has one thread at a time, so order is kept. One thread serves them all, which spares an answer the waking
//! of another. It lends the sources that are busy to helpers, while there are cores for them.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    sync::mpsc::SyncSender,
    thread::{self, Scope},
    time::{Duration, Instant},
};

use nix::poll::{PollFd, PollFlags, PollTimeout};
use parking_lot::Mutex;

use crate::{
    batch::Batch,
    host::{Flag, Queue, Socket, Sockets, wait},
    protocol::Datagram,
    workers::Shared,
};

struct Crew<'a> {
    shared: &'a Shared,
    handshakes: &'a SyncSender<Datagram>,
    most_helpers: usize,
    /// The numbers of the sources that helpers have.
    lent: Mutex<Vec<usize>>,
    /// Changed only while `lent` is locked.
    returned: Flag,
}

#[derive(Clone, Copy)]
enum Source<'a> {
    Queue(Queue<'a>),
    Socket(&'a Socket),
}

/// A source that is still busy after this is lent again.
const LOAN: Duration = Duration::from_millis(500);

/// Carries traffic with up to so many `helpers`, until the engine stops.
pub fn carry(shared: &Shared, handshakes: &SyncSender<Datagram>, helpers: usize) -> io::Result<()> {
    let crew = Crew {
        shared,
        handshakes,
        most_helpers: helpers,
        lent: Mutex::default(),
        returned: Flag::new()?,
    };
    thread::scope(|scope| crew.lead(scope))
}

impl Crew<'_> {
    fn lead<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>) -> io::Result<()> {
        let mut batch = Batch::new(self.shared, self.handshakes);
        while !self.shared.stop.is_raised() {
            let lent = {
                let lent = self.lent.lock();
                if self.returned.is_raised() {
                    self.returned.lower();
                }
                lent.clone()
            };
            let busy = self.round(
                &mut batch,
                |number| !lent.contains(&number),
                Some(&self.returned),
                PollTimeout::NONE,
            )?;
            for &number in busy.iter().take(self.most_helpers - lent.len()) {
                self.lent.lock().push(number);
                let helper = thread::Builder::new().name("wg-help".into());
                if helper.spawn_scoped(scope, move || self.help(number)).is_err() {
                    self.take_back(number);
                }
            }
        }
        Ok(())
    }

    fn help(&self, number: usize) {
        let (mut batch, end) = (Batch::new(self.shared, self.handshakes), Instant::now() + LOAN);
        while let Some(left) = end.checked_duration_since(Instant::now())
            && !self.shared.stop.is_raised()
        {
            let timeout = left.try_into().unwrap_or(PollTimeout::ZERO);
            // The leader meets the same error, and reports it.
            if self.round(&mut batch, |other| other == number, None, timeout).is_err() {
                break;
            }
        }
        self.take_back(number);
    }

    fn take_back(&self, number: usize) {
        let mut lent = self.lent.lock();
        lent.retain(|other| *other != number);
        self.returned.raise();
    }

    /// Sleeps until one of this thread's sources has packets, and moves a batch from each that has.
    /// Returns those that are busy.
    fn round(
        &self,
        batch: &mut Batch,
        is_own: impl Fn(usize) -> bool,
        alarm: Option<&Flag>,
        timeout: PollTimeout,
    ) -> io::Result<Vec<usize>> {
        let Shared { tun, underlay, stop, .. } = self.shared;
        let sockets = underlay.sockets();
        let all = tun.queues().map(Source::Queue).chain(sockets.all().map(Source::Socket));
        let own = Vec::from_iter(all.enumerate().filter(|(number, _)| is_own(*number)));
        let flags = [stop, &underlay.wanted].into_iter().chain(alarm).map(Flag::as_fd);
        let descriptors = own.iter().map(|(_, source)| source.as_fd()).chain(flags);
        let mut polled = Vec::from_iter(
            descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN)),
        );
        wait(&mut polled, timeout)?;

        let mut busy = Vec::new();
        for ((number, source), polled) in own.iter().zip(&polled) {
            if polled.any().unwrap_or(true) && source.serve(batch, &sockets)? {
                busy.push(*number);
            }
        }
        Ok(busy)
    }
}

impl Source<'_> {
    fn serve(self, batch: &mut Batch, sockets: &Sockets) -> io::Result<bool> {
        match self {
            Self::Queue(queue) => batch.send(queue, sockets),
            Self::Socket(socket) => Ok(batch.receive(socket, sockets)),
        }
    }
}

impl AsFd for Source<'_> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match self {
            Self::Queue(queue) => queue.as_fd(),
            Self::Socket(socket) => socket.as_fd(),
        }
    }
}
