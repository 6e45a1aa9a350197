{{- with .Values.httpRoute }}
{{- if .gatewayName }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
{{ include "usher.metadata" $ }}
spec:
  parentRefs:
    - name: {{ .gatewayName | quote }}
      namespace: {{ .gatewayNamespace | default $.Release.Namespace | quote }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: { type: PathPrefix, value: / }
      {{- if eq $.Values.provider "nginx-gateway-fabric" }}
      # These name hosts for a pod's sidecar to call, and NGINX ignores usher's removal of them.
      filters:
        - type: RequestHeaderModifier
          requestHeaderModifier:
            remove:
              - x-llm-d-prefiller-host-port
              - x-llm-d-encoder-hosts-ports
              - x-llm-d-kv-cache-source-host-port
              - x-prefiller-host-port
              - x-encoder-hosts-ports
              - x-kv-cache-source-host-port
              - x-data-parallel-host-port
      {{- end }}
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "usher.pool" $ | quote }}
      {{- /* GKE takes its time-out from the backend policy, and NGINX from its proxy settings. */}}
      {{- if not (has $.Values.provider (list "gke" "nginx-gateway-fabric")) }}
      timeouts: { request: {{ .timeoutSeconds }}s }
      {{- end }}
{{- end }}
{{- end }}
