{{- if and .Values.members (not (and .Values.url .Values.clusterSet)) }}
{{- fail "declared members need the values url and clusterSet. For a set that has members, clusterSet is in `tombolo status -o json` on any of them; for a new one, choose a name" }}
{{- end }}
{{- $holders := dict }}
{{- range $name, $member := .Values.members }}
{{- if or (not (regexMatch "^[a-z0-9]([a-z0-9-]{0,46}[a-z0-9])?$" $name)) (has $name (list "local" "all")) }}
{{- fail (printf "%q cannot name a member: use at most 48 lower-case letters, digits and dashes, with no dash at either end, and neither `local` nor `all`" $name) }}
{{- end }}
{{- $index := int $member.index }}
{{- with get $holders (toString $index) }}
{{- fail (printf "%s and %s both have the index %d: change the newer one's" . $name $index) }}
{{- end }}
{{- $_ := set $holders (toString $index) $name }}
{{- $namespace := printf "tombolo-member-%s" $name }}
{{- $account := printf "declared-%d" (int (default 1 $member.generation)) }}
{{- $transit := $member.transitRanges }}
{{- if not $transit }}
{{- $transit = list (include "tombolo.block" (dict "pool" $.Values.transitPool "size" 16384 "prefix" 18 "index" $index "name" $name)) }}
{{- end }}
{{- $aliases := $member.aliasRanges }}
{{- if not $aliases }}
{{- $aliases = list (include "tombolo.block" (dict "pool" $.Values.aliasPool "size" 65536 "prefix" 16 "index" $index "name" $name)) (printf "fd74:6f6d:%x::/48" (add 32768 $index)) }}
{{- end }}
{{- range concat $transit $aliases }}
{{- $_ := include (ternary "tombolo.checkIPv6Range" "tombolo.parseRange" (contains ":" .)) . }}
{{- end }}
---
apiVersion: tombolo.dev/v1alpha1
kind: Membership
metadata:
  name: {{ quote $name }}
  labels: {tombolo.dev/declared: "true"}
spec:
  index: {{ $index }}
  namespace: {{ $namespace }}
  transitRanges: {{ toJson $transit }}
  aliasRanges: {{ toJson $aliases }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ $account }}, namespace: {{ $namespace }}}
---
# Kubernetes adds the token and its authority. A copy of all the keys is the member's invitation.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $account }}
  namespace: {{ $namespace }}
  annotations: {kubernetes.io/service-account.name: {{ $account }}}
data:
  member: {{ b64enc $name | quote }}
  clusterSet: {{ b64enc $.Values.clusterSet | quote }}
  url: {{ trimSuffix "/" $.Values.url | b64enc | quote }}
  serviceAccount: {{ b64enc $account | quote }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tombolo-broker-reader}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: tombolo-broker-publisher, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: tombolo-broker-publisher}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $namespace }}}
---
# For this generation alone: the next one's name can be guessed.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: {{ $account }}, namespace: {{ $namespace }}}
rules:
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [{{ $account }}]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: {{ $account }}, namespace: {{ $namespace }}}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $account }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ $namespace }}}
{{- end }}
