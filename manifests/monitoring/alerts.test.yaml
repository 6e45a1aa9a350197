# promtool test rules manifests/monitoring/alerts.test.yaml
# Samples are a minute apart. Each job is one case, and those not expected must stay quiet.
rule_files: [alerts.yaml]
tests:
  - name: error ratio
    interval: 1m
    input_series:
      - { series: 'llm_d_epp_request_total{job="failing"}', values: 0+100x20 }
      - { series: 'llm_d_epp_request_error_total{job="failing", error_code="ModelServerError"}', values: 0+4x20 }
      - { series: 'llm_d_epp_request_error_total{job="failing", error_code="Internal"}', values: 0+4x20 }
      - { series: 'llm_d_epp_request_total{job="few", model_name="m"}', values: 0+96x20 }
      - { series: 'llm_d_epp_request_total{job="few", model_name="typo"}', values: 0+4x20 }
      - { series: 'llm_d_epp_request_error_total{job="few", model_name="typo", error_code="ModelServerError"}', values: 0+4x20 }
      - { series: 'llm_d_epp_request_total{job="bad-clients"}', values: 0+100x20 }
      - { series: 'llm_d_epp_request_error_total{job="bad-clients", error_code="BadRequest"}', values: 0+50x20 }
      - { series: 'llm_d_epp_request_error_total{job="bad-clients", error_code="PreconditionFailed"}', values: 0+50x20 }
      - { series: 'llm_d_epp_request_total{job="idle"}', values: 9x20 }
      - { series: 'llm_d_epp_request_error_total{job="idle", error_code="Internal"}', values: 9x20 }
    alert_rule_test:
      - { alertname: UsherHighErrorRatio, eval_time: 9m }
      - alertname: UsherHighErrorRatio
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: failing, severity: critical }
            exp_annotations:
              summary: 8% of the requests to failing fail.
              runbook_url: docs/reference/alerts.md#usherhigherrorratio

  - name: no ready endpoints
    interval: 1m
    input_series:
      - { series: 'llm_d_epp_ready_endpoints{job="refusing"}', values: 0x20 }
      - { series: 'llm_d_epp_request_total{job="refusing"}', values: 0+10x20 }
      - { series: 'llm_d_epp_ready_endpoints{job="queueing"}', values: 0x20 }
      - { series: 'llm_d_epp_flow_control_queue_size{job="queueing"}', values: 1x20 }
      - { series: 'llm_d_epp_ready_endpoints{job="asleep"}', values: 0x20 }
      - { series: 'llm_d_epp_request_total{job="asleep"}', values: 50x20 }
      - { series: 'llm_d_epp_flow_control_queue_size{job="asleep"}', values: 0x20 }
      - { series: 'llm_d_epp_ready_endpoints{job="waking"}', values: 0x3 1x16 }
      - { series: 'llm_d_epp_flow_control_queue_size{job="waking"}', values: 1x20 }
    alert_rule_test:
      - { alertname: UsherNoReadyEndpoints, eval_time: 3m }
      - alertname: UsherNoReadyEndpoints
        eval_time: 7m
        exp_alerts:
          - exp_labels: { job: refusing, severity: critical }
            exp_annotations:
              summary: "refusing has requests, and no endpoint with fresh metrics."
              runbook_url: docs/reference/alerts.md#ushernoreadyendpoints
          - exp_labels: { job: queueing, severity: critical }
            exp_annotations:
              summary: "queueing has requests, and no endpoint with fresh metrics."
              runbook_url: docs/reference/alerts.md#ushernoreadyendpoints

  - name: ejection
    interval: 1m
    input_series:
      - { series: 'usher_endpoint_ejected{job="u", instance="a", endpoint_name="dead"}', values: 1x20 }
      - { series: 'usher_endpoint_ejected{job="u", instance="b", endpoint_name="dead"}', values: 1x20 }
      - { series: 'usher_endpoint_ejected{job="u", instance="a", endpoint_name="flapping"}', values: 1x4 0 1x4 0 1x8 }
      - { series: 'usher_endpoint_ejected{job="u", instance="a", endpoint_name="restarted"}', values: 1x4 0x15 }
      - { series: 'usher_endpoint_ejected{job="u", instance="a", endpoint_name="well"}', values: 0x20 }
    alert_rule_test:
      - { alertname: UsherEndpointEjected, eval_time: 9m }
      - alertname: UsherEndpointEjected
        eval_time: 12m
        exp_alerts:
          - exp_labels: { job: u, endpoint_name: dead, severity: warning }
            exp_annotations:
              summary: u keeps dead out of use.
              runbook_url: docs/reference/alerts.md#usherendpointejected
          - exp_labels: { job: u, endpoint_name: flapping, severity: warning }
            exp_annotations:
              summary: u keeps flapping out of use.
              runbook_url: docs/reference/alerts.md#usherendpointejected

  - name: delivery
    interval: 1m
    input_series:
      - { series: 'usher_endpoints_set_aside{job="u", reason="stalled"}', values: 0 1x5 }
      - { series: 'usher_endpoints_set_aside{job="other", reason="loading"}', values: 1x6 }
      - { series: 'usher_pool_failing{job="u"}', values: 0 1x5 }
    alert_rule_test:
      - { alertname: UsherEndpointStalled, eval_time: 2m }
      - { alertname: UsherPoolFailing, eval_time: 2m }
      - alertname: UsherEndpointStalled
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: u, severity: warning }
            exp_annotations:
              summary: An endpoint of u has stopped sending tokens.
              runbook_url: docs/reference/alerts.md#usherendpointstalled
      - alertname: UsherPoolFailing
        eval_time: 4m
        exp_alerts:
          - exp_labels: { job: u, severity: critical }
            exp_annotations:
              summary: Every endpoint of u answers with errors.
              runbook_url: docs/reference/alerts.md#usherpoolfailing

  - name: queue
    interval: 1m
    input_series:
      - { series: 'llm_d_epp_flow_control_requests_total{job="full", outcome="RejectedCapacity", priority="0"}', values: 0+5x20 }
      - { series: 'llm_d_epp_flow_control_requests_total{job="slow", outcome="EvictedTTL", priority="10"}', values: 0+1x20 }
      - { series: 'llm_d_epp_flow_control_requests_total{job="burst", outcome="RejectedCapacity", priority="0"}', values: 0x4 500x15 }
      - { series: 'llm_d_epp_flow_control_requests_total{job="well", outcome="Dispatched", priority="0"}', values: 0+100x20 }
      - { series: 'llm_d_epp_flow_control_requests_total{job="well", outcome="EvictedContextCancelled", priority="0"}', values: 0+5x20 }
      - { series: 'llm_d_epp_flow_control_requests_total{job="well", outcome="EvictedTTL", priority="-1"}', values: 0+5x20 }
    alert_rule_test:
      - { alertname: UsherQueueDropsRequests, eval_time: 7m }
      - alertname: UsherQueueDropsRequests
        eval_time: 16m
        exp_alerts:
          - exp_labels: { job: full, outcome: RejectedCapacity, severity: warning }
            exp_annotations:
              summary: The queue of full drops requests as RejectedCapacity.
              runbook_url: docs/reference/alerts.md#usherqueuedropsrequests
          - exp_labels: { job: slow, outcome: EvictedTTL, severity: warning }
            exp_annotations:
              summary: The queue of slow drops requests as EvictedTTL.
              runbook_url: docs/reference/alerts.md#usherqueuedropsrequests

  - name: incomplete replies and missed objectives
    interval: 1m
    input_series:
      - { series: 'llm_d_epp_request_total{job="u"}', values: 0+100x20 }
      - { series: 'usher_request_errors_total{job="u", kind="cut_reply"}', values: 0+3x20 }
      - { series: 'usher_request_errors_total{job="u", kind="stalled"}', values: 0+1x20 }
      - { series: 'usher_request_errors_total{job="u", kind="left"}', values: 0+30x20 }
      - { series: 'llm_d_epp_request_slo_violation_total{job="u", type="ttft"}', values: 0+20x20 }
      - { series: 'llm_d_epp_request_slo_violation_total{job="u", type="tpot"}', values: 0+5x20 }
    alert_rule_test:
      - { alertname: UsherIncompleteReplies, eval_time: 9m }
      - { alertname: UsherLatencyObjectivesMissed, eval_time: 14m }
      - alertname: UsherIncompleteReplies
        eval_time: 15m
        exp_alerts:
          - exp_labels: { job: u, kind: cut_reply, severity: warning }
            exp_annotations:
              summary: 3% of the requests to u end as cut_reply.
              runbook_url: docs/reference/alerts.md#usherincompletereplies
      - alertname: UsherLatencyObjectivesMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: u, type: ttft, severity: warning }
            exp_annotations:
              summary: 20% of the requests to u miss their ttft objective.
              runbook_url: docs/reference/alerts.md#usherlatencyobjectivesmissed

  - name: models
    interval: 1m
    input_series:
      - { series: 'llm_d_epp_ready_endpoints{job="u"}', values: 1x10 }
      - { series: 'usher_model_endpoints{job="u", target_model_name="well", state="serving"}', values: 1x10 }
      - { series: 'usher_model_endpoints{job="u", target_model_name="well", state="out"}', values: 0x10 }
      - { series: 'usher_model_endpoints{job="u", target_model_name="down", state="serving"}', values: 0x10 }
      - { series: 'llm_d_epp_request_total{job="u", target_model_name="left"}', values: 0+5x10 }
      - { series: 'llm_d_epp_request_error_total{job="u", target_model_name="left", error_code="ServiceUnavailable"}', values: 0+5x10 }
      - { series: 'llm_d_epp_request_total{job="u", target_model_name="typo"}', values: 0+5x10 }
      - { series: 'llm_d_epp_request_error_total{job="u", target_model_name="typo", error_code="ModelServerError"}', values: 0+5x10 }
      - { series: 'llm_d_epp_ready_endpoints{job="empty"}', values: 0x10 }
      - { series: 'usher_model_endpoints{job="empty", target_model_name="down", state="serving"}', values: 0x10 }
    alert_rule_test:
      - { alertname: UsherModelUnavailable, eval_time: 4m }
      - alertname: UsherModelUnavailable
        eval_time: 8m
        exp_alerts:
          - exp_labels: { job: u, target_model_name: down, severity: critical }
            exp_annotations:
              summary: No endpoint of u can serve down.
              runbook_url: docs/reference/alerts.md#ushermodelunavailable
          - exp_labels: { job: u, target_model_name: left, severity: critical }
            exp_annotations:
              summary: No endpoint of u can serve left.
              runbook_url: docs/reference/alerts.md#ushermodelunavailable

  - name: holds
    interval: 1m
    input_series:
      - { series: 'usher_holds_total{job="small", end="time_limit"}', values: 0+1x30 }
      - { series: 'usher_holds_total{job="once", end="time_limit"}', values: 0x2 9x27 }
      - { series: 'usher_holds_total{job="well", end="room"}', values: 0+50x30 }
    alert_rule_test:
      - { alertname: UsherHoldsRunOut, eval_time: 14m }
      - alertname: UsherHoldsRunOut
        eval_time: 20m
        exp_alerts:
          - exp_labels: { job: small, severity: warning }
            exp_annotations:
              summary: "The sessions of small outgrow its caches, and held requests wait to their limit."
              runbook_url: docs/reference/alerts.md#usherholdsrunout

  - name: predictions
    interval: 1m
    input_series:
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="ttft", le="0.5"}', values: 0+4x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="ttft", le="1"}', values: 0+10x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="ttft", le="+Inf"}', values: 0+10x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="tpot", le="0.5"}', values: 0+6x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="tpot", le="+Inf"}', values: 0+10x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="e2e", le="5"}', values: 0+10x40 }
      - { series: 'usher_latency_prediction_error_ratio_bucket{job="u", type="e2e", le="+Inf"}', values: 0+10x40 }
    alert_rule_test:
      - { alertname: UsherLatencyPredictionsPoor, eval_time: 29m }
      - alertname: UsherLatencyPredictionsPoor
        eval_time: 35m
        exp_alerts:
          - exp_labels: { job: u, type: ttft, severity: warning }
            exp_annotations:
              summary: Most ttft predictions of u are off by more than half.
              runbook_url: docs/reference/alerts.md#usherlatencypredictionspoor

  - name: gauges that fall to 0, for good or for a moment
    interval: 1m
    input_series:
      - { series: 'usher_config_last_reload_successful{instance="a"}', values: 1 0x10 }
      - { series: 'usher_config_last_reload_successful{instance="b"}', values: 1 0x2 1x7 }
      - { series: 'usher_shared_state_connected{instance="a"}', values: 1 0x10 }
      - { series: 'usher_shared_state_connected{instance="b"}', values: 1 0x2 1x7 }
      - { series: 'usher_tokenizer_up{instance="a"}', values: 1 0x10 }
      - { series: 'usher_tokenizer_up{instance="b"}', values: 1 0x2 1x7 }
      - { series: 'usher_tokenizer_up{instance="refusing"}', values: 1x11 }
      - { series: 'llm_d_epp_token_producer_render_failures_total{instance="refusing"}', values: 0+5x11 }
      - { series: 'usher_tokenizer_up{instance="choosy"}', values: 1x11 }
      - { series: 'llm_d_epp_token_producer_render_failures_total{instance="choosy"}', values: 0+5x11 }
      - { series: 'llm_d_epp_token_producer_render_duration_seconds_count{instance="choosy", result="success"}', values: 0+1x11 }
      - { series: 'usher_kv_events_connected{namespace="n", job="u", instance="a", endpoint_name="p"}', values: 1 0x10 }
      - { series: 'usher_kv_events_connected{namespace="n", job="u", instance="b", endpoint_name="p"}', values: 1x11 }
      - { series: 'usher_kv_events_connected{namespace="n", job="u", instance="a", endpoint_name="q"}', values: 1 0x2 1x7 }
    alert_rule_test:
      - { alertname: UsherConfigReloadFailing, eval_time: 3m }
      - { alertname: UsherSharedStateDisconnected, eval_time: 3m }
      - { alertname: UsherTokenizerDown, eval_time: 3m }
      - { alertname: UsherKvEventsDisconnected, eval_time: 3m }
      - alertname: UsherConfigReloadFailing
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: "a refused its config file, and runs the last good one."
              runbook_url: docs/reference/alerts.md#usherconfigreloadfailing
      - alertname: UsherSharedStateDisconnected
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a routes without the other replicas' state.
              runbook_url: docs/reference/alerts.md#ushersharedstatedisconnected
      - alertname: UsherTokenizerDown
        eval_time: 7m
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations:
              summary: a cannot use its tokenizer.
              runbook_url: docs/reference/alerts.md#ushertokenizerdown
          - exp_labels: { instance: refusing, severity: warning }
            exp_annotations:
              summary: refusing cannot use its tokenizer.
              runbook_url: docs/reference/alerts.md#ushertokenizerdown
      - alertname: UsherKvEventsDisconnected
        eval_time: 7m
        exp_alerts:
          - exp_labels: { namespace: "n", job: u, endpoint_name: p, severity: warning }
            exp_annotations:
              summary: u gets no KV events from p.
              runbook_url: docs/reference/alerts.md#usherkveventsdisconnected
