//! The profile handler: which profiles run for a request.

use std::sync::Arc;

use super::{HeaderLookup, Profile, Step, Unassigned};

#[derive(Debug)]
pub struct Handler {
    pub name: Arc<str>,
    pub kind: &'static str,
    /// The place of the profile that picks the destination.
    pub main: Option<usize>,
    /// A request may name another in the first of these headers that it has.
    pub headers: Vec<String>,
    /// The stages that the destination hands to other endpoints, in order.
    pub helper_stages: Vec<HelperStage>,
    /// The destination is this port of the chosen rank's pod.
    pub primary_port: Option<u16>,
}

#[derive(Debug)]
pub struct HelperStage {
    pub profile: usize,
    /// Without one, the stage always runs.
    pub decider: Option<Step>,
}

impl Handler {
    pub(super) fn main_profile<'p>(
        &self,
        profiles: &'p [Profile],
        headers: &dyn HeaderLookup,
    ) -> Result<&'p Profile, Unassigned> {
        let named = self.headers.iter().find_map(|name| headers.header(name));
        let found = match named.as_deref().map(str::trim) {
            _ if profiles.len() == 1 => profiles.first(),
            None | Some("") => self.main.map(|position| &profiles[position]),
            Some(name) => profiles.iter().find(|profile| *profile.name == *name),
        };
        found.ok_or(Unassigned::UnknownProfile)
    }
}

/// A coordinator sends `Prefer: if-available` to learn whether it can skip the prefill.
pub(super) fn wants_only_a_hit(headers: &dyn HeaderLookup) -> bool {
    let is_wish = |wish: &str| {
        wish.split(';').next().is_some_and(|w| w.trim().eq_ignore_ascii_case("if-available"))
    };
    headers.header("prefer").is_some_and(|wishes| wishes.split(',').any(is_wish))
}
