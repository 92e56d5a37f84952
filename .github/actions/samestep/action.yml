name: samestep
description: Run multi-GPU training scenarios on virtual or real GPUs, and put the results in the job summary.

inputs:
  scenarios:
    description: Scenario files, folders or shipped names, one a line.
    default: smoke
  select:
    description: Only cases whose id matches this -k expression.
    default: ""
  with:
    description: Requirements of the stack under test, one a line. Each is a pin, a git URL or a path such as `.`.
    default: ""
  as-of:
    description: Resolve the other packages as of this day.
    default: ""
  python:
    description: Test this existing environment as it is, instead of building a stack.
    default: ""
  devices:
    description: auto, virtual or cuda.
    default: auto
  shard:
    description: Run only this part of the cases, written I/N.
    default: ""
  reports:
    description: The folder that gets report.json, report.html and junit.xml.
    default: samestep-reports
  python-version:
    description: The Python of samestep and of the stacks that it builds.
    default: "3.11"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install samestep from this action's checkout
      shell: bash
      env:
        INTERPRETER: ${{ steps.python.outputs.python-path }}
      run: |
        "$INTERPRETER" -m venv "$RUNNER_TEMP/samestep"
        "$RUNNER_TEMP/samestep/bin/pip" install --quiet "$GITHUB_ACTION_PATH/../../.."
    - name: Run the scenarios
      shell: bash
      env:
        SCENARIOS: ${{ inputs.scenarios }}
        SELECT: ${{ inputs.select }}
        REQUIREMENTS: ${{ inputs.with }}
        AS_OF: ${{ inputs.as-of }}
        ENVIRONMENT: ${{ inputs.python }}
        DEVICES: ${{ inputs.devices }}
        SHARD: ${{ inputs.shard }}
        REPORTS: ${{ inputs.reports }}
      run: |
        mapfile -t scenarios < <(grep . <<< "$SCENARIOS")
        mapfile -t requirements < <(grep . <<< "$REQUIREMENTS")
        exec "$RUNNER_TEMP/samestep/bin/samestep" run -k "$SELECT" "${requirements[@]/#/--with=}" --devices "$DEVICES" \
          ${AS_OF:+"--as-of=$AS_OF"} ${ENVIRONMENT:+"--python=$ENVIRONMENT"} ${SHARD:+"--shard=$SHARD"} \
          --markdown "$GITHUB_STEP_SUMMARY" --json "$REPORTS/report.json" --html "$REPORTS/report.html" \
          --junit "$REPORTS/junit.xml" -- "${scenarios[@]}"
