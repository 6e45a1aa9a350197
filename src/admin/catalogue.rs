//! The models and adapters that the endpoints list, and how many can serve each.

use std::{collections::BTreeMap, time::Instant};

use crate::core::{pool::adapter_after_base, scheduler::Overview};

#[derive(Debug, Default)]
pub struct Listing {
    /// The base model, if this is an adapter.
    pub base: Option<String>,
    pub endpoints: usize,
    pub serving: usize,
    /// The endpoints that say that they are running this adapter.
    pub active: usize,
}

#[derive(Debug, Default)]
pub struct Catalogue(pub BTreeMap<String, Listing>);

impl Catalogue {
    pub fn of(pool: &[Overview], now: Instant) -> Self {
        let mut all = BTreeMap::<String, Listing>::new();
        for overview in pool {
            let Some(list) = overview.endpoint.models() else { continue };
            let snapshot = overview.endpoint.snapshot();
            let slots = snapshot.fresh(now).and_then(|reading| reading.lora.as_ref());
            for model in list.models() {
                let open = || Listing { base: model.parent.clone(), ..Listing::default() };
                let listing = all.entry(model.name.clone()).or_insert_with(open);
                listing.endpoints += 1;
                listing.serving += usize::from(overview.can_serve());
                listing.active +=
                    usize::from(slots.is_some_and(|s| s.running.contains(&model.name)));
            }
        }
        Self(all)
    }

    /// The listed name that a request means.
    pub fn resolve<'a>(&self, name: &'a str) -> &'a str {
        let as_adapter = adapter_after_base(name, |adapter| self.0.get(adapter)?.base.as_deref());
        as_adapter.filter(|_| !self.0.contains_key(name)).unwrap_or(name)
    }
}
