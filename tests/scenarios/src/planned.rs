//! Changes to east's gateways that should lose no packet.

use anyhow::{Result, ensure};
use tombolo_lab::Pod;

use crate::{Set, equal, eventually, losses::replace_pods, stage};

#[derive(Clone, Copy, Debug)]
pub enum Change {
    Restart,
    Cordon,
    /// A node ceases to be a gateway, and becomes one again.
    Relabel,
    KeyRotation,
    /// Every pod of the release is replaced.
    Upgrade,
}

impl Change {
    pub const ALL: [Self; 5] =
        [Self::Restart, Self::Cordon, Self::Relabel, Self::KeyRotation, Self::Upgrade];

    /// Returns once it is over. `server` is a pod in west.
    pub fn make(self, set: &Set, server: &Pod) -> Result<()> {
        let ours = |words: &str| set.kubectl("east", &format!("-n tombolo-system {words}"));
        match self {
            Self::Restart => replace_pods(set.cluster("east"), 1)?,
            Self::Cordon => {
                let _cordon = cordon(set, "east", 1)?;
                set.gateways_in_use("east", server, 1)?;
            }
            Self::Relabel => {
                set.kubectl("east", "label node east-3 tombolo.dev/gateway=false")?;
                set.kubectl("east", "label node east-1 tombolo.dev/gateway=false --overwrite")?;
                eventually("its slot to go", || {
                    equal(ours("get gatewaynodes -o name")?.lines().count(), 1)
                })?;
                ours(
                    "wait --for=delete pods -l app.kubernetes.io/component=gateway --field-selector spec.nodeName=east-1",
                )?;
                set.kubectl("east", "label node east-1 east-3 tombolo.dev/gateway-")?;
            }
            Self::KeyRotation => rotate_keys(set, "east")?,
            Self::Upgrade => {
                let pods = || ours("get pods -o name");
                let before = pods()?;
                let memory = if ours("get daemonsets -o yaml")?.contains("50Mi") { 51 } else { 50 };
                let values = ["controller", "gateway", "routeAgent"]
                    .map(|part| format!("--set {part}.resources.requests.memory={memory}Mi"));
                set.join("east", &values.join(" "))?;
                eventually("the old pods to go", || {
                    equal(pods()?.lines().any(|pod| before.contains(pod)), false)
                })?;
            }
        }
        set.gateways_in_use("east", server, 2)
    }
}

pub fn cordon<'a>(set: &'a Set, cluster: &'a str, node: usize) -> Result<stage::Staged<'a>> {
    set.kubectl(cluster, &format!("cordon {cluster}-{node}"))?;
    Ok(stage::until_dropped(move || {
        set.kubectl(cluster, &format!("uncordon {cluster}-{node}")).map(drop)
    }))
}

/// Returns once no gateway of `cluster` has an old key.
pub fn rotate_keys(set: &Set, cluster: &str) -> Result<()> {
    rotate_keys_with(set, cluster, || Ok(()))
}

/// Runs `meanwhile` once the new keys are asked for.
pub fn rotate_keys_with(
    set: &Set,
    cluster: &str,
    meanwhile: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let status = |field: &str| {
        set.kubectl(
            cluster,
            &format!("-n tombolo-system get gatewaynodes -o jsonpath={{..status.{field}}}"),
        )
    };
    let (old, generations) = (status("publicKeys[*]")?, status("keyGeneration")?);
    let last = generations.split(' ').filter_map(|number| number.parse::<u32>().ok()).max();
    set.join(cluster, &format!("--set gateway.keyGeneration={}", last.unwrap_or(0) + 1))?;
    meanwhile()?;
    eventually("new keys", || {
        let new = status("publicKeys[*]")?;
        ensure!(new.len() == old.len() && new.split(' ').all(|key| !old.contains(key)), "{new}");
        Ok(())
    })
}
