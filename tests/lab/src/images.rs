//! The images that every node has.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

use crate::{Host, command::Run, folder::Folder, in_parallel, machine::write_file, tools};

const BASE_IMAGES: [&str; 3] = ["pause", "busybox", "coredns"];

/// Imports an OCI archive on the nodes that are on, and keeps a copy for the others.
pub(crate) fn load(folder: &Folder, archive: &Path) -> Result<()> {
    let store = folder.path().join("images");
    fs::create_dir_all(&store)?;
    let copy = store.join(format!("{:04}.tar", loaded(folder).len()));
    fs::copy(archive, &copy)
        .with_context(|| format!("cannot read the image {}", archive.display()))?;
    let is_running_node = |name: &String| {
        ["pid", "services/containerd"].iter().all(|file| folder.machine(name).join(file).exists())
    };
    let nodes = folder.machine_names().into_iter().filter(is_running_node);
    let imported = in_parallel(nodes, |name| import(folder, &folder.machine_host(&name), &copy));
    if imported.is_err() {
        fs::remove_file(&copy)?;
    }
    imported.map(drop).with_context(|| format!("cannot import {}", archive.display()))
}

/// The archives given to [`load`], oldest first, so that a newer image of the same name wins.
pub(crate) fn loaded(folder: &Folder) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder.path().join("images")).into_iter().flatten().flatten();
    let mut archives: Vec<_> = entries.map(|entry| entry.path()).collect();
    archives.sort();
    archives
}

/// Imports whatever a node that has just booted does not have yet.
pub(crate) fn catch_up(folder: &Folder, node: &Host) -> Result<()> {
    all(folder)?.iter().try_for_each(|archive| import(folder, node, archive))
}

/// The lab's own, and then those loaded.
pub(crate) fn all(folder: &Folder) -> Result<Vec<PathBuf>> {
    let base = BASE_IMAGES.iter().map(|name| tools::file(&format!("images/{name}.tar")));
    base.chain(loaded(folder).into_iter().map(Ok)).collect()
}

fn import(folder: &Folder, node: &Host, archive: &Path) -> Result<()> {
    let receipt =
        folder.machine(node.name()).join("imported").join(archive.file_name().unwrap_or_default());
    if receipt.exists() {
        return Ok(());
    }
    node.command("ctr").args(["-n", "k8s.io", "images", "import"]).arg(archive).run()?;
    write_file(&receipt, b"", 0o644)
}
