//! Everything that is wrong with a document, or worth saying about it.

use std::{cell::RefCell, fmt};

use tracing::{info, warn};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Something is accepted, but does less than one might think.
    Note,
    /// Probably a mistake, though usher can run.
    Warning,
    Error,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Problem {
    pub line: u64,
    pub severity: Severity,
    pub message: String,
}

impl Problem {
    /// The problem as `file:line: severity: message`, which editors can jump to.
    pub fn in_file(&self, name: &str) -> impl fmt::Display {
        let severity = format!("{:?}", self.severity).to_lowercase();
        format!("{name}:{}: {severity}: {}", self.line, self.message)
    }
}

#[derive(Debug, Default)]
pub struct Report(RefCell<Vec<Problem>>);

impl Report {
    pub fn add(&self, severity: Severity, line: u64, message: impl Into<String>) {
        self.0.borrow_mut().push(Problem { line, severity, message: message.into() });
    }

    pub fn error(&self, line: u64, message: impl Into<String>) {
        self.add(Severity::Error, line, message);
    }

    pub fn note(&self, line: u64, message: impl Into<String>) {
        self.add(Severity::Note, line, message);
    }

    pub fn count(&self, severity: Severity) -> usize {
        self.0.borrow().iter().filter(|problem| problem.severity == severity).count()
    }

    /// What `read` gives, unless it adds an error.
    pub fn unless_faulty<T>(&self, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let before = self.0.borrow().len();
        read().filter(|_| self.0.borrow()[before..].iter().all(|p| p.severity != Severity::Error))
    }

    /// What `read` gives, with its errors turned into warnings.
    pub fn only_warning<T>(&self, read: impl FnOnce() -> T) -> T {
        let before = self.0.borrow().len();
        let value = read();
        for problem in &mut self.0.borrow_mut()[before..] {
            problem.severity = problem.severity.min(Severity::Warning);
        }
        value
    }

    pub fn has_errors(&self) -> bool {
        self.count(Severity::Error) > 0
    }

    /// Logs the notes and warnings about the file `name`, and fails with its errors if it has any.
    pub fn conclude<T>(&self, name: &str, value: Option<T>) -> anyhow::Result<T> {
        let mut errors = Vec::new();
        for problem in self.problems() {
            match problem.severity {
                Severity::Note => info!("{}", problem.in_file(name)),
                Severity::Warning => warn!("{}", problem.in_file(name)),
                Severity::Error => {
                    errors.push(format!("{name}:{}: {}", problem.line, problem.message))
                }
            }
        }
        value.filter(|_| errors.is_empty()).ok_or_else(|| anyhow::Error::msg(errors.join("\n")))
    }

    /// The distinct problems, in the order of their lines.
    pub fn problems(&self) -> Vec<Problem> {
        let mut problems = self.0.borrow().clone();
        problems.sort();
        problems.dedup();
        problems
    }
}

/// `; did you mean "x"?` for the nearest of `known`, or nothing if none is near.
pub fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    let word: String = word.chars().take(100).flat_map(char::to_lowercase).collect();
    let likeness = |name: &str| {
        let name = name.to_lowercase();
        let is_part = word.len() > 3 && name.contains(&word);
        strsim::normalized_damerau_levenshtein(&word, &name).max(if is_part { 0.6 } else { 0.0 })
    };
    let scored = known.into_iter().map(|name| (likeness(name), name));
    let nearest =
        scored.filter(|(likeness, _)| *likeness >= 0.6).min_by(|a, b| b.0.total_cmp(&a.0));
    nearest.map_or(String::new(), |(_, name)| format!("; did you mean {name:?}?"))
}
