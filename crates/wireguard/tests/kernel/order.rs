//! Several threads share the work, and no flow is reordered.

use std::{
    fs,
    net::UdpSocket,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use nix::sys::socket::{setsockopt, sockopt};
use tombolo_lab::wait_for;

use crate::{
    end::{End, PATIENCE},
    pair::Pair,
    traffic::udp_socket,
};

const SIZE: usize = 200;
const BURST: u64 = 50;

#[test]
fn busy_flows_keep_their_order_while_helpers_come_and_go() -> Result<()> {
    let pair = Pair::new(End::engine, End::engine)?;
    pair.ping()?;
    let namespace = pair.near.host.enter(|| Ok(fs::read_link("/proc/thread-self/ns/net")?))?;
    let mut ends = Vec::new();
    for _ in 0..8 {
        let (near, far) =
            (udp_socket(&pair.near.host, "10.0.0.1")?, udp_socket(&pair.far.host, "10.0.0.2")?);
        near.connect(far.local_addr()?)?;
        far.connect(near.local_addr()?)?;
        ends.extend([near, far]);
    }
    let (is_over, arrived) = (&AtomicBool::new(false), &AtomicUsize::new(0));
    thread::scope(|scope| {
        let flows = Vec::from_iter(
            ends.iter().map(|end| scope.spawn(move || exchange(end, is_over, arrived))),
        );
        let mut helpers = std::collections::BTreeSet::new();
        let enough = wait_for("helpers and traffic", PATIENCE, || {
            let tasks = fs::read_dir("/proc/self/task")?.flatten().map(|task| task.path());
            let tasks = tasks.filter(|task| {
                fs::read_link(task.join("ns/net")).is_ok_and(|other| other == namespace)
            });
            helpers.extend(tasks.filter(|task| {
                fs::read_to_string(task.join("comm")).is_ok_and(|name| name == "wg-help\n")
            }));
            ensure!(helpers.len() >= 4, "{helpers:?}");
            ensure!(arrived.load(Relaxed) > 20_000, "only {arrived:?} have arrived");
            Ok(())
        });
        is_over.store(true, Relaxed);
        flows.into_iter().try_for_each(|flow| flow.join().expect("a flow panicked")).and(enough)
    })
}

/// Sends numbered bursts, and fails if what arrives ever counts backwards. Loss is fine.
fn exchange(end: &UdpSocket, is_over: &AtomicBool, arrived: &AtomicUsize) -> Result<()> {
    setsockopt(end, sockopt::UdpGsoSegment, &SIZE.try_into()?)?;
    end.set_read_timeout(Some(Duration::from_millis(1)))?;
    let (started, mut sent, mut latest, mut datagram) = (Instant::now(), 0, 0, [0; SIZE]);
    while !is_over.load(Relaxed) && started.elapsed() < 2 * PATIENCE {
        let burst =
            (sent + 1..=sent + BURST).map(|number: u64| number.to_be_bytes().repeat(SIZE / 8));
        end.send(&Vec::from_iter(burst).concat())?;
        sent += BURST;
        while end.recv(&mut datagram).is_ok() {
            let number = u64::from_be_bytes(datagram[..8].try_into()?);
            ensure!(number > latest, "{number} came after {latest}");
            latest = number;
            arrived.fetch_add(1, Relaxed);
        }
    }
    Ok(())
}
