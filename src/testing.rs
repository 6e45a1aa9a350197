//! Helpers for the unit tests.

pub mod reference;

use std::{
    env, fs,
    path::Path,
    process::{Command, ExitCode, exit},
    sync::Arc,
    thread,
    time::Duration,
};

use proptest::test_runner::{Config as Cases, RngSeed};

use crate::config::{Config, PolicyChoice};
use crate::core::{
    pool::{Discovered, Pool, Target},
    scheduler::Policy,
};
use crate::support::yaml::{Report, Severity};

pub fn seeded(cases: u32) -> Cases {
    Cases { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Cases::default() }
}

/// The files of a reference folder beside the checkout, by name. A test that needs them is marked
/// `#[ignore]`, and `hack/test` runs it only where the folder is present.
pub fn shared_files(folder: &str) -> Vec<(String, Vec<u8>)> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared").join(folder);
    let read = |entry: fs::DirEntry| {
        (entry.file_name().into_string().unwrap(), fs::read(entry.path()).unwrap())
    };
    let files: Vec<_> = fs::read_dir(path).unwrap().map(Result::unwrap).map(read).collect();
    assert!(!files.is_empty(), "../shared/{folder} is empty");
    files
}

/// The endpoint `127.0.0.1:8000 + index`.
pub fn target(index: usize) -> Target {
    found(index).target
}

pub fn found(index: usize) -> Discovered {
    Discovered::numbered(index)
}

pub fn pool_of(size: usize) -> Arc<Pool> {
    Arc::new(Pool::numbered(size))
}

pub const PREAMBLE: &str = "apiVersion: llm-d.ai/v1\nkind: EndpointPickerConfig\n";

/// The policy of a config, given without its preamble.
pub fn policy(body: &str) -> Arc<Policy> {
    let report = Report::default();
    let config = Config::load(&format!("{PREAMBLE}{body}"), PolicyChoice::Config, None, &report);
    assert!(report.problems().iter().all(|p| p.severity == Severity::Note), "{report:?}");
    config.unwrap().policy
}

/// Runs the calling test again in a process of its own, where `start` is the command and what it
/// returns is kept. That process must fail; this returns the last line of its standard error.
pub fn last_words<T>(start: impl AsyncFnOnce() -> T) -> String {
    const IS_CHILD: &str = "USHER_TEST_IS_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        let status = crate::support::process::run(async {
            let _kept = start().await;
            tokio::time::sleep(Duration::from_secs(30)).await;
            Ok(())
        });
        exit(i32::from(status != ExitCode::SUCCESS));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args([thread::current().name().unwrap(), "--exact", "--nocapture"]).env(IS_CHILD, "1");
    let output = child.output().unwrap();
    assert_eq!(output.status.code(), Some(1), "{output:?}");
    String::from_utf8(output.stderr).unwrap().lines().last().unwrap().to_owned()
}
