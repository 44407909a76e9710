//! Where `scripts/tools` puts the lab's programs.

use std::{
    env,
    ffi::OsString,
    path::{self, PathBuf},
};

use anyhow::{Context, Result, ensure};

/// The path of a program that `scripts/tools` unpacks, such as `helm` or `wireguard-go`.
pub fn path(program: &str) -> Result<PathBuf> {
    file(&format!("bin/{program}"))
}

/// The folder of the lab's programs and state. `scripts/lib/common.sh` must agree.
pub fn home() -> PathBuf {
    let setting = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let cache = setting("XDG_CACHE_HOME")
        .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
    let home = setting("TOMBOLO_LAB_HOME").unwrap_or_else(|| cache.join("tombolo"));
    path::absolute(&home).unwrap_or(home)
}

/// The folder with the oldest Kubernetes and Helm that Tombolo supports.
pub fn oldest() -> Result<PathBuf> {
    file("oldest-bin").context("run `scripts/tools --oldest`")
}

pub(crate) fn file(name: &str) -> Result<PathBuf> {
    let path = home().join("tools").join(name);
    ensure!(path.exists(), "{} is missing: run `scripts/tools --all`", path.display());
    Ok(path)
}

/// `PATH` for everything that runs in the lab.
pub(crate) fn search_path() -> OsString {
    let mut path = home().join("tools/bin").into_os_string();
    if let Some(inherited) = env::var_os("PATH") {
        path.push(":");
        path.push(inherited);
    }
    path.push(":/usr/sbin:/usr/bin:/sbin:/bin");
    path
}
