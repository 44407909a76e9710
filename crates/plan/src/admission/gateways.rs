//! Which of a member's gateways, keys and addresses are believed.

use std::collections::{BTreeMap, BTreeSet};

use tombolo_api::{SLOTS, broker::Gateway, condition::Verdict, local::PeerClusterSpec, text};

use super::{Claims, Member};

/// The members that each public key was last accepted from.
pub(super) type KeyHolders<'a> = BTreeMap<&'a str, Vec<&'a str>>;

pub(super) fn key_holders(peers: &BTreeMap<String, PeerClusterSpec>) -> KeyHolders<'_> {
    let mut holders = KeyHolders::new();
    for (name, peer) in peers {
        let lanes = peer.gateways.iter().flat_map(|gateway| &gateway.lanes);
        lanes
            .filter(|lane| !lane.public_key.is_empty())
            .for_each(|lane| holders.entry(&lane.public_key).or_default().push(name));
    }
    holders
}

/// Also says why any other is set aside.
pub(super) fn usable(
    member: &Member,
    claims: &Claims,
    keys: &KeyHolders,
) -> (Vec<Gateway>, Option<Verdict>) {
    let (mut usable, mut faults) = (Vec::new(), Vec::new());
    for gateway in &member.advertisement.gateways {
        match check(gateway, member, &usable, keys) {
            Ok(()) => usable.push(gateway.clone()),
            Err(why) => faults.push(format!("the one in slot {} {why}", gateway.slot)),
        }
    }
    // Any other would send a tunnel's outer packets into a tunnel, or to the gateway itself.
    for lane in usable.iter_mut().flat_map(|gateway| &mut gateway.lanes) {
        lane.candidates
            .retain(|candidate| candidate.port != 0 && claims.is_underlay(candidate.address));
    }
    let message = || {
        format!(
            "gateways of {} are set aside: {}. Run `tombolo status` there, or revoke it",
            member.name,
            text::list(&faults)
        )
    };
    (usable, (!faults.is_empty()).then(|| Verdict::bad("InvalidGateway", message())))
}

/// A copy of a key can only come after it. Where both are new here, the gateway lets the handshake decide.
fn check(
    gateway: &Gateway,
    member: &Member,
    earlier: &[Gateway],
    keys: &KeyHolders,
) -> Result<(), String> {
    let addresses = BTreeSet::from_iter(&gateway.transit_addresses);
    let holders = gateway.lanes.iter().filter_map(|lane| keys.get(lane.public_key.as_str()));
    let owner = holders.filter(|holders| !holders.contains(&member.name.as_str())).flatten().next();
    if gateway.slot >= SLOTS || earlier.iter().any(|other| other.slot == gateway.slot) {
        Err("has no slot of its own".into())
    } else if !(1..=253).contains(&gateway.node.len())
        || !gateway.node.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c))
    {
        Err("has a name that no node can have".into())
    } else if !addresses.iter().all(|address| {
        member.membership.transit_ranges.iter().any(|range| range.contains(**address))
    }) {
        Err("has an address outside the member's transit range".into())
    } else if earlier
        .iter()
        .flat_map(|other| &other.transit_addresses)
        .any(|address| addresses.contains(address))
    {
        Err("has another's transit address".into())
    } else if let Some(owner) = owner {
        Err(format!("has a key of {owner}"))
    } else {
        Ok(())
    }
}
