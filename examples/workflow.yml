# For a fork's .github/workflows/. Replace OWNER, and the image and patch command with your own.
# The first run has no baselines, so stock vLLM fails it. Each job's summary then says which file to commit.
name: TurboQuant

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  IMAGE: vllm/vllm-openai:v0.35.0
  # This one lays the checkout's Python files over the image's vLLM.
  PATCH: cp -r vllm/. "$(cd / && python3 -c 'import importlib.util as u; print(u.find_spec("vllm").submodule_search_locations[0])')"

jobs:
  emulated:
    runs-on: ubuntu-latest
    steps:
      - name: Make room for the image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: OWNER/turboquant-conformance@main
        with:
          image: ${{ env.IMAGE }}
          patch-command: ${{ env.PATCH }}
          target: sm86
          emulate: "true"
          baseline: .tqconf/sm86-emulated.toml
          options: -n 2  # with cases of your own: suites own_cases -n 2
          artifact: tqconf-emulated

  gpu:
    # A pull request from another repository never runs on these machines.
    if: github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository
    strategy:
      fail-fast: false
      matrix:
        arch: [86, 120, 121]  # keep those for which you have a runner, or the others wait for a day
    runs-on: [self-hosted, "sm${{ matrix.arch }}"]
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: OWNER/turboquant-conformance@main
        with:
          image: ${{ env.IMAGE }}
          patch-command: ${{ env.PATCH }}
          target: sm${{ matrix.arch }}
          baseline: .tqconf/sm${{ matrix.arch }}.toml
          artifact: tqconf-sm${{ matrix.arch }}
