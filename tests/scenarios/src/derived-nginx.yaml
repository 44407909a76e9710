apiVersion: v1
kind: Service
metadata: {name: derived-nginx}
spec:
  ports: [{name: http, port: 80}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: imported-west-nginx
  labels: {kubernetes.io/service-name: derived-nginx}
addressType: IPv4
ports: [{name: http, port: 80}]
endpoints: [{addresses: [POD_IP]}]
