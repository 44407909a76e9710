//! Which cluster a command is about.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use kube::{
    Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
};
use tombolo_daemon::api::{self, bounded};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Cluster")]
pub struct Target {
    /// The kubeconfig file [default: $KUBECONFIG, then ~/.kube/config]
    #[arg(long, global = true, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig's context to use
    #[arg(long, global = true, value_name = "NAME")]
    pub context: Option<String>,
}

impl Target {
    /// Falls back to the pod's own account, as kubectl does.
    pub async fn config(&self) -> Result<Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..Default::default() };
        let named = self.kubeconfig.is_some() || self.context.is_some();
        let mut config = match (self.read(), Config::incluster()) {
            (Ok(kubeconfig), _) => {
                let contexts: Vec<&str> =
                    kubeconfig.contexts.iter().map(|c| c.name.as_str()).collect();
                let cure = format!(
                    "Choose a context with --context; the kubeconfig has [{}]",
                    contexts.join(", ")
                );
                let config = Config::from_custom_kubeconfig(kubeconfig, &options).await;
                config.map_err(|error| anyhow!("{error}. {cure}"))?
            }
            (Err(_), Ok(config)) if !named => config,
            (Err(error), _) => return Err(error),
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        Ok(config)
    }

    /// Every context of the kubeconfig, the current one first.
    pub fn contexts(&self) -> Result<Vec<String>> {
        let kubeconfig = self.read()?;
        let mut names = Vec::from_iter(kubeconfig.contexts.into_iter().map(|context| context.name));
        if let Some(chosen) = &self.context {
            anyhow::ensure!(
                names.contains(chosen),
                "there is no context {chosen:?}: the kubeconfig has [{}]",
                names.join(", ")
            );
        }
        names.sort_by_key(|name| {
            Some(name) != self.context.as_ref().or(kubeconfig.current_context.as_ref())
        });
        Ok(names)
    }

    fn read(&self) -> Result<Kubeconfig> {
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        // The parser's message may quote the file, which holds credentials.
        kubeconfig.map_err(|error| {
            anyhow!(
                "{}. Give a kubeconfig with --kubeconfig or KUBECONFIG",
                error.to_string().lines().next().unwrap_or_default()
            )
        })
    }

    /// A client whose API server has answered.
    pub async fn connect(&self) -> Result<Client> {
        let config = self.config().await?;
        let url = config.cluster_url.to_string();
        let client = Client::try_from(config).context("cannot use the kubeconfig")?;
        bounded(client.apiserver_version()).await.map_err(|error| {
            let (url, cause) = (url.trim_end_matches('/'), api::cause(&error));
            anyhow!(
                "cannot use the API server at {url}: {cause}. Check the kubeconfig and --context"
            )
        })?;
        Ok(client)
    }
}
