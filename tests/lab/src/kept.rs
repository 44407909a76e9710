//! A lab that has outlived the process that started it.

use std::{ffi::OsStr, path::Path, process::Command};

use anyhow::{Result, ensure};

use crate::{Host, client::Client, folder::Folder, images};

/// The lab that [`Lab::keep`](crate::Lab::keep) left up.
#[derive(Debug)]
pub struct KeptLab {
    folder: Folder,
}

impl KeptLab {
    pub fn find() -> Option<Self> {
        Folder::all().into_iter().find(Folder::is_kept).map(|folder| Self { folder })
    }

    pub fn host(&self, name: &str) -> Result<Host> {
        let machines = self.folder.machine_names();
        if machines.iter().any(|machine| machine == name) {
            return Ok(self.folder.machine_host(name));
        }
        let host = self.folder.host(name);
        ensure!(
            host.namespace_file().exists(),
            "the lab has no host {name}: try wan, CLUSTER-router, {}",
            machines.join(", ")
        );
        Ok(host)
    }

    /// As [`Lab::command`](crate::Lab::command).
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        Client::on_workstation(&self.folder).command(program)
    }

    /// As [`Lab::load_image`](crate::Lab::load_image).
    pub fn load_image(&self, archive: impl AsRef<Path>) -> Result<()> {
        images::load(&self.folder, archive.as_ref())
    }

    /// Takes the lab down: now or, if the process that started it still uses it, when that ends.
    pub fn remove(self) -> Result<()> {
        self.folder.stop_keeping()?;
        self.folder.remove_if_abandoned()
    }
}
