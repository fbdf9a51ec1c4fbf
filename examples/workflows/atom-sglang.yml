# ROCm/ATOM's "ATOM SGLang Test" on servegate: six gsm8k cells through Slurm, on the pull request's
# ATOM and the newest aiter wheel. docs/ci.md lists the variables, secrets and runners that it needs.
name: ATOM SGLang Test

on:
  # Never pull_request_target, which would give a fork's code the secrets.
  pull_request:
    branches: [main]
    types: [opened, synchronize, reopened, ready_for_review, labeled, closed]
  pull_request_review:
    types: [submitted]

# A push, a label, an approval or closing cancels the run in progress. Other reviews keep out of its group.
concurrency:
  group: >-
    ${{ github.workflow }}-${{ github.event.pull_request.number }}-${{
    github.event_name == 'pull_request' || github.event.review.state == 'approved' || github.run_id }}
  cancel-in-progress: true

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  gate:
    name: Label or approval
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      pull-requests: read
    outputs:
      run: ${{ steps.gate.outputs.run }}
    steps:
      - name: Decide
        id: gate
        env:
          GH_TOKEN: ${{ github.token }}
          LABELS: '["ci:full", "ci:sglang"]'
          # The only copy: reviews have no `paths-ignore`. A star also matches slashes.
          IGNORED: |
            *.md
            docs/*
            atom/plugin/vllm/*
            atom/mesh/*
            .github/workflows/atomesh-*.yaml
            .github/workflows/atom-vllm-*.yaml
            .github/benchmark/oot_models_accuracy.json
            .github/benchmark/models_atomesh.yaml
            .github/scripts/atomesh/*
            .github/scripts/atomesh_*.sh
            .github/dashboard/atomesh_*.html
            LICENSE
            .gitignore
        run: |
          decide() {
            echo "run=$1" >> "$GITHUB_OUTPUT"
            echo "$2" | tee -a "$GITHUB_STEP_SUMMARY"
            exit
          }
          event() { jq -e --argjson labels "$LABELS" "$1" "$GITHUB_EVENT_PATH"; }
          holds() { event "$1" > /dev/null; }
          pull="repos/$GITHUB_REPOSITORY/pulls/$(event .pull_request.number)"

          holds '.pull_request | .state == "open" and .base.ref == "main" and (.draft | not)' ||
            decide false "Not run: this is not an open, ready pull request to main."
          holds '.review == null or .review.state == "approved"' ||
            decide false "Not run: the review is not an approval."

          files=$(gh api --paginate "$pull/files" | jq -r '.[] | .filename, .previous_filename // empty')
          relevant=false
          while IFS= read -r file; do
            while IFS= read -r pattern; do
              # shellcheck disable=SC2053
              [[ $file != $pattern ]] || continue 2
            done <<< "$IGNORED"
            relevant=true
          done <<< "$files"
          $relevant || decide false "Not run: only ignored paths changed."

          # On a fork a label counts as it is put on, and not for what is pushed afterwards.
          # shellcheck disable=SC2016
          if holds 'if .pull_request | .head.repo.full_name == .base.repo.full_name
                    then .pull_request.labels else [.label] end | any(.name | IN($labels[]))'; then
            decide true "Run: it has a CI label."
          fi
          approved=$(gh api --paginate "$pull/reviews" | jq -s --argjson head "$(event .pull_request.head.sha)" '
            add | map(select(.state != "COMMENTED" and (.author_association | IN("OWNER", "MEMBER", "COLLABORATOR"))))
            | group_by(.user.login) | any(last | .state == "APPROVED" and .commit_id == $head)')
          [ "$approved" = true ] || decide false "Not run: it needs a CI label, or an approval of its last commit."
          decide true "Run: its last commit is approved."

  quick-checks:
    name: Wait for Pre Checkin
    needs: gate
    if: needs.gate.outputs.run == 'true'
    runs-on: ubuntu-latest
    timeout-minutes: 45
    permissions:
      actions: read
    steps:
      - name: Wait
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
          COMMIT: ${{ github.event.pull_request.head.sha }}
        run: |
          for _ in $(seq 80); do
            runs=$(gh run list --workflow="Pre Checkin" --commit="$COMMIT" --limit=1 --json=conclusion) || runs='[]'
            case $(jq -r '.[0].conclusion // ""' <<< "$runs") in
              success) exit ;;
              "") sleep 30 ;;
              *) echo "::error::Pre Checkin did not pass, so no GPU is spent"; exit 1 ;;
            esac
          done
          echo "::error::Pre Checkin has not ended in time"
          exit 1

  aiter:
    name: aiter wheel
    needs: quick-checks
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          persist-credentials: false
      - name: Download it once for all cells
        env:
          ATOM_PYTHON_TAG: cp312
          GITHUB_TOKEN: ${{ github.token }}
        run: bash .github/scripts/download_aiter_wheel.sh
      - uses: actions/upload-artifact@v4
        with:
          name: aiter-whl
          path: aiter-whl/amd_aiter*.whl
          if-no-files-found: error
          retention-days: 7
          overwrite: true

  plan:
    name: Plan
    needs: quick-checks
    runs-on: ubuntu-latest
    timeout-minutes: 15
    outputs:
      matrix: ${{ steps.plan.outputs.matrix }}
    steps:
      - name: Require servegate's repository
        if: vars.SERVEGATE_REPOSITORY == ''
        run: |
          echo "::error::Set the variable SERVEGATE_REPOSITORY to the owner/name that holds servegate"
          exit 1
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.SERVEGATE_REPOSITORY }}
          ref: ${{ vars.SERVEGATE_REF }}
          path: .servegate
          persist-credentials: false
      - uses: ./.servegate
        id: plan
        with:
          command: plan
          args: >-
            ${{ vars.SERVEGATE_CELLS || '-m atom_sglang --cell-require-gate --cell-set image=rocm/atom-dev:sglang-latest' }} --cell-strict
            --cell-set 'overlay={dockerfile: atom_checkout, inputs: {aiter: aiter-whl/amd_aiter*.whl, atom: atom}}'

  accuracy:
    name: Accuracy (${{ matrix.cell }})
    needs: [aiter, plan]
    # A Slurm submit host whose workspace the compute nodes see. Its servegate.toml names the account.
    runs-on: [self-hosted, linux]
    # Time in Slurm's queue counts here. The job's own limit comes from its cell.
    timeout-minutes: 720
    strategy:
      fail-fast: false
      max-parallel: 2
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    env:
      OURS: ${{ github.event.pull_request.head.repo.full_name == github.repository }}
      # The compute nodes pull with this login, and it lasts for this job alone.
      DOCKER_CONFIG: ${{ github.workspace }}/.docker-login
    steps:
      - name: Remove what an earlier job left
        run: rm -rf aiter-whl "$DOCKER_CONFIG"
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.head.sha }}
          path: atom
          persist-credentials: false
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.SERVEGATE_REPOSITORY }}
          ref: ${{ vars.SERVEGATE_REF }}
          path: .servegate
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: aiter-whl
          path: aiter-whl
      - name: Log in to the registry
        if: env.OURS == 'true'
        env:
          USERNAME: ${{ secrets.DOCKER_USERNAME }}
          PASSWORD: ${{ secrets.DOCKER_PASSWORD }}
        # Dependabot's branches are ours, and get no secrets either.
        run: |
          [ -z "$PASSWORD" ] || printf '%s' "$PASSWORD" | docker login --username "$USERNAME" --password-stdin
      - uses: ./.servegate
        env:
          HF_TOKEN: ${{ env.OURS == 'true' && secrets.HF_TOKEN || '' }}
        with:
          command: submit
          args: ${{ matrix.args }}
          summary: false
          artifact: sglang-${{ matrix.cell }}
          venv: ${{ vars.SERVEGATE_VENV }}
      - name: Forget the login
        if: always()
        run: rm -rf "$DOCKER_CONFIG"

  summary:
    name: Summary
    needs: [plan, accuracy]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          repository: ${{ vars.SERVEGATE_REPOSITORY }}
          ref: ${{ vars.SERVEGATE_REF }}
          path: .servegate
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          pattern: sglang-*
          path: servegate-results
      - uses: ./.servegate
        with:
          command: report
          planned: ${{ needs.plan.outputs.matrix }}
          artifact: all-results
