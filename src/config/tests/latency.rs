//! The latency predictor's producer.

use super::*;

#[test]
fn a_plugin_that_reads_predictions_brings_the_default_producer() {
    let affinity = "prefix-cache-affinity-filter, parameters: {ttftSource: latencyPredictor";
    for (plugin, producers) in [
        ("latency-scorer", 1),
        ("slo-headroom-tier-filter", 1),
        ("latency-slo-admitter", 1),
        (&format!("{affinity}}}"), 1),
        (&format!("{affinity}, maxTTFTPenaltyMs: 0}}"), 0),
        ("prefix-cache-affinity-filter", 0),
    ] {
        let body = format!("plugins: [{{type: {plugin}}}]");
        assert_eq!(policy(&body).predictors.len(), producers, "{plugin}");
    }
}

#[test]
fn the_producer_alone_watches_ushers_own_policy_and_the_policy_flag_drops_it() {
    let body = "plugins: [{type: predicted-latency-producer}, {type: latency-slo-admitter}]";
    assert_eq!(steps_of(body), "1*usher-cost max-score");
    let text = format!("{PREAMBLE}{body}");
    let own = Config::load(&text, PolicyChoice::Usher, None, &Report::default()).unwrap().policy;
    assert!(own.predictors.is_empty() && own.admitters.is_empty());
}

#[test]
fn settings_for_the_sidecars_say_that_they_have_no_effect() {
    let (config, problems) = check_body(
        "plugins: [{type: predicted-latency-producer, parameters: {samplingMean: 10, \
         maxDecodeTokenSamplesForPrediction: 2, contextTTL: 300000000000, \
         useEncoderCacheFeatures: true, encoderCacheMatchInfoProducerName: mm}}]",
    );
    assert!(config.unwrap().contains("predicted-latency-producer (streamingMode=false"));
    assert_eq!(problems.iter().filter(|note| note.contains("has no effect")).count(), 5);
}

#[test]
fn a_bad_setting_or_an_unknown_producer_is_refused() {
    for (plugin, problem) in [
        ("predicted-latency-producer, parameters: {sloBufferFactor: 0}", "above 0"),
        ("latency-scorer, parameters: {latencyPredictionInfoProducerName: p}", "not a producer"),
        ("slo-headroom-tier-filter, parameters: {epsilonExploreNeg: 2}", "from 0 to 1"),
    ] {
        let (config, problems) = check_body(&format!("plugins: [{{type: {plugin}}}]"));
        assert!(config.is_none() && problems.iter().any(|p| p.contains(problem)), "{problems:?}");
    }
}
