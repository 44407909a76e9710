//! Network sysctls.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};

/// A container's own /proc/sys is read-only, so the chart mounts the host's here.
const MOUNTED: &str = "/host/proc/sys/net";
const HASH_POLICY: &str = "ipv4/fib_multipath_hash_policy";

/// The two directions of a flow may use different lanes. The kernel takes the higher of this
/// and the host-wide value, so it holds under a strict host too.
pub fn loosen_reverse_path(device: &str) -> Result<()> {
    set_unless(&format!("ipv4/conf/{device}/rp_filter"), "2", |value| value == "2")
}

pub fn forward(device: &str) -> Result<()> {
    set_unless(&format!("ipv4/conf/{device}/forwarding"), "1", |value| value != "0")
}

/// Any policy but the default is the administrator's choice, and stays.
pub fn hash_on_ports() -> Result<()> {
    set_unless(HASH_POLICY, "1", |value| value != "0")
}

pub fn hash_policy() -> Option<String> {
    fs::read_to_string(path(HASH_POLICY)).ok()
}

fn path(name: &str) -> PathBuf {
    Path::new(if Path::new(MOUNTED).exists() { MOUNTED } else { "/proc/sys/net" }).join(name)
}

fn set_unless(name: &str, value: &str, fine: impl Fn(&str) -> bool) -> Result<()> {
    let path = path(name);
    if fs::read_to_string(&path).is_ok_and(|current| fine(current.trim())) {
        return Ok(());
    }
    fs::write(&path, value).with_context(|| format!("cannot set {}", path.display()))
}
