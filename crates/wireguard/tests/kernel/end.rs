//! One end of a tunnel, run by the engine or by a daemon. The benchmark uses this too.

use std::{
    net::{SocketAddr, UdpSocket},
    os::unix::net::UnixStream,
    path::PathBuf,
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use anyhow::{Context, Result};
use ipnetwork::IpNetwork;
use tombolo_lab::{Host, Process, tools, wait_for};
use tombolo_wireguard::Engine;
use wireguard_control::{Backend, Device, DeviceUpdate, KeyPair, PeerConfigBuilder, PeerInfo};

pub const PORT: u16 = 51820;
pub const PATIENCE: Duration = Duration::from_secs(20);

/// A device that is up and has a key and [`PORT`], but no address or peer.
pub struct End {
    pub host: Host,
    pub device: String,
    pub keys: KeyPair,
    pub engine: Option<Engine>,
    pub daemon: Option<Process>,
}

impl End {
    pub fn engine(host: &Host) -> Result<End> {
        End::engine_from(host, Engine::start)
    }

    pub fn engine_from(
        host: &Host,
        start: fn(&str) -> Result<Engine, tombolo_wireguard::Error>,
    ) -> Result<End> {
        let mut end = End::unstarted(host);
        end.engine = Some(host.enter(|| Ok(start(&end.device)?))?);
        end.bring_up()
    }

    pub fn wireguard_go(host: &Host) -> Result<End> {
        End::daemon(host, &[&tools::path("wireguard-go")?.to_string_lossy(), "--foreground"])
    }

    /// Runs `command` with the device's name as one more argument.
    pub fn daemon(host: &Host, command: &[&str]) -> Result<End> {
        let mut end = End::unstarted(host);
        let daemon = host.spawn(&[command, &[&end.device]].concat())?;
        wait_for("the daemon's socket", PATIENCE, || {
            UnixStream::connect(end.socket()).with_context(|| daemon.output())
        })?;
        end.daemon = Some(daemon);
        end.bring_up()
    }

    pub fn socket(&self) -> PathBuf {
        socket_of(&self.device)
    }

    pub fn update(&self, update: DeviceUpdate) -> Result<()> {
        // Without an answer, wireguard-control would start a wireguard-go of its own.
        UnixStream::connect(self.socket())?;
        Ok(update.apply(&self.device.parse()?, Backend::Userspace)?)
    }

    pub fn add_peer(&self, peer: &End, allowed_ips: &[&str], address: Option<&str>) -> Result<()> {
        let mut config = PeerConfigBuilder::new(&peer.keys.public);
        for prefix in allowed_ips {
            let prefix: IpNetwork = prefix.parse()?;
            config = config.add_allowed_ip(prefix.ip(), prefix.prefix());
        }
        if let Some(address) = address {
            config = config.set_endpoint(SocketAddr::new(address.parse()?, PORT));
        }
        self.update(DeviceUpdate::new().add_peer(config))
    }

    pub fn status(&self) -> Result<Device> {
        Ok(Device::get(&self.device.parse()?, Backend::Userspace)?)
    }

    pub fn status_of(&self, peer: &End) -> Result<PeerInfo> {
        let mut peers = self.status()?.peers.into_iter();
        peers.find(|known| known.config.public_key == peer.keys.public).context("no such peer")
    }

    /// Not at once, because any test's child process holds copies of our sockets between its fork and its exec.
    pub fn wait_until_port_is_free(&self) -> Result<()> {
        wait_for("the port to be free", PATIENCE, || {
            self.host.enter(|| Ok(UdpSocket::bind(("::", PORT)).map(drop)?))
        })
    }

    /// Runs a script on the host, with the device's name in `$wg`.
    pub fn sh(&self, script: &str) -> Result<String> {
        self.host.sh(&format!("wg={}\n{script}", self.device))
    }

    fn unstarted(host: &Host) -> End {
        End {
            host: host.clone(),
            device: unique_name(),
            keys: KeyPair::generate(),
            engine: None,
            daemon: None,
        }
    }

    fn bring_up(self) -> Result<End> {
        self.sh("ip link set $wg up")?;
        self.update(DeviceUpdate::new().set_keypair(self.keys.clone()).set_listen_port(PORT))?;
        Ok(self)
    }
}

impl Drop for End {
    fn drop(&mut self) {
        // A daemon is killed, so it cannot remove its socket.
        if self.daemon.take().is_some() {
            let _ = std::fs::remove_file(self.socket());
        }
    }
}

/// All namespaces share one folder of sockets, so a device's name must be unique on the machine.
pub fn unique_name() -> String {
    static COUNT: AtomicU32 = AtomicU32::new(0);
    format!("wg{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed))
}

pub fn socket_of(device: &str) -> PathBuf {
    format!("/var/run/wireguard/{device}.sock").into()
}

/// Makes a veth carry frames of its MTU, as a wire does, where it would pass 64 KiB packets whole.
pub fn use_real_frames(host: &Host, device: &str) -> Result<()> {
    host.sh(&format!("ethtool -K {device} tso off tx-udp-segmentation off gro on")).map(drop)
}
