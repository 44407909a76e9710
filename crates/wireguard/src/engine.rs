//! Starting and stopping an engine.

use std::{
    io,
    path::PathBuf,
    sync::{Arc, mpsc},
    thread::{self, JoinHandle},
    time::Duration,
};

use gotatun::noise::TimerParams;
use parking_lot::RwLock;

use crate::{
    crew,
    host::{Flag, Tun, Underlay},
    protocol::Device,
    uapi::{self, SocketFile},
    workers::{self, Shared},
};

/// A running WireGuard device. Dropping it removes the device and its configuration socket.
pub struct Engine {
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    socket_file: SocketFile,
}

/// Why an engine did not start.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "{0:?} is not a device name: use 1 to 15 letters, digits, dots, dashes and underscores"
    )]
    Name(String),
    #[error(
        "cannot make the TUN device {name}, which needs NET_ADMIN, /dev/net/tun and a name that is free"
    )]
    Tun { name: String, source: io::Error },
    #[error("cannot serve {}, which needs a writable folder and no other process on that socket", path.display())]
    Uapi { path: PathBuf, source: io::Error },
    #[error("cannot open a UDP socket")]
    Udp(#[source] io::Error),
    #[error("cannot start the engine's threads")]
    Threads(#[source] io::Error),
}

const SOCKET_FOLDER: &str = "/var/run/wireguard";
/// In each direction. Every wait polls them all, so more would slow a quiet engine.
const MOST_SOURCES: usize = 4;

impl Engine {
    /// Makes the TUN device `name`, down and with an MTU of 1420, in the calling thread's network namespace, and
    /// serves the WireGuard configuration protocol on `/var/run/wireguard/<name>.sock`.
    pub fn start(name: &str) -> Result<Engine, Error> {
        Self::start_with_timers(name, TimerParams::default())
    }

    /// For tests, which cannot wait the protocol's two minutes to see a session replaced.
    #[doc(hidden)]
    pub fn start_rekeying_after(name: &str, age: Duration) -> Result<Engine, Error> {
        Self::start_with_timers(
            name,
            TimerParams { rekey_after_time: age..=age, ..TimerParams::default() },
        )
    }

    /// False once the device or its configuration socket was deleted, or a thread ended. Such an engine does not
    /// recover: drop it and start another.
    pub fn is_running(&self) -> bool {
        !self.shared.stop.is_raised() && self.socket_file.exists()
    }

    fn start_with_timers(name: &str, timers: TimerParams) -> Result<Engine, Error> {
        if !is_device_name(name) {
            return Err(Error::Name(name.to_owned()));
        }
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let sources = cores.min(MOST_SOURCES);
        let shared = Arc::new(Shared {
            tun: Tun::create(name, sources)
                .map_err(|source| Error::Tun { name: name.to_owned(), source })?,
            underlay: Underlay::open(sources).map_err(Error::Udp)?,
            device: RwLock::new(Device::new(timers)),
            stop: Flag::new().map_err(Error::Threads)?,
        });
        let path = PathBuf::from(format!("{SOCKET_FOLDER}/{name}.sock"));
        let (listener, socket_file) =
            SocketFile::bind(&path).map_err(|source| Error::Uapi { path, source })?;

        let mut engine = Engine { shared, threads: Vec::new(), socket_file };
        let (handshakes, queued_handshakes) = mpsc::sync_channel(workers::HANDSHAKE_QUEUE);
        engine.spawn(name, "wg-carry", move |shared| crew::carry(shared, &handshakes, cores))?;
        engine.spawn(name, "wg-handshake", move |shared| {
            workers::keep_sessions(shared, &queued_handshakes)
        })?;
        engine.spawn(name, "wg-uapi", move |shared| {
            uapi::serve(&listener, &shared.stop, |request| workers::answer(shared, request))
        })?;
        Ok(engine)
    }

    fn spawn(
        &mut self,
        device: &str,
        role: &'static str,
        work: impl FnOnce(&Shared) -> io::Result<()> + Send + 'static,
    ) -> Result<(), Error> {
        let guard = StopOnExit(self.shared.clone());
        let span = tracing::warn_span!("wireguard", device);
        let thread = thread::Builder::new().name(role.to_owned()).spawn(move || {
            let _entered = span.enter();
            if let Err(error) = work(&guard.0) {
                tracing::warn!(thread = role, %error, "the engine has stopped");
            }
        });
        self.threads.push(thread.map_err(Error::Threads)?);
        Ok(())
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        self.shared.stop.raise();
        for thread in self.threads.drain(..) {
            // A thread's panic has been printed already.
            let _ = thread.join();
        }
    }
}

/// An engine that lacks a thread is of no use, so the first to end, even by a panic, ends the rest.
struct StopOnExit(Arc<Shared>);

impl Drop for StopOnExit {
    fn drop(&mut self) {
        self.0.stop.raise();
    }
}

/// Stricter than the kernel, because the name is also part of a path, and the kernel would expand a `%d`.
fn is_device_name(name: &str) -> bool {
    (1..=15).contains(&name.len())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}
