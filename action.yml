name: servegate
description: Runs cells here or through Slurm, always cleans up, and ends with one summary.

inputs:
  command:
    description: >-
      `run` on this runner; `submit` to Slurm; `plan` a matrix; or `report` on what has been
      downloaded into servegate-results/.
    default: run
  args:
    description: The selection, any --cell flags and --own-tests. Quotes group words, and nothing is expanded.
    default: ""
  extra-args:
    description: Options for `run` or `submit` alone, such as -x or -n 4.
    default: ""
  planned:
    description: For `report`, the matrix that was planned. Its cells with no result are red.
    default: ""
  history:
    description: A folder of earlier runs, outside servegate-results/. The summary then tells new failures from known ones.
    default: ""
  fail-on:
    description: With a history, `new` fails the job only for a failure that is new.
    default: any
  summary:
    description: Whether to write the job summary and annotations. Use false where a later job merges them.
    default: "true"
  artifact:
    description: The name under which the results are uploaded. Empty uploads nothing.
    default: servegate-results
  python:
    description: Python 3.11 or later, with which servegate is installed into the workspace.
    default: python3
  requirements:
    description: A requirements file with what your own tests import, installed beside servegate.
    default: ""
  venv:
    description: An environment that already has servegate. Then nothing is installed.
    default: ""

outputs:
  matrix:
    description: 'For fromJSON: {"include": [{"cell", "args", "gpus", "minutes", "exclusive", "canary", "arch", "tags"}]}.'
    value: ${{ steps.plan.outputs.matrix }}

# Inputs may hold a pull request's text, so they reach a shell through `env` alone.
runs:
  using: composite
  steps:
    - name: Install servegate
      id: install
      shell: bash
      env:
        COMMAND: ${{ inputs.command }}
        PYTHON: ${{ inputs.python }}
        REQUIREMENTS: ${{ inputs.requirements }}
        VENV: ${{ inputs.venv }}
        HISTORY: ${{ inputs.history }}
        FAIL_ON: ${{ inputs.fail-on }}
      run: |
        case "$COMMAND" in
          run | submit | plan | report) ;;
          *) echo "::error::command: give run, submit, plan or report"; exit 4 ;;
        esac
        case "$FAIL_ON" in
          any) ;;
          new) [ -n "$HISTORY" ] || { echo "::error::fail-on: new needs a history"; exit 4; } ;;
          *) echo "::error::fail-on: give any or new"; exit 4 ;;
        esac
        if [ -z "$VENV" ]; then
          # In the workspace, which Slurm's nodes must see anyway.
          VENV="$GITHUB_WORKSPACE/.servegate-venv"
          lock="$GITHUB_ACTION_PATH/requirements.lock"
          "$PYTHON" -m venv --clear "$VENV"
          "$VENV/bin/pip" install -q -c "$lock" uv
          # Editable, so that --changed-since can read the shipped cells' history.
          "$VENV/bin/uv" pip install -q --python "$VENV/bin/python" -c "$lock" -e "$GITHUB_ACTION_PATH"
          # Without the lock, which would refuse any other version of what it names.
          [ -z "$REQUIREMENTS" ] || "$VENV/bin/uv" pip install -q --python "$VENV/bin/python" "--requirements=$REQUIREMENTS"
        fi
        "$VENV/bin/servegate" --version
        echo "bin=$VENV/bin" >> "$GITHUB_OUTPUT"
        echo "scratch=$(mktemp -d "$RUNNER_TEMP/servegate.XXXXXX")" >> "$GITHUB_OUTPUT"

    - name: Plan
      id: plan
      shell: bash
      env:
        BIN: ${{ steps.install.outputs.bin }}
        SCRATCH: ${{ steps.install.outputs.scratch }}
        COMMAND: ${{ inputs.command }}
        ARGS: ${{ inputs.args }}
        EXTRA_ARGS: ${{ inputs.extra-args }}
        PLANNED: ${{ inputs.planned }}
      run: |
        if [ "$COMMAND" = report ]; then
          printf '%s' "$PLANNED" > "$SCRATCH/planned.json"
          exit
        fi
        if [ "$COMMAND" != plan ]; then
          # A self-hosted runner keeps the last job's results, and after a crash its Slurm jobs too.
          "$BIN/servegate" submit --cancel --cell-results=servegate-results > /dev/null
          # A job that was killed may have left files of a container's root, which we can only move aside.
          rm -rf servegate-results || mv servegate-results "servegate-stale-$$"
        fi
        split='
        import os, shlex, sys
        try:
            sys.stdout.write("".join(word + "\0" for word in shlex.split(os.environ[sys.argv[1]])))
        except ValueError as error:
            sys.exit(f"::error::{sys.argv[1].lower()}: {error}")
        '
        "$BIN/python" -I -c "$split" ARGS > "$SCRATCH/args"
        "$BIN/python" -I -c "$split" EXTRA_ARGS > "$SCRATCH/extra-args"
        mapfile -d '' args < "$SCRATCH/args"
        # `run` and `submit` have no limit on cells, and tell for themselves what is wrong with a selection.
        # A red plan that has a matrix goes on: a catalog that cannot be read is a red job in it.
        "$BIN/servegate" plan "${args[@]}" --format=github > "$SCRATCH/planned.json" ||
          [ -s "$SCRATCH/planned.json" ] || [ "$COMMAND" != plan ]
        echo "matrix=$(cat "$SCRATCH/planned.json")" >> "$GITHUB_OUTPUT"

    - name: Run the cells
      id: cells
      if: inputs.command == 'run' || inputs.command == 'submit'
      # The report then decides. A run that never got to its cells is a new failure there.
      continue-on-error: ${{ inputs.fail-on == 'new' }}
      shell: bash
      env:
        BIN: ${{ steps.install.outputs.bin }}
        SCRATCH: ${{ steps.install.outputs.scratch }}
        COMMAND: ${{ inputs.command }}
      run: |
        mapfile -d '' args < <(cat "$SCRATCH/args" "$SCRATCH/extra-args")
        # The summary comes from a later step, which also runs after a cancellation.
        unset GITHUB_STEP_SUMMARY GITHUB_ACTIONS
        # With exec, the runner's signals reach servegate itself.
        exec "$BIN/servegate" "$COMMAND" "${args[@]}" --cell-results=servegate-results

    - name: Clean up
      if: always() && steps.install.outcome == 'success' && (inputs.command == 'run' || inputs.command == 'submit')
      shell: bash
      env:
        BIN: ${{ steps.install.outputs.bin }}
        COMMAND: ${{ inputs.command }}
      run: |
        if [ "$COMMAND" = submit ]; then
          "$BIN/servegate" submit --cancel --cell-results=servegate-results
        else
          "$BIN/servegate" clean
        fi

    - name: Report
      id: report
      if: always() && steps.plan.outcome == 'success' && inputs.command != 'plan'
      shell: bash
      env:
        BIN: ${{ steps.install.outputs.bin }}
        SCRATCH: ${{ steps.install.outputs.scratch }}
        SUMMARY: ${{ inputs.summary }}
        HISTORY: ${{ inputs.history }}
        FAIL_ON: ${{ inputs.fail-on }}
      run: |
        if [ "$(cat "$SCRATCH/planned.json")" = '{"include": []}' ]; then
          echo "No selected cell has changed." >> "$GITHUB_STEP_SUMMARY"
          exit
        fi
        report=("$BIN/servegate" report servegate-results)
        [ ! -s "$SCRATCH/planned.json" ] || report+=("--planned=$SCRATCH/planned.json")
        [ -z "$HISTORY" ] || report+=("--history=$HISTORY")
        if [ "$SUMMARY" = true ]; then
          "${report[@]}" --annotate >> "$GITHUB_STEP_SUMMARY"
        fi
        "${report[@]}" --format=html -o servegate-results/report.html
        "${report[@]}" --format=junit -o "$SCRATCH/junit.xml" "--fail-on=$FAIL_ON" || status=$?
        mv "$SCRATCH/junit.xml" servegate-results/junit.xml
        exit "${status:-0}"

    - name: Upload the results
      if: always() && steps.report.outcome != 'skipped' && inputs.artifact != ''
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: servegate-results
        if-no-files-found: ignore
        overwrite: true
