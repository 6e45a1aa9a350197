# The latency policy of Router v1.0.0's chart, in streaming mode, for requests that state objectives.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: predicted-latency-producer
    parameters: { streamingMode: true }
  - type: prefix-cache-affinity-filter
    name: strict
    parameters: { affinityThreshold: 0.99, ttftSource: latencyPredictor, maxTTFTPenaltyMs: 5000 }
  - type: slo-headroom-tier-filter
  - type: prefix-cache-affinity-filter
    name: loose
    parameters: { ttftSource: latencyPredictor, maxTTFTPenaltyMs: 5000 }
  - type: latency-scorer
  - type: weighted-random-picker
  - type: latency-slo-admitter
