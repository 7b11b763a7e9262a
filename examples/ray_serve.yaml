# serve run examples/ray_serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000
applications:
  - name: trtgen
    import_path: trtgen.serve.ray:application
    args:
      engine: HuggingFaceTB/SmolLM2-135M-Instruct  # or an engine folder that every node can read
      device: cuda  # each replica gets a GPU of its own
    # runtime_env: {env_vars: {TRTGEN_API_KEY: ...}}  # replicas read the key from their own environment
    deployments:
      - name: trtgen
        max_queued_requests: 256
        graceful_shutdown_timeout_s: 120
        autoscaling_config:
          min_replicas: 1
          max_replicas: 8
          target_ongoing_requests: 192  # a little under max_batch
