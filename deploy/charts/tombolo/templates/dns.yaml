{{- if .Values.services.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "tombolo.metadata" "dns" | nindent 2 }}
spec:
  {{- with .Values.services.dns.clusterIP }}
  clusterIP: {{ quote . }}
  {{- end }}
  selector:
    {{- include "tombolo.selector" "controller" | nindent 4 }}
  ports:
    - {name: dns, port: 53, targetPort: 5353, protocol: UDP}
    - {name: dns-tcp, port: 53, targetPort: 5353, protocol: TCP}
{{- end }}
