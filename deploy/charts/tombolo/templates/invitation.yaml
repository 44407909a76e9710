{{- if and .Values.invitation .Values.invitationSecret }}
{{- fail "give either invitation or invitationSecret, and set the other to \"\"" }}
{{- end }}
{{- if gt (len (default "" .Values.invitation)) 262144 }}
{{- fail "the invitation is over 256 KiB, so it is none: give the file that `tombolo invite` wrote" }}
{{- end }}
{{- if not .Values.invitationSecret }}
{{- $text := default "" .Values.invitation | trimPrefix "\ufeff" | replace "\r\n" "\n" | replace "\r" "\n" }}
{{- if not (trim $text) }}
{{- fail "an invitation is needed: write one with `tombolo invite NAME` on the broker, and give --set-file invitation=NAME.invitation" }}
{{- end }}
{{- $file := fromYaml $text }}
{{- if and (ne (toString $file.kind) "Invitation") (not (contains "# Tombolo invitation" $text)) }}
{{- fail "this is not a Tombolo invitation: give the file that `tombolo invite` wrote, in UTF-8, with --set-file invitation=FILE" }}
{{- end }}
{{- $summed := list $file.member $file.clusterSet $file.expires $file.namespace $file.serviceAccount (default "" $file.certificateAuthority) $file.token }}
{{- if or (not $file.broker) (ne (toString $file.checksum) (join "\n" $summed | sha256sum)) }}
{{- fail "the invitation is damaged (cut short or edited): copy it again, or write a new one with `tombolo invite`" }}
{{- end }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "tombolo.metadata" "invitation" | nindent 2 }}
data:
  invitation: {{ b64enc $text }}
{{- end }}
