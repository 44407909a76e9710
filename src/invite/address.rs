//! How a member finds and trusts the broker.

use std::net::IpAddr;

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use pem::{EncodeConfig, LineEnding, Pem};
use tombolo_api::names::BROKER;
use tombolo_controller::survey;
use tombolo_daemon::api::bounded;

use crate::{target::Target, terminal::say};

pub struct Address {
    pub url: String,
    /// PEM in base64.
    pub certificate_authority: String,
}

impl Address {
    pub async fn find(
        client: &Client,
        target: &Target,
        given_url: Option<&String>,
    ) -> Result<Self> {
        let config = target.config().await?;
        let host = config.cluster_url.host().unwrap_or_default().trim_matches(['[', ']']);
        let is_local = |address: IpAddr| address.is_loopback() || address.is_unspecified();
        let url = match given_url {
            Some(url) => url.clone(),
            None if host == "localhost" || host.parse().is_ok_and(is_local) => {
                let own = survey::api_server_endpoints(client).await?.pop().context(
                    "the kubeconfig reaches the broker on loopback, which members cannot: give --url",
                )?;
                say(&format!(
                    "Members cannot use {host}, so they are sent to {own}. --url changes that."
                ));
                format!("https://{own}")
            }
            None => config.cluster_url.to_string().trim_end_matches('/').to_owned(),
        };
        let mut pem: String = config.root_cert.iter().flatten().map(|der| to_pem(der)).collect();
        if config.accept_invalid_certs {
            let maps = Api::<ConfigMap>::namespaced(client.clone(), BROKER);
            let published = bounded(maps.get("kube-root-ca.crt")).await;
            let published = published.context("the kubeconfig names no certificate authority")?;
            pem = published.data.and_then(|mut data| data.remove("ca.crt")).unwrap_or_default();
        }
        Ok(Self { url, certificate_authority: BASE64_STANDARD.encode(pem) })
    }
}

fn to_pem(der: &[u8]) -> String {
    let unix = EncodeConfig::new().set_line_ending(LineEnding::LF);
    pem::encode_config(&Pem::new("CERTIFICATE", der), unix)
}
