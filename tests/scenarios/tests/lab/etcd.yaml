# One member of an etcd cluster that knows its peers by their clusterset names.
apiVersion: v1
kind: Service
metadata: {name: etcd}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: etcd}
  ports: [{name: client, port: 2379}, {name: peer, port: 2380}]
---
apiVersion: multicluster.x-k8s.io/v1beta1
kind: ServiceExport
metadata: {name: etcd}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: etcd}
spec:
  serviceName: etcd
  selector: {matchLabels: {app: etcd}}
  template:
    metadata: {labels: {app: etcd}}
    spec:
      nodeName: NODE
      terminationGracePeriodSeconds: 1
      containers:
        - name: etcd
          image: localhost/busybox:lab
          command:
            - /etcd
            - --name=MEMBER
            - --data-dir=/data/etcd
            - --initial-cluster=PEERS
            - --initial-advertise-peer-urls=http://OWN_NAME:2380
            - --advertise-client-urls=http://OWN_NAME:2379
            - --listen-peer-urls=http://0.0.0.0:2380
            - --listen-client-urls=http://0.0.0.0:2379
          readinessProbe: {httpGet: {port: 2379, path: /health}, periodSeconds: 1}
          volumeMounts: [{name: program, mountPath: /etcd}, {name: data, mountPath: /data}]
      volumes:
        - {name: program, hostPath: {path: "PROGRAM"}}
        - {name: data, hostPath: {path: /var/lib/etcd-member, type: DirectoryOrCreate}}
