image:
  # Push the archive that hack/image makes, and name it here.
  repository: usher
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# With more than one, a leader is elected and the others stand by, unless sharedState.url is given.
replicas: 1

sharedState:
  # Your Valkey or Redis, as redis://HOST:PORT or rediss://HOST:PORT. All replicas are then active.
  url: ""
  # A Secret with its password, under passwordKey.
  passwordSecretName: ""
  passwordKey: password
  # A Secret whose ca.crt signed its certificate, if the system's authorities did not.
  caSecretName: ""

pool:
  # The InferencePool's name; the release's by default.
  name: ""
  # The model servers' labels. If given, the chart makes the InferencePool; if not, apply your own.
  matchLabels: {}
  targetPorts: [8000]
  failureMode: FailClose
  # Follow the pods directly, with no InferencePool and so no CRDs. This is for envoy.enabled.
  selectorOnly: false

# none, istio, envoy-ai-gateway, agentgateway, nginx-gateway-fabric or gke
provider: none

httpRoute:
  # The Gateway to attach to. If given, the chart makes an HTTPRoute to the pool.
  gatewayName: ""
  gatewayNamespace: ""
  hostnames: []
  timeoutSeconds: 3600

# An EndpointPickerConfig, as a mapping or as text. Without one, usher's own policy runs.
# A change takes effect without a restart.
config: null

# More of usher's flags, such as {policy: usher, v: 4}.
flags: {}
env: []

# How long a stopping replica takes new requests, and how long open ones may then take to end.
drainSeconds: 30
finishSeconds: 300

# A Secret with tls.crt and tls.key for the ext_proc port; self-signed by default.
tlsSecretName: ""

metrics:
  # Have the cluster check each scraper's token. This gives usher two cluster-wide rights.
  auth: true
  serviceMonitor:
    enabled: false
    interval: 10s
    labels: {}

# Let any client choose its pod, as the conformance suite needs. Never use this in production.
conformance: false

# Envoy beside usher, for a cluster with no Gateway. Clients use the Service's port 80.
envoy:
  enabled: false
  image: envoyproxy/envoy:distroless-v1.40.2
  # "::" in an IPv6 cluster.
  address: 0.0.0.0
  concurrency: 2
  resources:
    requests: { cpu: 250m, memory: 128Mi }

resources:
  requests: { cpu: 250m, memory: 128Mi }
  limits: { memory: 2Gi }

podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile: { type: RuntimeDefault }
nodeSelector: {}
tolerations: []
affinity: {}
