# Choose the components, and name your images. docs/deploying.md says how to make the secret.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: oddflow
resources: [base]
components:
  - daemonset # capture on every node
  - gpu # needs NVIDIA's device plugin, and KEDA
  # - monitoring # needs the Prometheus operator
images:
  - name: oddflow
    newName: example.org/oddflow
