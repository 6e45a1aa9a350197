//! The families of `--shared-state`.

use std::sync::atomic::Ordering::Relaxed;

use crate::telemetry::{Page, Sharing, Value, sharing::REASONS};

pub(super) fn write(page: &mut Page, sharing: &Sharing) {
    if !sharing.is_on.load(Relaxed) {
        return;
    }
    page.family("usher_shared_state_connected", "1 while the store takes this replica's events.")
        .add(&[], Value::Gauge(sharing.is_connected.load(Relaxed).into()));
    page.family("usher_shared_state_peer_requests", "The other replicas' requests in flight.")
        .add(&[], Value::Gauge(sharing.peer_requests.load(Relaxed) as f64));
    page.family("usher_shared_state_published_bytes_total", "Bytes of the published events.")
        .add(&[], Value::from(&sharing.published_bytes));
    let events = page.family(
        "usher_shared_state_events_total",
        "Events that this replica published, dropped, or applied from others.",
    );
    for (result, counter) in [
        ("published", &sharing.published),
        ("dropped", &sharing.dropped),
        ("applied", &sharing.applied),
    ] {
        events.add(&[("result", result)], Value::from(counter));
    }
    page.family(
        "usher_shared_state_skipped_total",
        "Other replicas' events that were not applied in full.",
    )
    .add_each("reason", REASONS, &sharing.skipped);
}
