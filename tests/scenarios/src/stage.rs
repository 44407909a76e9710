//! Faults that end when their guard is dropped, so that the next scenario finds a sound lab.

use std::sync::{
    Mutex, PoisonError,
    atomic::{AtomicU32, Ordering},
};

use anyhow::Result;
use nix::{sys::signal::kill, unistd::Pid};
use tombolo_lab::{Cluster, Host, Signal};

pub const AGENT: &str = "tombolo-route-agent";
pub const GATEWAY: &str = "tombolo-gateway";
pub const CONTROLLER: &str = "tombolo-controller";

#[must_use = "the fault ends when this is dropped"]
pub struct Staged<'a>(Box<dyn FnMut() -> Result<()> + 'a>);

/// Runs `undo` when the result is dropped.
pub fn until_dropped<'a>(undo: impl FnMut() -> Result<()> + 'a) -> Staged<'a> {
    Staged(Box::new(undo))
}

/// Runs `script` on a host now, and `undo` later.
pub fn script(host: &Host, script: &str, undo: &str) -> Result<Staged<'static>> {
    let (owned_host, undo) = (host.clone(), undo.to_owned());
    let staged = until_dropped(move || owned_host.sh(&undo).map(drop));
    host.sh(script).map(|_| staged)
}

/// Stops a daemon, so that it cannot repair what a test takes away.
pub fn frozen(cluster: &Cluster, node: usize, daemon: &str) -> Result<Staged<'static>> {
    frozen_process(cluster.container_pid(node, daemon)?)
}

pub fn frozen_process(pid: u32) -> Result<Staged<'static>> {
    let pid = Pid::from_raw(pid.try_into()?);
    kill(pid, Signal::SIGSTOP)?;
    Ok(until_dropped(move || Ok(kill(pid, Signal::SIGCONT)?)))
}

/// Loads nftables chains on a host, in a table of their own.
pub fn firewall(host: &Host, chains: &str) -> Result<Staged<'static>> {
    static TABLES: AtomicU32 = AtomicU32::new(0);
    let table = format!("table ip staged{}", TABLES.fetch_add(1, Ordering::Relaxed));
    script(
        host,
        &format!("nft -f - <<'END'\n{table} {{\n{chains}\n}}\nEND"),
        &format!("nft delete {table}"),
    )
}

static NOT_UNDONE: Mutex<Option<anyhow::Error>> = Mutex::new(None);

/// Fails if a fault has stayed since the last call. The next scenario would get the blame for it.
pub fn all_were_undone() -> Result<()> {
    let left = NOT_UNDONE.lock().unwrap_or_else(PoisonError::into_inner).take();
    left.map_or(Ok(()), |error| Err(error.context("cannot undo a staged fault")))
}

impl Drop for Staged<'_> {
    fn drop(&mut self) {
        if let Err(error) = self.0() {
            let mut left = NOT_UNDONE.lock().unwrap_or_else(PoisonError::into_inner);
            eprintln!("cannot undo a staged fault: {error:#}");
            left.get_or_insert(error);
        }
    }
}
