{{- $balancer := default dict .Values.gateway.loadBalancer }}
{{- if $balancer.enabled }}
{{- /* The controller writes each one's EndpointSlice, with the node that holds the slot. */}}
{{- range $slot := until (int (min 4 (default (default 4 .Values.gateway.count) (len (default list .Values.gateway.nodes))))) }}
---
apiVersion: v1
kind: Service
metadata:
  name: tombolo-gateway-{{ $slot }}
  namespace: tombolo-system
  labels:
    app.kubernetes.io/name: tombolo
    tombolo.dev/slot: {{ quote $slot }}
  annotations: {{ default dict $balancer.annotations | toJson }}
spec:
  type: LoadBalancer
  {{- with $balancer.className }}
  loadBalancerClass: {{ quote . }}
  {{- end }}
  externalTrafficPolicy: Local
  ports:
    {{- if eq $.Values.cable "vxlan" }}
    - {name: vxlan, protocol: UDP, port: {{ $.Values.ports.vxlan }}}
    {{- else }}
    {{- range until 4 }}
    - {name: lane-{{ . }}, protocol: UDP, port: {{ add $.Values.ports.wireguard . }}}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
