# Scales a model server, from zero, on the requests that usher holds or has sent to it.
# usher needs the flowControl gate, and a noEndpointRequestTTL longer than a cold start.
# The names are those of the chart's release `llama` in `default`. See docs/reference/monitoring.md.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: llama
  namespace: default
spec:
  scaleTargetRef:
    name: llama # The model server's Deployment, not usher's.
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 5
  cooldownPeriod: 600
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # An empty pool that has had no request has neither gauge, so the last term gives its 0.
        # The result is then empty only if usher is not scraped, which must not read as idle.
        query: |
          sum(
            llm_d_epp_flow_control_queue_size{namespace="default", job="llama-usher"}
            or llm_d_epp_inflight_requests{namespace="default", job="llama-usher", producer_name="inflight-load-producer"}
            or 0 * llm_d_epp_info{namespace="default", job="llama-usher"}
          )
        ignoreNullValues: "false"
        # Requests for each pod. Keep it under the detector's maxConcurrency, so that pods are
        # added before requests queue.
        threshold: "48"
        activationThreshold: "0"
    # Agent sessions need room in the caches while they pause, when no request shows them.
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: max(usher_endpoints_needed{namespace="default", job="llama-usher"})
        ignoreNullValues: "false"
        threshold: "0.85"
