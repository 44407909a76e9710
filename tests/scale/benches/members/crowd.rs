//! The gateways of generated members: each a real engine that speaks the real probe protocol, all on one host.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, UdpSocket},
    sync::{Arc, Mutex, PoisonError, Weak},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use tombolo_lab::{Host, Lab};
use tombolo_probe::{GatewayProbes, Message, Schedule, SizeMessage, Timers};
use tombolo_wireguard::Engine;
use wireguard_control::{Backend, DeviceUpdate, Key, KeyPair, PeerConfigBuilder};

pub struct Crowd {
    host: Host,
    gateways: Arc<Mutex<Vec<Gateway>>>,
    /// The real gateway's transit address, and its keys by lane.
    real: (IpAddr, Vec<Key>),
}

struct Gateway {
    socket: UdpSocket,
    probes: GatewayProbes,
    clock: Duration,
    _engine: Engine,
}

const ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 19, 200, 2);
const PROBE_PORT: u16 = 4803;
const INTERVAL: Duration = Duration::from_millis(100);

impl Crowd {
    pub fn start(lab: &Lab, real: IpAddr, keys: Vec<Key>) -> Result<Self> {
        let host = lab.network().add_host("crowd")?;
        lab.network().cable(&lab.wan(), "to-crowd", &host, "eth0")?;
        lab.wan().sh("ip address add 172.19.200.1/24 dev to-crowd")?;
        host.sh(&format!("ip address add {ADDRESS}/24 dev eth0; ip route add 172.18.0.0/16 via 172.19.200.1
            sysctl -qw net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.default.rp_filter=0 net.ipv6.conf.default.disable_ipv6=1"))?;
        let gateways = Arc::default();
        let weak = Arc::downgrade(&gateways);
        thread::spawn(move || probe(&weak, real));
        Ok(Self { host, gateways, real: (real, keys) })
    }

    /// Returns the new gateway's public key, and where it listens.
    pub fn add(&self, transit: Ipv4Addr, slot: usize) -> Result<(Key, SocketAddr)> {
        let number = self.gateways.lock().unwrap_or_else(PoisonError::into_inner).len();
        let (device, port, keys) = (
            format!("c{}-{number}", std::process::id()),
            20_000 + u16::try_from(number)?,
            KeyPair::generate(),
        );
        let engine = self.host.enter(|| Ok(Engine::start(&device)?))?;
        let real = PeerConfigBuilder::new(&self.real.1[slot]).add_allowed_ip(self.real.0, 32);
        DeviceUpdate::new()
            .set_keypair(keys.clone())
            .set_listen_port(port)
            .add_peer(real)
            .apply(&device.parse()?, Backend::Userspace)?;
        self.host.sh(&format!("ip address add {transit} dev {device}; ip link set {device} up"))?;
        let socket =
            self.host.enter(|| Ok(Socket::new(Domain::IPV4, Type::DGRAM.nonblocking(), None)?))?;
        socket.bind_device(Some(device.as_bytes()))?;
        socket.bind(&SocketAddr::from((transit, PROBE_PORT)).into())?;

        let timers = Timers { interval: INTERVAL, misses: 4, longest_hold: Duration::ZERO };
        let schedule = Schedule { lanes: timers, nodes: timers };
        let mut probes = GatewayProbes::new(transit.into(), schedule);
        probes.aim_at([(self.real.0, 1, true)], true, schedule);
        let gateway =
            Gateway { socket: socket.into(), probes, clock: Duration::ZERO, _engine: engine };
        self.gateways.lock().unwrap_or_else(PoisonError::into_inner).push(gateway);
        Ok((keys.public, (ADDRESS, port).into()))
    }
}

/// Real gateways share no clock, so the turns are spread evenly over the interval.
fn probe(gateways: &Weak<Mutex<Vec<Gateway>>>, real: IpAddr) {
    let mut due = Instant::now();
    for turn in 0.. {
        let Some(gateways) = gateways.upgrade() else { return };
        let mut gateways = gateways.lock().unwrap_or_else(PoisonError::into_inner);
        let count = gateways.len().max(100);
        if let Some(gateway) = gateways.get_mut(turn % count) {
            // What cannot be sent is a lost probe.
            let _ = gateway.take_turn(real);
        }
        drop(gateways);
        due = (due + INTERVAL.div_f64(count as f64)).max(Instant::now() - INTERVAL);
        thread::sleep(due.saturating_duration_since(Instant::now()));
    }
}

impl Gateway {
    fn take_turn(&mut self, real: IpAddr) -> io::Result<()> {
        let mut buffer = [0; 1500];
        self.clock += INTERVAL;
        while let Ok(length) = self.socket.recv(&mut buffer) {
            if let Some(message) = Message::decode(&buffer[..length]) {
                self.probes.handle_message(real, message, self.clock);
            } else if let Some(SizeMessage::Trial(size)) = SizeMessage::decode(&buffer[..length]) {
                self.socket.send_to(&SizeMessage::Arrived(size).encode(), (real, PROBE_PORT))?;
            }
        }
        self.probes.handle_time(self.clock);
        let mut messages = self.probes.poll_messages().into_iter();
        messages.try_for_each(|(_, message)| {
            self.socket.send_to(&message.encode(), (real, PROBE_PORT)).map(drop)
        })
    }
}
