//! Writes each decision as a line of JSON, on a thread of its own so that no request waits for it.

use std::{io, path::Path, sync::Arc};

use super::Decision;
use crate::support::{
    line_file::LineFile,
    spool::{Sink, Spool},
};

const MAX_WAITING: usize = 8192;

/// Each decision has a size of 1.
pub type DecisionLog = Spool<Arc<Decision>>;

pub fn open_decision_log(path: &Path) -> io::Result<DecisionLog> {
    Spool::start("usher-decisions", MAX_WAITING, Writer(LineFile::open("--decision-log", path)?))
}

struct Writer(LineFile);

impl Sink<Arc<Decision>> for Writer {
    fn write(&mut self, decisions: Vec<Arc<Decision>>) -> usize {
        let lines = decisions.iter().map(|decision| format!("{}\n", decision.to_json()));
        self.0.append(String::from_iter(lines).as_bytes())
    }

    fn reopen(&mut self) {
        self.0.reopen();
    }
}
