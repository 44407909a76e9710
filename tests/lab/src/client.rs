//! Running kubectl, helm and the like against the lab, and never against the user's own clusters.

use std::{
    ffi::OsStr,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Host, folder::Folder, site::WORKSTATION};

#[derive(Clone, Debug)]
pub(crate) struct Client {
    host: Host,
    kubeconfig: PathBuf,
    home: PathBuf,
}

impl Client {
    pub fn new(folder: &Folder, host: &Host, kubeconfig: PathBuf) -> Self {
        Self { host: host.clone(), kubeconfig, home: folder.path().join("home") }
    }

    pub fn on_workstation(folder: &Folder) -> Self {
        Self::new(folder, &folder.host(WORKSTATION), folder.kubeconfig())
    }

    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.host.network_command(program);
        command.env("KUBECONFIG", &self.kubeconfig);
        for variable in ["KUBECACHEDIR", "HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(variable, self.home.join(variable.to_lowercase()));
        }
        command
    }
}
