name: ageval
description: Run a dataset or plugin on a pull request and on its base, and say whether the change broke anything.

inputs:
  path:
    description: The dataset, Harbor tasks or plugin, from the root of the repository.
    required: true
  arguments:
    description: More arguments of `ageval run`, for both runs. Quotes group words, and nothing is expanded.
    default: -k 5
  gate:
    description: The arguments of `ageval compare` that decide whether the job fails.
    default: --fail-on worse
  base:
    description: The commit, branch or tag to compare with.
    default: ${{ github.event.pull_request.base.sha || github.sha }}
  reuse:
    description: Take stored attempts whose task and set-up are the same. Set `false` to pay for all of them again.
    default: "true"

outputs:
  folder:
    description: The folder with comparison.html, comparison.json and summary.md.
    value: ${{ steps.compare.outputs.folder }}

# No expression appears inside `run`. Inputs may hold a branch's name, so they reach the shell only as variables.
runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v5
      with:
        python-version: "3.12"
        update-environment: false

    - name: Install ageval
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv "$RUNNER_TEMP/ageval-venv"
        "$RUNNER_TEMP/ageval-venv/bin/pip" install --quiet \
          --constraint "$GITHUB_ACTION_PATH/requirements/runtime.lock" "${GITHUB_ACTION_PATH}[acp]"
        mkdir -p "$RUNNER_TEMP/ageval-bin"
        ln -sf "$RUNNER_TEMP/ageval-venv/bin/ageval" "$RUNNER_TEMP/ageval-bin/"
        echo "$RUNNER_TEMP/ageval-bin" >>"$GITHUB_PATH"

    - id: cache
      uses: actions/cache/restore@v4
      if: inputs.reuse == 'true'
      with:
        path: ${{ runner.temp }}/ageval-runs
        key: ageval-${{ github.job }}-${{ inputs.path }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ageval-${{ github.job }}-${{ inputs.path }}-

    - id: compare
      name: Compare with the base
      shell: bash
      env:
        SOURCE: ${{ inputs.path }}
        ARGUMENTS: ${{ inputs.arguments }}
        GATE: ${{ inputs.gate }}
        BASE: ${{ inputs.base }}
        REUSE: ${{ inputs.reuse }}
      run: bash "$GITHUB_ACTION_PATH/scripts/compare-with-base"

    # Also when the gate fails, since those attempts were paid for too.
    - uses: actions/cache/save@v4
      if: always() && steps.cache.outcome == 'success'
      with:
        path: ${{ runner.temp }}/ageval-runs
        key: ${{ steps.cache.outputs.cache-primary-key }}
