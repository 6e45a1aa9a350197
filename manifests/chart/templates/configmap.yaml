apiVersion: v1
kind: ConfigMap
{{ include "usher.metadata" . }}
data:
  {{- with .Values.config }}
  config.yaml: {{ ternary . (toYaml .) (kindIs "string" .) | quote }}
  {{- end }}
  {{- if .Values.envoy.enabled }}
  {{- $everywhere := printf "address: %q, ipv4_compat: %t, port_value: 8800" .Values.envoy.address (contains ":" .Values.envoy.address) }}
  envoy.yaml: |
    {{- .Files.Get "files/envoy.yaml" | replace "address: 127.0.0.1, port_value: 8800" $everywhere | nindent 4 }}
  {{- end }}
