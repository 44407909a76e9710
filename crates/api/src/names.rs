//! The names that the charts, the daemons and the command line agree on.

use crate::Slot;

pub const API_VERSION: &str = "tombolo.dev/v1alpha1";

/// Where Tombolo runs in a member cluster.
pub const NAMESPACE: &str = "tombolo-system";
pub const RELEASE: &str = "tombolo";
pub const LOCAL_CLUSTER: &str = "local";
pub const SETTINGS_CONFIG_MAP: &str = "tombolo-settings";
pub const SETTINGS_KEY: &str = "settings.json";
/// Each member's mode, where one was chosen. It is not Helm's, so an upgrade leaves it be.
pub const PEERS_CONFIG_MAP: &str = "tombolo-peers";
/// In a member it holds the invitation. On the broker, the invitation lasts only while this does.
pub const INVITATION_SECRET: &str = "tombolo-invitation";
pub const INVITATION_KEY: &str = "invitation";
pub const CREDENTIAL_SECRET: &str = "tombolo-credential";
pub const DNS_SERVICE: &str = "tombolo-dns";
pub const CONTROLLER_LEASE: &str = "tombolo-controller";

/// The broker's namespace, and the name of its Helm release and its ConfigMap.
pub const BROKER: &str = "tombolo-broker";
/// The broker's ConfigMap of the addresses that members have, or lately had.
pub const LEDGER_CONFIG_MAP: &str = "tombolo-ledger";
pub const BROKER_READER_ROLE: &str = "tombolo-broker-reader";
pub const BROKER_WRITER_ROLE: &str = "tombolo-broker-writer";
pub const BROKER_PUBLISHER_ROLE: &str = "tombolo-broker-publisher";

/// `true` makes a node a gateway; `false` keeps Tombolo from choosing it.
pub const GATEWAY_LABEL: &str = "tombolo.dev/gateway";
/// Marks a gateway label that Tombolo set, and so may take away.
pub const CHOSEN_ANNOTATION: &str = "tombolo.dev/gateway-chosen";
/// On a gateway's node: addresses or DNS names that lead to it from other clusters.
pub const PUBLIC_ADDRESS_ANNOTATION: &str = "tombolo.dev/public-address";
/// On a node: the slot that it holds whenever it is a gateway. On a LoadBalancer: the slot behind it.
pub const SLOT_KEY: &str = "tombolo.dev/slot";
/// On the settings ConfigMap: the cluster is to leave the set.
pub const LEAVE_ANNOTATION: &str = "tombolo.dev/leave";

/// On a ServiceExport: which clusters get its traffic first.
pub const PREFER_ANNOTATION: &str = "tombolo.dev/prefer";
/// On a Membership that the broker chart's values declare.
pub const DECLARED_LABEL: &str = "tombolo.dev/declared";
/// On a ServiceImport, with `services.dns.clusterNames`: `CLUSTER=IP` for each ClusterIP that is routed.
pub const CLUSTER_IPS_ANNOTATION: &str = "tombolo.dev/cluster-ips";
/// On what the controller makes outside its own namespace.
pub const MANAGED_LABEL: &str = "tombolo.dev/managed";

/// Words of a preference, which therefore name no member.
pub const LOCAL: &str = "local";
pub const ALL: &str = "all";

/// The VXLAN device between a cluster's nodes and its gateways.
pub const NODE_DEVICE: &str = "tombolo.1";
/// The device of the VXLAN cable.
pub const VXLAN_DEVICE: &str = "tombolo-vx";
/// What every device name of ours begins with.
pub const DEVICE_PREFIX: &str = "tombolo";

/// Probe ports, used on transit addresses only and so never seen by a firewall between hosts.
pub const GATEWAY_PROBE_PORT: u16 = 4803;
pub const AGENT_PROBE_PORT: u16 = 4804;

/// Where the daemons on a node keep what they last planned from.
pub const AGENT_INPUTS_FILE: &str = "route-agent-inputs.json";
pub const GATEWAY_INPUTS_FILE: &str = "gateway-inputs.json";
/// Where a node keeps its keys and last inputs.
pub const STATE_DIR: &str = "/var/lib/tombolo";

const MEMBER_NAMESPACE_PREFIX: &str = "tombolo-member-";
const MAX_MEMBER_NAME: usize = 63 - MEMBER_NAMESPACE_PREFIX.len();

#[derive(Debug, thiserror::Error)]
#[error(
    "{0:?} cannot name a member: use at most {MAX_MEMBER_NAME} lower-case letters, digits and \
     dashes, with no dash at either end, and neither `{LOCAL}` nor `{ALL}`"
)]
pub struct InvalidMemberName(String);

/// The WireGuard device that leads to the gateways holding `remote_slot` in their clusters.
pub fn lane_device(remote_slot: Slot) -> String {
    format!("tombolo-wg{remote_slot}")
}

/// The one namespace of the broker that `member` may write in.
pub fn member_namespace(member: &str) -> String {
    format!("{MEMBER_NAMESPACE_PREFIX}{member}")
}

/// As Kubernetes has it for the names of namespaces, Services, ports and hosts.
pub fn is_dns_label(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
    (1..=63).contains(&text.len())
        && text.chars().all(is_allowed)
        && !text.starts_with('-')
        && !text.ends_with('-')
}

/// A member's name becomes part of a namespace's name, and of DNS names.
pub fn check_member_name(name: &str) -> Result<(), InvalidMemberName> {
    let valid =
        name.len() <= MAX_MEMBER_NAME && is_dns_label(name) && ![LOCAL, ALL].contains(&name);
    if valid { Ok(()) } else { Err(InvalidMemberName(name.to_owned())) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_member_name_must_fit_in_a_namespace_name() {
        for good in ["east", "eu-west-1", "1", &"a".repeat(48)] {
            assert!(check_member_name(good).is_ok(), "{good}");
            assert!(member_namespace(good).len() <= 63);
        }
        for bad in ["", "local", "East", "a.b", "-a", "a-", "a b", "../a", "é", &"a".repeat(49)] {
            assert!(check_member_name(bad).is_err(), "{bad}");
        }
    }
}
