//! Lets Tombolo's devices through a DROP policy, which no other table can override.

use std::{fs, os::fd::AsRawFd};

use anyhow::Result;
use nix::{
    libc,
    sys::socket::{AddressFamily, SockFlag, SockType, socket},
};
use tombolo_api::{Family, names::DEVICE_PREFIX};

use crate::{nftables, program};

#[derive(Clone, Copy)]
pub enum Backend {
    Legacy,
    Nft,
}

/// What reaches INPUT has passed the agent's own input chain.
const OPENINGS: [[&str; 2]; 3] = [["FORWARD", "-i"], ["FORWARD", "-o"], ["INPUT", "-i"]];

impl Backend {
    /// Opens these families, and closes the other. `state` is what was last applied, while that is trusted.
    pub async fn apply(self, open: &[Family], state: &mut Option<Vec<Family>>) -> Result<()> {
        if state.as_deref() == Some(open) {
            return Ok(());
        }
        let mut is_applied = true;
        for (family, iptables) in self.in_use().await? {
            match apply_with(&iptables, open.contains(&family)).await {
                // Most hosts forward without these rules, so failing to add them stops nothing.
                Err(error) if !open.is_empty() => {
                    tracing::warn!("cannot update the host's iptables: {error:#}");
                    is_applied = false;
                }
                applied => applied?,
            }
        }
        *state = is_applied.then(|| open.to_vec());
        Ok(())
    }

    /// The programs whose filter tables exist. Merely asking one could create its tables.
    pub async fn in_use(self) -> Result<Vec<(Family, String)>> {
        let tables = match self {
            Self::Legacy => Vec::new(),
            Self::Nft => nftables::tables().await?,
        };
        let program = |(family, ip): (Family, &str)| match self {
            Self::Legacy => legacy_is_in_use(ip).then(|| (family, format!("{ip}tables-legacy"))),
            Self::Nft => tables
                .contains(&format!("{ip} filter"))
                .then(|| (family, format!("{ip}tables-nft"))),
        };
        Ok([(Family::V4, "ip"), (Family::V6, "ip6")].into_iter().filter_map(program).collect())
    }
}

/// Changes when a rule is added to or taken from iptables-legacy's filter table, which sends no
/// event. It holds the table's size and its chains' offsets, and costs one system call.
#[expect(unsafe_code, reason = "nix has no socket option that is both written and read")]
pub fn legacy_fingerprint() -> Option<Vec<u8>> {
    const IPT_SO_GET_INFO: libc::c_int = 64;
    // The kernel's `struct ipt_getinfo`, which begins with the table's name.
    let mut info = [0_u8; 84];
    info[..6].copy_from_slice(b"filter");
    let mut length = libc::socklen_t::try_from(info.len()).ok()?;
    let socket = legacy_is_in_use("ip")
        .then(|| socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None))?
        .ok()?;
    // SAFETY: `info` and `length` outlive the call, and the kernel writes at most `length` bytes.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_IP,
            IPT_SO_GET_INFO,
            info.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    (status == 0).then(|| info.to_vec())
}

fn legacy_is_in_use(ip: &str) -> bool {
    let tables = fs::read_to_string(format!("/proc/net/{ip}_tables_names")).unwrap_or_default();
    tables.lines().any(|table| table == "filter")
}

async fn apply_with(iptables: &str, open: bool) -> Result<()> {
    let devices = format!("{DEVICE_PREFIX}+");
    for [chain, direction] in OPENINGS {
        let rule = |verb| ["-w", "5", verb, chain, direction, &devices, "-j", "ACCEPT"];
        // Checking one rule stays cheap where listing them all would not.
        let check = program::output(iptables, &rule("-C"), "").await?;
        match (check.status.code(), open) {
            // Appended, never inserted: NetworkPolicy's rules must still come first.
            (Some(1), true) => program::run(iptables, &rule("-A"), "").await?,
            (Some(0), false) => program::run(iptables, &rule("-D"), "").await?,
            (Some(0 | 1), _) => continue,
            _ => anyhow::bail!("{iptables}: {}", String::from_utf8_lossy(&check.stderr).trim()),
        };
    }
    Ok(())
}
