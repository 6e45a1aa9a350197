# Prometheus alert rules for usher. docs/monitoring.md says what to do about each.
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

      # A mean, so that an endpoint that returns for a moment does not reset the wait.
      - alert: UsherEndpointEjected
        expr: max by (namespace, job, endpoint_name) (avg_over_time(usher_endpoint_ejected[5m])) > 0.5
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} keeps {{ $labels.endpoint_name }} out of use."

      - alert: UsherEndpointStalled
        expr: max by (namespace, job) (usher_endpoints_set_aside{reason=~"stalled|silent"}) > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "An endpoint of {{ $labels.job }} has stopped sending tokens."

      - alert: UsherPoolFailing
        expr: max by (namespace, job) (usher_pool_failing) > 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Every endpoint of {{ $labels.job }} answers with errors."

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

      - alert: UsherConfigReloadFailing
        expr: usher_config_last_reload_successful == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} refused its config file, and runs the last good one."

      - alert: UsherSharedStateDisconnected
        expr: usher_shared_state_connected == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} routes without the other replicas' state."

      - alert: UsherKvEventsDisconnected
        expr: min by (namespace, job, endpoint_name) (usher_kv_events_connected) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.job }} gets no KV events from {{ $labels.endpoint_name }}."

      - alert: UsherTokenizerDown
        expr: usher_tokenizer_up == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot use its tokenizer."
