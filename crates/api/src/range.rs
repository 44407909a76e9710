//! Address ranges of either family.

use std::{borrow::Cow, fmt, net::IpAddr, str::FromStr};

use ipnetwork::IpNetwork;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};

/// A CIDR range with no host bits set. Ranges sort by address, the wider one first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Range(IpNetwork);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum InvalidRange {
    #[error("{0:?} is not an address range: write it like 10.244.0.0/16")]
    Malformed(String),
    #[error("{given} has host bits set: write {meant}")]
    HostBits { given: IpNetwork, meant: Range },
}

impl Range {
    /// The range of `prefix` bits that holds `address`, if the family has so many.
    pub fn around(address: IpAddr, prefix: u8) -> Option<Self> {
        let first = IpNetwork::new(address, prefix).ok()?.network();
        IpNetwork::new(first, prefix).ok().map(Self)
    }

    pub fn first(self) -> IpAddr {
        self.0.ip()
    }

    pub fn prefix(self) -> u8 {
        self.0.prefix()
    }

    pub fn is_ipv4(self) -> bool {
        self.0.is_ipv4()
    }

    pub fn contains(self, address: IpAddr) -> bool {
        self.0.contains(address)
    }

    pub fn covers(self, other: Self) -> bool {
        self.prefix() <= other.prefix() && self.contains(other.first())
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.covers(other) || other.covers(self)
    }

    pub fn addresses(self) -> impl Iterator<Item = IpAddr> {
        self.0.iter()
    }

    /// The fewest ranges that hold exactly the addresses of `ranges`, in order.
    pub fn union(ranges: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut sorted: Vec<Self> = ranges.into_iter().collect();
        sorted.sort();
        let mut merged: Vec<Self> = Vec::new();
        for mut range in sorted {
            if merged.last().is_some_and(|last| last.covers(range)) {
                continue;
            }
            while let Some(parent) = range.parent()
                && merged.last().is_some_and(|last| last.parent() == Some(parent))
            {
                merged.pop();
                range = parent;
            }
            merged.push(range);
        }
        merged
    }

    fn parent(self) -> Option<Self> {
        Self::around(self.first(), self.prefix().checked_sub(1)?)
    }
}

impl From<IpAddr> for Range {
    fn from(address: IpAddr) -> Self {
        Self(address.into())
    }
}

impl FromStr for Range {
    type Err = InvalidRange;

    fn from_str(text: &str) -> Result<Self, InvalidRange> {
        let malformed = || InvalidRange::Malformed(text.to_owned());
        let (address, prefix) = text.trim().split_once('/').ok_or_else(malformed)?;
        let address: IpAddr = address.parse().map_err(|_| malformed())?;
        let prefix: u8 = prefix.parse().map_err(|_| malformed())?;
        let given = IpNetwork::new(address, prefix).map_err(|_| malformed())?;
        let meant = Self::around(address, prefix).ok_or_else(malformed)?;
        if meant.0 == given { Ok(meant) } else { Err(InvalidRange::HostBits { given, meant }) }
    }
}

impl TryFrom<String> for Range {
    type Error = InvalidRange;

    fn try_from(text: String) -> Result<Self, InvalidRange> {
        text.parse()
    }
}

impl From<Range> for String {
    fn from(range: Range) -> Self {
        range.to_string()
    }
}

impl fmt::Display for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Debug for Range {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl JsonSchema for Range {
    fn schema_name() -> Cow<'static, str> {
        "Range".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "string", "format": "cidr" })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    fn ranges(text: &str) -> Vec<Range> {
        text.split(' ').map(|range| range.parse().unwrap()).collect()
    }

    #[test]
    fn a_range_with_host_bits_is_refused_with_the_range_that_was_meant() {
        let error = "10.1.2.3/16".parse::<Range>().unwrap_err();
        assert_eq!(error.to_string(), "10.1.2.3/16 has host bits set: write 10.1.0.0/16");
    }

    #[test]
    fn what_is_not_a_range_is_refused() {
        for text in ["", "10.0.0.0", "10.0.0.0/33", "10.0/16", "10.0.0.256/24", "::/129", "a/8"] {
            assert_eq!(text.parse::<Range>(), Err(InvalidRange::Malformed(text.into())));
        }
    }

    #[test]
    fn a_union_merges_neighbours_and_never_guesses() {
        let nodes = ranges("10.1.2.0/24 fd00::/64 10.1.0.0/24 10.1.1.0/24 10.1.1.128/25");
        assert_eq!(Range::union(nodes), ranges("10.1.0.0/23 10.1.2.0/24 fd00::/64"));
    }

    #[test]
    fn ranges_of_different_families_never_overlap() {
        let both = ranges("0.0.0.0/0 ::/0");
        assert!(!both[0].overlaps(both[1]));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_union_holds_each_given_address_once(
            parts in prop::collection::vec((any::<u8>(), 25u8..=32), 0..40),
        ) {
            let given: Vec<Range> = parts
                .into_iter()
                .map(|(last, prefix)| Range::around([10, 0, 0, last].into(), prefix).unwrap())
                .collect();
            let expected: BTreeSet<IpAddr> = given.iter().flat_map(|r| r.addresses()).collect();
            let union: Vec<IpAddr> =
                Range::union(given).into_iter().flat_map(Range::addresses).collect();
            prop_assert_eq!(union, Vec::from_iter(expected));
        }
    }
}
