apiVersion: v2
name: usher
description: An endpoint picker for one InferencePool
version: 0.1.0
appVersion: 0.1.0
# For gRPC probes and sidecar containers.
kubeVersion: ">=1.29.0-0"
