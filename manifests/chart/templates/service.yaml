apiVersion: v1
kind: Service
{{ include "usher.metadata" . }}
spec:
  selector: {{- include "usher.labels" . | nindent 4 }}
  ports:
    - name: grpc-ext-proc
      port: 9002
      appProtocol: {{ if include "usher.plaintext" . }}kubernetes.io/h2c{{ else }}http2{{ end }}
    - name: http-metrics
      port: 9090
    {{- if .Values.envoy.enabled }}
    - name: http
      port: 80
      targetPort: 8800
    {{- end }}
