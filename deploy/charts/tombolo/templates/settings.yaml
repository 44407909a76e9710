{{- if ne .Release.Namespace "tombolo-system" }}
{{- fail "Tombolo lives in the namespace tombolo-system: give --namespace tombolo-system --create-namespace" }}
{{- end }}
{{- $pods := default list .Values.podCIDRs }}
{{- $services := default list .Values.serviceCIDRs }}
{{- $byte := "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])" }}
{{- $range := printf "^((%s\\.){3}%s/(3[0-2]|[12]?[0-9])|[0-9a-fA-F]*:[0-9a-fA-F:]+/[0-9]{1,3})$" $byte $byte }}
{{- range concat $pods $services }}
{{- if not (regexMatch $range .) }}
{{- fail (printf "%q in podCIDRs or serviceCIDRs is not an address range: write it like 10.244.0.0/16" .) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "tombolo.metadata" "settings" | nindent 2 }}
  {{- if .Values.leave }}
  annotations:
    tombolo.dev/leave: "true"
  {{- end }}
data:
  settings.json: |
    {{- dict
      "cable" .Values.cable
      "mtu" .Values.mtu
      "hashOnPorts" .Values.hashOnPorts
      "ports" (pick .Values.ports "nodes" "vxlan" "wireguard")
      "podCIDRs" $pods
      "serviceCIDRs" $services
      "gateway" (dict "nodes" (default list .Values.gateway.nodes) "count" .Values.gateway.count)
      | toPrettyJson | nindent 4 }}
