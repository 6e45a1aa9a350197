{{/* Short enough to stand whole in its pods' names, from which selector mode names the Lease. */}}
{{- define "usher.name" -}}
{{- $release := .Release.Name | replace "." "-" }}
{{- if gt (len $release) 40 }}
{{- $release = printf "%s%s" (trunc 34 $release) (sha256sum $release | trunc 6) }}
{{- end }}
{{- $release }}-usher
{{- end }}

{{- define "usher.pool" -}}
{{ .Values.pool.name | default .Release.Name }}
{{- end }}

{{- define "usher.labels" -}}
app.kubernetes.io/name: usher
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root context and a name. */}}
{{- define "usher.metadataOf" -}}
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ (first .).Release.Namespace | quote }}
  labels: {{- include "usher.labels" (first .) | nindent 4 }}
{{- end }}

{{- define "usher.metadata" -}}
{{ include "usher.metadataOf" (list . (include "usher.name" .)) }}
{{- end }}

{{/* Not empty if only one of several replicas is active. */}}
{{- define "usher.elected" -}}
{{- if and (gt (int .Values.replicas) 1) (not .Values.sharedState.url) }}yes{{ end }}
{{- end }}

{{/* Not empty if ext_proc is served without TLS. */}}
{{- define "usher.plaintext" -}}
{{- if eq (toString (index .Values.flags "secure-serving")) "false" }}yes{{ end }}
{{- end }}

{{- define "usher.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
{{- end }}

{{- define "usher.validate" -}}
{{- with .Values.sharedState }}
{{- if and (not .url) (or .passwordSecretName .caSecretName) }}
{{- fail "sharedState's Secrets need sharedState.url" }}
{{- end }}
{{- end }}
{{- $makesPool := and .Values.pool.matchLabels (not .Values.pool.selectorOnly) }}
{{- if and (eq (toString .Values.flags.shadow) "true") (or $makesPool .Values.httpRoute.gatewayName .Values.envoy.enabled (gt (int .Values.replicas) 1) .Values.sharedState.url) }}
{{- fail "a shadow answers no request, so install one replica as a release of its own, with pool.name and without pool.matchLabels, httpRoute, envoy or sharedState" }}
{{- end }}
{{- if and .Values.pool.selectorOnly (not .Values.pool.matchLabels) }}
{{- fail "pool.selectorOnly needs pool.matchLabels" }}
{{- end }}
{{- if and .Values.pool.selectorOnly (or .Values.httpRoute.gatewayName (ne .Values.provider "none")) }}
{{- fail "a Gateway needs an InferencePool, so pool.selectorOnly must be false" }}
{{- end }}
{{- if and .Values.envoy.enabled (include "usher.plaintext" .) }}
{{- fail "the Envoy sidecar speaks TLS to usher, so it cannot go with secure-serving=false" }}
{{- end }}
{{- if and (include "usher.plaintext" .) (eq .Values.provider "envoy-ai-gateway") }}
{{- fail "Envoy AI Gateway always speaks TLS to its picker, so it cannot go with secure-serving=false" }}
{{- end }}
{{- end }}
