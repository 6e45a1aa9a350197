# Prometheus alert rules for usher. docs/reference/alerts.md says what to do about each.
# A pool is known by its `namespace` and `job`, which the chart's ServiceMonitor sets.
groups:
  - name: usher
    rules:
      # Not by model: clients choose that label, and each misspelt name would fail every time.
      - alert: UsherHighErrorRatio
        expr: |
          sum by (namespace, job) (rate(llm_d_epp_request_error_total{
            error_code!~"BadRequest|PreconditionFailed"
          }[5m])) / sum by (namespace, job) (rate(llm_d_epp_request_total[5m])) > 0.05
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} fail."
          runbook_url: docs/reference/alerts.md#usherhigherrorratio

      # These replies began with a 200, so the ratio above leaves them out.
      - alert: UsherIncompleteReplies
        expr: |
          sum by (namespace, job, kind) (rate(usher_request_errors_total{
            kind=~"stalled|empty_reply|cut_reply"
          }[5m])) / ignoring (kind) group_left
            sum by (namespace, job) (rate(llm_d_epp_request_total[5m])) > 0.02
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} end as {{ $labels.kind }}."
          runbook_url: docs/reference/alerts.md#usherincompletereplies

      # In a cluster a model's pods leave the pool when they fail, and then only its refusals show.
      - alert: UsherModelUnavailable
        expr: |
          (
            max by (namespace, job, target_model_name) (usher_model_endpoints{state="serving"}) == 0
            or sum by (namespace, job, target_model_name) (
              rate(llm_d_epp_request_error_total{error_code="ServiceUnavailable"}[5m])
            ) / sum by (namespace, job, target_model_name) (rate(llm_d_epp_request_total[5m])) > 0.5
          ) and on (namespace, job) llm_d_epp_ready_endpoints > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No endpoint of {{ $labels.job }} can serve {{ $labels.target_model_name }}."
          runbook_url: docs/reference/alerts.md#ushermodelunavailable

      # A pool that was scaled to zero is no fault until it is wanted.
      - alert: UsherNoReadyEndpoints
        expr: |
          max by (namespace, job) (llm_d_epp_ready_endpoints) == 0
            and sum by (namespace, job) (
              rate(llm_d_epp_request_total[2m]) or llm_d_epp_flow_control_queue_size
            ) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.job }} has requests, and no endpoint with fresh metrics."
          runbook_url: docs/reference/alerts.md#ushernoreadyendpoints

      # A mean, so that an endpoint that returns for a moment does not reset the wait.
      - alert: UsherEndpointEjected
        expr: max by (namespace, job, endpoint_name) (avg_over_time(usher_endpoint_ejected[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} keeps {{ $labels.endpoint_name }} out of use."
          runbook_url: docs/reference/alerts.md#usherendpointejected

      - alert: UsherEndpointStalled
        expr: max by (namespace, job) (usher_endpoints_set_aside{reason=~"stalled|silent"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "An endpoint of {{ $labels.job }} has stopped sending tokens."
          runbook_url: docs/reference/alerts.md#usherendpointstalled

      - alert: UsherPoolFailing
        expr: max by (namespace, job) (usher_pool_failing) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Every endpoint of {{ $labels.job }} answers with errors."
          runbook_url: docs/reference/alerts.md#usherpoolfailing

      # Negative priorities are meant to be shed.
      - alert: UsherQueueDropsRequests
        expr: |
          sum by (namespace, job, outcome) (rate(llm_d_epp_flow_control_requests_total{
            outcome=~"Rejected.*|EvictedTTL|EvictedNoEndpoints", priority!~"-.*"
          }[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The queue of {{ $labels.job }} drops requests as {{ $labels.outcome }}."
          runbook_url: docs/reference/alerts.md#usherqueuedropsrequests

      # A hold that ends because there is room is the hold at work.
      - alert: UsherHoldsRunOut
        expr: sum by (namespace, job) (rate(usher_holds_total{end=~"time_limit|expiry|no_space"}[10m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "The sessions of {{ $labels.job }} outgrow its caches, and held requests wait to their limit."
          runbook_url: docs/reference/alerts.md#usherholdsrunout

      - alert: UsherLatencyObjectivesMissed
        expr: |
          sum by (namespace, job, type) (rate(llm_d_epp_request_slo_violation_total[5m]))
            / ignoring (type) group_left
            sum by (namespace, job) (rate(llm_d_epp_request_total[5m])) > 0.1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.job }} miss their {{ $labels.type }} objective."
          runbook_url: docs/reference/alerts.md#usherlatencyobjectivesmissed

      # A whole reply's time depends on its length, which nobody knows beforehand.
      - alert: UsherLatencyPredictionsPoor
        expr: |
          histogram_quantile(0.5, sum by (namespace, job, type, le) (
            rate(usher_latency_prediction_error_ratio_bucket{type!="e2e"}[10m])
          )) > 0.5
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Most {{ $labels.type }} predictions of {{ $labels.job }} are off by more than half."
          runbook_url: docs/reference/alerts.md#usherlatencypredictionspoor

      - alert: UsherConfigReloadFailing
        expr: usher_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and runs the last good one."
          runbook_url: docs/reference/alerts.md#usherconfigreloadfailing

      - alert: UsherSharedStateDisconnected
        expr: usher_shared_state_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} routes without the other replicas' state."
          runbook_url: docs/reference/alerts.md#ushersharedstatedisconnected

      - alert: UsherKvEventsDisconnected
        expr: min by (namespace, job, endpoint_name) (usher_kv_events_connected) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} gets no KV events from {{ $labels.endpoint_name }}."
          runbook_url: docs/reference/alerts.md#usherkveventsdisconnected

      - alert: UsherTokenizerDown
        # A 400 or a 500 may be one request's fault, so it never lowers the gauge.
        expr: |
          usher_tokenizer_up == 0
          or usher_tokenizer_up
            and on (job, instance) rate(llm_d_epp_token_producer_render_failures_total[2m]) > 0
            unless on (job, instance) rate(llm_d_epp_token_producer_render_duration_seconds_count{result="success"}[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its tokenizer."
          runbook_url: docs/reference/alerts.md#ushertokenizerdown
