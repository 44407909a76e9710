//! Samples of what each release stored and printed. Those of an earlier release never change.

#[cfg(test)]
mod stored;

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde_json::Value;

/// It has a folder for each release.
pub fn samples() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("samples")
}

pub fn releases() -> io::Result<Vec<PathBuf>> {
    fs::read_dir(samples())?.map(|entry| Ok(entry?.path())).collect()
}

/// Every value that holds no others, by its JSON pointer.
pub fn leaves(value: &Value) -> Vec<(String, &Value)> {
    let children: Vec<(String, &Value)> = match value {
        Value::Object(fields) => {
            fields.iter().map(|(name, child)| (name.replace('/', "~1"), child)).collect()
        }
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, child)| (at.to_string(), child)).collect()
        }
        leaf => return vec![(String::new(), leaf)],
    };
    let below = children.into_iter().flat_map(|(name, child)| {
        leaves(child).into_iter().map(move |(path, leaf)| (format!("/{name}{path}"), leaf))
    });
    below.collect()
}
