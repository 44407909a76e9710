# Generated from crates/api. Do not edit.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: memberships.tombolo.dev
spec:
  group: tombolo.dev
  names:
    categories:
    - tombolo
    kind: Membership
    plural: memberships
    singular: membership
  scope: Cluster
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.index
      name: Index
      type: integer
    - jsonPath: .spec.transitRanges
      name: Transit
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A cluster's place in a Tombolo set.
        properties:
          spec:
            description: A cluster's place in the set. Only the broker's administrator can change it.
            properties:
              aliasRanges:
                default: []
                description: Reserved for showing this member's pods to clusters that use the same range.
                items:
                  format: cidr
                  type: string
                type: array
              index:
                description: Unique in the set.
                format: uint16
                maximum: 1023.0
                minimum: 1.0
                type: integer
              namespace:
                description: The namespace that speaks for this member.
                type: string
              transitRanges:
                description: Where the member's nodes take their addresses on Tombolo's devices from.
                items:
                  format: cidr
                  type: string
                type: array
            required:
            - index
            - namespace
            - transitRanges
            type: object
        required:
        - spec
        title: Membership
        type: object
    served: true
    storage: true
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations:
    helm.sh/resource-policy: keep
  name: advertisements.tombolo.dev
spec:
  group: tombolo.dev
  names:
    categories:
    - tombolo
    kind: Advertisement
    plural: advertisements
    singular: advertisement
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.cable
      name: Cable
      type: string
    - jsonPath: .spec.podRanges
      name: Pods
      type: string
    - jsonPath: .spec.version
      name: Version
      type: string
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: What a member of a Tombolo set tells the others.
        properties:
          spec:
            description: >-
              What a member tells the others. It has the member's name, in the member's
              namespace.
            properties:
              cable:
                default: wireguard
                description: What carries packets between clusters.
                enum:
                - wireguard
                - vxlan
                type: string
              clusterUid:
                default: ""
                description: >-
                  The UID of the cluster's kube-system namespace. Empty while any cluster may
                  take the name.
                type: string
              gateways:
                default: []
                items:
                  description: A gateway, as other clusters need to know it.
                  properties:
                    lanes:
                      items:
                        description: How the gateways that hold one slot in their clusters reach this gateway.
                        properties:
                          candidates:
                            description: Where to try, best first.
                            items:
                              properties:
                                address:
                                  format: ip
                                  type: string
                                port:
                                  format: uint16
                                  maximum: 65535.0
                                  minimum: 0.0
                                  type: integer
                              required:
                              - address
                              - port
                              type: object
                            type: array
                          port:
                            description: The port that the gateway listens on.
                            format: uint16
                            maximum: 65535.0
                            minimum: 0.0
                            type: integer
                          publicKey:
                            default: ""
                            description: In base64. The VXLAN cable has no use for it.
                            type: string
                          slot:
                            description: The slot of the gateways that this lane is for.
                            format: uint8
                            maximum: 255.0
                            minimum: 0.0
                            type: integer
                        required:
                        - candidates
                        - port
                        - slot
                        type: object
                      type: array
                    node:
                      type: string
                    slot:
                      format: uint8
                      maximum: 255.0
                      minimum: 0.0
                      type: integer
                    transitAddresses:
                      items:
                        format: ip
                        type: string
                      type: array
                  required:
                  - lanes
                  - node
                  - slot
                  - transitAddresses
                  type: object
                type: array
              podRanges:
                default: []
                items:
                  format: cidr
                  type: string
                type: array
              serviceRanges:
                default: []
                items:
                  format: cidr
                  type: string
                type: array
              version:
                default: ""
                description: The release of Tombolo that the member runs.
                type: string
              views:
                default: []
                description: The members that this one accepts. A pair routes once each lists the other.
                items:
                  description: The addresses under which one member sees another.
                  properties:
                    member:
                      default: ""
                      type: string
                    podRanges:
                      default: []
                      items:
                        format: cidr
                        type: string
                      type: array
                    serviceRanges:
                      default: []
                      items:
                        format: cidr
                        type: string
                      type: array
                  type: object
                type: array
            type: object
        required:
        - spec
        title: Advertisement
        type: object
    served: true
    storage: true
