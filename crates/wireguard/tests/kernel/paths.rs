//! Traffic over each kind of path.

use anyhow::{Result, ensure};
use tombolo_lab::{Host, wait_for};

use crate::{
    end::{End, PATIENCE, use_real_frames},
    pair::{Counter, Pair},
    traffic,
};

#[test]
fn the_engine_calls_wireguard_go() -> Result<()> {
    Pair::new(End::engine, End::wireguard_go)?.carries_everything()
}

#[test]
fn wireguard_go_calls_the_engine() -> Result<()> {
    Pair::new(End::wireguard_go, End::engine)?.carries_everything()
}

#[test]
fn traffic_crosses_real_frames() -> Result<()> {
    let pair = Pair::new(End::engine, End::wireguard_go)?;
    use_real_frames(&pair.near.host, "wan")?;
    use_real_frames(&pair.far.host, "wan")?;
    pair.carries_everything()
}

#[test]
fn traffic_crosses_devices_without_any_offload() -> Result<()> {
    let pair = Pair::new(End::engine, End::engine)?;
    pair.on_both("ethtool -K wan tx off rx off sg off gso off gro off")?;
    pair.carries_everything()
}

#[test]
fn traffic_crosses_an_ipv6_underlay() -> Result<()> {
    Pair::over("2001:db8::2", End::wireguard_go, End::engine)?.carries_everything()
}

#[test]
fn a_host_with_ipv6_turned_off_uses_ipv4() -> Result<()> {
    let without_ipv6 = |host: &Host| {
        host.sh("sysctl -w net.ipv6.conf.all.disable_ipv6=1")?;
        End::engine(host)
    };
    Pair::new(without_ipv6, End::engine)?.carries_everything_to("10.0.0.2")
}

#[test]
fn forwarded_packets_have_checksums_that_the_next_host_accepts() -> Result<()> {
    let pair = Pair::new(End::engine, End::engine)?;
    let pod = pair.network.add_host("pod")?;
    pair.network.cable(&pair.far.host, "lan", &pod, "eth0")?;
    // Without offload, the kernel must finish what the engine joined, and the pod must check it.
    pair.far.sh("sysctl -w net.ipv4.ip_forward=1; ip address add 10.2.0.1/24 dev lan; ethtool -K lan tx off")?;
    pod.sh("ip address add 10.2.0.2/24 dev eth0; ip route add default via 10.2.0.1; ethtool -K eth0 rx off")?;
    pair.near.add_peer(&pair.far, &["10.2.0.0/24"], None)?;
    pair.near.sh("ip route add 10.2.0.0/24 dev $wg")?;
    traffic::echo_tcp(&pair.near.host, &pod, "10.2.0.2", 8 << 20)?;
    traffic::echo_udp(&pair.near.host, &pod, "10.2.0.2")?;
    assert_eq!(
        pod.sh("nstat -asz | awk '/InCsumErrors/ { sum += $2 } END { print sum }'")?.trim(),
        "0"
    );
    Ok(())
}

#[test]
fn any_mtu_works_even_one_that_the_underlay_must_fragment() -> Result<()> {
    for address in ["192.0.2.2", "2001:db8::2"] {
        let pair = Pair::over(address, End::engine, End::engine)?;
        for mtu in [9000, 1281, 576] {
            pair.on_both(&format!("ip link set $wg mtu {mtu}"))?;
            pair.carries_everything_to("10.0.0.2")?;
        }
    }
    Ok(())
}

#[test]
fn padding_stops_at_an_mtu_that_has_changed() -> Result<()> {
    let pair = Pair::new(End::engine, End::wireguard_go)?;
    pair.near.sh("ip link set $wg mtu 1001")?;
    let unpadded =
        Counter::new(&pair.far.host, "unpadded", &format!("udp length {}", 8 + 32 + 1001))?;
    wait_for("a full packet without padding", PATIENCE, || {
        pair.near.sh("ping -c1 -W4 -s 973 10.0.0.2")?;
        ensure!(unpadded.packets()? > 0);
        Ok(())
    })
}

#[test]
fn a_narrow_hop_that_sends_no_icmp_is_no_black_hole() -> Result<()> {
    let pair = Pair::new(End::engine, End::engine)?;
    let router = pair.network.add_host("router")?;
    for (end, number) in [(&pair.near, 1), (&pair.far, 2)] {
        pair.network.cable(&end.host, "detour", &router, &format!("to{number}"))?;
        router.sh(&format!(
            "ip address add 198.51.100.1/32 dev to{number}
             ip route add 192.0.2.{number} dev to{number} mtu 1000"
        ))?;
        end.sh(&format!("ip route add 192.0.2.{} via 198.51.100.1 dev detour onlink", 3 - number))?;
    }
    router.sh("sysctl -w net.ipv4.ip_forward=1; nft 'table ip mute { chain out { type filter hook output priority 0; policy drop; }; }'")?;
    pair.on_both("sysctl -w net.ipv4.conf.all.rp_filter=0 net.ipv4.conf.detour.rp_filter=0")?;
    use_real_frames(&pair.near.host, "detour")?;
    pair.carries_everything_to("10.0.0.2")
}
