//! The configuration socket, as `wg`, wireguard-control and careless clients use it.

use std::{
    io::{BufRead, BufReader, Write},
    net::UdpSocket,
    os::unix::net::UnixStream,
};

use anyhow::Result;
use tombolo_lab::Network;
use wireguard_control::{DeviceUpdate, KeyPair};

use crate::{
    end::{End, PATIENCE},
    pair::{Counter, Pair},
};

#[test]
fn wg_show_reports_what_wg_set_and_the_traffic_did() -> Result<()> {
    let pair = Pair::new(End::wireguard_go, End::engine)?;
    pair.ping()?;
    let (keys, peer) = (&pair.far.keys, pair.near.keys.public.to_base64());
    pair.far.sh(&format!(
        "wg set $wg fwmark 7 peer {peer} persistent-keepalive 25 allowed-ips 10.0.0.1/24,fd00::/64"
    ))?;

    let dump = pair.far.sh("wg show $wg dump")?;
    let fields: Vec<&str> = dump.split_whitespace().collect();
    assert_eq!(fields[..4], [&keys.private.to_base64(), &keys.public.to_base64(), "51820", "0x7"]);
    assert_eq!(fields[4..8], [&peer, "(none)", "192.0.2.1:51820", "10.0.0.0/24,fd00::/64"]);
    // An initiation and a ping came; a response and a reply left.
    assert!(
        fields[9].parse::<u64>()? >= 148 + 128 && fields[10].parse::<u64>()? >= 92 + 128,
        "{dump}"
    );
    assert_eq!(fields[11], "25");
    let handshake = pair.far.status_of(&pair.near)?.stats.last_handshake_time;
    assert!(handshake.is_some_and(|time| time.elapsed().is_ok_and(|age| age < 3 * PATIENCE)));
    Ok(())
}

#[test]
fn the_listen_port_changes_and_the_old_one_is_released() -> Result<()> {
    let pair = Pair::new(End::engine, End::wireguard_go)?;
    pair.ping()?;
    pair.near.update(DeviceUpdate::new().set_listen_port(7777))?;
    pair.near.wait_until_port_is_free()?;
    pair.ping()?;
    assert_eq!(pair.far.status_of(&pair.near)?.config.endpoint, Some("192.0.2.1:7777".parse()?));
    Ok(())
}

#[test]
fn the_private_key_changes_under_a_running_tunnel() -> Result<()> {
    let mut pair = Pair::new(End::engine, End::wireguard_go)?;
    pair.ping()?;
    pair.near.keys = KeyPair::generate();
    pair.far.add_peer(&pair.near, &["10.0.0.1/32"], None)?;
    pair.near.update(DeviceUpdate::new().set_keypair(pair.near.keys.clone()))?;
    pair.ping()
}

#[test]
fn outer_packets_carry_the_fwmark_also_from_a_new_port() -> Result<()> {
    let pair = Pair::new(End::engine, End::engine)?;
    pair.near.sh("nft 'table inet marked { chain out { type filter hook output priority 0; udp dport 51820 mark 7 ip dscp set 7; }; }'")?;
    let unmarked = Counter::new(&pair.far.host, "unmarked", "udp dport 51820 ip dscp != 7")?;
    pair.near.sh("wg set $wg fwmark 7")?;
    pair.ping()?;
    pair.near.sh("wg set $wg listen-port 7777")?;
    pair.ping()?;
    assert_eq!(unmarked.packets()?, 0);
    Ok(())
}

#[test]
fn a_refused_request_gets_an_errno_and_changes_nothing() -> Result<()> {
    let network = Network::new()?;
    let end = End::engine(&network.add_host("alone")?)?;
    let _taken = end.host.enter(|| Ok(UdpSocket::bind(("0.0.0.0", 7777))?))?;
    let mut client = Client::connect(&end)?;
    let before = client.ask("get=1\n\n")?;
    let changes = format!("set=1\nfwmark=9\nprivate_key={}\n", "11".repeat(32));
    let peer = format!("public_key={}\n", "22".repeat(32));

    assert_eq!(client.ask(&format!("{changes}listen_port=7777\n{peer}\n"))?, "errno=-98");
    assert_eq!(
        client.ask(&format!("{changes}listen_port=7778\n{peer}allowed_ip=10.0.0.0/33\n\n"))?,
        "errno=-22"
    );
    assert_eq!(client.ask("hello\n\n")?, "errno=-71");
    Client::connect(&end)?.0.get_mut().write_all(changes.as_bytes())?;
    assert_eq!(Client::connect(&end)?.ask("get=1\n\n")?, before);
    assert!(
        end.sh("wg set $wg listen-port 7777")
            .is_err_and(|error| error.to_string().contains("already in use"))
    );
    Ok(())
}

#[test]
fn clients_that_stall_or_never_finish_hold_up_no_other() -> Result<()> {
    let network = Network::new()?;
    let end = End::engine(&network.add_host("alone")?)?;
    let prefixes: String =
        (0..20_000).map(|number| format!("allowed_ip=fd00:{number:x}::/32\n")).collect();
    let large = format!("set=1\npublic_key={}\n{prefixes}\n", "22".repeat(32));
    assert_eq!(Client::connect(&end)?.ask(&large)?, "errno=0");

    let _silent = (0..40).map(|_| Client::connect(&end)).collect::<Result<Vec<_>>>()?;
    let mut deaf = Client::connect(&end)?;
    deaf.0.get_mut().write_all(b"get=1\n\n")?;
    let mut endless = Client::connect(&end)?;
    assert_eq!(endless.ask(&"x".repeat((4 << 20) + 1))?, "errno=-90");
    assert_eq!(Client::connect(&end)?.ask("get=1\n\n")?.matches("allowed_ip").count(), 20_000);
    Ok(())
}

struct Client(BufReader<UnixStream>);

impl Client {
    fn connect(end: &End) -> Result<Client> {
        let stream = UnixStream::connect(end.socket())?;
        stream.set_read_timeout(Some(PATIENCE))?;
        stream.set_write_timeout(Some(PATIENCE))?;
        Ok(Client(BufReader::new(stream)))
    }

    fn ask(&mut self, request: &str) -> Result<String> {
        self.0.get_mut().write_all(request.as_bytes())?;
        let lines =
            (&mut self.0).lines().take_while(|line| !line.as_ref().is_ok_and(String::is_empty));
        Ok(lines.collect::<Result<Vec<_>, _>>()?.join("\n"))
    }
}
