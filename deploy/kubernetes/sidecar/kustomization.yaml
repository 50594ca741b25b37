# For your application's own kustomization. It adds capture to each Deployment with this label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: capture.yaml
    target:
      kind: Deployment
      labelSelector: oddflow/capture=true
