model:
  name: smollm2
  repo: HuggingFaceTB/SmolLM2-135M-Instruct
cells:
  golden:
    extends: smollm2-transformers
    tags: []
    accuracy: null
    perf: null
    golden:
      prompts:
        The capital of France is: Paris
        One, two, three,: four
      threshold: 1
