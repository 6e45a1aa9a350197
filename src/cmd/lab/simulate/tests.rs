use super::*;
use crate::cmd::{Cli, Command};

fn args(flags: &str) -> Box<Args> {
    let words = format!("usher simulate {flags}");
    let (cli, _) = Cli::read(words.split_whitespace().map(Into::into).collect()).unwrap();
    let Some(Command::Simulate(args)) = cli.command else { unreachable!() };
    args
}

fn rows(flags: &str) -> Vec<Row> {
    let args = args(&format!("--pods=4 --requests=600 --warm-up=0.2 {flags}"));
    compare(&args, &args.contenders().unwrap(), &args.scenarios(None)).results
}

fn small_sessions(flags: &str) -> (Box<Args>, Plan) {
    let args = args(&format!("--scale=0.02 --duration=30s {flags}"));
    let Ok(Traffic::Sessions(plan)) = args.traffic() else { unreachable!() };
    (args, plan)
}

fn session_rows(flags: &str) -> Vec<sessions::Row> {
    let (args, plan) = small_sessions(flags);
    compare_on_sessions(&args, &args.contenders().unwrap(), &plan).results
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
fn the_predictor_learns_a_mixed_fleet_and_its_error_is_reported() {
    let rows =
        rows("hack/peers/llm-d-latency-slo.yaml --slo-headers --workload=mix-groups --rate=3");
    let error = rows[1].median_prediction_error.unwrap();
    assert!(error.first_token.unwrap() < 0.15 && error.per_token.unwrap() < 0.2, "{error:?}");
    assert!(rows[0].median_prediction_error.is_none());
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

#[test]
fn sessions_that_outgrow_the_caches_fall_off_a_cliff_unless_a_host_tier_holds_them() {
    let flags = "hack/peers/stock.yaml --pods=2 --sessions=48,14";
    let (rows, offloaded) = (session_rows(flags), session_rows(&format!("{flags} --host-tier=4")));
    let (fitting, crowded, offloaded) = (&rows[1], &rows[3], &offloaded[3]);
    assert!(fitting.hit_rate > Some(0.9) && crowded.hit_rate < Some(0.3), "{rows:#?}");
    assert!(fitting.turns_per_second > 1.5 * crowded.turns_per_second, "{rows:#?}");
    assert!(offloaded.hit_rate > Some(0.85), "{offloaded:#?}");
    assert!(offloaded.turns_per_second > fitting.turns_per_second, "{offloaded:#?}");
    assert_eq!(format!("{rows:?}"), format!("{:?}", session_rows(flags)));
}

#[test]
fn thunder_agent_is_told_each_session_and_so_avoids_the_cliff() {
    let rows = session_rows("hack/peers/stock.yaml hack/peers/thunder.yaml --pods=2 --sessions=48");
    let (stock, gated) = (&rows[1], &rows[2]);
    assert!(stock.hit_rate < Some(0.3) && gated.hit_rate > Some(0.8), "{rows:#?}");
    assert_eq!(gated.failed, 0);
}

#[test]
fn ranks_keep_a_sessions_turns_as_well_as_pods_do() {
    let stock =
        |fleet| session_rows(&format!("hack/peers/stock.yaml --sessions=24 {fleet}")).remove(1);
    let (pods, ranks) = (stock("--pods=4"), stock("--pods=1 --ranks=4"));
    assert!(pods.hit_rate > Some(0.9) && ranks.hit_rate > Some(0.9), "{pods:#?} {ranks:#?}");
}

#[test]
fn a_client_whose_turns_are_refused_goes_on_without_spinning() {
    let row = &session_rows("--sessions=1 --kv-tokens=2000 --max-pause=0s")[0];
    assert!(row.turns == 0 && (1200..=1500).contains(&row.failed), "{row:#?}");
}

#[test]
fn usher_needs_fewer_pods_than_round_robin() {
    let args = args("--rate=40 --requests=600 --prefixes=60 --output-tokens=20 --kv-tokens=120000");
    let (contenders, scenarios) = (args.contenders().unwrap(), args.scenarios(None));
    let rows = find_pods(&args, &contenders, &args.timed_demands(&scenarios).unwrap()).results;
    assert!(rows[0].pods.unwrap() < rows[1].pods.unwrap(), "{rows:#?}");

    let (args, plan) = small_sessions("--sessions=4,24");
    let rows = find_pods(&args, &contenders[..1], &args.session_demands(&plan)).results;
    assert!(rows[0].pods.unwrap() < rows[1].pods.unwrap(), "{rows:#?}");
}
