{{- /* iptables-legacy needs NET_RAW, and the host's lock file. */}}
{{- include "tombolo.nodeDaemon" (dict
  "root" .
  "name" "route-agent"
  "values" .Values.routeAgent
  "healthPort" .Values.ports.routeAgentHealth
  "reports" "transitnodes"
  "nodeSelector" dict
  "capabilities" (list "NET_ADMIN" "NET_RAW")
  "hostPaths" (list (dict "name" "xtables-lock" "path" "/run/xtables.lock" "type" "FileOrCreate"))) }}
