{{- include "usher.validate" . }}
{{- $isElected := not (empty (include "usher.elected" .)) }}
{{- $secrets := dict "tls" .Values.tlsSecretName "store-password" .Values.sharedState.passwordSecretName "store-ca" .Values.sharedState.caSecretName }}
apiVersion: apps/v1
kind: Deployment
{{ include "usher.metadata" . }}
spec:
  replicas: {{ .Values.replicas }}
  strategy:
    rollingUpdate:
      maxSurge: {{ ternary "100%" 1 (empty .Values.sharedState.url) }}
      {{- /* Only the leader is ready, so an update that kept it until others were would never end. */}}
      maxUnavailable: {{ ternary "100%" 0 $isElected }}
  selector:
    matchLabels: {{- include "usher.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "usher.labels" . | nindent 8 }}
      annotations: {{ toJson .Values.podAnnotations }}
    spec:
      serviceAccountName: {{ include "usher.name" . }}
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds .Values.finishSeconds }}
      securityContext: {{ toJson .Values.podSecurityContext }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      containers:
        - name: usher
          image: {{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            {{- if .Values.pool.selectorOnly }}
            {{- $terms := list }}
            {{- range $key, $value := .Values.pool.matchLabels }}
            {{- $terms = append $terms (printf "%s=%v" $key $value) }}
            {{- end }}
            - {{ printf "--endpoint-selector=%s" (join "," $terms) | quote }}
            - --endpoint-target-ports={{ join "," .Values.pool.targetPorts }}
            {{- else }}
            - --pool-name={{ include "usher.pool" . }}
            {{- end }}
            - --pool-namespace={{ .Release.Namespace }}
            - --log-format=json
            - --drain-timeout={{ .Values.drainSeconds }}s
            - --metrics-endpoint-auth={{ .Values.metrics.auth }}
            {{- if .Values.config }}
            - --config-file=/config/config.yaml
            {{- end }}
            {{- if $isElected }}
            - --ha-enable-leader-election
            {{- end }}
            {{- with .Values.sharedState }}
            {{- if .url }}
            - {{ printf "--shared-state=%s" .url | quote }}
            {{- end }}
            {{- if .passwordSecretName }}
            - {{ printf "--shared-state-password-file=/store-password/%s" .passwordKey | quote }}
            {{- end }}
            {{- if .caSecretName }}
            - --shared-state-ca-file=/store-ca/ca.crt
            {{- end }}
            {{- end }}
            {{- if include "usher.plaintext" . }}
            - --secure-serving=false
            {{- else if .Values.tlsSecretName }}
            - --cert-path=/tls
            - --enable-cert-reload
            {{- end }}
            {{- if .Values.conformance }}
            - --conformance
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            {{- /* JSON keeps a large number from turning into 1e+06. */}}
            - {{ printf "--%s=%s" $flag (ternary $value (toJson $value) (kindIs "string" $value)) | quote }}
            {{- end }}
          env:
            - name: POD_NAME
              valueFrom: { fieldRef: { fieldPath: metadata.name } }
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: grpc, containerPort: 9002 }
            - { name: grpc-health, containerPort: 9003 }
            - { name: metrics, containerPort: 9090 }
          livenessProbe:
            grpc: { port: 9003, service: liveness }
            periodSeconds: 10
          readinessProbe:
            grpc: { port: 9003, service: readiness }
            periodSeconds: 2
          resources: {{ toJson .Values.resources }}
          {{- include "usher.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            {{- range $name, $secret := $secrets }}
            {{- if $secret }}
            - { name: {{ $name }}, mountPath: /{{ $name }}, readOnly: true }
            {{- end }}
            {{- end }}
      {{- if .Values.envoy.enabled }}
      # As a sidecar container, Envoy is stopped only after usher has drained.
      initContainers:
        - name: envoy
          restartPolicy: Always
          image: {{ .Values.envoy.image | quote }}
          args: [--config-path, /config/envoy.yaml, --concurrency, {{ .Values.envoy.concurrency | quote }}, --disable-hot-restart, --log-level, warn]
          ports:
            - { name: http, containerPort: 8800 }
          readinessProbe:
            tcpSocket: { port: 8800 }
            periodSeconds: 2
          resources: {{ toJson .Values.envoy.resources }}
          {{- include "usher.containerSecurity" . | nindent 10 }}
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
      {{- end }}
      volumes:
        - name: config
          configMap: { name: {{ include "usher.name" . }} }
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - name: {{ $name }}
          secret: { secretName: {{ $secret | quote }} }
        {{- end }}
        {{- end }}
