//! Two hosts with a tunnel between them.
//!
//! Host number n is 192.0.2.n and 2001:db8::n on its device `wan`, and 10.0.0.n and fd00::n in the tunnel.

use anyhow::{Context, Result};
use tombolo_lab::{Host, Network};

use crate::{end::End, traffic};

pub type Start = fn(&Host) -> Result<End>;

pub struct Pair {
    /// Host 1.
    pub near: End,
    /// Host 2. It learns where the near end is from the handshake.
    pub far: End,
    pub network: Network,
}

impl Pair {
    pub fn new(near: Start, far: Start) -> Result<Pair> {
        Pair::over("192.0.2.2", near, far)
    }

    /// The near end looks for the far end at `address`.
    pub fn over(address: &str, near: Start, far: Start) -> Result<Pair> {
        let network = Network::new()?;
        let hosts = [network.add_host("near")?, network.add_host("far")?];
        network.cable(&hosts[0], "wan", &hosts[1], "wan")?;
        let (near, far) = (near(&hosts[0])?, far(&hosts[1])?);
        give_addresses(&near, 1)?;
        give_addresses(&far, 2)?;
        near.add_peer(&far, &["10.0.0.2/32", "fd00::2/128"], Some(address))?;
        far.add_peer(&near, &["10.0.0.1/32", "fd00::1/128"], None)?;
        Ok(Pair { near, far, network })
    }

    pub fn on_both(&self, script: &str) -> Result<()> {
        self.near.sh(script).and_then(|_| self.far.sh(script)).map(drop)
    }

    pub fn ping(&self) -> Result<()> {
        traffic::ping(&self.near.host, "10.0.0.2")
    }

    pub fn carries_everything(&self) -> Result<()> {
        self.carries_everything_to("10.0.0.2")?;
        self.carries_everything_to("fd00::2")
    }

    pub fn carries_everything_to(&self, address: &str) -> Result<()> {
        let (near, far) = (&self.near.host, &self.far.host);
        traffic::ping(near, address)?;
        traffic::echo_tcp(near, far, address, 8 << 20)
            .with_context(|| format!("TCP to {address}"))?;
        traffic::echo_udp(near, far, address).with_context(|| format!("UDP to {address}"))
    }
}

pub fn give_addresses(end: &End, number: u8) -> Result<()> {
    end.sh(&format!(
        "ip address add 192.0.2.{number}/24 dev wan
         ip address add 10.0.0.{number}/24 dev $wg
         [ $(sysctl -n net.ipv6.conf.all.disable_ipv6) = 0 ] || exit 0
         ip address add fe80::{number}/64 dev wan nodad
         ip address add 2001:db8::{number}/64 dev wan nodad
         ip address add fd00::{number}/64 dev $wg nodad"
    ))
    .map(drop)
}

/// Counts the packets that arrive at a host and match an nftables expression.
pub struct Counter<'a> {
    host: &'a Host,
    name: &'a str,
}

impl<'a> Counter<'a> {
    pub fn new(host: &'a Host, name: &'a str, expression: &str) -> Result<Counter<'a>> {
        let chain =
            format!("chain input {{ type filter hook input priority 0; {expression} counter; }}");
        host.run(&["nft", &format!("table inet {name} {{ {chain}; }}")])?;
        Ok(Counter { host, name })
    }

    pub fn packets(&self) -> Result<u64> {
        let table = self.host.run(&["nft", "list", "table", "inet", self.name])?;
        let mut words = table.split_whitespace().skip_while(|word| *word != "packets");
        Ok(words.nth(1).context("the rule has no counter")?.parse()?)
    }
}
