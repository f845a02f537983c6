# docs/nightly.md explains the set-up. No pull request starts this: the runners are self-hosted.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Measure nothing, and make this run the baseline (its name, or "latest")
        type: string
      runner:
        description: Only the runner with this label
        type: string
      policy:
        description: The gate's policy
        type: choice
        options: [default, release]
        default: default

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  nightly:
    strategy:
      fail-fast: false
      matrix:
        # A label for each machine, since each keeps its own history.
        runner: ${{ fromJSON(inputs.runner && format('[{0}]', toJSON(inputs.runner)) || vars.ASSAY_RUNNERS || '["assay"]') }}
    runs-on: [self-hosted, gpu, "${{ matrix.runner }}"]
    # A runner takes one job at a time, and the rest wait. A concurrency group would keep only the
    # last that waits, so a night could cancel an accept.
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false

      - name: Locate the history
        run: echo "ASSAY_HISTORY=${ASSAY_HISTORY:-${XDG_STATE_HOME:-$HOME/.local/state}/assay/nightly}" >>"$GITHUB_ENV"

      - name: Accept a baseline
        if: inputs.accept
        env:
          RUN: ${{ inputs.accept }}
        run: scripts/nightly accept "$RUN" 2>&1 | tee -a "$GITHUB_STEP_SUMMARY"

      - name: Fetch the originals
        if: ${{ !inputs.accept }}
        run: '[[ -n ${ASSAY_ORIGINALS:-} ]] || scripts/fetch-originals'

      # With --device cuda a broken driver is an error, and not a quiet night on the CPU.
      # With exec, cancelling the job reaches the ranks.
      - name: Build, run, gate and render
        id: nightly
        if: ${{ !inputs.accept }}
        env:
          POLICY: ${{ inputs.policy || 'default' }}
        run: exec scripts/nightly --device cuda --policy "reports/$POLICY.policy.json"

      - name: Write the summary
        id: summary
        if: ${{ !cancelled() && steps.nightly.outcome != 'skipped' }}
        run: |
          if [[ -d $ASSAY_HISTORY/latest ]]; then
            cat "$ASSAY_HISTORY/latest/summary.md" >>"$GITHUB_STEP_SUMMARY"
            cp -rL "$ASSAY_HISTORY/latest" "$RUNNER_TEMP/nightly"
            echo "files=$RUNNER_TEMP/nightly" >>"$GITHUB_OUTPUT"
          else
            echo "The nightly ended without a report: see the log." >>"$GITHUB_STEP_SUMMARY"
          fi

      - name: Upload the reports
        if: ${{ !cancelled() && steps.summary.outputs.files }}
        uses: actions/upload-artifact@v6
        with:
          name: nightly-${{ matrix.runner }}-${{ github.run_attempt }}
          path: ${{ steps.summary.outputs.files }}
          if-no-files-found: error
