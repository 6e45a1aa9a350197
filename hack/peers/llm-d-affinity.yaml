# llm-d's optimized-baseline guide.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: approx-prefix-cache-producer
    # The Go picker keeps as many blocks of 64 tokens as the pod has of 16, so its index is four
    # times the cache. This is that size for 400,000 tokens.
    parameters: { autoTune: false, lruCapacityPerServer: 25000 }
  - type: inflight-load-producer
  - type: prefix-cache-affinity-filter
  - type: token-load-scorer
