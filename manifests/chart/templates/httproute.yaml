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
      backendRefs:
        - group: inference.networking.k8s.io
          kind: InferencePool
          name: {{ include "usher.pool" $ | quote }}
      {{- /* GKE takes its time-out from the backend policy. */}}
      {{- if ne $.Values.provider "gke" }}
      timeouts: { request: {{ .timeoutSeconds }}s }
      {{- end }}
{{- end }}
{{- end }}
