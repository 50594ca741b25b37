apiVersion: apps/v1
kind: Deployment
metadata:
  name: redis
spec:
  strategy: {type: Recreate} # two at once would be two buses
  selector:
    matchLabels: {app.kubernetes.io/name: redis, app.kubernetes.io/component: bus}
  template:
    metadata:
      labels: {app.kubernetes.io/name: redis, app.kubernetes.io/component: bus}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7.4
          imagePullPolicy: Always
          # It holds packets, so it saves nothing to disk. The roles send again what it loses.
          command: [redis-server, /secrets/redis.conf]
          args: [--save, "", --maxmemory, 2gb, --maxmemory-policy, noeviction]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
            periodSeconds: 2
          livenessProbe:
            exec: {command: [redis-cli, ping]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      volumes:
        - name: secrets
          secret:
            secretName: oddflow
            items: [{key: redis.conf, path: redis.conf}]
---
apiVersion: v1
kind: Service
metadata:
  name: redis
spec:
  selector: {app.kubernetes.io/name: redis, app.kubernetes.io/component: bus}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
