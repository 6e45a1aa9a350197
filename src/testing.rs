//! Helpers for the unit tests.

use std::{fs, io::Write as _, net::SocketAddr, path::Path, sync::Arc};

use proptest::test_runner::{Config, RngSeed};

use crate::pool::{Pool, Target};

pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// The files of a reference folder beside the checkout, by name. None if it is absent.
pub fn shared_files(folder: &str) -> Vec<(String, Vec<u8>)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(folder);
    let Ok(entries) = fs::read_dir(path) else {
        // Written directly, because the test harness hides `eprintln!`.
        writeln!(std::io::stderr(), "skipped: ../shared/{folder} is absent").unwrap();
        return Vec::new();
    };
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    entries.map(Result::unwrap).map(read).collect()
}

/// The endpoint `127.0.0.1:8000 + index`.
pub fn target(index: usize) -> Target {
    SocketAddr::from(([127, 0, 0, 1], 8000 + index as u16)).into()
}

pub fn pool_of(size: usize) -> Arc<Pool> {
    let pool = Pool::default();
    pool.replace((0..size).map(target));
    Arc::new(pool)
}
