//! The libFuzzer program that `hack/fuzz` builds. `USHER_FUZZ_TARGET` names its target.

#![no_main]

use std::sync::LazyLock;

use usher::internals::fuzz::{TARGETS, Target};

static TARGET: LazyLock<Target> = LazyLock::new(|| {
    let wanted = std::env::var("USHER_FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|(name, _)| *name == wanted).expect("USHER_FUZZ_TARGET names no target").1
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| TARGET(input));
