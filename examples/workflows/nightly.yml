# A nightly sweep on one self-hosted GPU runner, with no Slurm. docs/ci.md lists what it needs.
name: Nightly sweep

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      cells:
        description: A selection, such as -m "kimi_k3 and sglang"
      image:
        description: Another image to try; the cells must share a backend

# One sweep at a time, and a late one is left to finish.
concurrency:
  group: ${{ github.workflow }}

permissions:
  contents: read

jobs:
  sweep:
    runs-on: [self-hosted, linux]
    timeout-minutes: 1380
    steps:
      - name: Require servegate's repository
        if: vars.SERVEGATE_REPOSITORY == ''
        run: |
          echo "::error::Set the variable SERVEGATE_REPOSITORY to the owner/name that holds servegate"
          exit 1
      # For your own cells, baselines and servegate.toml.
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.SERVEGATE_REPOSITORY }}
          ref: ${{ vars.SERVEGATE_REF }}
          path: .servegate
          persist-credentials: false
      # Add --cell-require-gate once every perf point has a limit or a baseline.
      - uses: ./.servegate
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        with:
          args: >-
            ${{ inputs.cells || vars.SERVEGATE_CELLS || '-m kimi_k3' }}
            ${{ inputs.image && format('--cell-image={0}', inputs.image) }}
            --cell-strict --cell-canary --cell-retries=1
          venv: ${{ vars.SERVEGATE_VENV }}
