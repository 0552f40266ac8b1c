name: TurboQuant conformance
description: Test the vLLM build in an image, and publish the verdict. docs/gating.md shows how to use it.

inputs:
  image:
    description: An image with vLLM and pip.
    required: true
  target:
    description: sm86, sm120 or sm121.
    required: true
  patch-command:
    description: Runs in the image before the cases, in the checkout. Give whatever its entry point does before serving.
    default: ""
  emulate:
    description: With "true", run on the CPU.
    default: "false"
  baseline:
    description: An expectations file in the checkout. Only what got worse then fails.
    default: ""
  options:
    description: More options of `tqconf run`, split at spaces.
    default: ""
  artifact:
    description: The name under which the report and junit.xml are uploaded. It must be unique in a workflow.
    default: tqconf

runs:
  using: composite
  steps:
    - name: Run the cases
      shell: bash
      env:
        IMAGE: ${{ inputs.image }}
        TARGET: ${{ inputs.target }}
        TQCONF_PATCH: ${{ inputs.patch-command }}
        EMULATE: ${{ inputs.emulate }}
        BASELINE: ${{ inputs.baseline }}
        OPTIONS: ${{ inputs.options }}
      run: |
        report=$(mktemp -d "$RUNNER_TEMP/tqconf.XXXXXX")
        mkdir "$report/logs"  # as the runner's user, so that it can delete what the container writes
        echo "TQCONF_REPORT=$report" >> "$GITHUB_ENV"
        read -ra options <<< "${OPTIONS//$'\n'/ }"
        if [ -n "$BASELINE" ]; then options+=("--tq-baseline=$BASELINE"); fi
        if [ "$EMULATE" = true ]; then options+=(--tq-device=cpu); devices=(); else devices=(--gpus all); fi
        docker run --rm --init --name "${report##*/}" --shm-size 8g "${devices[@]}" --env TQCONF_PATCH \
          --volume "$GITHUB_ACTION_PATH:/tqconf:ro" --volume "$report:/report" --volume "$GITHUB_WORKSPACE:/checkout:ro" \
          --volume tqconf-cache:/root/.cache --volume tqconf-triton:/root/.triton --workdir /checkout \
          --entrypoint /tqconf/tools/run-in-image.sh "$IMAGE" \
          -m "$TARGET" --tq-report=/report --junitxml=/report/junit.xml "${options[@]}"

    - name: Stop the container, and write the job summary
      if: always()
      shell: bash
      run: |
        docker rm --force "${TQCONF_REPORT##*/}" > /dev/null 2>&1 || true
        cat "$TQCONF_REPORT/report.md" >> "$GITHUB_STEP_SUMMARY" ||
          echo "# TurboQuant conformance: incomplete, with no report" >> "$GITHUB_STEP_SUMMARY"

    - if: always()
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ env.TQCONF_REPORT }}
