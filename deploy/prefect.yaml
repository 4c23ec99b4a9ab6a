# The scheduled deployments for a work pool. With shardmill[flows] installed where its runs start:
#
#   prefect work-pool create shardmill --type process
#   prefect deploy --all --prefect-file deploy/prefect.yaml
#   prefect worker start --pool shardmill
#
# Replace the bucket URLs first. For a Docker or Kubernetes pool, add to work_pool:
#   job_variables: { image: YOUR-IMAGE }

name: shardmill

# The flows come with the package, so there is no code to pull. Transforms are found from this directory.
pull:
  - prefect.deployments.steps.set_working_directory:
      directory: .

definitions:
  common: &common
    name: corpus
    tags: [shardmill]
    work_pool: { name: shardmill }
    concurrency_limit: 1
  dataset: &dataset s3://data/corpus

deployments:
  - <<: *common
    entrypoint: shardmill.flows.ingest
    schedules: [{ cron: "30 2 * * *", timezone: UTC }]
    parameters:
      sources: [s3://raw/corpus]
      dataset: *dataset
      max_rejected_shards: 3
      retries: 2

  - <<: *common
    entrypoint: shardmill.flows.verify
    schedules: [{ cron: "0 4 * * sun", timezone: UTC }]
    parameters: { dataset: *dataset }

  - <<: *common
    entrypoint: shardmill.flows.gc
    schedules: [{ cron: "0 5 * * sun", timezone: UTC }]
    parameters: { dataset: *dataset, retention: 30d }
