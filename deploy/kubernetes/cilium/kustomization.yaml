# Goes after the component daemonset, whose policy it narrows.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [nodes.yaml]
patches:
  # Emptied and not left out, since `kubectl apply` would leave the wide one in the cluster.
  - target: {kind: NetworkPolicy, name: redis-from-nodes}
    patch: '[{"op": "remove", "path": "/spec/ingress"}]'
