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
        let kubeconfig = match &self.kubeconfig {
            Some(path) => Kubeconfig::read_from(path),
            None => Kubeconfig::read(),
        };
        let named = self.kubeconfig.is_some() || self.context.is_some();
        let mut config = match (kubeconfig, Config::incluster()) {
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
            // The parser's message may quote the file, which holds credentials.
            (Err(error), _) => {
                let problem = error.to_string();
                let problem = problem.lines().next().unwrap_or_default();
                return Err(anyhow!(
                    "{problem}. Give a kubeconfig with --kubeconfig or KUBECONFIG"
                ));
            }
        };
        config.connect_timeout = Some(Duration::from_secs(5));
        Ok(config)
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
