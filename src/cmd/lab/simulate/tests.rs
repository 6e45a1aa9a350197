use super::*;
use crate::cmd::{Cli, Command};

fn rows(flags: &str) -> Vec<Row> {
    let words = format!("usher simulate --pods=4 --requests=600 --warm-up=0.2 {flags}");
    let (cli, _) = Cli::read(words.split_whitespace().map(Into::into).collect()).unwrap();
    let Some(Command::Simulate(args)) = cli.command else { unreachable!() };
    compare(&args).unwrap().results
}

#[test]
fn usher_hits_and_carries_more_than_round_robin_and_runs_repeat_exactly() {
    let flags = "--prefixes=60 --output-tokens=20 --kv-tokens=120000";
    let (first, second) = (rows(flags), rows(flags));
    assert!(first[0].capacity.unwrap() > 1.5 * first[1].capacity.unwrap(), "{first:#?}");
    assert!(first[0].hit_rate > 0.6 && first[1].hit_rate < 0.3, "{first:#?}");
    assert_eq!(format!("{first:?}"), format!("{second:?}"));
}

#[test]
fn every_peer_config_and_baseline_runs() {
    let peers = ["gie-1.5", "llm-d-affinity", "llm-d-weights", "stock"];
    let files = peers.map(|name| format!("hack/peers/{name}.yaml")).join(" ");
    let rules = "--baseline=least-request,sglang,lmetric,pooled";
    let rows = rows(&format!("{files} {rules} --rate=4 --workload=agents --output-tokens=20"));
    let is_cache_aware: Vec<_> = rows.iter().map(|row| row.hit_rate > 0.8).collect();
    assert_eq!(is_cache_aware[1..], [true, true, true, true, false, true, true, true], "{rows:#?}");
    assert!(rows.iter().all(|row| row.within_slo > 0.9 && row.capacity.is_none()));
}

#[test]
fn hit_counters_move_prefixes_off_a_pod_that_caches_nothing() {
    let flags = "--requests=2000 --workload=docs --prefixes=40 --output-tokens=20 --rate=10";
    let hit_rate = |more| rows(&format!("{flags} --uncached-pods=1 {more}"))[0].hit_rate;
    let (corrected, uncorrected) = (hit_rate(""), hit_rate("--no-hit-counters"));
    assert!(corrected > uncorrected + 0.02, "{corrected} against {uncorrected}");
}

#[test]
fn requests_that_no_pod_can_hold_are_refused_and_counted() {
    let row = &rows("--kv-tokens=2048")[0];
    assert_eq!((row.capacity, row.within_slo, row.refused), (Some(0.0), 0.0, 480));
}

#[test]
fn prefill_pods_do_the_prefill_and_hold_the_hits() {
    let flags = "--prefill-pods=2 --rate=6 --prefixes=60 --output-tokens=20 --kv-tokens=250000";
    let rows = rows(&format!("hack/peers/llm-d-pd.yaml --baseline=round-robin {flags}"));
    assert!(rows.iter().all(|row| row.refused == 0 && row.within_slo > 0.9), "{rows:#?}");
    assert!(rows[0].hit_rate.min(rows[1].hit_rate) > rows[2].hit_rate + 0.15, "{rows:#?}");
}
