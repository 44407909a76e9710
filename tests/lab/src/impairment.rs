//! Delay and loss on a router, in user space, for kernels without netem.

use std::{
    collections::VecDeque,
    os::fd::AsFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::poll::{PollFd, PollFlags, poll};
use tun_rs::{DeviceBuilder, SyncDevice};

use crate::{Host, site::sysctl};

/// It ends when this is dropped.
#[derive(Debug)]
pub struct Impairment {
    router: Host,
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

const DEVICE: &str = "impaired";

impl Impairment {
    /// Delays the UDP packets that `router` forwards, and drops this fraction of them, as `seed` decides.
    pub fn start(router: &Host, delay: Duration, loss: f64, seed: u64) -> Result<Self> {
        let device =
            router.enter(|| Ok(DeviceBuilder::new().name(DEVICE).mtu(1500).build_sync()?))?;
        device.set_nonblocking(true)?;
        sysctl(
            router,
            &["net.ipv4.conf.all.rp_filter=0", &format!("net.ipv4.conf.{DEVICE}.rp_filter=0")],
        )?;
        let stop = Arc::new(AtomicBool::new(false));
        let (stopped, mut random) = (stop.clone(), fastrand::Rng::with_seed(seed));
        let thread = thread::spawn(move || relay(&device, delay, || random.f64() < loss, &stopped));
        let impairment = Self { router: router.clone(), stop, thread: Some(thread) };
        router.ip(&format!(
            "route add default dev {DEVICE} table 50
             rule add pref 49 iif {DEVICE} lookup main
             rule add pref 50 ipproto udp lookup 50"
        ))?;
        Ok(impairment)
    }
}

impl Drop for Impairment {
    fn drop(&mut self) {
        if let Err(error) = self.router.ip("rule delete pref 50\nrule delete pref 49") {
            eprintln!("lab: {error:#}");
        }
        self.stop.store(true, Ordering::Relaxed);
        self.thread.take().map(JoinHandle::join);
    }
}

fn relay(
    device: &SyncDevice,
    delay: Duration,
    mut is_lost: impl FnMut() -> bool,
    stop: &AtomicBool,
) {
    let (mut held, mut buffer) = (VecDeque::<(Instant, Vec<u8>)>::new(), [0; 1500]);
    while !stop.load(Ordering::Relaxed) {
        // An error in waiting or sending is one more lost packet.
        let _ = poll(&mut [PollFd::new(device.as_fd(), PollFlags::POLLIN)], 1_u8);
        while let Ok(length) = device.recv(&mut buffer) {
            held.extend((!is_lost()).then(|| (Instant::now() + delay, buffer[..length].to_vec())));
        }
        while let Some((_, packet)) = held.pop_front_if(|(due, _)| *due <= Instant::now()) {
            let _ = device.send(&packet);
        }
    }
}
