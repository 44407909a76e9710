# The shape of the first Multi-Cluster Services CRDs: one version, no export spec, one IP.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: serviceexports.multicluster.x-k8s.io}
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names: {kind: ServiceExport, plural: serviceexports}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            status:
              type: object
              properties:
                conditions:
                  type: array
                  items:
                    type: object
                    required: [status, type]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: serviceimports.multicluster.x-k8s.io}
spec:
  group: multicluster.x-k8s.io
  scope: Namespaced
  names: {kind: ServiceImport, plural: serviceimports}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              required: [ports, type]
              properties:
                type: {type: string, enum: [ClusterSetIP, Headless]}
                ips: {type: array, maxItems: 1, items: {type: string}}
                sessionAffinity: {type: string}
                sessionAffinityConfig: {type: object, x-kubernetes-preserve-unknown-fields: true}
                ports:
                  type: array
                  items: {type: object, x-kubernetes-preserve-unknown-fields: true}
            status:
              type: object
              properties:
                clusters:
                  type: array
                  items: {type: object, properties: {cluster: {type: string}}}
