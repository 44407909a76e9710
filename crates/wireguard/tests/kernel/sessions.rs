//! Handshakes: rekeying, preshared keys and cookies.

use std::{
    collections::HashSet,
    net::{Ipv4Addr, UdpSocket},
    process::Command,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use gotatun::{
    noise::{Tunn, index_table::IndexTable, rate_limiter::RateLimiter},
    packet::Packet,
    x25519::PublicKey,
};
use tombolo_lab::{Host, Run, wait_for};
use tombolo_wireguard::Engine;
use wireguard_control::{DeviceUpdate, Key, PeerConfigBuilder};

use crate::{
    end::{End, PATIENCE, PORT},
    pair::{Counter, Pair},
    traffic::{expect_datagram, ping, udp_socket},
};

#[test]
fn rekeying_under_traffic_loses_no_packet() -> Result<()> {
    let hasty = |host: &Host| {
        End::engine_from(host, |name| Engine::start_rekeying_after(name, Duration::ZERO))
    };
    let Pair { near, far, network: _network } = &Pair::new(hasty, End::wireguard_go)?;
    let (client, server) =
        (udp_socket(&near.host, "10.0.0.1")?, udp_socket(&far.host, "10.0.0.2")?);
    ping(&near.host, "10.0.0.2")?;
    let deadline = Instant::now() + PATIENCE;
    let mut handshakes = HashSet::new();
    while handshakes.len() < 5 {
        ensure!(Instant::now() < deadline, "only {} handshakes were made", handshakes.len());
        for number in 0..50 {
            client.send_to(&[number; 1000], server.local_addr()?)?;
        }
        for number in 0..50 {
            server.send_to(&[number], expect_datagram(&server, &[number; 1000])?)?;
        }
        for number in 0..50 {
            expect_datagram(&client, &[number])?;
        }
        handshakes.extend(far.status_of(near)?.stats.last_handshake_time);
    }
    Ok(())
}

#[test]
fn a_preshared_key_is_mixed_in_as_wireguard_go_mixes_it() -> Result<()> {
    let pair = Pair::new(End::engine, End::wireguard_go)?;
    let key = Key::generate_preshared();
    for (end, peer) in [(&pair.near, &pair.far), (&pair.far, &pair.near)] {
        let peer = PeerConfigBuilder::new(&peer.keys.public).set_preshared_key(key.clone());
        end.update(DeviceUpdate::new().add_peer(peer))?;
    }
    pair.ping()
}

#[test]
fn under_load_a_handshake_completes_through_a_cookie() -> Result<()> {
    let pair = Pair::new(End::wireguard_go, End::engine)?;
    let to_the_peer = format!("udp dport {PORT} @th,64,8 3");
    let cookies = Counter::new(&pair.near.host, "cookies", &to_the_peer)?;
    let stranger = udp_socket(&pair.near.host, "192.0.2.1")?;
    stranger.connect(("192.0.2.2", PORT))?;
    let initiation = initiation_from_a_stranger(&pair.far)?;

    thread::scope(|scope| {
        let peer = scope.spawn(|| {
            expect_cookie(&stranger)?;
            // The protocol uses a cookie only at the next retry, five seconds later.
            wait_for("a ping", PATIENCE, || pair.ping())
        });
        // Up to 5,000 a second, and the other thread's patience bounds the time.
        while !peer.is_finished() {
            (0..50).try_for_each(|_| stranger.send(&initiation).map(drop))?;
            thread::sleep(Duration::from_millis(10));
        }
        peer.join().expect("the thread does not panic")
    })?;
    assert!(cookies.packets()? > 0);
    Ok(())
}

/// It runs in a process of its own, so that other tests' memory does not count.
#[test]
fn a_flood_of_junk_and_handshakes_ends_no_tunnel_and_takes_little_memory() -> Result<()> {
    const NAME: &str =
        "sessions::a_flood_of_junk_and_handshakes_ends_no_tunnel_and_takes_little_memory";
    if std::env::var_os("FLOOD_ALONE").is_none() {
        let output = Command::new(std::env::current_exe()?)
            .args(["--exact", NAME])
            .env("FLOOD_ALONE", "1")
            .run()?;
        ensure!(output.contains("1 passed"), "{output}");
        return Ok(());
    }
    let pair = Pair::new(End::wireguard_go, End::engine)?;
    pair.carries_everything_to("10.0.0.2")?;
    let (handshake, before) =
        (pair.far.status_of(&pair.near)?.stats.last_handshake_time, anonymous_kib()?);
    pair.near.sh("ip route add local 198.18.0.0/16 dev lo")?;
    pair.far.sh("ip route add 198.18.0.0/16 via 192.0.2.1")?;
    let initiation = initiation_from_a_stranger(&pair.far)?;
    let mut random = fastrand::Rng::with_seed(1);
    // 200,000 datagrams from 2,000 hosts: each type of message with random contents, and initiations with a valid MAC.
    for round in 0..20 {
        pair.near.host.enter(|| {
            for host in 0..100 {
                let stranger = UdpSocket::bind((Ipv4Addr::new(198, 18, round, host), 0))?;
                for (kind, length) in
                    [(1, 148), (2, 92), (3, 64), (4, 1400), (random.u8(..), random.usize(4..200))]
                        .repeat(10)
                {
                    let mut junk = vec![kind, 0, 0, 0];
                    junk.resize_with(length, || random.u8(..));
                    stranger.send_to(&junk, ("192.0.2.2", PORT))?;
                    stranger.send_to(&initiation, ("192.0.2.2", PORT))?;
                }
            }
            Ok(())
        })?;
        wait_for("a ping", PATIENCE, || pair.near.sh("ping -nc1 -W0.2 10.0.0.2"))?;
    }
    let grown = anonymous_kib()?.saturating_sub(before);
    ensure!(grown < 16 << 10, "it grew by {grown} KiB");
    assert_eq!(pair.far.status_of(&pair.near)?.stats.last_handshake_time, handshake);
    pair.carries_everything_to("10.0.0.2")
}

fn anonymous_kib() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    Ok(status
        .split_whitespace()
        .skip_while(|word| *word != "RssAnon:")
        .nth(1)
        .context("no RssAnon")?
        .parse()?)
}

fn initiation_from_a_stranger(to: &End) -> Result<Packet> {
    let responder = PublicKey::from(to.keys.public.0);
    let limiter = Arc::new(RateLimiter::new(&responder, 0));
    let mut tunnel =
        Tunn::new([7; 32].into(), responder, None, None, IndexTable::from_os_rng(), limiter);
    Ok(tunnel.format_handshake_initiation(true).context("no initiation was made")?.into())
}

fn expect_cookie(socket: &UdpSocket) -> Result<()> {
    let mut reply = [0; 200];
    let length = socket.recv(&mut reply).context("no cookie came")?;
    ensure!(
        (reply[0], length) == (3, 64),
        "a message of type {} and {length} bytes came",
        reply[0]
    );
    Ok(())
}
