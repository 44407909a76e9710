//! The scenarios that a plain `scripts/test` leaves out, so that it ends within half an hour on two cores.
//! They mostly wait for restarts and timers. `scripts/test all` and `scripts/test lab` run them.

const BEGINNINGS: &[&str] = &[
    "bad_input::a_cluster_that_helm_should_not_have_joined",
    "bad_input::a_join_that_only_the_cluster_can_refuse",
    "commands::verify_passes",
    "containment::a_member_takes_no_range",
    "coredns::a_corefile_that_imports",
    "coredns::fault_22_a",
    "coredns::fault_22_for_a_renamed",
    "coredns::fault_24",
    "credentials::a_credential_renews",
    "failover::a_dead_gateways_slot",
    "failover::a_gateway_gets",
    "failover::planned_changes",
    "gitops::",
    "karmada::old_crds",
    "karmada::turning_service_discovery_off",
    "karmada::where_karmada_is_in_use",
    "kernel_wireguard::",
    "leaving::leaving_waits",
    "membership::a_paused_leader",
    "membership::ranges_come_from_kubeadm",
    "membership::the_membership_survives_a_restart",
    "mixed::an_alias_stays",
    "mixed::ranges_grow",
    "mixed::the_vxlan_cable",
    "network::three_clusters_are_one_network_over_vxlan",
    "outages::a_refused_advertisement",
    "outages::without_any_api_server",
    "paths::a_load_balancer",
    "paths::connections_survive_a_new_public_address",
    "paths::the_private",
    "probes::one_clusters",
    "recovery::",
    "repair::a_converged",
    "services::etcd",
    "services::of_five_thousand",
    "services::traffic_goes_to_the_first_preferred",
    "submariner::imports",
    "traps::a_restarted_gateway",
    "upgrades::",
    "years::",
];

pub fn is_long(name: &str) -> bool {
    BEGINNINGS.iter().any(|beginning| name.starts_with(beginning))
}
