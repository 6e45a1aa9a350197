//! llama.cpp's slots and capacity, which it states at `/props` and not among its metrics.

use http::{HeaderValue, Uri};
use serde::Deserialize;

use super::connection::{Connection, within_origin};
use crate::core::pool::Reading;

/// llama.cpp gives its start time in this header of a metrics page.
pub const START_TIME: &str = "process-start-time-unix";
/// How often a server is asked, if it is away each time.
const ATTEMPTS: u8 = 3;

#[derive(Deserialize)]
struct Document {
    total_slots: u32,
    default_generation_settings: Slot,
}

#[derive(Deserialize)]
struct Slot {
    n_ctx: u32,
}

/// What one run of a server has stated.
#[derive(Default)]
pub struct Props {
    started_at: Option<HeaderValue>,
    attempts: u8,
    document: Option<Document>,
}

impl Props {
    /// Forgets what an earlier run stated.
    pub fn note_start_time(&mut self, started_at: Option<&HeaderValue>) {
        if self.started_at.as_ref() != started_at {
            // A clone would keep the connection's whole buffer.
            let copy = started_at.and_then(|time| HeaderValue::from_bytes(time.as_bytes()).ok());
            *self = Self { started_at: copy, ..Self::default() };
        }
    }

    pub async fn add_to(&mut self, reading: &mut Reading, server: &mut Connection, metrics: &Uri) {
        if self.attempts < ATTEMPTS
            && let Some(url) = url_beside(metrics)
        {
            let page = server.get(url, "application/json").await;
            let is_away = page.as_ref().is_err_and(|error| error.is_absence());
            self.attempts = if is_away { self.attempts + 1 } else { ATTEMPTS };
            self.document = page.ok().and_then(|page| serde_json::from_slice(&page.body).ok());
        }
        if let Some(Document { total_slots, default_generation_settings: slot }) = &self.document {
            let slots = u64::from(*total_slots);
            reading.slots = Some(slots).filter(|&slots| slots > 0);
            reading.capacity_tokens = Some(slots * u64::from(slot.n_ctx)).filter(|&all| all > 0);
        }
    }
}

/// Keeps the metrics' `--api-prefix`, and their query, which names the model in router mode.
fn url_beside(metrics: &Uri) -> Option<Uri> {
    let prefix = metrics.path().trim_end_matches('/').strip_suffix("/metrics").unwrap_or("");
    let query = metrics.query().map(|query| format!("?{query}")).unwrap_or_default();
    within_origin(metrics, &format!("{prefix}/props{query}"))
}

/// In router mode, llama.cpp loads whichever model a URL names, unless it is told not to.
pub fn without_autoload(url: Uri) -> Uri {
    let has = |key| url.query().is_some_and(|query| query.split('&').any(|p| p.starts_with(key)));
    match has("model=") && !has("autoload=") {
        true => format!("{url}&autoload=false").parse().unwrap_or(url),
        false => url,
    }
}
