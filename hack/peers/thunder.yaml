# Router v1.0.0's session gate over the stock scorers, with usher's longest hold. Clients must name
# their sessions in x-session-id. The times are for sessions at full size.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
  - type: agent-identity
    parameters:
      additionalSessionHeaders: [x-session-id]
  - type: thunder-agent
    parameters:
      idleLeaseSeconds: 60
      headWaitStarvationMs: 240000
  - type: queue-scorer
  - type: kv-cache-utilization-scorer
  - type: prefix-cache-scorer
flowControl:
  defaultRequestTTL: 0s
  saturationDetector: { pluginRef: thunder-agent }
  defaultPriorityBand: { fairnessPolicyRef: thunder-agent }
schedulingProfiles:
  - name: default
    plugins:
      # It outweighs the rest together, so that they place only what the gate has no place for.
      - { pluginRef: thunder-agent, weight: 8 }
      - { pluginRef: queue-scorer, weight: 2 }
      - { pluginRef: kv-cache-utilization-scorer, weight: 2 }
      - { pluginRef: prefix-cache-scorer, weight: 3 }
