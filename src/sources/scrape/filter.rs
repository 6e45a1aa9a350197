//! Asks vLLM for only the series that usher reads, which costs it a tenth of a whole page.

use http::Uri;

use super::{Engine, engines::vllm_names};
use crate::core::pool::Reading;
use crate::support::address::origin_of;

/// A smaller page is not worth a second kind of request.
const WORTHWHILE_BYTES: usize = 8 << 10;

#[derive(Debug)]
pub enum Filter {
    Undecided,
    InUse {
        url: Uri,
        whole: PresentFields,
    },
    /// Several API servers answer a filter with an empty page, and a proxy may refuse it.
    Unsupported,
}

impl Filter {
    /// The filter to use after a whole page was read from `url`. `more` are the user's own names.
    pub fn after_whole_page(
        url: &Uri,
        bytes: usize,
        (engine, reading): &(Engine, Reading),
        more: &[String],
    ) -> Self {
        let applies = *engine == Engine::Vllm
            && bytes >= WORTHWHILE_BYTES
            && url.path_and_query().is_some_and(|path| path == "/metrics" || path == "/metrics/");
        if !applies {
            return Self::Undecided;
        }
        let names = vllm_names().chain(more.iter().cloned());
        let query: Vec<_> = names.map(|name| format!("name%5B%5D={name}")).collect();
        // Without the slash, vLLM ignores the query.
        match format!("{}/metrics/?{}", origin_of(url), query.join("&")).parse() {
            Ok(url) => Self::InUse { url, whole: PresentFields::in_reading(reading) },
            Err(_) => Self::Unsupported,
        }
    }
}

/// Which values a page gave.
#[derive(Clone, Copy, Debug)]
pub struct PresentFields([bool; 6]);

impl PresentFields {
    fn in_reading(reading: &Reading) -> Self {
        let Reading { waiting, running, capacity_tokens, prefix_hits, .. } = reading;
        let [a, b, c, d] = [waiting, running, capacity_tokens, prefix_hits].map(Option::is_some);
        Self([a, b, c, d, reading.kv_usage.is_some(), reading.lora.is_some()])
    }

    pub fn is_kept_by(self, reading: &Reading) -> bool {
        let mut pairs = self.0.into_iter().zip(Self::in_reading(reading).0);
        pairs.all(|(was_known, is_known)| is_known || !was_known)
    }
}
