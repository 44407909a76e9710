//! Steady traffic between two pods, on enough flows to take every path.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tombolo_lab::Pod;

use crate::{eventually, traffic};

/// UDP flows that echo a packet every 10 ms until this is dropped, and open TCP connections.
pub struct Flows {
    udp: Arc<Mutex<Vec<Flow>>>,
    tcp: Vec<(TcpStream, TcpStream)>,
}

struct Flow {
    client: UdpSocket,
    server: UdpSocket,
    sent: u32,
    /// The number of the last packet that came back, and when.
    echoed: (u32, Instant),
    received: u32,
    longest_gap: Duration,
}

pub struct Outcome {
    pub longest_gap: Duration,
    pub lost: u32,
}

const COUNT: usize = 24;
const PERIOD: Duration = Duration::from_millis(10);
/// They end by themselves after five minutes.
const MOST_PACKETS: u32 = 30_000;

impl Flows {
    pub fn start(client: &Pod, server: &Pod) -> Result<Self> {
        let (from, to) = (client.network()?, server.network()?);
        let listener = to.enter(|| Ok(TcpListener::bind((server.ip(), 0))?))?;
        let connect =
            |_| Ok((traffic::connect(&from, listener.local_addr()?)?, listener.accept()?.0));
        let tcp = (0..COUNT).map(connect).collect::<Result<_>>()?;
        let flow = |_| {
            let ends = [(&from, client), (&to, server)]
                .map(|(host, pod)| host.enter(|| Ok(UdpSocket::bind((pod.ip(), 0))?)));
            let [client, server] = ends;
            let (client, server) = (client?, server?);
            for (end, other) in [(&client, &server), (&server, &client)] {
                end.connect(other.local_addr()?)?;
                end.set_nonblocking(true)?;
            }
            Ok(Flow {
                client,
                server,
                sent: 0,
                echoed: (0, Instant::now()),
                received: 0,
                longest_gap: Duration::ZERO,
            })
        };
        let udp = Arc::new(Mutex::new((0..COUNT).map(flow).collect::<Result<_>>()?));
        let weak = Arc::downgrade(&udp);
        thread::spawn(move || pump(&weak));
        let flows = Self { udp, tcp };
        flows.all_pass()?;
        flows.each(|flow| flow.longest_gap = Duration::ZERO);
        Ok(flows)
    }

    /// Waits until every flow has carried packets sent from now on, and uses every connection.
    pub fn all_pass(&self) -> Result<Outcome> {
        let marks = self.each(|flow| flow.sent + 5);
        eventually("every flow", || {
            let stuck = self
                .each(|flow| flow.echoed.0)
                .iter()
                .zip(&marks)
                .filter(|(echoed, mark)| echoed < mark)
                .count();
            ensure!(stuck == 0, "{stuck} of {COUNT} are stuck");
            Ok(())
        })?;
        for (client, server) in &self.tcp {
            for (mut from, mut to) in [(client, server), (server, client)] {
                to.set_read_timeout(Some(crate::PATIENCE))?;
                from.write_all(b"x")
                    .and_then(|()| to.read_exact(&mut [0]))
                    .context("a TCP connection broke")?;
            }
        }
        let longest_gap = self.each(|flow| flow.longest_gap).into_iter().max().unwrap_or_default();
        let lost = self.each(|flow| flow.echoed.0.saturating_sub(flow.received)).into_iter().sum();
        Ok(Outcome { longest_gap, lost })
    }

    fn each<T>(&self, work: impl FnMut(&mut Flow) -> T) -> Vec<T> {
        self.udp.lock().unwrap_or_else(PoisonError::into_inner).iter_mut().map(work).collect()
    }
}

fn pump(flows: &Weak<Mutex<Vec<Flow>>>) {
    let mut due = Instant::now();
    while let Some(flows) = flows.upgrade() {
        let is_due = Instant::now() >= due;
        if is_due {
            due = (due + PERIOD).max(Instant::now());
        }
        for flow in flows.lock().unwrap_or_else(PoisonError::into_inner).iter_mut() {
            if flow.sent == MOST_PACKETS {
                return;
            }
            flow.turn(is_due);
        }
        thread::sleep(PERIOD / 5);
    }
}

impl Flow {
    /// A send that fails is a lost packet like any other.
    fn turn(&mut self, is_due: bool) {
        let mut number = [0; 4];
        if is_due {
            self.sent += 1;
            let _ = self.client.send(&self.sent.to_be_bytes());
        }
        while self.server.recv(&mut number).is_ok() {
            let _ = self.server.send(&number);
        }
        while self.client.recv(&mut number).is_ok() {
            self.longest_gap = self.longest_gap.max(self.echoed.1.elapsed());
            self.echoed = (self.echoed.0.max(u32::from_be_bytes(number)), Instant::now());
            self.received += 1;
        }
    }
}
