# `shardmill serve` and a Dask cluster, reporting to a Prefect server that you already run.
# Set the image, the API's URL and the buckets below. Then:
#
#   kubectl create secret generic shardmill \
#     --from-literal AWS_ACCESS_KEY_ID=... --from-literal AWS_SECRET_ACCESS_KEY=...
#   kubectl apply -f deploy/kubernetes.yaml

apiVersion: v1
kind: ConfigMap
metadata: { name: shardmill-pipelines }
data:
  pipelines.yaml: |
    pipelines:
      corpus:
        sources: [s3://raw/corpus]
        dataset: s3://data/corpus
        scheduler: tcp://shardmill-scheduler:8786
        cron: "30 2 * * *"
        settle: 10m
        timeout: 6h
        max_rejected_shards: 3
        verify: { cron: "0 4 * * sun" }
        gc: { cron: "0 5 * * sun" }
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: shardmill-serve }
spec:
  strategy: { type: Recreate } # Otherwise two versions of the pipelines file would be served concurrently.
  selector: { matchLabels: { app: shardmill, role: serve } }
  template:
    metadata: { labels: { app: shardmill, role: serve } }
    spec:
      containers:
        - name: serve
          image: shardmill:0.1.0
          args: [shardmill, serve, /pipelines/pipelines.yaml]
          env:
            - { name: PREFECT_API_URL, value: "http://prefect-server:4200/api" }
            # This server can also stop the runner, so it stays on the pod's own loopback.
            - { name: PREFECT_RUNNER_SERVER_ENABLE, value: "true" }
            - { name: PREFECT_RUNNER_SERVER_HOST, value: 127.0.0.1 }
          startupProbe:
            exec: &health
              command: [python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
            timeoutSeconds: 10
            failureThreshold: 30
          livenessProbe: { exec: *health, periodSeconds: 30, timeoutSeconds: 10, failureThreshold: 5 }
          envFrom: [{ secretRef: { name: shardmill } }]
          volumeMounts: [{ name: pipelines, mountPath: /pipelines }]
          resources: { requests: { cpu: 500m, memory: 1Gi } }
      volumes: [{ name: pipelines, configMap: { name: shardmill-pipelines } }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: shardmill-scheduler }
spec:
  strategy: { type: Recreate }
  selector: { matchLabels: { app: shardmill, role: scheduler } }
  template:
    metadata: { labels: { app: shardmill, role: scheduler } }
    spec:
      containers:
        - name: scheduler
          image: shardmill:0.1.0
          args: [dask, scheduler, --dashboard-address, "127.0.0.1:0"]
          readinessProbe: { tcpSocket: { port: 8786 } }
          livenessProbe: { tcpSocket: { port: 8786 }, initialDelaySeconds: 60, periodSeconds: 30 }
          resources: { requests: { cpu: 500m, memory: 1Gi } }
---
apiVersion: v1
kind: Service
metadata: { name: shardmill-scheduler }
spec:
  selector: { app: shardmill, role: scheduler }
  ports: [{ port: 8786 }]
---
apiVersion: apps/v1
kind: Deployment
metadata: { name: shardmill-worker }
spec:
  replicas: 4
  selector: { matchLabels: { app: shardmill, role: worker } }
  template:
    metadata: { labels: { app: shardmill, role: worker } }
    spec:
      containers:
        - name: worker
          image: shardmill:0.1.0
          args: [dask, worker, "tcp://shardmill-scheduler:8786", --nthreads=1, --memory-limit=2GiB, --worker-port=8788]
          livenessProbe: { tcpSocket: { port: 8788 }, initialDelaySeconds: 60, periodSeconds: 30 }
          envFrom: [{ secretRef: { name: shardmill } }]
          # A transform's module can go into the ConfigMap too.
          volumeMounts: [{ name: pipelines, mountPath: /pipelines }]
          resources: { requests: { cpu: "1", memory: 2Gi }, limits: { memory: 2Gi } }
      volumes: [{ name: pipelines, configMap: { name: shardmill-pipelines } }]
---
# Any client that reaches Dask can run code on it, so only these pods may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: { name: shardmill }
spec:
  podSelector: { matchLabels: { app: shardmill } }
  ingress: [{ from: [{ podSelector: { matchLabels: { app: shardmill } } }] }]
