# usher's own policy, with the latency predictor running only to be measured.
apiVersion: llm-d.ai/v1
kind: EndpointPickerConfig
plugins:
  - type: predicted-latency-producer
    parameters: { streamingMode: true }
