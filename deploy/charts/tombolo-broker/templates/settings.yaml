{{- if ne .Release.Namespace "tombolo-broker" }}
{{- fail "the broker lives in the namespace tombolo-broker: give --namespace tombolo-broker --create-namespace" }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: tombolo-broker
  namespace: {{ .Release.Namespace }}
data:
  version: {{ .Chart.AppVersion | quote }}
  url: {{ .Values.url | quote }}
  transitPool: {{ .Values.transitPool | quote }}
  aliasPool: {{ .Values.aliasPool | quote }}
  {{- with .Values.clusterSet }}
  clusterSet: {{ quote . }}
  {{- end }}
