{{- if .Values.metrics.serviceMonitor.enabled }}
{{- $reader := printf "%s-metrics" (include "usher.name" .) }}
{{- $clusterName := printf "%s:%s" .Release.Namespace $reader }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "usher.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{ merge (include "usher.labels" . | fromYaml) .Values.metrics.serviceMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "usher.labels" . | nindent 6 }}
  endpoints:
    - port: http-metrics
      interval: {{ .Values.metrics.serviceMonitor.interval }}
      {{- if .Values.metrics.auth }}
      authorization:
        credentials: { name: {{ $reader }}, key: token }
---
# Prometheus gets a token that can read /metrics and nothing else.
apiVersion: v1
kind: ServiceAccount
{{ include "usher.metadataOf" (list . $reader) }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
{{ include "usher.metadataOf" (list . $reader) }}
  annotations:
    kubernetes.io/service-account.name: {{ $reader }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterName | quote }}
rules:
  - { nonResourceURLs: [/metrics], verbs: [get] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterName | quote }}
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterName | quote }} }
subjects:
  - { kind: ServiceAccount, name: {{ $reader }}, namespace: {{ .Release.Namespace | quote }} }
      {{- end }}
{{- end }}
