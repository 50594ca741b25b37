apiVersion: cilium.io/v2
kind: CiliumNetworkPolicy
metadata:
  name: redis-from-nodes
spec:
  endpointSelector:
    matchLabels: {app.kubernetes.io/component: bus}
  ingress:
    - fromEntities: [host, remote-node]
      toPorts:
        - ports: [{port: "6379", protocol: TCP}]
