# Nothing reaches a pod here but what a policy names. Components add their own.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: closed
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: bus}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: oddflow}
        # Sidecars, from the namespaces that you have labelled for it.
        - namespaceSelector:
            matchLabels: {oddflow/capture: "true"}
          podSelector:
            matchLabels: {oddflow/capture: "true"}
      ports: [{port: 6379}]
---
# Label the namespaces of Prometheus, your ingress and other callers. They still need the token.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: http
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: oddflow}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {oddflow/client: "true"}
      ports: [{port: 8000}, {port: 9810}]
