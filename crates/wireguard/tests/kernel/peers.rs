//! Who a packet is for, who it is from, and where they are.

use anyhow::{Result, ensure};
use tombolo_lab::{Network, in_parallel, wait_for};

use crate::{
    end::{End, PATIENCE},
    pair::{Counter, Pair, Start, give_addresses},
    traffic::{self, expect_datagram, udp_socket},
};

#[test]
fn several_peers_are_served_at_once() -> Result<()> {
    let network = Network::new()?;
    let hub = End::engine(&network.add_host("hub")?)?;
    hub.sh("ip link add wan up type bridge")?;
    give_addresses(&hub, 1)?;
    let mut spokes = Vec::new();
    for (number, start) in (2..).zip([End::wireguard_go as Start, End::wireguard_go, End::engine]) {
        let spoke = start(&network.add_host(&format!("spoke{number}"))?)?;
        network.cable(&hub.host, &format!("to{number}"), &spoke.host, "wan")?;
        hub.sh(&format!("ip link set to{number} master wan"))?;
        give_addresses(&spoke, number)?;
        spoke.add_peer(&hub, &["10.0.0.1/32"], None)?;
        // Each prefix lies within the one before, so only the longest match finds the right peer.
        let prefix = ["10.0.0.0/16", "10.0.0.3/32", "10.0.0.4/30"][usize::from(number) - 2];
        hub.add_peer(&spoke, &[prefix], Some(&format!("192.0.2.{number}")))?;
        spokes.push((spoke, format!("10.0.0.{number}")));
    }
    in_parallel(&spokes, |(spoke, address)| {
        traffic::echo_tcp(&hub.host, &spoke.host, address, 4 << 20)
    })
    .map(drop)
}

#[test]
fn a_source_outside_the_allowed_ips_is_dropped() -> Result<()> {
    let Pair { near, far, network: _network } = &Pair::new(End::wireguard_go, End::engine)?;
    near.sh("ip address add 10.0.0.9/32 dev $wg")?;
    let server = udp_socket(&far.host, "10.0.0.2")?;
    let (stranger, allowed) =
        (udp_socket(&near.host, "10.0.0.9")?, udp_socket(&near.host, "10.0.0.1")?);

    // The tunnel keeps order, so the first would arrive before the second.
    stranger.send_to(b"from a stranger", server.local_addr()?)?;
    allowed.send_to(b"allowed", server.local_addr()?)?;
    expect_datagram(&server, b"allowed")?;

    far.add_peer(near, &["10.0.0.9/32"], None)?;
    stranger.send_to(b"allowed now", server.local_addr()?)?;
    expect_datagram(&server, b"allowed now").map(drop)
}

#[test]
fn a_peer_that_moves_is_followed() -> Result<()> {
    let pair = Pair::new(End::wireguard_go, End::engine)?;
    pair.ping()?;
    pair.near.sh("ip address del 192.0.2.1/24 dev wan; ip address add 192.0.2.77/24 dev wan")?;
    pair.near.sh("wg set $wg listen-port 7777")?;
    pair.ping()?;
    assert_eq!(pair.far.status_of(&pair.near)?.config.endpoint, Some("192.0.2.77:7777".parse()?));
    Ok(())
}

#[test]
fn an_engine_whose_own_address_changes_sends_from_the_new_one() -> Result<()> {
    for (address, old, new) in [
        ("192.0.2.2", "192.0.2.1/24", "192.0.2.77/24"),
        ("2001:db8::2", "2001:db8::1/64", "2001:db8::77/64 nodad"),
    ] {
        let pair = Pair::over(address, End::engine, End::engine)?;
        pair.ping()?;
        pair.near.sh(&format!("ip address del {old} dev wan; ip address add {new} dev wan"))?;
        pair.ping()?;
    }
    Ok(())
}

#[test]
fn a_host_with_two_addresses_answers_from_the_one_that_was_called() -> Result<()> {
    // The kernel by itself would choose neither.
    for (second, options, family) in
        [("192.0.2.99", "", "ip"), ("2001:db8::99", "nodad preferred_lft 0", "ip6")]
    {
        let pair = Pair::over(second, End::wireguard_go, End::engine)?;
        pair.far.sh(&format!("ip address add {second} dev wan {options}"))?;
        let strays = Counter::new(
            &pair.near.host,
            "strays",
            &format!("udp sport 51820 {family} saddr != {second}"),
        )?;
        pair.carries_everything_to("10.0.0.2")?;
        assert_eq!(strays.packets()?, 0);
    }
    Ok(())
}

#[test]
fn a_keepalive_connects_without_any_traffic() -> Result<()> {
    let Pair { near, far, network: _network } = &Pair::new(End::engine, End::wireguard_go)?;
    near.sh(&format!("wg set $wg peer {} persistent-keepalive 25", far.keys.public.to_base64()))?;
    wait_for("the handshake", PATIENCE, || {
        ensure!(far.status_of(near)?.stats.last_handshake_time.is_some());
        Ok(())
    })
}
