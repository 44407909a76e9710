//! Fuzzes the target that `TOMBOLO_FUZZ` names. One program serves them all, since linking each takes long.
#![no_main]

use std::{env, sync::LazyLock};

use tombolo_fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let name = env::var("TOMBOLO_FUZZ").unwrap_or_default();
    *TARGETS.iter().find(|(known, _)| *known == name).expect("TOMBOLO_FUZZ names a target")
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let _ = TARGET.1(bytes);
});
