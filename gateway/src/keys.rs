//! The lanes' private keys. They are made on the node, stay there, and outlive the container.

use anyhow::Result;
use tombolo_api::{SLOTS, Slot};
use tombolo_daemon::StateDir;
use wireguard_control::Key;

pub struct Keys {
    /// One for each remote slot.
    private: Vec<Key>,
    pub generation: u32,
}

/// A decimal number. Keys without this file are of generation 0.
const GENERATION_FILE: &str = "key-generation";

impl Keys {
    /// A node that has no keys gets some of this `generation`.
    pub fn load_or_create(state: &StateDir, generation: u32) -> Result<Self> {
        if state.read(&file(0))?.is_none() {
            return Self::create(state, generation);
        }
        let private = (0..SLOTS).map(|slot| load_or_create(state, slot)).collect::<Result<_>>()?;
        let generation = state.read(GENERATION_FILE)?.and_then(|text| text.trim().parse().ok());
        Ok(Self { private, generation: generation.unwrap_or(0) })
    }

    /// Replaces the node's keys. The generation is written last, so a crash repeats this.
    pub fn create(state: &StateDir, generation: u32) -> Result<Self> {
        let private = (0..SLOTS).map(|slot| create(state, slot)).collect::<Result<_>>()?;
        state.write(GENERATION_FILE, &format!("{generation}\n"))?;
        Ok(Self { private, generation })
    }

    pub fn private(&self, remote_slot: Slot) -> Option<&Key> {
        self.private.get(usize::from(remote_slot))
    }

    pub fn public(&self) -> Vec<String> {
        self.private.iter().map(|key| key.get_public().to_base64()).collect()
    }
}

/// In the format of `wg genkey`.
fn file(slot: Slot) -> String {
    format!("lane-{slot}.key")
}

fn load_or_create(state: &StateDir, slot: Slot) -> Result<Key> {
    let text = state.read(&file(slot))?.unwrap_or_default();
    Key::from_base64(text.trim()).or_else(|_| {
        tracing::warn!("{} holds no key: making a new one", file(slot));
        create(state, slot)
    })
}

fn create(state: &StateDir, slot: Slot) -> Result<Key> {
    let key = Key::generate_private();
    state.write(&file(slot), &format!("{}\n", key.to_base64()))?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn the_files_of_the_first_release_give_the_same_key() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir(folder.path().into());
        // The first pair of RFC 7748's example.
        state.write("lane-0.key", "dwdtCnMYpX08FsFyUbJmRd9ML4frwJkqsXf7pR25LCo=\n").unwrap();
        state.write("key-generation", "3\n").unwrap();
        let keys = Keys::load_or_create(&state, 0).unwrap();
        assert_eq!(
            (keys.generation, &*keys.public()[0]),
            (3, "hSDwCYkwp1R0i33ctD73Wg2/Og0mOBr066SpjqqbTmo=")
        );
    }

    #[test]
    fn keys_are_distinct_private_and_kept_and_only_a_damaged_one_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir(folder.path().join("state"));
        let first = Keys::load_or_create(&state, 0).unwrap().public();
        assert_eq!(BTreeSet::from_iter(&first).len(), 4);
        let file = state.0.join("lane-2.key");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

        fs::write(&file, "half a k").unwrap();
        let second = Keys::load_or_create(&state, 0).unwrap().public();
        let kept = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| a == b));
        assert_eq!(kept, [true, true, false, true]);
    }

    #[test]
    fn a_restart_finds_the_last_generation_whichever_is_wanted() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir(folder.path().into());
        let first = Keys::load_or_create(&state, 3).unwrap();
        let second = Keys::create(&state, 4).unwrap().public();
        assert!(first.generation == 3 && first.public().iter().all(|key| !second.contains(key)));
        let found = Keys::load_or_create(&state, 5).unwrap();
        assert_eq!((found.generation, found.public()), (4, second));
    }
}
