//! `tombolo export` and `tombolo unexport`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::core::v1::Service;
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, Patch, PostParams},
    core::TypeMeta,
};
use serde_json::{Map, Value, json};
use tokio::time::{Instant, sleep};
use tombolo_api::{
    condition::{
        self, DNS_RESOLVES, GLOBAL_ACCEPTED, OBSERVED, PREFERENCE_ACCEPTED, READY,
        SERVICE_DISCOVERY, WEIGHT_ACCEPTED, reason,
    },
    local::{Conditions, LocalCluster, PeerCluster},
    mcs::{ServiceExport, ZONE},
    names::{
        GLOBAL_ANNOTATION, LOCAL, PREFER_ANNOTATION, TO_ANNOTATION, WEIGHT_ANNOTATION,
        check_object_name,
    },
    selector::Selector,
    shared::{self, Preference},
};
use tombolo_k8s::api::{self, bounded, found, permitted};
use tombolo_services::{annotations, is_foreign};

use crate::{
    cluster::{installation, target::Target, topology},
    commands::status::findings,
    ui::terminal::say,
};

#[derive(clap::Subcommand)]
pub enum Export {
    /// Make NAME.NAMESPACE.svc.clusterset.local lead to this Service, in every cluster
    #[command(visible_alias = "svc")]
    Service {
        #[command(flatten)]
        name: ServiceName,
        #[command(flatten)]
        choices: Choices,
    },
}

/// Each sets an annotation. One that is not given stays as it is.
#[derive(clap::Args)]
pub struct Choices {
    /// Where traffic goes first: local, clusters in order (local,west), or all
    #[arg(long, value_name = "CLUSTERS")]
    prefer: Option<Preference>,
    /// The only members that import it and reach its ports: names, labels like env=prod, or all
    #[arg(long, value_name = "SELECTOR", value_parser = topology::parse_selector)]
    to: Option<String>,
    /// This cluster's share of new connections, from 0 to 1000, or none. Exporters without one share what is left of 100
    #[arg(long, value_name = "NUMBER", value_parser = parse_weight, allow_negative_numbers = true)]
    weight: Option<Value>,
    /// Make this cluster's own name and ClusterIP for the Service lead to the other exporters too. --global=false ends that
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    global: Option<bool>,
}

#[derive(clap::Subcommand)]
pub enum Unexport {
    /// Stop offering this Service to the set. The Service itself stays
    #[command(visible_alias = "svc")]
    Service(ServiceName),
}

#[derive(clap::Args)]
pub struct ServiceName {
    /// The Service's name
    name: String,
    /// The Service's namespace [default: the context's]
    #[arg(long, short)]
    namespace: Option<String>,
}

const PATIENCE: Duration = Duration::from_secs(30);
const SILENT: &str =
    "the controller is silent; the cluster's administrator can see why with `tombolo status`";
const UPGRADE: &str =
    "The cluster's administrator can see with `tombolo status` and `tombolo version`";
const NOT_JOINED: &str =
    "this cluster has not joined a set: run `tombolo join`, or choose another with --context";

pub async fn export(Export::Service { name, choices }: Export, target: &Target) -> Result<()> {
    let client = target.connect().await?;
    let (name, namespace) = name.resolve(&client)?;
    // A namespace's administrator may not read it, and goes by the export's status alone.
    let cluster =
        permitted(installation::cluster(&client).await)?.map(check_cluster).transpose()?;
    let knows_annotations = cluster.as_ref().is_none_or(|cluster| cluster.spec.access.is_some());
    ensure!(
        knows_annotations
            || (choices.to.is_none() && choices.weight.is_none() && choices.global.is_none()),
        "this cluster's controller knows none of --to, --weight and --global: run `tombolo upgrade`"
    );
    let service = own_service(&client, &name, &namespace).await?.with_context(|| {
        format!("there is no Service {name} in the namespace {namespace}: check the name and -n")
    })?;
    let kind = service.spec.and_then(|spec| spec.type_);
    ensure!(
        kind.as_deref() != Some("ExternalName"),
        "{name} is an ExternalName Service, which has no endpoints to export"
    );

    let exports = Api::<ServiceExport>::namespaced(client.clone(), &namespace);
    let is_new = write(&exports, &name, choices.annotations()).await?;
    let export = until_answered(&exports, &name, knows_annotations).await?;
    if knows_annotations && !is_observed(&export) {
        if is_new && choices.to.is_some() {
            bounded(exports.delete_opt(&name, &DeleteParams::default())).await?;
            bail!(
                "the controller may be one that knows no --to, and would export to everyone, so the export was removed again. {UPGRADE}"
            );
        }
        bail!(
            "the Service is exported, but the controller has not answered this change. If it is of 0.1.0, it ignores --to, --weight and --global. {UPGRADE}"
        );
    }
    judge(&export, &choices)?;
    if let Some(cluster) = &cluster {
        let peers = installation::list::<PeerCluster>(&client, "").await?;
        warnings(&export, &choices, cluster, &peers)
            .iter()
            .for_each(|it| say(&format!("warning: {it}")));
    }
    say(&format!("Exported. Its name in the set is {name}.{namespace}.svc.{ZONE}"));
    let is_ignored = condition::find(Conditions::of(&export.status), GLOBAL_ACCEPTED)
        .is_some_and(|it| it.reason == reason::IGNORED);
    if annotations::is_global(&export) == Ok(true) && !is_ignored {
        say(&format!(
            "Here, {name}.{namespace} and its ClusterIP lead to the other exporters too."
        ));
    }
    Ok(())
}

fn check_cluster(cluster: Option<LocalCluster>) -> Result<LocalCluster> {
    let cluster = cluster.filter(|cluster| cluster.spec.is_member()).context(NOT_JOINED)?;
    let discovery = condition::find(Conditions::of(&cluster.status), SERVICE_DISCOVERY)
        .context("service discovery is off in this cluster: set the value services.enabled=true")?;
    ensure!(discovery.status == "True", "{}", discovery.message);
    Ok(cluster)
}

/// Says whether the export is new. It is born with its annotations, so that it is never for more members than `--to` names.
async fn write(
    exports: &Api<ServiceExport>,
    name: &str,
    changes: Map<String, Value>,
) -> Result<bool> {
    if own_export(exports, name).await?.is_none() {
        let mut export =
            ServiceExport { types: TypeMeta::resource::<ServiceExport>(), ..Default::default() };
        export.metadata.name = Some(name.into());
        export.annotations_mut().extend(
            changes.iter().filter_map(|(key, it)| Some((key.clone(), it.as_str()?.into()))),
        );
        let params = PostParams { field_manager: Some(api::MANAGER.into()), ..Default::default() };
        match bounded(exports.create(&params, &export)).await {
            Ok(_) => return Ok(true),
            Err(error) if api::status_code(&error) == Some(404) => bail!(NOT_JOINED),
            Err(error) if api::status_code(&error) == Some(409) => {}
            Err(error) => return Err(error.into()),
        }
    }
    if !changes.is_empty() {
        let patch = Patch::Merge(json!({ "metadata": { "annotations": changes } }));
        bounded(exports.patch(name, &api::as_manager(), &patch)).await?;
    }
    Ok(false)
}

/// Fails if what was asked for has no effect.
fn judge(export: &ServiceExport, choices: &Choices) -> Result<()> {
    let conditions = Conditions::of(&export.status);
    let ready = condition::find(conditions, READY).context(SILENT)?;
    ensure!(
        ready.status == "True",
        "the ServiceExport is there, but is not ready: {}",
        ready.message
    );
    if !ready.message.is_empty() {
        say(&format!("warning: {}", ready.message));
    }
    let asked = [
        (PREFERENCE_ACCEPTED, "--prefer", choices.prefer.is_some()),
        (WEIGHT_ACCEPTED, "--weight", choices.weight.is_some()),
        (GLOBAL_ACCEPTED, "--global", choices.global.is_some()),
    ];
    let mut outcome = Ok(());
    for complaint in findings::complaints(export) {
        match asked.iter().find(|(kind, _, is_given)| *is_given && complaint.type_ == *kind) {
            Some((_, flag, _)) if complaint.reason != reason::LIMITED && outcome.is_ok() => {
                let why = &complaint.message;
                outcome = Err(anyhow::anyhow!(
                    "the Service is exported, but {flag} has no effect: {why}"
                ));
            }
            _ => say(&format!("warning: {}", complaint.message)),
        }
    }
    outcome
}

/// What only someone who may read the whole cluster can be told.
fn warnings(
    export: &ServiceExport,
    choices: &Choices,
    cluster: &LocalCluster,
    peers: &[PeerCluster],
) -> Vec<String> {
    let is_unknown = |name: &&String| {
        **name != cluster.spec.member && peers.iter().all(|it| it.name_any() != **name)
    };
    let selector =
        export.annotations().get(TO_ANNOTATION).and_then(|it| it.parse::<Selector>().ok());
    let preferred = choices.prefer.iter().flat_map(|prefer| &prefer.0).filter(|it| *it != LOCAL);
    let named = preferred.chain(selector.iter().flat_map(Selector::names));
    let mut warnings =
        Vec::from_iter(named.filter(is_unknown).map(|name| {
            format!("no peer is named {name}, so it is passed over until there is one")
        }));
    let gets_it = |peer: &PeerCluster| match &selector {
        Some(selector) => selector.admits(&peer.name_any(), &peer.spec.labels),
        None => peer.spec.access.gets(&peer.name_any(), None),
    };
    if !peers.is_empty() && !peers.iter().any(gets_it) {
        warnings.push("no peer gets it so far: choose some with --to. `tombolo status` shows their labels and levels".into());
    }
    let dns = condition::find(Conditions::of(&cluster.status), DNS_RESOLVES)
        .filter(|it| it.status != "True");
    warnings.extend(dns.map(|dns| {
        format!("its name in the set does not resolve in this cluster itself: {}", dns.message)
    }));
    warnings
}

pub async fn unexport(Unexport::Service(name): Unexport, target: &Target) -> Result<()> {
    let client = target.connect().await?;
    let (name, namespace) = name.resolve(&client)?;
    let exports = Api::<ServiceExport>::namespaced(client.clone(), &namespace);
    if own_export(&exports, &name).await?.is_none() {
        // A slip in the name would leave the real export open.
        ensure!(
            own_service(&client, &name, &namespace).await?.is_some(),
            "the namespace {namespace} has neither an export nor a Service {name}: check the name and -n"
        );
        say(&format!("{name} in the namespace {namespace} is not exported."));
        return Ok(());
    }
    bounded(exports.delete_opt(&name, &DeleteParams::default())).await?;
    say(&format!("This cluster no longer exports {name}."));
    Ok(())
}

async fn own_service(client: &Client, name: &str, namespace: &str) -> Result<Option<Service>> {
    Ok(bounded(Api::namespaced(client.clone(), namespace).get_opt(name)).await?)
}

async fn own_export(exports: &Api<ServiceExport>, name: &str) -> Result<Option<ServiceExport>> {
    let export = found(bounded(exports.get(name)).await)?;
    ensure!(
        !export.as_ref().is_some_and(is_foreign),
        "Karmada manages the export of {name}: change it there"
    );
    Ok(export)
}

/// The export, once its status speaks of its present annotations and is no longer pending.
async fn until_answered(
    exports: &Api<ServiceExport>,
    name: &str,
    knows_annotations: bool,
) -> Result<ServiceExport> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let export = bounded(exports.get(name)).await?;
        let is_current = !knows_annotations || is_observed(&export) || Instant::now() >= deadline;
        match condition::find(Conditions::of(&export.status), READY).filter(|_| is_current) {
            Some(ready) if ready.reason != reason::PENDING => return Ok(export),
            ready if Instant::now() >= deadline => {
                let why = ready.map_or(SILENT, |ready| &ready.message);
                bail!("the ServiceExport is there, but has no effect yet: {why}");
            }
            _ => sleep(Duration::from_millis(50)).await,
        }
    }
}

fn is_observed(export: &ServiceExport) -> bool {
    let observed = condition::find(Conditions::of(&export.status), OBSERVED);
    observed.map(|observed| observed.message.clone()) == annotations::digest(export)
}

/// What the annotation is to be. Null removes it.
fn parse_weight(text: &str) -> Result<Value, String> {
    match text {
        "none" => Ok(Value::Null),
        _ => Ok(shared::parse_weight(text)?.to_string().into()),
    }
}

impl Choices {
    fn annotations(&self) -> Map<String, Value> {
        let given = [
            (PREFER_ANNOTATION, self.prefer.as_ref().map(|prefer| prefer.to_string().into())),
            (TO_ANNOTATION, self.to.clone().map(Value::from)),
            (WEIGHT_ANNOTATION, self.weight.clone()),
            (GLOBAL_ANNOTATION, self.global.map(|is_global| is_global.then_some("true").into())),
        ];
        given.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
    }
}

impl ServiceName {
    fn resolve(self, client: &Client) -> Result<(String, String)> {
        let namespace = self.namespace.unwrap_or_else(|| client.default_namespace().to_owned());
        check_object_name(&self.name).and(check_object_name(&namespace))?;
        Ok((self.name, namespace))
    }
}
