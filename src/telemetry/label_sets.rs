//! Decides which of the labels that clients choose get series of their own.
//!
//! The limit is on the bytes that a label set adds to `/metrics`. Models and tenants each have their
//! own room there, so neither can crowd out the other. Histograms are most of those bytes and have
//! a room apart, so a set that is too late for them still gets its counters and gauges.

use std::{
    collections::{HashMap, HashSet},
    mem,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Mutex, RwLock};

use super::{
    page::escaped_len,
    requests::{DEFAULT_FLOW, Labels, OVERFLOW, RequestSeries},
};

const IDLE_TIMEOUT: Duration = Duration::from_secs(10 * 60);

/// A line of the page, without the values that a client chooses.
const LINE_BYTES: usize = 150;
/// The usual lines of one set, and of one model in the older generations, which sum its sets.
const SET_LINES: Size = Size { sets: 1, counters: 8, histograms: 340 };
const MODEL_LINES: Size = Size { sets: 1, counters: 8 + 8, histograms: 340 + 320 };

const MODEL_ROOM: Size = Size { sets: 0, counters: 1 << 20, histograms: 2 << 20 };
const TENANT_ROOM: Size = Size { sets: 0, counters: 512 << 10, histograms: 1280 << 10 };
/// The labels that are allowed for when the operator asks for a number of tenants.
const USUAL_LABEL_BYTES: usize = 200;

/// A number of label sets, and what their counters and gauges and their histograms take.
#[derive(Clone, Copy, Debug, Default)]
struct Size {
    sets: usize,
    counters: usize,
    histograms: usize,
}

impl Size {
    fn times(self, factor: usize) -> Self {
        let [counters, histograms] =
            [self.counters, self.histograms].map(|size| size.saturating_mul(factor));
        Self { counters, histograms, ..self }
    }

    fn combine(self, other: Self, with: fn(usize, usize) -> usize) -> Self {
        Self {
            sets: with(self.sets, other.sets),
            counters: with(self.counters, other.counters),
            histograms: with(self.histograms, other.histograms),
        }
    }

    fn is_over_half_of(self, room: Self) -> bool {
        self.sets > room.sets / 2
            || self.counters > room.counters / 2
            || self.histograms > room.histograms / 2
    }
}

#[derive(Clone, Copy, Debug)]
enum Owner {
    Models,
    Tenants,
}

#[derive(Debug)]
struct Entry {
    series: Arc<RequestSeries>,
    /// The wider set that stands in for this one. Holding it keeps it from expiring first.
    _parent: Arc<RequestSeries>,
    owner: Owner,
    size: Size,
    /// Set by each request, and cleared by [`LabelSets::expire`], so that requests read no clock.
    is_touched: AtomicBool,
    used_at: Option<Instant>,
}

impl Entry {
    fn touch(&self) -> Arc<RequestSeries> {
        self.is_touched.store(true, Relaxed);
        Arc::clone(&self.series)
    }
}

#[derive(Debug, Default)]
struct Table {
    entries: HashMap<Labels, Entry>,
    /// What is taken of each owner's room.
    taken: [Size; 2],
}

#[derive(Debug)]
pub struct LabelSets {
    table: RwLock<Table>,
    overflow: Arc<RequestSeries>,
    /// The most models, and the most sets with a tenant.
    max_sets: usize,
    /// False if the number of sets is the only limit.
    pub limits_bytes: bool,
    /// The number of fairness ids that may have a label value of their own.
    pub max_tenants: Option<usize>,
    tenants: Mutex<HashSet<Arc<str>>>,
}

impl LabelSets {
    pub fn new(max_sets: usize) -> Self {
        let overflow = Labels::new(OVERFLOW, OVERFLOW, Some(OVERFLOW), 0);
        Self {
            table: RwLock::default(),
            overflow: RequestSeries::new(overflow.clone(), overflow),
            max_sets,
            limits_bytes: true,
            max_tenants: None,
            tenants: Mutex::default(),
        }
    }

    /// The series for `labels`, or else for its model with the tenant `other`, or else for `other`.
    pub fn series(&self, mut labels: Labels) -> Arc<RequestSeries> {
        if !self.has_own_label(&labels.fairness_id) {
            labels.fairness_id = OVERFLOW.into();
        }
        let known = self.table.read().entries.get(&labels).map(Entry::touch);
        known
            .or_else(|| self.open(&mut self.table.write(), labels))
            .unwrap_or_else(|| Arc::clone(&self.overflow))
    }

    fn has_own_label(&self, tenant: &Arc<str>) -> bool {
        let Some(limit) = self.max_tenants else { return true };
        let mut known = self.tenants.lock();
        known.contains(tenant) || known.len() < limit && known.insert(Arc::clone(tenant))
    }

    /// Opens a set, after the wider ones that it falls back on. `None` if its model has no room.
    fn open(&self, table: &mut Table, labels: Labels) -> Option<Arc<RequestSeries>> {
        if let Some(entry) = table.entries.get(&labels) {
            return Some(entry.touch());
        }
        let wider = |priority| Labels { fairness_id: OVERFLOW.into(), priority, ..labels.clone() };
        let (parent, owner, lines) = match (&*labels.fairness_id, labels.priority) {
            (OVERFLOW, 0) => (Arc::clone(&self.overflow), Owner::Models, MODEL_LINES),
            // This is the set that was allowed for with its model.
            (DEFAULT_FLOW, 0) => (self.open(table, wider(0))?, Owner::Models, Size::default()),
            // Operators define the priorities, so a model has counters for each of them.
            (DEFAULT_FLOW | OVERFLOW, _) => {
                (self.open(table, wider(0))?, Owner::Models, Size { sets: 0, ..SET_LINES })
            }
            (_, priority) => (self.open(table, wider(priority))?, Owner::Tenants, SET_LINES),
        };
        // No client chooses the labels of a request without a model.
        let is_unnamed = labels.model.is_empty() && labels.target_model.is_empty();
        let lines = match owner {
            Owner::Models if is_unnamed => Size::default(),
            _ => lines,
        };
        let values = [&labels.model, &labels.target_model, &labels.fairness_id];
        let mut size =
            lines.times(LINE_BYTES + values.iter().map(|text| escaped_len(text)).sum::<usize>());

        let taken = &mut table.taken[owner as usize];
        let left = self.room(owner).combine(*taken, usize::saturating_sub);
        // No set takes more than half of what is left, so long names leave room for short ones.
        let needed = size.times(2);
        if size.sets > 0 && (left.sets == 0 || needed.counters > left.counters) {
            return matches!(owner, Owner::Tenants).then_some(parent);
        }
        let has_histograms =
            parent.histogram_labels == parent.labels && needed.histograms <= left.histograms;
        if !has_histograms {
            size.histograms = 0;
        }
        *taken = taken.combine(size, usize::saturating_add);

        let histogram_labels = if has_histograms { &labels } else { &parent.histogram_labels };
        let series = RequestSeries::new(labels.clone(), histogram_labels.clone());
        let is_touched = AtomicBool::new(true);
        let entry = Entry { series, _parent: parent, owner, size, is_touched, used_at: None };
        Some(table.entries.entry(labels).or_insert(entry).touch())
    }

    fn room(&self, owner: Owner) -> Size {
        let bytes = match owner {
            _ if !self.limits_bytes => MODEL_ROOM.times(usize::MAX),
            Owner::Models => MODEL_ROOM,
            Owner::Tenants => {
                let each = SET_LINES.times(LINE_BYTES + USUAL_LABEL_BYTES);
                TENANT_ROOM.combine(each.times(self.max_tenants.unwrap_or(0)), usize::max)
            }
        };
        Size { sets: self.max_sets, ..bytes }
    }

    /// Removes and returns the idle sets of any room that is over half full. Where there is room to
    /// spare they stay, since an autoscaler may be reading their zeros.
    pub fn expire(&self, now: Instant) -> Vec<Arc<RequestSeries>> {
        let Table { entries, taken } = &mut *self.table.write();
        let mut is_short = [Owner::Models, Owner::Tenants]
            .map(|owner| taken[owner as usize].is_over_half_of(self.room(owner)));
        // A tenant's set keeps its model's.
        is_short[Owner::Tenants as usize] |= is_short[Owner::Models as usize]
            || self.max_tenants.is_some_and(|limit| self.tenants.lock().len() > limit / 2);
        let has_expired = |_: &Labels, entry: &mut Entry| {
            if mem::take(entry.is_touched.get_mut()) || entry.series.has_open_requests() {
                entry.used_at = Some(now);
            }
            is_short[entry.owner as usize]
                && entry.used_at.is_some_and(|at| now.saturating_duration_since(at) >= IDLE_TIMEOUT)
                && Arc::strong_count(&entry.series) == 1
        };
        let mut release = |(_, Entry { series, owner, size, .. })| {
            taken[owner as usize] = taken[owner as usize].combine(size, usize::saturating_sub);
            series
        };
        let mut expired = Vec::new();
        // A wider set is free to go only after those that it stands in for.
        loop {
            let count = expired.len();
            expired.extend(entries.extract_if(has_expired).map(&mut release));
            if expired.len() == count {
                break;
            }
        }
        if self.max_tenants.is_some() {
            let in_use = HashSet::<_>::from_iter(entries.keys().map(|labels| &labels.fairness_id));
            self.tenants.lock().retain(|tenant| in_use.contains(tenant));
        }
        expired
    }

    pub fn all(&self) -> Vec<Arc<RequestSeries>> {
        let table = self.table.read();
        table.entries.values().map(|entry| &entry.series).chain([&self.overflow]).cloned().collect()
    }
}
