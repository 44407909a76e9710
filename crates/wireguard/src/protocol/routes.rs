//! Allowed IPs: which peer an address belongs to.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnetwork::{IpNetwork, Ipv4Network, Ipv6Network};
use prefix_trie::PrefixMap;

use super::{AllowedIpChange, PublicKey};

/// A prefix belongs to one peer, the last to claim it, and the longest prefix that holds an address decides.
#[derive(Default)]
pub struct Routes {
    ipv4: PrefixMap<Ipv4Network, PublicKey>,
    ipv6: PrefixMap<Ipv6Network, PublicKey>,
    by_peer: HashMap<PublicKey, BTreeSet<IpNetwork>>,
}

impl Routes {
    pub fn owner(&self, address: IpAddr) -> Option<&PublicKey> {
        match address {
            IpAddr::V4(address) => self.ipv4.get_lpm(&address.into()).map(|(_, peer)| peer),
            IpAddr::V6(address) => self.ipv6.get_lpm(&address.into()).map(|(_, peer)| peer),
        }
    }

    /// [`Routes::owner`] for a batch, in which most packets have the address of the one before.
    pub fn cached<'a>(&'a self) -> impl FnMut(IpAddr) -> Option<&'a PublicKey> {
        let mut last = None;
        move |address| {
            last.take_if(|(cached, _)| *cached != address);
            last.get_or_insert_with(|| (address, self.owner(address))).1
        }
    }

    pub fn of(&self, peer: &PublicKey) -> Vec<IpNetwork> {
        self.by_peer.get(peer).into_iter().flatten().copied().collect()
    }

    /// Prefixes must have no host bits set.
    pub fn apply(&mut self, peer: &PublicKey, change: AllowedIpChange) {
        match change {
            AllowedIpChange::Add(prefix) => {
                let previous = match prefix {
                    IpNetwork::V4(prefix) => self.ipv4.insert(prefix, *peer),
                    IpNetwork::V6(prefix) => self.ipv6.insert(prefix, *peer),
                };
                if let Some(prefixes) =
                    previous.and_then(|previous| self.by_peer.get_mut(&previous))
                {
                    prefixes.remove(&prefix);
                }
                self.by_peer.entry(*peer).or_default().insert(prefix);
            }
            AllowedIpChange::Remove(prefix) => {
                if self.by_peer.get_mut(peer).is_some_and(|prefixes| prefixes.remove(&prefix)) {
                    self.unroute(prefix);
                }
            }
            AllowedIpChange::RemoveAll => {
                for prefix in self.by_peer.remove(peer).unwrap_or_default() {
                    self.unroute(prefix);
                }
            }
        }
    }

    fn unroute(&mut self, prefix: IpNetwork) {
        match prefix {
            IpNetwork::V4(prefix) => self.ipv4.remove(&prefix),
            IpNetwork::V6(prefix) => self.ipv6.remove(&prefix),
        };
    }
}
