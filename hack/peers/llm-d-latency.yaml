# The policy of llm-d's predicted-latency guide, which predicts the time to a reply's end.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: approx-prefix-cache-producer
    parameters: { maxPrefixTokensToMatch: 262144 }
  - type: prefix-cache-affinity-filter
    parameters: { ttftSource: latencyPredictor, maxTTFTPenaltyMs: 5000 }
  - type: latency-scorer
  - type: weighted-random-picker
