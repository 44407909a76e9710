//! The state that a daemon wants on its host, as plain data.

use std::{
    collections::BTreeSet,
    fmt,
    net::{IpAddr, SocketAddr},
};

use tombolo_api::{Family, Range, SLOTS, names, text};

/// The default is the plan of a daemon that has left: applying it removes all that it owns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HostPlan {
    pub devices: Vec<Device>,
    pub routes: BTreeSet<Route>,
    pub rules: BTreeSet<Rule>,
    /// The contents of the owner's nftables table.
    pub firewall: Option<String>,
    /// The families in which to let our devices through the host's iptables policy.
    pub open_host_firewall: Vec<Family>,
    /// The families in which to spread flows by their ports.
    pub hash_on_ports: Vec<Family>,
}

/// Each piece of kernel state has one writer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owner {
    Agent,
    Gateway,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Device {
    pub name: String,
    pub address: IpAddr,
    /// Only in a cluster that has IPv6 pods.
    pub ipv6_address: Option<IpAddr>,
    pub mtu: u32,
    /// WireGuard devices have none: the gateway's cable makes them.
    pub vxlan: Option<Vxlan>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Vxlan {
    pub port: u16,
    /// The outer source address, where it matters.
    pub local: Option<IpAddr>,
    pub neighbours: Vec<Neighbour>,
}

/// A transit address on a VXLAN device, and the host that has it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Neighbour {
    pub transit: IpAddr,
    pub endpoint: SocketAddr,
}

/// The routing tables, by their numbers in the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    /// From this node to the gateways.
    Egress = 7100,
    /// From this gateway into the tunnels.
    Lanes = 7101,
    /// From the tunnels to this cluster's pods.
    Nodes = 7102,
    /// Refuses what the others let fall, before it can take the default route in the clear.
    Guard = 7103,
    /// From this gateway's relayed tunnels into its direct ones.
    Relays = 7104,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub table: Table,
    pub destination: Range,
    pub metric: u32,
    pub target: Target,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Target {
    Forward {
        hops: Vec<Hop>,
        source: Option<IpAddr>,
        mtu: Option<u32>,
    },
    /// Go on to the next rule.
    Throw,
    Unreachable,
    Prohibit,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Hop {
    pub device: String,
    /// Taken to be on the link.
    pub via: Option<IpAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    pub priority: u32,
    pub family: Family,
    /// `lo` stands for this host itself.
    pub from_device: Option<String>,
    pub to: Option<Range>,
    /// The first and the last.
    pub to_udp_ports: Option<[u16; 2]>,
    pub table: Table,
}

/// The order in which the tables are asked. All come after `lookup local`, which Cilium moves from 0 to 100.
pub(crate) mod priority {
    pub const RELAYED: u32 = 101;
    pub const FROM_TUNNELS: u32 = 102;
    pub const FROM_NODES: u32 = 103;
    pub const EGRESS: u32 = 104;
    pub const LANES: u32 = 105;
    pub const GUARD: u32 = 106;
}

impl Owner {
    pub fn tables(self) -> &'static [Table] {
        match self {
            Self::Agent => &[Table::Egress, Table::Guard],
            Self::Gateway => &[Table::Lanes, Table::Nodes, Table::Relays],
        }
    }

    /// The one of its tables that has this number.
    pub fn table(self, id: u32) -> Option<Table> {
        self.tables().iter().copied().find(|table| *table as u32 == id)
    }

    pub fn devices(self) -> Vec<String> {
        match self {
            Self::Agent => vec![names::NODE_DEVICE.into()],
            Self::Gateway => {
                (0..SLOTS).map(names::lane_device).chain([names::VXLAN_DEVICE.into()]).collect()
            }
        }
    }

    pub fn firewall_table(self) -> &'static str {
        match self {
            Self::Agent => "tombolo",
            Self::Gateway => "tombolo-gateway",
        }
    }
}

impl Route {
    pub(crate) fn new(table: Table, destination: Range, target: Target) -> Self {
        // Refusals rank last, so that they can stand under a route to the same range.
        let metric = match destination.family() {
            _ if target == Target::Unreachable => 10_000,
            Family::V4 => 0,
            // IPv6 turns 0 into this.
            Family::V6 => 1024,
        };
        Self { table, destination, metric, target }
    }
}

impl Rule {
    pub(crate) fn new(priority: u32, family: Family, table: Table) -> Self {
        Self { priority, family, from_device: None, to: None, to_udp_ports: None, table }
    }

    pub(crate) fn coming_from(self, device: &str) -> Self {
        Self { from_device: Some(device.to_owned()), ..self }
    }
}

impl Hop {
    pub(crate) fn new(device: &str, via: Option<IpAddr>) -> Self {
        Self { device: device.to_owned(), via }
    }

    /// To the node with this transit address, over `tombolo.1`.
    pub(crate) fn to_node(family: Family, transit: IpAddr) -> Self {
        Self::new(names::NODE_DEVICE, Some(crate::next_hop(family, transit)))
    }
}

/// The MAC that goes with a transit address, so that nobody has to publish or learn one.
pub fn mac(transit: IpAddr) -> [u8; 6] {
    let [a, b, c, d] = match transit {
        IpAddr::V4(address) => address.octets(),
        IpAddr::V6(address) => (address.to_bits() as u32).to_be_bytes(),
    };
    [0x02, 0x7b, a, b, c, d]
}

/// [`mac`], as nftables writes it.
pub fn mac_text(transit: IpAddr) -> String {
    mac(transit).map(|byte| format!("{byte:02x}")).join(":")
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {} ", self.table, self.destination)?;
        match &self.target {
            Target::Forward { hops, .. } => f.write_str(&text::list(hops)),
            Target::Throw => f.write_str("throw"),
            Target::Unreachable => f.write_str("unreachable"),
            Target::Prohibit => f.write_str("prohibit"),
        }
    }
}

impl fmt::Display for Hop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.via {
            Some(via) => write!(f, "via {via} dev {}", self.device),
            None => write!(f, "dev {}", self.device),
        }
    }
}
