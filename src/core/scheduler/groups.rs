//! Groups the endpoints by model. Health, speed and sessions are judged within a group.

use std::{mem, time::Instant};

use foldhash::HashMap;

use super::{EndpointState, RequestFeatures, Scheduler, speed::PoolSpeed};
use crate::core::{
    health::{Patience, WHOLE_POOL},
    sessions::Sessions,
};

/// What has been learned of the traffic to one model's endpoints.
#[derive(Debug, Default)]
pub(super) struct Group {
    pub patience: Patience,
    pub sessions: Sessions,
    pub smallest_cache_blocks: Option<usize>,
    pub last_held_at: Option<Instant>,
}

impl Scheduler {
    /// The group of the endpoints that list the request's model, or else the whole pool's.
    pub(super) fn group_for(&self, features: &RequestFeatures) -> usize {
        if self.groups.len() == 1 {
            return WHOLE_POOL;
        }
        let lists = |state: &&EndpointState| state.listed(&features.target_model).is_some();
        self.endpoints.iter().find(lists).map_or(WHOLE_POOL, |state| state.health.group)
    }

    pub(super) fn in_group(&self, group: usize) -> impl Iterator<Item = &EndpointState> + Clone {
        self.endpoints.iter().filter(move |state| state.health.is_in(group))
    }

    pub(super) fn speed_of(&self, group: usize) -> PoolSpeed {
        PoolSpeed::of(self.in_group(group).map(|state| &state.speed))
    }

    /// The group of each model or, if there is only one model, the whole pool's.
    pub(super) fn model_groups(&self) -> impl Iterator<Item = usize> + use<> {
        usize::from(self.groups.len() > 1)..self.groups.len()
    }

    /// Forms the groups anew. Each keeps what was learned of its endpoints, the largest first.
    pub(super) fn regroup(&mut self) {
        let mut sets = self.sets_by_model();
        if sets.len() < 2 {
            sets.clear();
        }
        sets.sort_by_key(|set| std::cmp::Reverse(set.len()));
        let mut before: Vec<_> = mem::take(&mut self.groups).into_iter().map(Some).collect();
        let mut inherit = |positions: &[usize]| {
            let mut groups = positions.iter().map(|&at| self.endpoints[at].health.group);
            groups.find_map(|group| before.get_mut(group)?.take())
        };
        let mut groups: Vec<_> = sets.iter().map(|set| inherit(set).unwrap_or_default()).collect();
        let everyone = Vec::from_iter(0..self.endpoints.len());
        let whole = if sets.is_empty() { inherit(&everyone) } else { None };
        groups.insert(WHOLE_POOL, whole.or(before[WHOLE_POOL].take()).unwrap_or_default());
        self.groups = groups;

        for state in self.endpoints.iter_mut().chain(&mut self.draining) {
            state.health.group = WHOLE_POOL;
        }
        for (set, group) in sets.iter().zip(1..) {
            set.iter().for_each(|&position| self.endpoints[position].health.group = group);
        }
    }

    /// The positions of the endpoints with a list. Any two that share a base model are in one set.
    fn sets_by_model(&self) -> Vec<Vec<usize>> {
        let (mut sets, mut set_of) = (Vec::<Vec<usize>>::new(), HashMap::<&str, usize>::default());
        for (position, state) in self.endpoints.iter().enumerate() {
            let Some(list) = &state.models else { continue };
            let own =
                list.bases().find_map(|base| set_of.get(base).copied()).unwrap_or_else(|| {
                    sets.push(Vec::new());
                    sets.len() - 1
                });
            sets[own].push(position);
            for base in list.bases() {
                if let Some(other) = set_of.insert(base, own).filter(|&other| other != own) {
                    let merged = mem::take(&mut sets[other]);
                    sets[own].extend(merged);
                    set_of.values_mut().filter(|set| **set == other).for_each(|set| *set = own);
                }
            }
        }
        sets.retain(|set| !set.is_empty());
        sets
    }
}
