{{- $extra := dig "metrics" "podMonitor" dict .Values.AsMap }}
{{- if $extra.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: tombolo
  namespace: tombolo-system
  labels: {{ default dict $extra.labels | toJson }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tombolo}
  podMetricsEndpoints:
    - port: metrics
      relabelings:
        - {action: replace, targetLabel: job, replacement: tombolo}
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        - {action: replace, targetLabel: role, sourceLabels: [__meta_kubernetes_pod_container_name]}
{{- end }}
{{- $extra = dig "metrics" "alerts" dict .Values.AsMap }}
{{- if $extra.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: tombolo
  namespace: tombolo-system
  labels: {{ default dict $extra.labels | toJson }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- $extra = dig "metrics" "dashboard" dict .Values.AsMap }}
{{- if $extra.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: tombolo-dashboard
  namespace: tombolo-system
  labels: {{ default dict $extra.labels | toJson }}
data:
  tombolo.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
