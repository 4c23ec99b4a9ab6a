# The example pipelines on a Prefect server, beside a Dask cluster with two workers:
#
#   docker compose -f deploy/compose.yaml up --build
#   docker compose -f deploy/compose.yaml exec serve \
#     prefect deployment run 'ingest/reviews' -p scheduler=tcp://scheduler:8786 --watch
#
# Neither Prefect nor Dask asks for a login. So only the UI's port is published, and only on loopback.

name: shardmill

x-node: &node
  image: shardmill
  pull_policy: never
  init: true
  restart: unless-stopped
  environment: &environment
    PREFECT_API_URL: http://prefect:4200/api
    # Taken from your shell, if set there.
    AWS_ACCESS_KEY_ID:
    AWS_SECRET_ACCESS_KEY:
    AWS_SESSION_TOKEN:
    AWS_DEFAULT_REGION:
    AWS_ENDPOINT_URL:
    AZURE_STORAGE_CONNECTION_STRING:
    HF_TOKEN:
  volumes: ["datasets:/pipelines/datasets"]

services:
  prefect:
    image: shardmill
    build: { context: .., dockerfile: deploy/Dockerfile, args: { EXTRAS: "${EXTRAS:-}" } }
    restart: unless-stopped
    command: [prefect, server, start, --host, 0.0.0.0, --port, "4200"]
    environment:
      PREFECT_UI_API_URL: http://127.0.0.1:4200/api
      # So that --watch shows a run's log.
      PREFECT_SERVER_LOGS_STREAM_OUT_ENABLED: "true"
      PREFECT_SERVER_LOGS_STREAM_PUBLISHING_ENABLED: "true"
    ports: ["127.0.0.1:4200:4200"]
    volumes: ["prefect:/var/lib/prefect"]
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:4200/api/health')"]
      interval: 5s
      start_period: 120s

  serve:
    <<: *node
    command: [shardmill, serve, pipelines.yaml]
    environment:
      <<: *environment
      PREFECT_RUNNER_SERVER_ENABLE: "true" # For the health check, on the container's own loopback.
      PREFECT_RUNNER_SERVER_HOST: 127.0.0.1
      PREFECT_RUNNER_SERVER_PORT: "8080"
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/health')"]
      start_period: 60s
    depends_on: { prefect: { condition: service_healthy } }

  scheduler:
    <<: *node
    command: [dask, scheduler, --host, 0.0.0.0, --port, "8786", --dashboard-address, "127.0.0.1:0"]

  worker:
    <<: *node
    command: [dask, worker, "tcp://scheduler:8786", --nthreads, "1", --dashboard-address, "127.0.0.1:0"]
    deploy: { replicas: 2 }

volumes:
  datasets:
  prefect:
