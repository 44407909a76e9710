{{ include "tombolo.account" "controller" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "tombolo.metadata" "controller" | nindent 2 }}
rules:
  - apiGroups: [tombolo.dev]
    resources: [localclusters, peerclusters, transitnodes, gatewaynodes]
    verbs: [list, watch, create, update, patch, delete]
  - apiGroups: [tombolo.dev]
    resources: [localclusters/status, peerclusters/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [tombolo-settings]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tombolo-invitation]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [tombolo-credential]
    verbs: [get, list, watch, create, patch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
  # A dry run, to learn the service range where there is no ServiceCIDR API.
  - apiGroups: [""]
    resources: [services]
    verbs: [get, create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tombolo-controller
rules:
  # Patching sets and removes the gateway label.
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch{{ if or .Values.gateway.count .Values.gateway.nodes }}, patch{{ end }}]
  # Its UID identifies the cluster.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [kubeadm-config]
    verbs: [get]
  # No remote range may cover the API server.
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    resourceNames: [kubernetes]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [servicecidrs]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: tombolo-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tombolo-controller}
subjects:
  - {kind: ServiceAccount, name: tombolo-controller, namespace: tombolo-system}
