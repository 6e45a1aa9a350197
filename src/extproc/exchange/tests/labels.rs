//! The size of `/metrics`, whatever names clients send.

use super::*;
use crate::app::flags::ServeFlags;

const TENANT: &str = "x-llm-d-inference-fairness-id";
const QUEUEING: &str = "featureGates: [flowControl]
plugins:
- {type: program-aware-fairness}
- {type: concurrency-detector, parameters: {maxConcurrency: 100000}}
saturationDetector: {pluginRef: concurrency-detector}
flowControl: {defaultPriorityBand: {fairnessPolicyRef: program-aware-fairness}}";
const MINUTE: Duration = Duration::from_secs(60);

fn with_default_flags(endpoints: usize) -> Rig {
    let mut rig = Rig::configured(QUEUEING, endpoints);
    Arc::get_mut(&mut rig.0).unwrap().metrics = ServeFlags::default().telemetry.metrics();
    rig
}

fn begin(rig: &Rig, model: &str, tenant: &str) -> Stream {
    let mut stream = rig.stream();
    stream.request(CHAT, &[(TENANT, tenant)], &json!({"model": model}).to_string());
    stream
}

fn ask(rig: &Rig, model: &str, tenant: &str) {
    let mut stream = begin(rig, model, tenant);
    stream.send(status(200, &[EVENTS]));
    stream.send(download(TOKEN, false));
    stream.send(download(USAGE, true));
}

fn page_at(rig: &Rig, now: Instant) -> String {
    ServeFlags::default().metrics_view().render(&rig.0, now)
}

/// The sum of a family's series that have `label`.
fn sum(page: &str, name: &str, label: &str) -> f64 {
    let lines = page.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('{'));
    let value = |line: &str| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap();
    lines.filter(|line| line.contains(label)).map(value).sum()
}

#[test]
fn the_page_stays_small_and_its_totals_true_whatever_the_names() {
    for padding in [String::new(), "u".repeat(32), "\"\\".repeat(150)] {
        let rig = with_default_flags(8);
        let mut open = Vec::new();
        for number in 0..450 {
            let name = format!("{number}{padding}");
            ask(&rig, &name, &name);
            ask(&rig, &name, "");
            open.push(begin(&rig, &format!("{}{padding}", number % 3), &name));
        }
        let page = rig.page();
        assert!(page.len() < 6 << 20, "{} bytes with {padding}", page.len());
        for (name, total) in [
            ("llm_d_epp_request_total", 1350.0),
            ("llm_d_epp_scheduler_attempts_total", 1350.0),
            ("llm_d_epp_flow_control_request_queue_duration_seconds_count", 1350.0),
            ("llm_d_epp_request_input_tokens_count", 900.0),
            ("inference_objective_input_tokens_count", 900.0),
            ("llm_d_epp_inflight_requests", 450.0),
        ] {
            assert_eq!(sum(&page, name, ""), total, "{name}");
        }
    }
}

#[test]
fn a_model_keeps_its_label_after_any_number_of_tenants_or_long_names() {
    let rig = with_default_flags(1);
    for number in 0..450 {
        ask(&rig, "first", &format!("{number:036}"));
        ask(&rig, &format!("{number:0256}"), "");
    }
    ask(&rig, "late", "newcomer");
    ask(&rig, "late", "");
    let page = rig.page();
    for name in ["llm_d_epp_request_total", "llm_d_epp_request_duration_seconds_count"] {
        assert_eq!(sum(&page, name, r#",model_name="first""#), 450.0, "{name}");
        assert_eq!(sum(&page, name, r#",model_name="late""#), 2.0, "{name}");
    }
}

#[test]
fn hundreds_of_models_and_tenants_keep_their_counters_and_a_flag_keeps_their_histograms() {
    for limits_bytes in [true, false] {
        let mut rig = with_default_flags(1);
        Arc::get_mut(&mut rig.0).unwrap().metrics.requests.label_sets.limits_bytes = limits_bytes;
        (0..250).for_each(|n| ask(&rig, &format!("adapter-{n}"), &format!("team-{n}")));
        let (page, last) = (rig.page(), r#"fairness_id="team-249",model_name="adapter-249""#);
        assert_eq!(sum(&page, "llm_d_epp_request_total", last), 1.0);
        let durations = sum(&page, "llm_d_epp_request_duration_seconds_count", last);
        assert_eq!(durations, f64::from(!limits_bytes));
    }
}

#[test]
fn idle_sets_make_room_and_no_counter_that_summed_them_falls() {
    let (rig, start) = (Rig::configured(QUEUEING, 1), Instant::now());
    let _open = begin(&rig, "m", "patient");
    for number in 0..MAX_LABEL_SETS + 5 {
        ask(&rig, "m", &format!("gone-{number}"));
        ask(&rig, &format!("gone-{number}"), "");
    }
    let before = page_at(&rig, start);
    assert!(page_at(&rig, start + 9 * MINUTE).contains(r#"fairness_id="gone-0""#));
    for minutes in [10, 11, 12] {
        let after = page_at(&rig, start + minutes * MINUTE);
        assert!(!after.contains(r#"target_model_name="gone-"#), "{minutes}");
        for name in ["inference_objective_request_total", "inference_model_input_tokens_count"] {
            let model = r#"model_name="m""#;
            assert_eq!(sum(&after, name, model), sum(&before, name, model), "{name}");
        }
        assert_eq!(sum(&after, "llm_d_epp_flow_control_requests_total", ""), 31.0);
    }

    ask(&rig, "new", "fresh");
    let after = page_at(&rig, start + 13 * MINUTE);
    let mut lines = after.lines().filter(|line| !line.contains("program_id"));
    assert_eq!(lines.find(|line| line.contains("gone-")), None);
    assert_eq!(sum(&after, "llm_d_epp_request_running", "patient"), 1.0);
    assert_eq!(sum(&after, "llm_d_epp_request_total", r#""fresh",model_name="new""#), 1.0);
}

#[test]
fn with_room_to_spare_an_idle_model_keeps_its_series() {
    let (rig, start) = (with_default_flags(1), Instant::now());
    ask(&rig, "m", "nightly");
    page_at(&rig, start);
    let page = page_at(&rig, start + 600 * MINUTE);
    assert_eq!(sum(&page, "llm_d_epp_request_total", "nightly"), 1.0);
}
