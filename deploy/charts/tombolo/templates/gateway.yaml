{{- /* The embedded engine needs TUN, and `wg show` on the node needs its sockets. */}}
{{- include "tombolo.nodeDaemon" (dict
  "root" .
  "name" "gateway"
  "values" .Values.gateway
  "healthPort" .Values.ports.gatewayHealth
  "reports" "gatewaynodes"
  "nodeSelector" (dict "tombolo.dev/gateway" "true")
  "capabilities" (list "NET_ADMIN")
  "hostPaths" (list
    (dict "name" "tun" "path" "/dev/net/tun" "type" "CharDevice")
    (dict "name" "wireguard" "path" "/var/run/wireguard" "type" "DirectoryOrCreate"))) }}
