apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: roles
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: oddflow}
  podMetricsEndpoints:
    - port: http
      authorization:
        credentials: {name: oddflow, key: token}
      relabelings:
        - {targetLabel: job, replacement: oddflow}
        - {targetLabel: role, sourceLabels: [__meta_kubernetes_pod_container_name]}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: sidecars
spec:
  # Whatever is scraped gets the token, so name only namespaces that have it already.
  namespaceSelector:
    matchNames: [your-application]
  selector:
    matchLabels: {oddflow/capture: "true"}
  podMetricsEndpoints:
    - port: oddflow
      authorization:
        credentials: {name: oddflow, key: token}
      relabelings:
        - {targetLabel: job, replacement: oddflow}
        - {targetLabel: role, replacement: capture}
