{{- if dig "disruptionBudget" "enabled" true .Values.controller }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "tombolo.metadata" "controller" | nindent 2 }}
spec:
  maxUnavailable: {{ dig "disruptionBudget" "maxUnavailable" 1 .Values.controller | toJson }}
  {{- if semverCompare ">=1.27.0-0" .Capabilities.KubeVersion.Version }}
  # Controllers that the broker has refused stay unready, and must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  {{- end }}
  selector:
    matchLabels:
      {{- include "tombolo.selector" "controller" | nindent 6 }}
{{- end }}
