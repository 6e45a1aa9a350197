{{- if and .Values.pool.matchLabels (not .Values.pool.selectorOnly) }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
{{ include "usher.metadataOf" (list . (include "usher.pool" .)) }}
spec:
  selector:
    matchLabels:
      {{- range $key, $value := .Values.pool.matchLabels }}
      {{ $key | quote }}: {{ $value | quote }}
      {{- end }}
  targetPorts:
    {{- range .Values.pool.targetPorts }}
    - number: {{ . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "usher.name" . }}
    port: { number: 9002 }
    failureMode: {{ .Values.pool.failureMode }}
{{- end }}
