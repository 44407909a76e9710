//! The most that one member may publish. The broker's CRDs refuse more, and so does each reader.

use crate::{
    SLOTS,
    broker::{AdvertisementSpec, MAX_MEMBERS},
};

pub const POD_RANGES: usize = 1024;
pub const ALIASES: usize = 4096;
pub const SERVICE_RANGES: usize = 64;
/// Of one lane.
pub const CANDIDATES: usize = 16;
/// Of one service.
pub const PORTS: usize = 100;
pub const SLICES: usize = 500;
pub const METADATA_BYTES: usize = 64 << 10;
/// Of one slice, as in Kubernetes.
pub const ENDPOINTS: usize = 1000;

/// Says which limit `count` of `things` is past.
pub fn check(things: &str, count: usize, limit: usize) -> Result<(), String> {
    if count <= limit {
        Ok(())
    } else {
        Err(format!("it has {count} {things}, and the limit is {limit}"))
    }
}

pub fn check_advertisement(spec: &AdvertisementSpec) -> Result<(), String> {
    let lanes = || spec.gateways.iter().flat_map(|gateway| &gateway.lanes);
    let in_views =
        spec.views.iter().map(|view| view.pod_ranges.len().max(view.alias_ranges.len())).max();
    check("pod ranges", spec.pod_ranges.len().max(spec.mixed_ranges.len()), POD_RANGES)?;
    check("aliases", spec.aliases.len(), ALIASES)?;
    check("service ranges", spec.service_ranges.len(), SERVICE_RANGES)?;
    check("gateways", spec.gateways.len(), SLOTS.into())?;
    check("lanes", lanes().count(), usize::from(SLOTS * SLOTS))?;
    check(
        "candidates for one lane",
        lanes().map(|lane| lane.candidates.len()).max().unwrap_or(0),
        CANDIDATES,
    )?;
    check("views", spec.views.len(), MAX_MEMBERS.into())?;
    // A reader may cut holes in a range.
    check("ranges in one view", in_views.unwrap_or(0), ALIASES)
}
