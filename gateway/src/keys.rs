//! The lanes' private keys. They are made on the node, stay there, and outlive the container.

use anyhow::Result;
use tombolo_api::{SLOTS, Slot};
use tombolo_daemon::StateDir;
use wireguard_control::Key;

/// One for each remote slot.
pub struct Keys(Vec<Key>);

impl Keys {
    pub fn load_or_create(state: &StateDir) -> Result<Self> {
        (0..SLOTS).map(|slot| load_or_create(state, slot)).collect::<Result<_>>().map(Self)
    }

    pub fn private(&self, remote_slot: Slot) -> Option<&Key> {
        self.0.get(usize::from(remote_slot))
    }

    pub fn public(&self) -> Vec<String> {
        self.0.iter().map(|key| key.get_public().to_base64()).collect()
    }
}

/// The file is in the format of `wg genkey`.
fn load_or_create(state: &StateDir, slot: Slot) -> Result<Key> {
    let file = format!("lane-{slot}.key");
    if let Some(text) = state.read(&file)? {
        match Key::from_base64(text.trim()) {
            Ok(key) => return Ok(key),
            Err(_) => tracing::warn!("{file} holds no key: making a new one"),
        }
    }
    let key = Key::generate_private();
    state.write(&file, &format!("{}\n", key.to_base64()))?;
    Ok(key)
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeSet, fs, os::unix::fs::PermissionsExt};

    use super::*;

    #[test]
    fn keys_are_distinct_private_and_kept_and_only_a_damaged_one_is_replaced() {
        let folder = tempfile::tempdir().unwrap();
        let state = StateDir(folder.path().join("state"));
        let first = Keys::load_or_create(&state).unwrap().public();
        assert_eq!(BTreeSet::from_iter(&first).len(), 4);
        let file = state.0.join("lane-2.key");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);

        fs::write(&file, "half a k").unwrap();
        let second = Keys::load_or_create(&state).unwrap().public();
        let kept = Vec::from_iter(first.iter().zip(&second).map(|(a, b)| a == b));
        assert_eq!(kept, [true, true, false, true]);
    }
}
