model: {name: pinned, repo: acme/tiny, revision: aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa}
cells:
  vllm:
    backend: vllm
    image: acme/vllm:1
    tags: [nightly]
    gpus: {count: 2, arch: [gfx950]}
    args: {--max-num-seqs: 64, --trust-remote-code: true, --compilation-config: {mode: 3}}
    env: {VLLM_ROCM_USE_AITER: 1}
    quick_check: true
    accuracy:
      gsm8k: {threshold: 0.9}
      sums: {task: servegate_arithmetic}
    perf:
      8k1k: {input: 8192, output: 1024, concurrency: [1, 8]}
  sglang_traces:
    backend: sglang
    image: acme/sglang:1
    gpus: 2
    perf:
      agentx: {traces: semianalysis_cc_traces_weka_062126, concurrency: [4]}
  vllm_offload:
    backend: vllm
    image: acme/vllm:1
    gpus: 2
    offload: {tier: vllm-native, gb: 16}
    accuracy:
      gsm8k: {threshold: 0.9}
    perf:
      1k1k: {input: 1024, output: 1024, concurrency: [4]}
  atom_quick:
    backend: atom
    image: acme/atom:1
    gpus: 1
    quick_check: true
