//! Chooses members, by their names or by the labels on their Memberships.

use std::{
    collections::{BTreeMap, BTreeSet},
    str::FromStr,
};

use kube::core::{Expression, SelectorExt};

use crate::names::{ALL, check_member_name, is_label_value, is_qualified_name};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, PartialEq)]
pub enum Selector {
    All,
    Names(BTreeSet<String>),
    /// Every one must hold, as in Kubernetes.
    Labels(Vec<Expression>),
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "{0:?} is no selector: write `all`, members' names like `east,west`, or labels like `env=prod` \
     or `env in (dev,test),tier!=edge`, and do not mix names with labels"
)]
pub struct InvalidSelector(String);

const MAX_BYTES: usize = 16 << 10;

impl Selector {
    /// The members that it lists by name.
    pub fn names(&self) -> impl Iterator<Item = &String> {
        let names = if let Self::Names(names) = self { Some(names) } else { None };
        names.into_iter().flatten()
    }

    pub fn admits(&self, member: &str, labels: &Labels) -> bool {
        match self {
            Self::All => true,
            Self::Names(names) => names.contains(member),
            Self::Labels(terms) => terms.iter().all(|term| term.matches(labels)),
        }
    }
}

impl FromStr for Selector {
    type Err = InvalidSelector;

    fn from_str(text: &str) -> Result<Self, InvalidSelector> {
        let invalid = || InvalidSelector(text.chars().take(100).collect());
        if text.len() > MAX_BYTES {
            return Err(invalid());
        }
        let terms = terms(text);
        if terms == [ALL] {
            Ok(Self::All)
        } else if terms.iter().all(|term| check_member_name(term).is_ok()) {
            Ok(Self::Names(terms.into_iter().map(str::to_owned).collect()))
        } else {
            let expressions: Option<Vec<Expression>> = terms.into_iter().map(expression).collect();
            expressions.map(Self::Labels).ok_or_else(invalid)
        }
    }
}

/// What lies between the commas that are outside parentheses.
fn terms(text: &str) -> Vec<&str> {
    let mut is_inside = false;
    let ends_a_term = |c: char| {
        is_inside = (is_inside || c == '(') && c != ')';
        c == ',' && !is_inside
    };
    text.split(ends_a_term).map(str::trim).collect()
}

/// A bare word is a member's name, so there is no test for a label's mere presence.
fn expression(term: &str) -> Option<Expression> {
    let key = |text: &str| Some(text.trim().to_owned()).filter(|key| is_qualified_name(key));
    // An empty value is most often a variable that was not set, and `env!=` would admit everyone.
    let value = |text: &str| {
        Some(text.trim().to_owned()).filter(|value| !value.is_empty() && is_label_value(value))
    };
    if let Some((head, list)) = term.strip_suffix(')').and_then(|term| term.split_once('(')) {
        let values = list.split(',').map(value).collect::<Option<_>>()?;
        return match head.trim().rsplit_once(char::is_whitespace)? {
            (name, "in") => Some(Expression::In(key(name)?, values)),
            (name, "notin") => Some(Expression::NotIn(key(name)?, values)),
            _ => None,
        };
    }
    if let Some((name, other)) = term.split_once("!=") {
        return Some(Expression::NotEqual(key(name)?, value(other)?));
    }
    match term.split_once("==").or(term.split_once('=')) {
        Some((name, wanted)) => Some(Expression::Equal(key(name)?, value(wanted)?)),
        None => Some(Expression::DoesNotExist(key(term.strip_prefix('!')?)?)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Which of prod (`env=prod`), dev (`env=dev`) and bare (no label) it admits.
    fn admitted(text: &str) -> Result<String, InvalidSelector> {
        let selector: Selector = text.parse()?;
        let labels = |name: &str| {
            Labels::from_iter((name != "bare").then(|| ("env".to_owned(), name.to_owned())))
        };
        let mut names = vec!["prod", "dev", "bare"];
        names.retain(|name| selector.admits(name, &labels(name)));
        Ok(names.join(" "))
    }

    #[test]
    fn names_and_labels_choose_members() {
        for (text, expected) in [
            ("all", "prod dev bare"),
            ("dev, bare\r\n", "dev bare"),
            ("env=prod", "prod"),
            (" env == prod\u{a0}", "prod"),
            ("env!=prod", "dev bare"),
            ("env in (prod, dev),env!=dev", "prod"),
            ("env notin(prod,dev)", "bare"),
            ("!env", "bare"),
            ("example.com/zone=a", ""),
        ] {
            assert_eq!(admitted(text).as_deref(), Ok(expected), "{text}");
        }
    }

    #[test]
    fn a_mistake_is_refused_and_never_read_as_something_wider() {
        let long = "a,".repeat(10_000) + "a";
        for text in [
            "",
            ",",
            "dev,",
            "all,dev",
            "dev,env=prod",
            "env!=",
            "env=",
            "=prod",
            "env:prod",
            "env in (prod",
            "env in ()",
            "env of (prod)",
            "env=a=b",
            "Prod",
            "!",
            "env=prod;",
            &long,
        ] {
            assert!(admitted(text).is_err(), "{text}");
        }
    }
}
