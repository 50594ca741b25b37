apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 1 # with no worker, nothing is queued to scale up on
  maxReplicaCount: 4
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # A worker compiles before it helps, so a burst does not get one.
        scaleUp:
          stabilizationWindowSeconds: 60
          policies: [{type: Pods, value: 1, periodSeconds: 120}]
        scaleDown:
          stabilizationWindowSeconds: 600
  # A finished batch is deleted, so a stream's length is its lag plus the batches in work. That
  # stands in for lagCount: Redis cannot tell a group's lag once entries are deleted out of order.
  triggers:
    - type: redis-streams
      name: tap
      authenticationRef: {name: redis}
      metadata:
        address: redis.oddflow.svc:6379
        stream: "{oddflow}:queue:tap"
        streamLength: "4"
    # An upload or a file keeps three batches there for each worker.
    - type: redis-streams
      name: upload
      authenticationRef: {name: redis}
      metadata:
        address: redis.oddflow.svc:6379
        stream: "{oddflow}:queue:upload"
        streamLength: "2"
    - type: redis-streams
      name: file
      authenticationRef: {name: redis}
      metadata:
        address: redis.oddflow.svc:6379
        stream: "{oddflow}:queue:file"
        streamLength: "2"
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: redis
spec:
  secretTargetRef:
    - {parameter: password, name: oddflow, key: redis_password}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis-from-keda
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: bus}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: keda}
      ports: [{port: 6379}]
