//! The folder that records all that a network has made, so that any process can find it and remove it.
//!
//! | Entry | Meaning |
//! |---|---|
//! | `owner` | locked for as long as the process that made the network uses it |
//! | `kept` | the network outlives its owner |
//! | `machines/NAME/` | the disk, logs, PID 1 and cgroups of a node or control plane |
//! | `boot/`, `images/`, `pki/`, `guests/`, `kubeconfig` | what a lab's machines and users read |
//! | `scratch/` | the user's files |

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    Host,
    command::{Run, local},
    tools,
};

#[derive(Clone, Debug)]
pub(crate) struct Folder(PathBuf);

const TEARDOWN: &str = include_str!("../boot/teardown.sh");

impl Folder {
    /// Makes a new folder. It belongs to this process until the file is closed.
    pub fn create() -> Result<(Self, File)> {
        let parent = Self::parent();
        fs::create_dir_all(&parent).with_context(|| format!("cannot make {}", parent.display()))?;
        let private = Permissions::from_mode(0o700);
        let folder = Self(
            tempfile::Builder::new().prefix("").permissions(private).tempdir_in(parent)?.keep(),
        );
        // The file gets its name once it is locked, or another process could take the folder for abandoned.
        let owner = tempfile::NamedTempFile::new_in(folder.path())?;
        owner.as_file().lock()?;
        let owner = owner.persist(folder.owner_file())?;
        Ok((folder, owner))
    }

    pub fn all() -> Vec<Self> {
        let entries = fs::read_dir(Self::parent()).into_iter().flatten().flatten();
        entries.map(|entry| Self(entry.path())).collect()
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn kubeconfig(&self) -> PathBuf {
        self.0.join("kubeconfig")
    }

    pub fn machine(&self, name: &str) -> PathBuf {
        self.0.join("machines").join(name)
    }

    pub fn script(&self, name: &str) -> PathBuf {
        self.0.join("boot").join(name)
    }

    /// A handle on the bare host of this name, whether it exists yet or not.
    pub fn host(&self, name: &str) -> Host {
        let id = self.0.file_name().unwrap_or_default().display();
        Host::new(name, format!("tombolo-{id}-{name}"))
    }

    /// A handle on the node or control plane of this name.
    pub fn machine_host(&self, name: &str) -> Host {
        self.host(name).with_pid_file(self.machine(name).join("pid"))
    }

    /// The names of the nodes and control planes, including those that are off.
    pub fn machine_names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.join("machines")).into_iter().flatten().flatten();
        let mut names: Vec<_> =
            entries.map(|entry| entry.file_name().display().to_string()).collect();
        names.sort();
        names
    }

    /// Kills a host's processes, and deletes its namespace and cgroups.
    pub fn remove_host(&self, name: &str) -> Result<()> {
        self.tear_down(&[name]).with_context(|| format!("cannot remove {name}"))
    }

    /// Removes the network, unless it is kept or its owner is alive.
    pub fn remove_if_abandoned(&self) -> Result<()> {
        match File::open(self.owner_file()) {
            Ok(owner) if owner.try_lock().is_ok() => {
                self.tear_down(&[]).with_context(|| format!("cannot remove {}", self.0.display()))
            }
            _ => Ok(()),
        }
    }

    /// A command that waits until the owner lets go or dies, and then removes the network unless it is kept.
    pub fn janitor(&self) -> Command {
        // In a session of its own, it is spared by the Ctrl-C that ends the owner.
        let mut command = local("setsid");
        command
            .arg("flock")
            .arg(self.owner_file())
            .args(["bash", "-c", TEARDOWN, "teardown"])
            .arg(&self.0);
        command
    }

    pub fn is_kept(&self) -> bool {
        self.0.join("kept").exists()
    }

    pub fn keep(&self) -> Result<()> {
        Ok(fs::write(self.0.join("kept"), "")?)
    }

    pub fn stop_keeping(&self) -> Result<()> {
        Ok(fs::remove_file(self.0.join("kept"))?)
    }

    fn tear_down(&self, host: &[&str]) -> Result<()> {
        local("bash").args(["-s", "--"]).arg(&self.0).args(host).run_with_input(TEARDOWN).map(drop)
    }

    fn owner_file(&self) -> PathBuf {
        self.0.join("owner")
    }

    fn parent() -> PathBuf {
        tools::home().join("run")
    }
}
