# What Karmada would have propagated to a member.
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceExport
metadata:
  name: nginx
  labels: {propagationpolicy.karmada.io/name: nginx}
---
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceImport
metadata:
  name: nginx
  annotations: {work.karmada.io/name: nginx}
spec:
  type: ClusterSetIP
  ports: [{name: http, port: 80, protocol: TCP}]
---
apiVersion: v1
kind: Service
metadata: {name: nginx}
spec:
  ports: [{port: 80}]
