//! The transactions that give a table new contents. No I/O.
//!
//! A new set of ranges can be empty for a moment after its transaction has taken effect, and the rules that use it
//! then drop or mistranslate packets. So such sets get names, and are made in a transaction before their rules.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use tombolo_api::Range;

pub struct Script<'a> {
    table: &'a str,
    /// By name, which follows from the elements.
    sets: BTreeMap<String, String>,
    chains: String,
}

impl<'a> Script<'a> {
    pub fn new(table: &'a str, contents: &str) -> Self {
        let (mut sets, mut chains, mut rest) = (BTreeMap::new(), String::new(), contents);
        while let Some((before, after)) = rest.split_once("{ ") {
            chains += before;
            match after
                .split_once(" }")
                .and_then(|(elements, after)| Some((range_set(elements)?, after)))
            {
                Some(((name, definition), after)) => {
                    chains += &format!("@{name}");
                    sets.insert(name, definition);
                    rest = after;
                }
                None => {
                    chains += "{ ";
                    rest = after;
                }
            }
        }
        Self { table, sets, chains: chains + rest }
    }

    /// Whatever the table holds now.
    pub fn replace(&self) -> String {
        let sets = String::from_iter(self.sets.values().cloned());
        format!("{}table inet {} {{\n{sets}{}}}\n", delete(self.table), self.table, self.chains)
    }

    /// Loses no packet. `listing` is the table as it is.
    pub fn update(&self, listing: &str) -> Vec<String> {
        let (table, present, wanted) = (self.table, declared(listing), declared(&self.chains));
        let new = self.sets.iter().filter(|(name, _)| !present.contains(&("set", name.as_str())));
        let new = String::from_iter(new.map(|(_, definition)| definition.as_str()));
        let stale = present.difference(&wanted).filter(|(_, name)| !self.sets.contains_key(*name));
        let stale = String::from_iter(
            stale.map(|(kind, name)| format!("delete {kind} inet {table} {name}\n")),
        );
        let sets = (!new.is_empty()).then(|| format!("table inet {table} {{\n{new}}}\n"));
        sets.into_iter()
            .chain([format!(
                "flush table inet {table}\ntable inet {table} {{{}}}\n{stale}",
                self.chains
            )])
            .collect()
    }
}

/// It succeeds if there is none.
pub fn delete(table: &str) -> String {
    format!("table inet {table}\ndelete table inet {table}\n")
}

/// Its name and definition. nft makes a plain comparison of a single range.
fn range_set(elements: &str) -> Option<(String, String)> {
    let ranges: Vec<Range> =
        elements.split(", ").map(|range| range.parse().ok()).collect::<Option<_>>()?;
    let [first, _, ..] = ranges[..] else { return None };
    let mut hasher = DefaultHasher::new();
    ranges.hash(&mut hasher);
    let (name, family) =
        (format!("ranges-{:016x}", hasher.finish()), first.family().name().to_lowercase());
    let definition = format!(
        "set {name} {{ type {family}_addr; flags constant, interval; elements = {{ {elements} }}; }}\n"
    );
    Some((name, definition))
}

/// The kind and name of each chain and set. Someone else's odd name is never put into a script.
fn declared(text: &str) -> BTreeSet<(&str, &str)> {
    let is_plain = |name: &str| name.chars().all(|c| c.is_ascii_alphanumeric() || "-_".contains(c));
    let heads = text.lines().filter_map(|line| line.trim().split_once(" {")?.0.split_once(' '));
    heads.filter(|(kind, name)| ["chain", "set"].contains(kind) && is_plain(name)).collect()
}
