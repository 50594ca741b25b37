apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: oddflow:cpu
          imagePullPolicy: Always
          args: [worker]
          envFrom:
            - configMapRef: {name: settings}
          env:
            # Or it would start a thread for each core of the node.
            - name: NUMBA_NUM_THREADS
              valueFrom: {resourceFieldRef: {resource: limits.cpu}}
          ports:
            - {name: http, containerPort: 9810}
          # The port opens when the model is warm.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {cpu: "4", memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: oddflow
            items: [{key: token, path: token}, {key: redis_url, path: redis_url}]
        - name: tmp
          emptyDir: {sizeLimit: 2Gi}
