{{- $pool := dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" (include "usher.pool" .) }}
{{- if eq .Values.provider "istio" }}
{{- /* Istio gives each pool a Service, and names it so. */}}
{{- $servers := printf "%s-ip-%s" (trunc 51 $pool.name) (sha256sum $pool.name | trunc 8) }}
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "usher.metadataOf" (list . (printf "%s-servers" (include "usher.name" .))) }}
spec:
  host: {{ $servers }}.{{ .Release.Namespace }}.svc.cluster.local
  trafficPolicy:
    # vLLM and llama.cpp close a connection after 5 idle seconds, and would take a request with it.
    connectionPool: { http: { idleTimeout: 4s } }
{{- if not (include "usher.plaintext" .) }}
---
apiVersion: networking.istio.io/v1
kind: DestinationRule
{{ include "usher.metadata" . }}
spec:
  host: {{ include "usher.name" . }}.{{ .Release.Namespace }}.svc.cluster.local
  trafficPolicy:
    # The metrics port is plaintext.
    portLevelSettings:
      - port: { number: 9002 }
        tls: { mode: SIMPLE, insecureSkipVerify: true }
{{- end }}
{{- else if and (eq .Values.provider "envoy-ai-gateway") .Values.httpRoute.gatewayName }}
# This lifts the circuit breakers toward the model servers. No policy reaches those toward usher.
apiVersion: gateway.envoyproxy.io/v1alpha1
kind: BackendTrafficPolicy
{{ include "usher.metadata" . }}
spec:
  targetRefs:
    - { group: gateway.networking.k8s.io, kind: HTTPRoute, name: {{ include "usher.name" . }} }
  circuitBreaker:
    maxConnections: 100000
    maxPendingRequests: 100000
    maxParallelRequests: 100000
{{- else if eq .Values.provider "gke" }}
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
{{ include "usher.metadata" . }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    checkIntervalSec: 2
    timeoutSec: 2
    config:
      type: HTTP
      httpHealthCheck: { requestPath: /health, port: {{ first .Values.pool.targetPorts }} }
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
{{ include "usher.metadata" . }}
spec:
  targetRef: {{ toJson $pool }}
  default:
    timeoutSec: {{ .Values.httpRoute.timeoutSeconds }}
{{- end }}
