//! Which nodes Tombolo labels as gateways.

use std::collections::BTreeSet;

use tombolo_api::settings::GatewayChoice;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    pub name: String,
    pub label: Label,
    /// Ready and schedulable.
    pub healthy: bool,
    pub control_plane: bool,
    pub has_public_address: bool,
    pub zone: Option<String>,
}

/// The state of a node's gateway label.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Label {
    #[default]
    None,
    /// Set by Tombolo.
    Chosen,
    /// Set by the user.
    Gateway,
    /// The user ruled this node out.
    Never,
}

/// The nodes that should carry a label of Tombolo's. The user's own labels are never touched.
pub fn chosen<'a>(nodes: &'a [Candidate], choice: &GatewayChoice) -> BTreeSet<&'a str> {
    let with = |label| nodes.iter().filter(move |node| node.label == label);
    // A slip in every name must not take the working gateways away.
    if nodes.iter().any(|node| node.label != Label::Never && choice.nodes.contains(&node.name)) {
        let named = with(Label::None).chain(with(Label::Chosen));
        return named.filter(|n| choice.nodes.contains(&n.name)).map(|n| n.name.as_str()).collect();
    }
    let count = usize::from(choice.count);
    let mut chosen: Vec<&Candidate> = with(Label::Chosen).take(count).collect();
    while chosen.len() < count && with(Label::Gateway).next().is_none() {
        let free = with(Label::None).filter(|node| node.healthy && !chosen.contains(node));
        let best = free.min_by_key(|node| {
            let shares_zone = chosen.iter().any(|other| other.zone == node.zone);
            (!node.has_public_address, node.control_plane, shares_zone, &node.name)
        });
        let Some(best) = best else { break };
        chosen.push(best);
    }
    chosen.into_iter().map(|node| node.name.as_str()).collect()
}

#[cfg(test)]
mod tests {
    use tombolo_api::text::list;

    use super::*;

    fn nodes() -> Vec<Candidate> {
        let node =
            |name: &str| Candidate { name: name.into(), healthy: true, ..Default::default() };
        ["a", "b", "c", "d"].map(node).into()
    }

    fn by_default(nodes: &[Candidate]) -> String {
        list(chosen(nodes, &GatewayChoice::default()))
    }

    #[test]
    fn two_are_chosen_or_one_in_a_cluster_of_one() {
        assert_eq!(by_default(&nodes()), "a, b");
        assert_eq!(by_default(&nodes()[..1]), "a");
    }

    #[test]
    fn healthy_workers_in_different_zones_are_preferred() {
        let mut nodes = nodes();
        nodes[3].zone = Some("other".into());
        assert_eq!(by_default(&nodes), "a, d");
        nodes[0].control_plane = true;
        nodes[1].healthy = false;
        assert_eq!(by_default(&nodes), "c, d");
    }

    #[test]
    fn an_earlier_choice_stands_and_is_topped_up() {
        let mut nodes = nodes();
        nodes[3].label = Label::Chosen;
        nodes[0].label = Label::Never;
        assert_eq!(by_default(&nodes), "b, d");
    }

    #[test]
    fn nothing_is_chosen_once_the_user_has_labelled_a_node() {
        let mut nodes = nodes();
        nodes[2].label = Label::Gateway;
        assert_eq!(by_default(&nodes), "");
    }

    #[test]
    fn named_nodes_replace_an_earlier_choice() {
        let mut nodes = nodes();
        nodes[0].label = Label::Chosen;
        let named = GatewayChoice { nodes: vec!["c".into(), "gone".into()], count: 2 };
        assert_eq!(list(chosen(&nodes, &named)), "c");
        let mistyped = GatewayChoice { nodes: vec!["gone".into()], count: 1 };
        assert_eq!(list(chosen(&nodes, &mistyped)), "a");
    }
}
