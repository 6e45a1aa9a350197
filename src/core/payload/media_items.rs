//! A request's media, as an engine's encoder cache knows them.

use twox_hash::XxHash3_64;

use super::{json::Cursor, media::Modality, members::values_of};

/// Each item is looked up on every endpoint under the scheduler's lock, so later ones are ignored.
const MAX_ITEMS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MediaItem {
    pub hash: u64,
    pub modality: Modality,
    /// The tokens that stand for it in the prompt, each of which is one embedding. At least 1.
    pub tokens: u32,
}

impl MediaItem {
    /// An item by vLLM's names for it and for its modality.
    pub fn named(modality: &[u8], id: &[u8], tokens: u32) -> Self {
        let modality = match modality {
            b"audio" => Modality::Audio,
            b"video" => Modality::Video,
            _ => Modality::Image,
        };
        Self { hash: XxHash3_64::oneshot(id), modality, tokens: tokens.max(1) }
    }

    pub fn distinct(items: impl IntoIterator<Item = Self>) -> Vec<Self> {
        let mut distinct = Vec::<Self>::new();
        for item in items.into_iter().take(MAX_ITEMS) {
            if distinct.iter().all(|other| other.hash != item.hash) {
                distinct.push(item);
            }
        }
        distinct
    }

    /// The items that a body for `/inference/v1/generate` lists in its `features`.
    pub fn listed_in(body: &[u8]) -> Vec<Self> {
        let [features] = values_of(body, ["features"]);
        let lists = values_of(features.unwrap_or_default(), ["mm_hashes", "mm_placeholders"]);
        let modalities = ["audio", "image", "video"];
        let [ids, places] = lists.map(|list| values_of(list.unwrap_or_default(), modalities));
        let of_modality = |at: usize| {
            let mut places = first_elements(places[at]).into_iter();
            first_elements(ids[at]).into_iter().filter_map(move |id| {
                let [length] = values_of(places.next().unwrap_or_default(), ["length"]);
                let tokens = Cursor::document(length.unwrap_or(b"1"), Cursor::count).ok()?;
                let id = Cursor::document(id, Cursor::string).ok()??;
                Some(Self::named(modalities[at].as_bytes(), &id, tokens.unwrap_or(1)))
            })
        };
        Self::distinct((0..modalities.len()).flat_map(of_modality))
    }
}

fn first_elements(array: Option<&[u8]>) -> Vec<&[u8]> {
    let mut elements = Vec::new();
    let _ = Cursor::document(array.unwrap_or_default(), |cursor| {
        cursor.array(|cursor| {
            let element = cursor.raw()?;
            elements.extend((elements.len() < MAX_ITEMS).then_some(element));
            Ok(())
        })
    });
    elements
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn listed_items_are_distinct_and_bounded() {
        let listed =
            |features| MediaItem::listed_in(json!({"features": features}).to_string().as_bytes());
        let features = json!({
            "mm_hashes": {"image": ["a", 7, "b", "a"], "audio": ["c"]},
            "mm_placeholders": {"image": [{"length": 40}, {"length": 1}, {"length": 9}]},
        });
        let expected = [("audio", "c", 1), ("image", "a", 40), ("image", "b", 9)]
            .map(|(kind, id, tokens)| MediaItem::named(kind.as_bytes(), id.as_bytes(), tokens));
        assert_eq!(listed(features), expected);
        let many = Vec::from_iter((0..1000).map(|id| id.to_string()));
        assert_eq!(listed(json!({"mm_hashes": {"image": many, "video": many}})).len(), MAX_ITEMS);
    }
}
