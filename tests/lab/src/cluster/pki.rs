//! A cluster's certificates and kubeconfig files.

use std::{
    fs,
    net::Ipv4Addr,
    path::{Path, PathBuf},
};

use anyhow::Result;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use crate::{
    command::{Run, local},
    machine::write_file,
};

#[derive(Debug)]
pub(crate) struct Pki {
    dir: PathBuf,
    cluster: String,
    server: Ipv4Addr,
}

const NEW_CERTIFICATE: &str =
    "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 365";

impl Pki {
    /// Makes `ca.crt`, `ca.key`, and `tokens.key` for signing service account tokens.
    pub fn create(dir: PathBuf, cluster: &str, server: Ipv4Addr) -> Result<Self> {
        fs::create_dir_all(&dir)?;
        let pki = Self { dir, cluster: cluster.to_owned(), server };
        pki.new_authority()?;
        pki.openssl("genrsa -out tokens.key 2048")?;
        Ok(pki)
    }

    pub fn new_authority(&self) -> Result<()> {
        self.openssl(&format!(
            "{NEW_CERTIFICATE} -subj /CN={}-ca -keyout ca.key -out ca.crt",
            self.cluster
        ))
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// Makes `NAME.crt`, `NAME.key` and the kubeconfig `NAME.conf`. A server has alternative names.
    pub fn issue(&self, name: &str, subject: &str, alternative_names: Option<&str>) -> Result<()> {
        let names = alternative_names
            .map(|names| format!("-addext subjectAltName={names}"))
            .unwrap_or_default();
        self.openssl(&format!(
            "{NEW_CERTIFICATE} -subj {subject} -CA ca.crt -CAkey ca.key -keyout {name}.key -out {name}.crt \
             -addext basicConstraints=CA:FALSE -addext extendedKeyUsage=serverAuth,clientAuth {names}"
        ))?;
        write_kubeconfig(&self.dir.join(format!("{name}.conf")), &[self], name)
    }

    fn openssl(&self, arguments: &str) -> Result<()> {
        local("openssl").current_dir(&self.dir).args(arguments.split_whitespace()).run().map(drop)
    }

    fn encoded(&self, file: &str) -> Result<String> {
        Ok(BASE64_STANDARD.encode(fs::read(self.dir.join(file))?))
    }
}

/// Writes a kubeconfig with a context for `user` in each cluster. The first is the current one.
pub(crate) fn write_kubeconfig(path: &Path, pkis: &[&Pki], user: &str) -> Result<()> {
    let (mut clusters, mut users, mut contexts) = (Vec::<Value>::new(), Vec::new(), Vec::new());
    for pki in pkis {
        let name = &pki.cluster;
        clusters.push(json!({"name": name, "cluster": {
            "server": format!("https://{}:6443", pki.server),
            "certificate-authority-data": pki.encoded("ca.crt")?,
        }}));
        users.push(json!({"name": name, "user": {
            "client-certificate-data": pki.encoded(&format!("{user}.crt"))?,
            "client-key-data": pki.encoded(&format!("{user}.key"))?,
        }}));
        contexts.push(json!({"name": name, "context": {"cluster": name, "user": name}}));
    }
    let config = json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": pkis.first().map(|pki| &pki.cluster),
        "clusters": clusters,
        "users": users,
        "contexts": contexts,
    });
    write_file(path, format!("{config:#}\n").as_bytes(), 0o600)
}
