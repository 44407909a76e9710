//! Hosts and cables.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Stdio},
};

use anyhow::{Context, Result, ensure};

use crate::{
    Host,
    command::{Run, local},
    folder::Folder,
    in_parallel,
};

/// A set of hosts with no way out. They and their processes go when this is dropped, or when this process dies.
#[derive(Debug)]
pub struct Network {
    folder: Folder,
    scratch: PathBuf,
    owner: File,
    janitor: Child,
}

impl Network {
    /// Makes an empty network, after removing what dead processes have left behind.
    pub fn new() -> Result<Self> {
        ensure!(
            nix::unistd::geteuid().is_root(),
            "the lab makes network namespaces, so it must run as root"
        );
        if let Err(error) = Self::remove_abandoned() {
            eprintln!("lab: {error:#}");
        }
        let (folder, owner) = Folder::create()?;
        let scratch = folder.path().join("scratch");
        fs::create_dir(&scratch)?;
        let mut janitor = folder.janitor();
        janitor.current_dir("/").stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        Ok(Self {
            folder,
            scratch,
            owner,
            janitor: janitor.spawn().context("cannot start setsid")?,
        })
    }

    /// Removes the networks whose owners have died, except a kept lab.
    pub fn remove_abandoned() -> Result<()> {
        in_parallel(Folder::all(), |folder| folder.remove_if_abandoned()).map(drop)
    }

    /// Adds a bare network namespace, with only its loopback device. It shares this machine's files.
    pub fn add_host(&self, name: &str) -> Result<Host> {
        let host = self.folder.host(name);
        create_namespace(&host)?;
        Ok(host)
    }

    /// Joins two hosts with a veth pair, and brings both ends up.
    pub fn cable(&self, a: &Host, a_device: &str, b: &Host, b_device: &str) -> Result<()> {
        cable(a, a_device, b, b_device)
    }

    /// A folder for scratch files, which goes with the network.
    pub fn dir(&self) -> &Path {
        &self.scratch
    }

    pub(crate) fn folder(&self) -> &Folder {
        &self.folder
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        let _ = self.owner.unlock();
        let _ = self.janitor.wait();
        // The janitor has nowhere to report a failure, and may have been killed.
        if let Err(error) = self.folder.remove_if_abandoned() {
            eprintln!("lab: {error:#}");
        }
    }
}

pub(crate) fn create_namespace(host: &Host) -> Result<()> {
    local("ip").args(["netns", "add", host.namespace()]).run()?;
    host.ip("link set lo up")
}

pub(crate) fn cable(a: &Host, a_device: &str, b: &Host, b_device: &str) -> Result<()> {
    a.ip(&format!(
        "link add name {a_device} up type veth peer name {b_device} netns {}",
        b.namespace()
    ))?;
    b.ip(&format!("link set dev {b_device} up"))
}
