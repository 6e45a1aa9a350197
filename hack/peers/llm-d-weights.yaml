# llm-d-router's performance test: the stock scorers, and turns for prompts that match nowhere.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
  - type: approx-prefix-cache-producer
    # See llm-d-affinity.yaml for this size.
    parameters: { autoTune: false, lruCapacityPerServer: 25000, maxPrefixTokensToMatch: 100000 }
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: prefix-cache-scorer
  - type: no-hit-lru-scorer
schedulingProfiles:
  - name: default
    plugins:
      - { pluginRef: queue-scorer, weight: 2 }
      - { pluginRef: kv-cache-utilization-scorer, weight: 2 }
      - { pluginRef: prefix-cache-scorer, weight: 3 }
      - { pluginRef: no-hit-lru-scorer, weight: 2 }
