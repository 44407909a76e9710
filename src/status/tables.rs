//! Lays the status out.

use std::io::Write;

use anyhow::Result;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::ResourceExt;
use tabwriter::TabWriter;
use tombolo_api::{
    broker::{Advertisement, Membership},
    condition::{self, DNS_RESOLVES, JOINED, READY, ROUTED, reason},
    local::{Conditions, GatewayNode},
    mcs::ZONE,
    text::{printable, short_list},
};

use super::findings::{findings, fresh_status, notes};
use crate::installation::Snapshot;

pub fn member(snapshot: &Snapshot, now: Timestamp) -> Result<String> {
    let ready =
        snapshot.nodes.iter().filter(|n| condition::holds(Conditions::of(&n.status), READY));
    let names = match condition::find(Conditions::of(&snapshot.cluster.status), DNS_RESOLVES) {
        None => "not served",
        Some(dns) if dns.status == "True" => "resolve",
        Some(dns) if dns.reason == reason::PENDING => &dns.message,
        Some(_) => "do not resolve",
    };
    let nodes = format!(
        "Cable: {}. Nodes ready: {} of {}. Names in {ZONE}: {names}.\n",
        snapshot.cluster.spec.network.cable,
        ready.count(),
        snapshot.nodes.len()
    );
    let problems = findings(snapshot, now).into_iter().map(|finding| {
        format!("! {}\n", Vec::from_iter(finding.text.lines().map(printable)).join("\n    "))
    });
    let parts = [
        clusters(snapshot)?,
        gateways(snapshot, now)?,
        tunnels(snapshot, now)?,
        nodes
            + &notes(snapshot, now)
                .iter()
                .map(|note| format!("- {}\n", printable(note)))
                .chain(problems)
                .collect::<String>(),
    ];
    Ok(parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n"))
}

pub fn broker(memberships: &[Membership], advertisements: &[Advertisement]) -> Result<String> {
    let row = |membership: &Membership| {
        let is_its = |ad: &&Advertisement| {
            ad.name_any() == membership.name_any()
                && ad.namespace().as_ref() == Some(&membership.spec.namespace)
        };
        let ad = advertisements.iter().find(is_its).map(|ad| &ad.spec);
        [
            membership.name_any(),
            ad.map_or("Invited", |_| "Joined").to_owned(),
            ad.map(|ad| short_list(&ad.pod_ranges)).unwrap_or_default(),
            ad.map(|ad| ad.cable.to_string()).unwrap_or_default(),
            ad.map(|ad| ad.gateways.len().to_string()).unwrap_or_default(),
        ]
    };
    let members =
        table(["MEMBER", "STATE", "PODS", "CABLE", "GATEWAYS"], memberships.iter().map(row))?;
    Ok(format!("This is a broker, and not itself a member.\n{members}"))
}

fn clusters(Snapshot { cluster, peers, .. }: &Snapshot) -> Result<String> {
    let own = [
        format!("{} (this one)", cluster.spec.member).trim_start().to_owned(),
        state(Conditions::of(&cluster.status), JOINED),
        short_list(&cluster.spec.pod_ranges),
        short_list(&cluster.spec.service_ranges),
        cluster.spec.gateways.len().to_string(),
    ];
    let others = peers.iter().map(|peer| {
        [
            peer.name_any(),
            state(Conditions::of(&peer.status), ROUTED),
            short_list(&[&peer.spec.pod_ranges[..], &peer.spec.routed_alias_ranges].concat()),
            short_list(&peer.spec.service_ranges),
            peer.spec.gateways.len().to_string(),
        ]
    });
    table(["CLUSTER", "STATE", "PODS", "SERVICES", "GATEWAYS"], [own].into_iter().chain(others))
}

fn gateways(snapshot: &Snapshot, now: Timestamp) -> Result<String> {
    let row = |gateway: &GatewayNode| {
        let fresh = fresh_status(gateway, now);
        let observed = gateway.status.as_ref().and_then(|status| status.observed_at.as_ref());
        [
            gateway.name_any(),
            state(fresh.map_or(&[], |status| &status.conditions), READY),
            gateway.spec.slot.map(|slot| slot.to_string()).unwrap_or_default(),
            fresh.map(|status| status.driver.clone()).unwrap_or_default(),
            observed
                .map(|at| format!("{}s ago", now.duration_since(at.0).as_secs().max(0)))
                .unwrap_or_default(),
        ]
    };
    table(["GATEWAY", "STATE", "SLOT", "DRIVER", "REPORTED"], snapshot.gateways.iter().map(row))
}

fn tunnels(snapshot: &Snapshot, now: Timestamp) -> Result<String> {
    let rows = snapshot.gateways.iter().flat_map(|gateway| {
        let is_fresh = fresh_status(gateway, now).is_some();
        gateway.status.iter().flat_map(|status| &status.tunnels).map(move |tunnel| {
            let round_trip = tunnel.round_trip_micros.filter(|_| is_fresh);
            [
                gateway.name_any(),
                format!("{}/{}", tunnel.member, tunnel.node),
                match (is_fresh, tunnel.damped) {
                    (false, _) => "Unknown".into(),
                    (true, true) => "Damped".into(),
                    (true, false) => format!("{:?}", tunnel.state),
                },
                round_trip
                    .map(|micros| format!("{:.1} ms", f64::from(micros) / 1000.0))
                    .unwrap_or_default(),
                bytes(tunnel.sent_bytes),
                bytes(tunnel.received_bytes),
                tunnel.mtu.map(|mtu| mtu.to_string()).unwrap_or_default(),
                tunnel
                    .relay
                    .as_ref()
                    .map(|relay| format!("via {relay}"))
                    .or(tunnel.endpoint.clone())
                    .unwrap_or_default(),
            ]
        })
    });
    table(["TUNNEL FROM", "TO", "STATE", "ROUND TRIP", "SENT", "RECEIVED", "MTU", "ENDPOINT"], rows)
}

fn state(conditions: &[Condition], kind: &str) -> String {
    condition::find(conditions, kind).map_or("Unknown", |condition| &condition.reason).to_owned()
}

fn bytes(count: u64) -> String {
    let power = count.max(1).ilog(1024).min(4);
    let unit = ["B", "KiB", "MiB", "GiB", "TiB"][power as usize];
    format!(
        "{:.*} {unit}",
        usize::from(power > 0),
        count as f64 / 1024_f64.powi(power.cast_signed())
    )
}

/// Nothing, when there are no rows.
fn table<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> Result<String> {
    let cell = |text: String| if text.is_empty() { "-".into() } else { printable(&text) };
    let rows: String = rows.map(|row| row.map(cell).join("\t") + "\n").collect();
    let mut aligned = TabWriter::new(Vec::new()).padding(3);
    if !rows.is_empty() {
        write!(aligned, "{}\n{rows}", header.join("\t"))?;
    }
    Ok(String::from_utf8(aligned.into_inner()?)?)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn status_at(second: i64) -> String {
        let ready = json!([{ "type": "Ready", "status": "True", "reason": "Ready", "message": "", "lastTransitionTime": "1970-01-01T00:00:00Z" }]);
        let tunnel = json!({
            "member": "west", "slot": 0, "node": "west-1\u{1b}[2J", "state": "Up", "endpoint": "192.0.2.7:51830",
            "mtu": 1420, "roundTripMicros": 1250, "sentBytes": 999, "receivedBytes": 3_670_016,
        });
        let gateway = json!({
            "metadata": { "name": "east-1" }, "spec": { "slot": 0 },
            "status": { "conditions": ready, "observedAt": "1970-01-01T00:00:00Z", "tunnels": [tunnel] },
        });
        let snapshot = Snapshot {
            cluster: from_value(json!({ "metadata": {}, "spec": { "member": "east" } })).unwrap(),
            gateways: vec![from_value(gateway).unwrap()],
            peers: Vec::new(),
            nodes: Vec::new(),
        };
        let text = member(&snapshot, Timestamp::from_second(second).unwrap()).unwrap();
        text.split(' ').filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_tunnel_shows_its_state_round_trip_and_bytes_and_no_control_character() {
        let status = status_at(3);
        assert!(
            status.contains(
                "\neast-1 west/west-1\\u{1b}[2J Up 1.2 ms 999 B 3.5 MiB 1420 192.0.2.7:51830\n"
            ),
            "{status}"
        );
        assert!(
            status.contains("\neast-1 Ready 0 - 3s ago\n") && !status.contains('!'),
            "{status}"
        );
    }

    #[test]
    fn a_silent_gateway_reads_as_unknown_and_not_as_healthy() {
        let status = status_at(60);
        assert!(
            status.contains("[2J Unknown - 999 B") && status.contains("\neast-1 Unknown 0"),
            "{status}"
        );
        assert!(status.contains("! gateway east-1 does not report"), "{status}");
    }
}
