apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: capture
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: capture}
  template:
    metadata:
      labels: {app.kubernetes.io/name: oddflow, app.kubernetes.io/component: capture}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{operator: Exists}] # a tainted node has traffic too
      securityContext:
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: capture
          image: oddflow:cpu
          imagePullPolicy: Always
          command: [oddflow-tap]
          args: [capture, --interface=eth0] # the nodes' interface
          envFrom:
            - configMapRef: {name: settings}
          env:
            - name: ODDFLOW_HOST # and not every address of the node
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
          ports:
            - {name: http, containerPort: 9810}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 10
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          # No limit on CPU: a throttled tap drops packets.
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            runAsUser: 0 # until oddflow-tap gives that up
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL], add: [NET_RAW, SETUID, SETGID]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: secrets
          secret:
            secretName: oddflow
            items: [{key: token, path: token}, {key: redis_url, path: redis_url}]
        - name: tmp
          emptyDir: {sizeLimit: 256Mi}
---
# A policy knows a pod on the host's network only by its node's address, and on Cilium not even by
# that. So this leaves Redis to its password. Narrow it with the component cilium or, on another
# network plugin, with `from: [{ipBlock: {cidr: YOUR-NODES}}]`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: redis-from-nodes
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: bus}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 6379}]
