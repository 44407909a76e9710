//! The second addresses of a member's pods, for clusters where the real ones mean something else.

use std::net::IpAddr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Range;

/// Two ranges of one size. An address keeps its host bits.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Alias {
    pub real: Range,
    pub alias: Range,
}

impl Alias {
    /// Whether its ranges match, and the alias lies in one of `blocks`.
    pub fn fits(self, blocks: &[Range]) -> bool {
        let size = |range: Range| (range.family(), range.prefix());
        size(self.real) == size(self.alias) && blocks.iter().any(|block| block.covers(self.alias))
    }

    pub fn of(self, real: IpAddr) -> Option<IpAddr> {
        self.real.contains(real).then(|| self.alias.with_host_of(real))
    }

    /// [`Self::of`], by whichever of these has `real`. They are in order, and do not overlap.
    pub fn look_up(sorted: &[Self], real: IpAddr) -> Option<IpAddr> {
        sorted[..sorted.partition_point(|alias| alias.real.first() <= real)].last()?.of(real)
    }

    /// `aliases`, cut down to the real addresses in `ranges`.
    pub fn within(aliases: &[Self], ranges: &[Range]) -> Vec<Self> {
        let part = |whole: &Self, range: &Range| {
            let real = whole.real.intersection(*range)?;
            Some(Self { real, alias: Range::around(whole.of(real.first())?, real.prefix())? })
        };
        aliases
            .iter()
            .flat_map(|whole| ranges.iter().filter_map(move |range| part(whole, range)))
            .collect()
    }
}
