name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly

jobs:
  gpu:
    name: ${{ matrix.stack }} stack
    runs-on: ${{ vars.SAMESTEP_GPU_RUNNER || 'gpu' }}
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include:
          - stack: pinned
            select: ""
          # Today's TRL has no PPO, so those cases would only run on an older one again.
          - stack: newest
            select: not ppo
          - stack: main
            select: not ppo
    steps:
      - uses: actions/checkout@d23441a48e516b6c34aea4fa41551a30e30af803  # v6.1.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1  # v6.3.0
        with:
          python-version: "3.11"
      - name: Install samestep
        run: |
          python -m venv "$RUNNER_TEMP/samestep"
          "$RUNNER_TEMP/samestep/bin/pip" install --quiet .
          echo "$RUNNER_TEMP/samestep/bin" >> "$GITHUB_PATH"
      - name: Describe the machine
        continue-on-error: true
        run: samestep doctor
      - name: Run the matrix, and bisect what is new
        env:
          STACK: ${{ matrix.stack }}
          SELECT: ${{ matrix.select }}
        # exec, so that a cancelled job interrupts samestep itself, which then writes what it has.
        run: >-
          exec samestep nightly full -k "$SELECT" --stack "$STACK" --devices cuda --no-cache --budget 5400
          --summary "$GITHUB_STEP_SUMMARY" --json reports/report.json --html reports/report.html
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f  # v6.0.0
        if: always()
        with:
          name: nightly-${{ matrix.stack }}
          path: reports
      - name: Remove the stacks of earlier nights
        if: always()
        run: samestep cache prune --older-than 7
