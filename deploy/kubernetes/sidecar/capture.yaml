apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        oddflow/capture: "true"
    spec:
      initContainers:
        - name: oddflow
          restartPolicy: Always # starts before the application, and stops after it
          image: oddflow:cpu
          imagePullPolicy: Always
          command: [oddflow-tap]
          args: [capture, --interface=eth0, --metrics-port=9810]
          env:
            - name: ODDFLOW_REDIS
              valueFrom: {secretKeyRef: {name: oddflow, key: redis_url}}
            - name: ODDFLOW_TOKEN
              valueFrom: {secretKeyRef: {name: oddflow, key: token}}
          ports:
            - {name: oddflow, containerPort: 9810}
          # A startup or readiness probe would make the application wait for oddflow.
          livenessProbe:
            httpGet: {path: /healthz, port: 9810}
            initialDelaySeconds: 300
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 100m, memory: 384Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0 # until oddflow-tap gives that up
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_RAW, SETUID, SETGID]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: oddflow-tmp, mountPath: /tmp}
      volumes:
        - name: oddflow-tmp
          emptyDir: {sizeLimit: 256Mi}
