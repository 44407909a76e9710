# Some clusters admit these priorities outside kube-system only where a quota covers them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "tombolo.metadata" "critical-pods" | nindent 2 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
