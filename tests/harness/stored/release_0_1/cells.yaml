# Run by commit 39b05ef against the stand-in, which wrote results/ and baselines/. Never regenerate them.
schema: 1
model: {name: demo, repo: acme/tiny}
cells:
  base:
    abstract: true
    backend: custom
    runtime: process
    command: vllm serve . --host 127.0.0.1 --port {port} --served-model-name {model}
    timeouts: {start: 120, stop: 20}
    accuracy:
      sums: {task: servegate_arithmetic, max_tokens: 16, limit: 16}
    perf:
      short: {input: 32, output: 8, concurrency: [2], requests: 2, warmup: 0}
  # Slow, so that a busy machine stays within the baseline's bands.
  steady:
    extends: base
    tags: [watched]
    env: {STANDIN_TTFT_MS: 800, STANDIN_ITL_MS: 200, STANDIN_WRONG: 0}
  # Takes the stand-in's settings from the environment. Stored with the defaults.
  drifting:
    extends: base
