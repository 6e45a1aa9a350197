apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- {name: h, type: priority-holdback-policy, parameters: {domain: explicit, ceilings: {-1: 0.5, 9: 1}}}
- {name: m, type: max-saturation-detector, parameters: {detectors: [c], stages: {c: [decode]}}}
- {name: c, type: concurrency-detector, parameters: {failOpen: true}}
- {type: redis-syncer, parameters: {address: "valkey:6379", db: 1, stateTTL: 2s}}
- type: request-attribute-reporter
  parameters:
    attributes:
    - key: {name: cost}
      expression: "int(usage.prompt_tokens * 0.5) + ([1, 2].exists(n, n > 1) ? size('ab') : -1)"
      condition: has(usage.prompt_tokens_details) && usage["total_tokens"] >= 1e1
flowControl: {usageLimitPolicyPluginRef: h, saturationDetector: {pluginRef: m}}
