# Choose the components, and name your images. docs/deploying.md says how to make the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: oddflow
resources: [base]
components:
  - daemonset # capture on every node
  # - cilium # needs Cilium; admits the nodes to Redis in place of everyone
  # - gpu # needs NVIDIA's device plugin
  # - keda # needs KEDA
  # - monitoring # needs the Prometheus operator
images:
  - name: oddflow
    newName: example.org/oddflow
