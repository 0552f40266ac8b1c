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
    description: >-
      An expectations file in the checkout. Only what got worse then fails. Until the file exists, every failure counts,
      and the artifact has it as baseline.toml.
    default: ""
  variables:
    description: >-
      Variables for the patch command and the cases, one on each line, without quotes: NAME=VALUE, or NAME to pass on
      that variable of the job or the step.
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
        # These have a prefix so that they hide no variable of the caller's.
        INPUT_IMAGE: ${{ inputs.image }}
        INPUT_TARGET: ${{ inputs.target }}
        INPUT_EMULATE: ${{ inputs.emulate }}
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_VARIABLES: ${{ inputs.variables }}
        INPUT_OPTIONS: ${{ inputs.options }}
        TQCONF_PATCH: ${{ inputs.patch-command }}
      run: |
        report=$(mktemp -d "$RUNNER_TEMP/tqconf.XXXXXX")
        mkdir "$report/logs"  # as the runner's user, so that it can delete what the container writes
        echo "TQCONF_REPORT=$report" >> "$GITHUB_ENV"
        read -ra options <<< "${INPUT_OPTIONS//$'\n'/ }"
        if [ "$INPUT_EMULATE" = true ]; then options+=(--tq-device=cpu); devices=(); else devices=(--gpus all); fi

        # The variables go by standard input, so that no secret shows in the list of processes.
        # With `--ipc host`, runs on one machine share each GPU's lock.
        # /root/.nv keeps what the driver compiles from PTX, as it must for FlashAttention on sm_120 and sm_121.
        in_image() {
          docker run --rm --init --name "${report##*/}" --ipc host "${devices[@]}" \
            --env TQCONF_PATCH --env-file /dev/stdin \
            --volume "$GITHUB_ACTION_PATH:/tqconf:ro" --volume "$report:/report" --volume "$GITHUB_WORKSPACE:/checkout:ro" \
            --volume tqconf-cache:/root/.cache --volume tqconf-triton:/root/.triton \
            --volume tqconf-cuda-jit:/root/.nv --workdir /checkout \
            --entrypoint /tqconf/tools/run-in-image.sh "$INPUT_IMAGE" "$@" <<< "$INPUT_VARIABLES"
        }
        run=(-m "$INPUT_TARGET" --tq-report=/report --junitxml=/report/junit.xml "${options[@]}")

        if [ -z "$INPUT_BASELINE" ]; then
          in_image "${run[@]}"
        elif [[ $INPUT_BASELINE == /* || -e $GITHUB_WORKSPACE/$INPUT_BASELINE ]]; then
          in_image "${run[@]}" "--tq-baseline=$INPUT_BASELINE"
        else
          echo "::warning::$INPUT_BASELINE does not exist yet, so every failure counts."
          status=0
          in_image "${run[@]}" || status=$?
          if [ "$status" -le 1 ]; then  # pass or fail; an incomplete run makes no baseline
            TQCONF_PATCH='' in_image baseline /report --output /report/baseline.toml
          fi
          exit "$status"
        fi

    - name: Stop the container, and write the job summary
      if: always()
      shell: bash
      env:
        INPUT_BASELINE: ${{ inputs.baseline }}
        INPUT_ARTIFACT: ${{ inputs.artifact }}
      run: |
        docker rm --force "${TQCONF_REPORT##*/}" > /dev/null 2>&1 || true
        {
          if [ -f "$TQCONF_REPORT/baseline.toml" ]; then
            echo "> To accept this run, commit \`baseline.toml\` of the artifact \`$INPUT_ARTIFACT\` as \`$INPUT_BASELINE\`."
            echo
          fi
          cat "$TQCONF_REPORT/report.md" || echo "# TurboQuant conformance: incomplete, with no report"
        } >> "$GITHUB_STEP_SUMMARY"

    - if: always()
      uses: actions/upload-artifact@v4
      with:
        name: ${{ inputs.artifact }}
        path: ${{ env.TQCONF_REPORT }}
