name: Bisect

on:
  workflow_dispatch:
    inputs:
      scenario:
        description: A scenario file of this repository, or the name of a shipped one
        required: true
      select:
        description: Only cases whose id matches this -k expression
      package:
        description: The package to search. Leave it empty to search over dates
      good:
        description: A release, commit or date without the finding
        required: true
      bad:
        description: One with it
        required: true
      repo:
        description: A git URL, to search the package's commits
      devices:
        description: Virtual devices need no GPU runner
        type: choice
        options: [virtual, cuda]
        default: virtual

permissions:
  contents: read

jobs:
  bisect:
    runs-on: ${{ inputs.devices == 'cuda' && (vars.SAMESTEP_GPU_RUNNER || 'gpu') || 'ubuntu-latest' }}
    timeout-minutes: 180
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
      - name: Bisect
        env:
          SCENARIO: ${{ inputs.scenario }}
          SELECT: ${{ inputs.select }}
          PACKAGE: ${{ inputs.package }}
          GOOD: ${{ inputs.good }}
          BAD: ${{ inputs.bad }}
          REPO: ${{ inputs.repo }}
          DEVICES: ${{ inputs.devices }}
        run: >-
          exec samestep bisect "$SCENARIO" -k "$SELECT" ${PACKAGE:+"--package=$PACKAGE"} ${REPO:+"--repo=$REPO"}
          --good "$GOOD" --bad "$BAD" --devices "$DEVICES"
          --markdown "$GITHUB_STEP_SUMMARY" --json reports/report.json --html reports/report.html
      - uses: actions/upload-artifact@b7c566a772e6b6bfb58ed0dc250532a479d7789f  # v6.0.0
        if: always()
        with:
          name: bisect
          path: reports
