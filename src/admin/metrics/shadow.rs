//! The only request families that a shadow shows.

use std::sync::Arc;

use crate::telemetry::{Page, RequestSeries, Value, shadow::CHOICES};

pub(super) fn write(page: &mut Page, all: &[Arc<RequestSeries>]) {
    for RequestSeries { labels, shadow, .. } in all.iter().map(|series| &**series) {
        let model = ("model_name", &*labels.model);
        let help = "Requests that were watched, by how usher's choice compares.";
        let requests = page.family("usher_shadow_requests_total", help);
        for (choice, counter) in CHOICES.iter().zip(&shadow.choices) {
            requests.add(&[model, ("choice", choice)], Value::from(counter));
        }
        for (name, help, counter) in [
            ("prompt", "prompt tokens of the requests that were watched", &shadow.prompt_tokens),
            ("gained", "cached tokens that usher's choices would have added", &shadow.gained),
            ("lost", "cached tokens that usher's choices would have given up", &shadow.lost),
        ] {
            let name = format!("usher_shadow_estimated_{name}_tokens_total");
            page.family(name, format!("An estimate of the {help}."))
                .add(&[model], Value::from(counter));
        }
    }
}
