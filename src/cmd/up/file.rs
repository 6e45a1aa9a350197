//! The service file: servers, aliases, keys and priorities.

#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
};

use regex::{Captures, Regex};

use crate::config;
use crate::core::pool::{Rewrite, Rules};
use crate::support::{
    address::HostPort,
    yaml::{Fields, Node, Report, Severity},
};

const SHORTEST_SAFE_KEY: usize = 16;
const MAX_KEY_BYTES: usize = 512;
const MAX_NAME_BYTES: usize = 256;

/// A priority orders requests only where they wait, so with priorities they wait in usher.
const QUEUEING_CONFIG: &str = "
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins: [{type: round-robin-fairness-policy}]
flowControl:
  defaultPriorityBand: {fairnessPolicyRef: round-robin-fairness-policy}
  defaultNegativePriorityBand: {fairnessPolicyRef: round-robin-fairness-policy}
";

/// It has no `Debug`, so that it cannot be logged.
#[derive(Clone, PartialEq, Eq)]
pub struct Key {
    pub secret: String,
    pub tenant: String,
    pub priority: Option<i32>,
}

impl Key {
    /// The name under which the picker knows this key's priority.
    pub fn objective(&self) -> String {
        self.priority.unwrap_or(0).to_string()
    }
}

#[derive(Clone, Default, PartialEq, Eq)]
pub struct ServiceFile {
    pub servers: Vec<HostPort>,
    pub aliases: BTreeMap<String, String>,
    /// `None` lets everyone in, and an empty list nobody.
    pub keys: Option<Vec<Key>>,
}

impl ServiceFile {
    /// Whether `text` is not an `EndpointPickerConfig`, but is or may be a service file.
    pub fn is_meant_by(text: &str) -> bool {
        let report = Report::default();
        let Some(root) = Node::parse(text, &report) else { return !text.contains("apiVersion") };
        let mut document = Fields::of(&root, &report);
        // The singular is the likeliest slip, and deserves this format's advice.
        let fields = ["servers", "server", "aliases", "alias", "keys", "key"];
        !document.has("kind") && fields.iter().any(|field| document.mentions(field))
    }

    /// `None` if the report has an error. The report never quotes a key.
    pub fn parse(text: &str) -> (Option<Self>, Report) {
        let report = Report::default();
        let file = Node::parse(text, &report).map(|root| {
            let mut document = Fields::of(&root, &report);
            Self {
                servers: read_servers(&mut document),
                aliases: read_aliases(&mut document),
                keys: document.mentions("keys").then(|| read_keys(&mut document)),
            }
        });
        (file.filter(|_| !report.has_errors()), without_secrets(&report))
    }

    pub fn has_priorities(&self) -> bool {
        self.keys.iter().flatten().any(|key| key.priority.is_some())
    }

    /// The picker's config, for a user who gives none.
    pub fn default_config(&self) -> &'static str {
        if self.has_priorities() { QUEUEING_CONFIG } else { config::EMPTY }
    }

    pub fn rules(&self) -> Rules {
        let priority = |key: &Key| Some((key.objective(), key.priority?));
        let rewrite = |(alias, model): (&String, &String)| {
            (alias.clone(), Rewrite { source: "aliases".into(), targets: vec![(model.clone(), 1)] })
        };
        Rules {
            priorities: self.keys.iter().flatten().filter_map(priority).collect(),
            exact: self.aliases.iter().map(rewrite).collect(),
            catch_all: None,
        }
    }
}

/// Everything but the secrets.
impl fmt::Display for ServiceFile {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.servers.iter().try_for_each(|server| writeln!(f, "server  {server}"))?;
        for (alias, model) in &self.aliases {
            writeln!(f, "alias   {alias} for {model}")?;
        }
        match self.keys.as_deref() {
            None => writeln!(f, "keys    none are needed"),
            Some([]) => writeln!(f, "keys    none are valid, so every request is refused"),
            Some(keys) => keys.iter().try_for_each(|key| {
                writeln!(f, "key     of {}, at priority {}", key.tenant, key.objective())
            }),
        }
    }
}

fn read_servers(document: &mut Fields) -> Vec<HostPort> {
    document.require("servers");
    let mut servers = Vec::new();
    let mut lines = HashMap::new();
    for (text, line) in document.texts("servers") {
        match text.parse::<HostPort>() {
            Ok(server) => match lines.insert(server.clone(), line) {
                None => servers.push(server),
                Some(first) => {
                    document.report.error(line, format!("this server is on line {first} too"))
                }
            },
            Err(problem) => document.report.error(line, format!("not a server: {problem}")),
        }
    }
    servers
}

fn read_aliases(document: &mut Fields) -> BTreeMap<String, String> {
    let aliases = document.labels("aliases");
    let mut section = document.child("aliases");
    section.ignore_the_rest();
    for (alias, model) in &aliases {
        let problem = if !is_name(alias) || !is_name(model) {
            format!("an alias and its model must each be one line of 1 to {MAX_NAME_BYTES} bytes")
        } else if aliases.contains_key(model) {
            "an alias must name a model, and not an alias".into()
        } else {
            continue;
        };
        document.report.error(section.line_of(alias), problem);
    }
    aliases
}

fn read_keys(document: &mut Fields) -> Vec<Key> {
    let mut lines = HashMap::new();
    let read = |mut entry: Fields| {
        let key = read_key(&mut entry)?;
        if let Some(first) = lines.insert(key.secret.clone(), entry.line_of("key")) {
            entry.error("key", format_args!("is the same as on line {first}"));
        }
        Some(key)
    };
    document.children("keys").into_iter().filter_map(read).collect()
}

fn read_key(entry: &mut Fields) -> Option<Key> {
    let (secret, tenant) = (entry.required_text("key"), entry.required_text("tenant"));
    let priority = entry.parsed("priority", "a whole number", |text| text.trim().parse().ok());
    let (secret, tenant) = (secret?, tenant?);
    if secret.len() > MAX_KEY_BYTES || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
        let rule = format_args!("must be up to {MAX_KEY_BYTES} ASCII characters, with no spaces");
        entry.error("key", rule);
    } else if secret.len() < SHORTEST_SAFE_KEY {
        let problem = format!(
            "a key of under {SHORTEST_SAFE_KEY} characters can be guessed; `openssl rand -hex 24` makes one"
        );
        entry.report.add(Severity::Warning, entry.line_of("key"), problem);
    }
    if !is_name(&tenant) {
        entry.error("tenant", format_args!("must be one line of up to {MAX_NAME_BYTES} bytes"));
    } else if tenant == secret {
        entry.error("tenant", "must differ from the key, because logs and metrics show it");
    }
    Some(Key { secret, tenant, priority })
}

fn is_name(text: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&text.len())
        && text.trim() == text
        && !text.contains(char::is_control)
}

/// A slip of the pen can put a key anywhere, so every word that is long enough to be one is cut.
fn without_secrets(report: &Report) -> Report {
    let long_word = format!(r#"([^\s"]{{4}})[^\s"]{{{},}}"#, SHORTEST_SAFE_KEY - 4);
    let long_word = Regex::new(&long_word).expect("a valid pattern");
    let cut = Report::default();
    for problem in report.problems() {
        let message = long_word.replace_all(&problem.message, |w: &Captures| format!("{}…", &w[1]));
        cut.add(problem.severity, problem.line, message);
    }
    cut
}
