# One trainer, and servers that follow its model through a bucket. docs/deployment.md says what to fill in.
apiVersion: v1
kind: ConfigMap
metadata:
  name: nextwatch
data:
  trainer.toml: |
    kafka.brokers = "kafka:9092"
    sources.events.topic = "events"
    storage.remote = "s3://bucket/model-1"
    metrics.host = "0.0.0.0"

    [memory]    # The limits and the volume below follow from these budgets, so raise them together.
    join = "512MiB"
    users = "1GiB"
    items = "1GiB"
    embeddings = "1GiB"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: nextwatch-trainer
spec:
  replicas: 1  # A second trainer would be refused by the bucket's lease.
  selector:
    matchLabels: { app: nextwatch-trainer }
  template:
    metadata:
      labels: { app: nextwatch-trainer }
    spec:
      enableServiceLinks: false  # They would be NEXTWATCH_ variables, like the settings.
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 300  # After a forget, a stop waits for several uploads.
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: trainer
          image: nextwatch
          args: [run, -m, /data/model-1, -c, /etc/nextwatch/trainer.toml, --set, threads=2, --json]
          envFrom:
            - secretRef: { name: nextwatch-trainer }
          ports:
            - { name: metrics, containerPort: 9464 }
          # The port opens once the model is loaded, which may mean fetching it from the bucket.
          startupProbe:
            httpGet: { path: /livez, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 180
          livenessProbe:
            httpGet: { path: /livez, port: metrics }
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: { cpu: 2, memory: 10Gi }
            limits: { memory: 10Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: settings, mountPath: /etc/nextwatch }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: settings, configMap: { name: nextwatch } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 100Gi }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: nextwatch-server
spec:
  replicas: 2
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels: { app: nextwatch-server }
  template:
    metadata:
      labels: { app: nextwatch-server }
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: server
          image: nextwatch
          # With no CPU limit, the default would be a worker for each core of the node.
          args: [serve, -m, "s3://bucket/model-1", --host, 0.0.0.0, --workers, "2", --set, threads=2, --json]
          envFrom:
            - secretRef: { name: nextwatch-server }
          ports:
            - { name: http, containerPort: 8000 }
          # /healthz fails until a model is loaded. A server that waits for one gets no traffic, but is not restarted.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /, port: http }
            initialDelaySeconds: 60
            timeoutSeconds: 5
            failureThreshold: 12
          lifecycle:
            preStop:
              sleep: { seconds: 10 }  # Requests still come until the Service has dropped the pod.
          resources:
            requests: { cpu: 2, memory: 8Gi }
            limits: { memory: 8Gi }
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: nextwatch
spec:
  selector: { app: nextwatch-server }
  ports:
    - { name: http, port: 8000, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: nextwatch-server
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app: nextwatch-server }
