# One, because its state folder has the alerts and what was learned. A StatefulSet never runs a pod
# beside its successor, and always gives it the same volume.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: gateway
spec:
  replicas: 1
  serviceName: gateway
  selector:
    matchLabels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: gateway}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # a service named oddflow would set ODDFLOW_PORT
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: gateway
          image: oddflow:cpu
          imagePullPolicy: Always
          args: [gateway]
          envFrom:
            - configMapRef: {name: settings}
          env:
            # Or training would start a thread for each core of the node.
            - name: NUMBA_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
            - name: OMP_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          # Not /readyz: the console and the alerts must stay in reach while no worker is.
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {cpu: "2", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: state, mountPath: /var/lib/oddflow}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: oddflow
            items: [{key: token, path: token}, {key: redis_url, path: redis_url}]
        - name: tmp # uploads wait here
          emptyDir: {}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  # Another replica would have a folder of its own, with no history, and would only stand by.
  selector:
    app.kubernetes.io/name: oddflow
    app.kubernetes.io/component: gateway
    statefulset.kubernetes.io/pod-name: gateway-0
  ports:
    - {name: http, port: 8000, targetPort: http}
