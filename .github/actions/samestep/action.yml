name: samestep
description: Check a training command or run scenarios on virtual or real GPUs, and put the results in the job summary.

inputs:
  command:
    description: A training command for `samestep check`, in place of scenarios. bash runs it, and {gpus} is replaced.
    default: ""
  gpus:
    description: The number of GPUs for the command.
    default: "2"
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
      uses: actions/setup-python@ece7cb06caefa5fff74198d8649806c4678c61a1  # v6.3.0
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false
    - name: Install samestep from this action's checkout
      shell: bash
      env:
        INTERPRETER: ${{ steps.python.outputs.python-path }}
      run: |
        # Outside GitHub's own runners, this Python finds its shared library only through the variable.
        export LD_LIBRARY_PATH="${INTERPRETER%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        "$INTERPRETER" -m venv "$RUNNER_TEMP/samestep"
        "$RUNNER_TEMP/samestep/bin/pip" install --quiet "$GITHUB_ACTION_PATH/../../.."
    # Ubuntu 24.04 restricts user namespaces, which the better sandbox needs. Only a hosted runner is thrown away after
    # the job, so no other machine's setting is touched. Where this fails, Landlock confines the command.
    - name: Allow the sandbox its namespaces
      if: runner.environment == 'github-hosted' && runner.os == 'Linux'
      shell: bash
      run: |
        if [ "$(sysctl -n kernel.apparmor_restrict_unprivileged_userns 2>/dev/null)" = 1 ]; then
          sudo -n sysctl -w kernel.apparmor_restrict_unprivileged_userns=0 ||
            echo "::notice::User namespaces stay restricted, so commands run in the weaker sandbox."
        fi
    - name: Run samestep
      shell: bash
      env:
        INTERPRETER: ${{ steps.python.outputs.python-path }}
        COMMAND: ${{ inputs.command }}
        GPUS: ${{ inputs.gpus }}
        SCENARIOS: ${{ inputs.scenarios }}
        SELECT: ${{ inputs.select }}
        REQUIREMENTS: ${{ inputs.with }}
        AS_OF: ${{ inputs.as-of }}
        ENVIRONMENT: ${{ inputs.python }}
        DEVICES: ${{ inputs.devices }}
        SHARD: ${{ inputs.shard }}
        REPORTS: ${{ inputs.reports }}
      run: |
        export LD_LIBRARY_PATH="${INTERPRETER%/bin/*}/lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
        # These loops also work in the old bash of macOS, which has no mapfile.
        if [ -n "$COMMAND" ]; then
          call=(check --gpus "$GPUS")
          workload=(bash -ec "$COMMAND")
        else
          call=(run -k "$SELECT" ${SHARD:+"--shard=$SHARD"})
          workload=()
          while IFS= read -r line; do workload+=(${line:+"$line"}); done <<< "$SCENARIOS"
        fi
        while IFS= read -r line; do call+=(${line:+"--with=$line"}); done <<< "$REQUIREMENTS"
        exec "$RUNNER_TEMP/samestep/bin/samestep" "${call[@]}" --devices "$DEVICES" \
          ${AS_OF:+"--as-of=$AS_OF"} ${ENVIRONMENT:+"--python=$ENVIRONMENT"} \
          --markdown "$GITHUB_STEP_SUMMARY" --json "$REPORTS/report.json" --html "$REPORTS/report.html" \
          --junit "$REPORTS/junit.xml" -- "${workload[@]}"
