//! Typed access to one mapping.
//!
//! A bad value is reported and then reads as absent, so reading goes on to the next mistake. Keys
//! that nobody asked for are reported on drop.

use std::{collections::BTreeMap, fmt::Display, ops::RangeInclusive, time::Duration};

#[cfg(test)]
use super::survey::{Fact, Trail};
use super::{
    Node, Report, Severity,
    node::{Entry, Value},
    suggestion,
};
use crate::support::text;

pub struct Fields<'a> {
    pub line: u64,
    pub report: &'a Report,
    entries: &'a [Entry],
    asked: Vec<&'static str>,
    /// How bad an unknown key is.
    unknown: Option<Severity>,
    /// The values that were read, defaults included.
    effective: Vec<String>,
    #[cfg(test)]
    trail: Trail,
}

impl<'a> Fields<'a> {
    pub fn of(node: &'a Node, report: &'a Report) -> Self {
        let mut fields = Self::empty(node.line, report);
        match &node.value {
            Value::Map(entries) => fields.entries = entries,
            Value::Null => {}
            _ => report.error(node.line, "expected a mapping, with lines such as `name: value`"),
        }
        fields
    }

    pub fn empty(line: u64, report: &'a Report) -> Self {
        let unknown = Some(Severity::Error);
        Self {
            line,
            report,
            entries: &[],
            asked: Vec::new(),
            unknown,
            effective: Vec::new(),
            #[cfg(test)]
            trail: Trail::default(),
        }
    }

    /// Unknown keys, here and below, become warnings.
    pub fn lenient(mut self) -> Self {
        self.unknown = Some(Severity::Warning);
        self
    }

    pub fn ignore_the_rest(&mut self) {
        self.unknown = None;
    }

    pub fn effective(&self) -> String {
        self.effective.join(", ")
    }

    /// Adds a setting that follows from another part of the document, so that a change there
    /// counts as a change here.
    pub fn derive(&mut self, key: &str, value: impl Display) {
        self.default(key, value);
    }

    pub fn has(&mut self, key: &'static str) -> bool {
        self.get(key).is_some()
    }

    /// Unlike [`Self::has`], this is also true of a key with no value.
    pub fn mentions(&mut self, key: &'static str) -> bool {
        self.ask(key);
        self.find(key).is_some()
    }

    pub fn require(&mut self, key: &'static str) {
        #[cfg(test)]
        self.trail.note(key, Fact::Required);
        let is_empty = |node: &Node| match &node.value {
            Value::Scalar(text) => text.is_empty(),
            Value::List(items) => items.is_empty(),
            _ => false,
        };
        if self.get(key).is_none_or(is_empty) {
            self.error(key, "is required");
        }
    }

    /// A scalar's text, without marking the key as known or validating it.
    pub fn peek(&self, key: &str) -> Option<&'a str> {
        match &self.find(key)?.node.value {
            Value::Scalar(text) => Some(text),
            _ => None,
        }
    }

    pub fn line_of(&self, key: &str) -> u64 {
        self.find(key).map_or(self.line, |entry| entry.line)
    }

    pub fn error(&self, key: &str, problem: impl Display) {
        self.report.error(self.line_of(key), format!("{key} {problem}"));
    }

    pub fn no_effect(&mut self, key: &'static str, reason: &str) {
        #[cfg(test)]
        self.trail.note(key, Fact::NoEffect(reason.into()));
        if self.has(key) {
            self.report.note(self.line_of(key), format!("{key} has no effect: {reason}"));
        }
    }

    /// `expected` completes "must be …".
    pub fn parsed<T>(
        &mut self,
        key: &'static str,
        expected: impl Display,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Option<T> {
        #[cfg(test)]
        self.trail.note(key, Fact::Takes(expected.to_string()));
        let Value::Scalar(text) = &self.get(key)?.value else {
            self.error(key, format_args!("must be {expected}"));
            return None;
        };
        let value = parse(text);
        match value {
            Some(_) => self.effective.push(format!("{key}={}", text.escape_debug())),
            None => self.error(key, format_args!("must be {expected}, not {text:?}")),
        }
        value
    }

    /// Empty text is absent, as it is in Go.
    pub fn text(&mut self, key: &'static str) -> Option<String> {
        self.parsed(key, "text", |text| Some(text.to_owned())).filter(|text| !text.is_empty())
    }

    pub fn text_or(&mut self, key: &'static str, default: &str) -> String {
        self.text(key).unwrap_or_else(|| self.default(key, default.to_owned()))
    }

    pub fn required_text(&mut self, key: &'static str) -> Option<String> {
        self.require(key);
        self.text(key)
    }

    /// Reads an HTTP header name, in lower case.
    pub fn header_name(&mut self, key: &'static str) -> Option<String> {
        let parse = |text: &str| {
            let name = text.trim().to_lowercase();
            (name.is_empty() || http::HeaderName::try_from(&name).is_ok()).then_some(name)
        };
        self.parsed(key, "a header's name", parse).filter(|name| !name.is_empty())
    }

    pub fn flag(&mut self, key: &'static str) -> Option<bool> {
        self.parsed(key, "true or false", |text| match &*text.to_ascii_lowercase() {
            "true" | "yes" | "on" => Some(true),
            "false" | "no" | "off" => Some(false),
            _ => None,
        })
    }

    pub fn flag_or(&mut self, key: &'static str, default: bool) -> bool {
        self.flag(key).unwrap_or_else(|| self.default(key, default))
    }

    pub fn number(&mut self, key: &'static str, range: RangeInclusive<f64>) -> Option<f64> {
        let expected = match (*range.start(), *range.end()) {
            (f64::MIN, _) => "a number".into(),
            (f64::MIN_POSITIVE, f64::MAX) => "a number above 0".into(),
            (f64::MIN_POSITIVE, high) => format!("a number above 0, up to {high}"),
            (low, f64::MAX) => format!("a number from {low} up"),
            (low, high) => format!("a number from {low} to {high}"),
        };
        self.parsed(key, expected, |text| parse_number(text).filter(|n| range.contains(n)))
    }

    pub fn number_or(
        &mut self,
        key: &'static str,
        range: RangeInclusive<f64>,
        default: f64,
    ) -> f64 {
        self.number(key, range).unwrap_or_else(|| self.default(key, default))
    }

    pub fn count(&mut self, key: &'static str) -> Option<u64> {
        let is_count = |number: &f64| *number >= 0.0 && number.fract() == 0.0;
        let parse = |text: &str| parse_number(text).filter(is_count).map(|number| number as u64);
        self.parsed(key, "a whole number from 0 up", parse)
    }

    /// A count for which zero or less asks for the default, as it does upstream.
    pub fn positive(&mut self, key: &'static str) -> Option<u64> {
        let parse = |text: &str| parse_number(text).filter(|number| number.fract() == 0.0);
        self.parsed(key, "a whole number", parse).filter(|&n| n > 0.0).map(|n| n as u64)
    }

    pub fn positive_or(&mut self, key: &'static str, default: u64) -> u64 {
        self.positive(key).unwrap_or_else(|| self.default(key, default))
    }

    pub fn duration(&mut self, key: &'static str) -> Option<Duration> {
        let parse = |text: &str| text::parse_duration(text).filter(|duration| !duration.is_zero());
        self.parsed(key, "a duration above zero, such as 200ms", parse)
    }

    pub fn choice<T: Copy>(
        &mut self,
        key: &'static str,
        choices: &[(&'static str, T)],
    ) -> Option<T> {
        #[cfg(test)]
        self.trail.note(key, Fact::OneOf(choices.iter().map(|&(name, _)| name).collect()));
        let text = self.text(key)?;
        let found = choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value);
        if found.is_none() {
            let names = || choices.iter().map(|&(name, _)| name);
            let (all, hint) = (Vec::from_iter(names()).join(", "), suggestion(&text, names()));
            self.error(key, format_args!("must be one of {all}, not {text:?}{hint}"));
        }
        found
    }

    /// An absent mapping reads as an empty one.
    pub fn child(&mut self, key: &'static str) -> Self {
        let child = match self.get(key) {
            Some(node) => self.nested(node),
            None => Self::empty(self.line, self.report),
        };
        #[cfg(test)]
        child.trail.follow(&self.trail, key, ".");
        child
    }

    /// Reads a mapping that is part of this one's settings.
    pub fn section<T>(&mut self, key: &'static str, read: impl FnOnce(&mut Self) -> T) -> T {
        let mut child = self.child(key);
        let value = read(&mut child);
        self.effective.extend(child.effective.iter().map(|setting| format!("{key}.{setting}")));
        value
    }

    pub fn children(&mut self, key: &'static str) -> Vec<Self> {
        #[cfg(test)]
        self.trail.note(key, Fact::ListOfMappings);
        let children = Vec::from_iter(self.list(key).iter().map(|node| self.nested(node)));
        #[cfg(test)]
        children.iter().for_each(|child| child.trail.follow(&self.trail, key, "[]."));
        children
    }

    /// Reads a list of mappings that are part of this one's settings.
    pub fn sections<T>(
        &mut self,
        key: &'static str,
        mut read: impl FnMut(&mut Self) -> Option<T>,
    ) -> Vec<T> {
        let mut values = Vec::new();
        for mut child in self.children(key) {
            values.extend(read(&mut child));
            self.effective.push(format!("{key}[{}]", child.effective()));
        }
        values
    }

    /// Each item, with its line.
    pub fn texts(&mut self, key: &'static str) -> Vec<(String, u64)> {
        #[cfg(test)]
        self.trail.note(key, Fact::Takes("a list".into()));
        let items = self.list(key).iter();
        let texts: Vec<_> = items.filter_map(|n| Some((self.scalar(key, n)?, n.line))).collect();
        self.effective.extend(texts.iter().map(|(text, _)| format!("{key}[{text:?}]")));
        texts
    }

    pub fn labels(&mut self, key: &'static str) -> BTreeMap<String, String> {
        #[cfg(test)]
        self.trail.note(key, Fact::Takes("a mapping".into()));
        let mut child = self.child(key);
        child.ignore_the_rest();
        let label = |entry: &Entry| Some((entry.key.clone(), self.scalar(key, &entry.node)?));
        let labels: BTreeMap<_, _> = child.entries.iter().filter_map(label).collect();
        if !labels.is_empty() {
            self.effective.push(format!("{key}={labels:?}"));
        }
        labels
    }

    /// A mapping whose values are lists.
    pub fn lists(&mut self, key: &'static str) -> BTreeMap<String, Vec<String>> {
        #[cfg(test)]
        self.trail.note(key, Fact::Takes("a mapping of lists".into()));
        let mut child = self.child(key);
        child.ignore_the_rest();
        let mut lists = BTreeMap::new();
        for Entry { key: name, node, .. } in child.entries {
            let Value::List(items) = &node.value else {
                self.report.error(node.line, format!("{key} must hold lists"));
                continue;
            };
            lists.insert(name.clone(), items.iter().filter_map(|n| self.scalar(key, n)).collect());
        }
        if !lists.is_empty() {
            self.effective.push(format!("{key}={lists:?}"));
        }
        lists
    }

    fn scalar(&self, key: &str, node: &Node) -> Option<String> {
        match &node.value {
            Value::Scalar(text) => return Some(text.clone()),
            Value::Null => return Some(String::new()),
            _ => self.report.error(node.line, format!("{key} must hold plain values")),
        }
        None
    }

    fn list(&mut self, key: &'static str) -> &'a [Node] {
        match self.get(key).map(|node| &node.value) {
            Some(Value::List(items)) => return items,
            Some(_) => self.error(key, "must be a list, whose items start with `- `"),
            None => {}
        }
        &[]
    }

    fn nested(&self, node: &'a Node) -> Self {
        let mut fields = Self::of(node, self.report);
        fields.unknown = self.unknown;
        fields
    }

    fn default<T: Display>(&mut self, key: &str, value: T) -> T {
        #[cfg(test)]
        self.trail.note(key, Fact::Default(value.to_string()));
        self.effective.push(format!("{key}={value}"));
        value
    }

    fn ask(&mut self, key: &'static str) {
        #[cfg(test)]
        self.trail.note(key, Fact::Asked);
        self.asked.push(key);
    }

    fn get(&mut self, key: &'static str) -> Option<&'a Node> {
        self.ask(key);
        self.find(key).map(|entry| &entry.node).filter(|node| !matches!(node.value, Value::Null))
    }

    /// Go matches keys without regard to case.
    fn find(&self, key: &str) -> Option<&'a Entry> {
        self.entries.iter().rfind(|entry| entry.key.eq_ignore_ascii_case(key))
    }
}

fn parse_number(text: &str) -> Option<f64> {
    text.trim().replace('_', "").parse().ok().filter(|number: &f64| number.is_finite())
}

impl Drop for Fields<'_> {
    fn drop(&mut self) {
        let Some(severity) = self.unknown else { return };
        let noun = if severity == Severity::Error { "field" } else { "parameter" };
        for Entry { key, line, .. } in self.entries {
            if !self.asked.iter().any(|asked| asked.eq_ignore_ascii_case(key)) {
                let hint = suggestion(key, self.asked.iter().copied());
                self.report.add(severity, *line, format!("unknown {noun} {key:?}{hint}"));
            }
        }
    }
}
