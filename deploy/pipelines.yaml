# yaml-language-server: $schema=pipelines.schema.json
# Serve these with:  shardmill serve deploy/pipelines.yaml --local-server
# Relative paths and transforms are found from this file's directory. See docs/scheduling.md.

pipelines:
  reviews:
    sources: [samples/reviews] # Or a bucket: s3://raw/reviews/*.jsonl.zst
    dataset: datasets/reviews
    cron: "30 2 * * *"
    timezone: UTC
    # One invalid file must not block every night. The event shardmill.shards.rejected names it.
    max_rejected_shards: 3
    max_rejected_rows: 0.1%
    timeout: 6h
    unique: id
    columns:
      text: { required: true, min_length: 1 }
      stars: { type: int8, min: 1, max: 5 }
    verify: { cron: "0 4 * * sun" }
    gc: { cron: "0 5 * * sun", retention: 30d }

  questions:
    sources: [samples/questions]
    dataset: datasets/questions
    cron: "*/15 * * * *"
    max_rejected_shards: 3
    transform: cleaning:tidy
    compact: { cron: "0 3 * * *" }
