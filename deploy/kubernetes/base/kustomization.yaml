apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - redis.yaml
  - gateway.yaml
  - worker.yaml
  - network-policy.yaml
configMapGenerator:
  # Every role gets these. Add your own settings, such as ODDFLOW_HOME_NET.
  - name: settings
    literals:
      - ODDFLOW_REDIS_FILE=/secrets/redis_url
      - ODDFLOW_TOKEN_FILE=/secrets/token
      - ODDFLOW_METRICS_PORT=9810
      - ODDFLOW_FLOW_LOG_MIB=6144 # of the gateway's volume of 10 GiB
