apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  # A new pod could wait for ever for the GPU that the old one holds.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    spec:
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: oddflow:cuda
          args: [worker, --device=cuda]
          resources:
            requests: {memory: 4Gi}
            limits: {memory: 8Gi, nvidia.com/gpu: 1}
