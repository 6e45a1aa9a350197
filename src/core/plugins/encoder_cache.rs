//! `mm-embeddings-cache-producer`: which media each endpoint is likely to have in its encoder cache.
//!
//! As in vLLM, an item stays while a request that has no first token needs it. The others make
//! room for new ones, least recently used first.

use std::sync::atomic::Ordering::Relaxed;

use foldhash::HashMap;
use lru::LruCache;
use parking_lot::Mutex;

use super::prelude::*;
use crate::core::{
    payload::{MediaItem, Modality},
    pool::{Endpoint, EndpointId},
};

const MIB_PER_ITEM: u64 = 2;
/// In the order of [`Modality`].
const MODALITIES: [&str; 3] = ["audio", "image", "video"];
const RATIO_BOUNDS: [f64; 11] = [0., 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.];

#[derive(Debug)]
struct EncoderCaches {
    capacity: u64,
    /// Whether the capacity is in embeddings, and not in items.
    counts_embeddings: bool,
    state: Mutex<State>,
}

#[derive(Debug, Default)]
struct State {
    caches: HashMap<EndpointId, Cache>,
    /// For each assignment that awaits its first token, which of its items are pinned.
    placements: HashMap<u64, Placement>,
    queries: [u64; MODALITIES.len()],
    ratio_counts: [u64; RATIO_BOUNDS.len() + 1],
    ratio_sum: f64,
}

#[derive(Debug)]
struct Placement {
    restarts: u32,
    is_pinned: Vec<bool>,
}

#[derive(Debug)]
struct Cache {
    /// The endpoint's restart count, since a restart empties the cache.
    restarts: u32,
    /// Each pinned item's size, and the number of requests that need it.
    pinned: HashMap<u64, (u64, u32)>,
    pinned_size: u64,
    spare: LruCache<u64, u64>,
    spare_size: u64,
    hits: [u64; MODALITIES.len()],
}

pub fn build(parameters: &mut Fields, _: &mut dyn Inputs) -> Arc<dyn EncoderCache> {
    let embeddings = parameters.positive("cacheSizeInEmbeddingsPerServer");
    let mib = parameters.positive("cacheSizeInMBPerServer");
    if embeddings.is_some() && mib.is_some() {
        parameters.error(
            "cacheSizeInMBPerServer",
            "and cacheSizeInEmbeddingsPerServer exclude each other",
        );
    }
    Arc::new(EncoderCaches {
        capacity: embeddings.unwrap_or((mib.unwrap_or(4096) / MIB_PER_ITEM).max(1)),
        counts_embeddings: embeddings.is_some(),
        state: Mutex::default(),
    })
}

impl Cache {
    fn new(restarts: u32, hits: [u64; MODALITIES.len()]) -> Self {
        let (pinned, spare) = (HashMap::default(), LruCache::unbounded());
        Self { restarts, pinned, pinned_size: 0, spare, spare_size: 0, hits }
    }

    fn holds(&self, endpoint: &Endpoint, item: &MediaItem) -> bool {
        self.restarts == endpoint.restarts.load(Relaxed)
            && (self.pinned.contains_key(&item.hash) || self.spare.contains(&item.hash))
    }

    /// False if the pinned items leave no room for it.
    fn pin(&mut self, hash: u64, size: u64, capacity: u64) -> bool {
        if let Some((_, requests)) = self.pinned.get_mut(&hash) {
            *requests += 1;
            return true;
        }
        if self.pinned_size + size > capacity {
            return false;
        }
        self.spare_size -= self.spare.pop(&hash).unwrap_or(0);
        self.pinned.insert(hash, (size, 1));
        self.pinned_size += size;
        while self.pinned_size + self.spare_size > capacity
            && let Some((_, freed)) = self.spare.pop_lru()
        {
            self.spare_size -= freed;
        }
        true
    }

    fn unpin(&mut self, hash: u64) {
        match self.pinned.get_mut(&hash) {
            Some(&mut (size, 1)) => {
                self.pinned.remove(&hash);
                self.pinned_size -= size;
                self.spare.put(hash, size);
                self.spare_size += size;
            }
            Some((_, requests)) => *requests -= 1,
            None => {}
        }
    }
}

impl State {
    fn count_lookups(&mut self, items: &[MediaItem], members: &[Arc<Endpoint>]) {
        items.iter().for_each(|item| self.queries[position_of(item.modality)] += 1);
        let mut known = 0;
        for endpoint in members {
            let mut held = 0;
            if let Some(cache) = self.caches.get_mut(&endpoint.id) {
                known += 1;
                for item in items {
                    let is_hit = u64::from(cache.holds(endpoint, item));
                    cache.hits[position_of(item.modality)] += is_hit;
                    held += is_hit;
                }
            }
            let ratio = held as f64 / items.len() as f64;
            self.ratio_counts[RATIO_BOUNDS.partition_point(|&bound| bound < ratio)] += 1;
            self.ratio_sum += ratio;
        }
        if known < self.caches.len() {
            self.caches.retain(|id, _| members.iter().any(|endpoint| endpoint.id == *id));
        }
    }
}

fn position_of(modality: Modality) -> usize {
    (modality as usize).min(MODALITIES.len() - 1)
}

impl EncoderCaches {
    fn size_of(&self, item: &MediaItem) -> u64 {
        if self.counts_embeddings { item.tokens.into() } else { 1 }
    }
}

impl EncoderCache for EncoderCaches {
    fn held_share(&self, items: &[MediaItem], endpoint: &Endpoint) -> f64 {
        let state = self.state.lock();
        let Some(cache) = state.caches.get(&endpoint.id) else { return 0.0 };
        let tokens = |item: &MediaItem| f64::from(item.tokens);
        let held: f64 = items.iter().filter(|item| cache.holds(endpoint, item)).map(tokens).sum();
        held / items.iter().map(tokens).sum::<f64>().max(1.0)
    }

    fn place(&self, assignment: &Assignment, members: &[Arc<Endpoint>]) {
        let (items, state) = (&assignment.features.media_items, &mut *self.state.lock());
        state.count_lookups(items, members);
        let has_encoders = assignment.helpers.iter().any(|part| part.stage == Stage::Encode);
        for part in assignment.parts().filter(|part| !has_encoders || part.stage == Stage::Encode) {
            let restarts = part.endpoint.restarts.load(Relaxed);
            let cache = state.caches.entry(part.endpoint.id);
            let cache = cache.or_insert_with(|| Cache::new(restarts, Default::default()));
            if cache.restarts != restarts {
                *cache = Cache::new(restarts, cache.hits);
            }
            let pin = |item: &MediaItem| cache.pin(item.hash, self.size_of(item), self.capacity);
            // A request that moves to another destination keeps its helpers.
            let placement = state.placements.entry(part.number());
            placement.or_insert_with(|| Placement {
                restarts,
                is_pinned: items.iter().map(pin).collect(),
            });
        }
    }

    fn release(&self, assignment: &Assignment, has_run: bool) {
        let state = &mut *self.state.lock();
        let placement = state.placements.remove(&assignment.number());
        let found = placement.zip(state.caches.get_mut(&assignment.endpoint.id));
        let found = found.filter(|(placement, cache)| placement.restarts == cache.restarts);
        let Some((placement, cache)) = found else { return };
        let items = assignment.features.media_items.iter().zip(placement.is_pinned);
        let (pinned, waiting): (Vec<_>, Vec<_>) = items.partition(|&(_, is_pinned)| is_pinned);
        pinned.into_iter().for_each(|(item, _)| cache.unpin(item.hash));
        // The engine encoded these once it had room.
        for (item, _) in waiting.into_iter().filter(|_| has_run) {
            if cache.pin(item.hash, self.size_of(item), self.capacity) {
                cache.unpin(item.hash);
            }
        }
    }
}

impl Observer for EncoderCaches {
    fn metrics(&self, members: &[Arc<Endpoint>]) -> Vec<PluginMetric> {
        let state = self.state.lock();
        let metric = |suffix, help, labels, value| PluginMetric {
            suffix,
            help,
            labels,
            has_type_label: true,
            value,
        };
        let mut all = Vec::new();
        let mut count = |suffix, help, pod: Option<String>, counts: [u64; MODALITIES.len()]| {
            for (modality, count) in MODALITIES.into_iter().zip(counts).filter(|&(_, n)| n > 0) {
                let pod = pod.iter().map(|pod| ("pod", pod.clone()));
                let labels = pod.chain([("modality", modality.into())]).collect();
                all.push(metric(suffix, help, labels, MetricValue::Counter(count)));
            }
        };
        count(
            "encoder_cache_queries_total",
            "Items of media that were looked up.",
            None,
            state.queries,
        );
        for endpoint in members {
            let Some(cache) = state.caches.get(&endpoint.id) else { continue };
            let pod = Some(format!("{}/{}", endpoint.target.namespace, endpoint.target.name));
            count(
                "encoder_cache_hits_total",
                "Items of media that each endpoint held.",
                pod,
                cache.hits,
            );
        }
        let (counts, sum) = (state.ratio_counts.into(), state.ratio_sum);
        let ratios = MetricValue::Histogram { bounds: &RATIO_BOUNDS, counts, sum };
        let help = "The share of a request's media that each endpoint held.";
        all.push(metric("encoder_cache_hit_ratio", help, Vec::new(), ratios));
        all
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::Ordering::Relaxed;

    use crate::core::{
        payload::MediaItem,
        scheduler::{Assignment, Outcome, test_support::*},
    };

    fn fixture(parameters: &str) -> Fixture {
        let producer = format!("type: mm-embeddings-cache-producer, parameters: {{{parameters}}}");
        Fixture::new(&format!("[{{{producer}}}, {{type: mm-embeddings-cache-scorer}}]"), 2)
    }

    /// Each letter is an image: `a` of 100 tokens, `b` of 200, and so on.
    fn show(fixture: &mut Fixture, images: &str) {
        let item = |id: u8| MediaItem::named(b"image", &[id], 100 * u32::from(id - b'a' + 1));
        fixture.media_items = images.bytes().map(item).collect();
    }

    fn send(fixture: &mut Fixture, images: &str) -> Assignment {
        show(fixture, images);
        fixture.send_to(0, prompt(1, 0, 0))
    }

    fn serve(fixture: &mut Fixture, images: &str) {
        let sent = send(fixture, images);
        fixture.finish(sent, RAN);
    }

    fn held(fixture: &mut Fixture) -> String {
        let is_held = |image: &char| {
            show(fixture, &image.to_string());
            fixture.scores(prompt(1, 0, 0)) == [1.0, 0.0]
        };
        ('a'..='e').filter(is_held).collect()
    }

    #[test]
    fn the_score_is_the_share_of_the_medias_tokens_that_is_held_until_a_restart() {
        let mut fixture = Fixture::new("[{type: mm-embeddings-cache-scorer}]", 2);
        show(&mut fixture, "a");
        fixture.warm(0, prompt(1, 0, 0));
        show(&mut fixture, "c");
        fixture.warm(1, prompt(1, 0, 0));
        show(&mut fixture, "acd");
        assert_eq!(fixture.scores(prompt(2, 0, 0)), [0.125, 0.375]);
        assert_eq!(fixture.serve(prompt(2, 0, 0)), 1);
        fixture.pool.members()[1].restarts.fetch_add(1, Relaxed);
        assert_eq!(fixture.scores(prompt(2, 0, 0)), [0.125, 0.0]);
    }

    #[test]
    fn the_least_recently_used_go_by_count_or_by_embeddings() {
        for (size, expected) in
            [("cacheSizeInMBPerServer: 4", "ad"), ("cacheSizeInEmbeddingsPerServer: 800", "acd")]
        {
            let mut fixture = fixture(size);
            ["a", "b", "c", "a", "d"].iter().for_each(|image| serve(&mut fixture, image));
            assert_eq!(held(&mut fixture), expected);
        }
    }

    #[test]
    fn an_item_stays_until_its_first_token_and_one_that_waited_enters_if_it_ran() {
        let mut fixture = fixture("cacheSizeInMBPerServer: 2");
        let [mut first, second, third] = ["a", "b", "c"].map(|image| send(&mut fixture, image));
        assert_eq!(held(&mut fixture), "a");
        fixture.scheduler.first_token(&mut first, fixture.now);
        fixture.finish(second, RAN);
        assert_eq!(held(&mut fixture), "b");
        fixture.finish(third, Outcome::Refused);
        fixture.finish(first, RAN);
        assert_eq!(held(&mut fixture), "b");
    }
}
