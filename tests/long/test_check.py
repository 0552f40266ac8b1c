"""The verdicts of `tqconf check` on real builds of vLLM and llama-server, with no GPU."""

import json
import os
import re
import sys

import pytest

from tests import llama
from tests.support import ROOT, faults, tqconf, vllm_python
from tools.mutant import load_mutants
from tools.planting import EditedBuild, edits_of

pytestmark = pytest.mark.check

G, H, P = "verify-graph-drops-context", "verify-trusts-host-lengths", "prefill-drops-cached-prefix"
ONE = "one-token-prompt-keeps-placeholders"
FILES = {  # the exit code, and the faults
    "mtp-defaults.sh": (1, {G, H}),
    "with-workarounds.sh": (0, set()),
    "spec-flags.sh": (1, {G, H, P, ONE}),
    "with-config.sh": (1, {G, H, P, ONE}),
    # These run another image, or do not say which version.
    "compose.yml": (3, {G, H, P, ONE}),
    "deployment.yaml": (3, {H}),
    "server.log": (3, {G, H, P, ONE}),
    "secrets.sh": (3, {P}),
}
INPUTS = {  # the exit code for sm86, and what the answer has to say
    "unknown-model.sh": (3, "--tq-model-config"),
    "stock-image-with-backend.yml": (1, G),
    "other-build.yml": (3, "version 0.35.0 was run"),
    "refused-flags.sh": (1, "the build refuses the flags"),
    "cache-too-small.sh": (1, "larger than the available KV cache memory"),
    "too-few-state-blocks.sh": (1, "exceeds available Mamba cache blocks"),
    "long-prompt.sh": (1, "It fits with --max-model-len"),
    "sourced/start.sh": (1, "up to 16 requests"),
    "int8-cache.sh": (3, "int8_per_token_head"),
}
PLAIN = "vllm serve a/Qwen3.8-27B-W4A16 --kv-cache-dtype turboquant_4bit_nc --max-model-len 32768 --max-num-seqs 1"


def check(folder, file, *options, own=(), release="0.35.0", edits=(), arch="sm120", **variables):
    """Return the finished command, and the faults of its report, whose verdict has to be the terminal's."""
    python = vllm_python(release)
    if edits:
        EditedBuild("vllm", edits, python).write(folder)
        variables["PYTHONPATH"] = str(folder)
    options = ["-m", arch, "--tq-device=cpu", f"--tq-report={folder}/report", *options]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    done = tqconf("check", ROOT / "tests" / "launch" / file, *own, "--", *options, python=python, env=variables)
    print(done.stdout, done.stderr)
    report = json.loads((folder / "report" / "report.json").read_text())
    assert done.returncode == {"pass": 0, "fail": 1, "incomplete": 3}[report["verdict"]]
    done.words = " ".join(done.stdout.split())
    return done, faults(report)


def script(folder, text):
    (folder / "run.sh").write_text(text)
    return folder / "run.sh"


@pytest.mark.parametrize("file", FILES)
def test_file_on_the_stock_build(tmp_path, file):
    done, found = check(tmp_path, file)

    assert (done.returncode, found) == FILES[file]
    for text in (done.stdout, (tmp_path / "report" / "report.md").read_text()):
        assert ("The smallest change that" in text) == (done.returncode == 1)
    assert "PLANT" not in done.stdout + done.stderr + "".join(f.read_text() for f in tmp_path.glob("report/*.*"))


@pytest.mark.parametrize("file", INPUTS)
def test_file_that_is_not_safe(tmp_path, file):
    done, _ = check(tmp_path, f"inputs/{file}", arch="sm86")

    status, words = INPUTS[file]
    assert (done.returncode, words in done.words) == (status, True)


def test_deployment_that_reaches_a_fault_is_unsafe_and_gets_its_change(tmp_path):
    dense = "vllm serve Qwen/Qwen3-8B --max-model-len 4096 --max-num-seqs 1 --kv-cache-dtype turboquant_"

    done, found = check(tmp_path, script(tmp_path, f"{dense}k8v4\n"), arch="sm86")

    assert (done.returncode, found, done.stdout.split()[0]) == (1, {"ampere-key-clip"}, "UNSAFE:")
    assert f"\n+{dense}4bit_nc\n" in done.stdout


def test_variable_of_ours_does_not_reach_a_container(tmp_path):
    done, found = check(tmp_path, "inputs/mtp.yml", arch="sm86", TQCONF_BACKEND="1")

    assert (done.returncode, found) == (1, {G, H})
    assert "TQCONF_BACKEND" not in done.stdout


def test_model_is_judged_by_its_own_config(tmp_path):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256, "hidden_size": 3584}
    sizes |= {"num_hidden_layers": 42, "intermediate_size": 14336, "max_position_embeddings": 8192}
    gemma = {"architectures": ["Gemma2ForCausalLM"], "model_type": "gemma2", "attn_logit_softcapping": 50.0}
    (tmp_path / "config.json").write_text(json.dumps(gemma | sizes | {"dtype": "bfloat16", "sliding_window": 4096}))

    done, found = check(tmp_path, "inputs/unknown-model.sh", f"--tq-model-config={tmp_path}/config.json", arch="sm86")

    assert done.returncode == 1
    assert "softcap-alibi-ignored" in found


def test_flag_that_the_release_has_removed_stops_the_server(tmp_path):
    done, _ = check(tmp_path, "inputs/removed-flag.sh", release="0.36.0", arch="sm86")

    assert (done.returncode, "--mamba-cache-mode" in done.stdout, "not reached" in done.stdout) == (1, True, False)


def test_long_prompt_fails_where_the_spare_memory_is_known(tmp_path):
    text = (ROOT / "tests/launch/inputs/long-prompt.sh").read_text().rstrip() + " --no-enable-extensible-kv-cache"

    done, found = check(tmp_path, script(tmp_path, text), arch="sm86")

    assert (done.returncode, found) == (1, {"long-prefill-out-of-memory"})
    assert "It fits with --max-model-len" in done.words


def test_context_beyond_the_models_positions_is_not_safe(tmp_path):
    text = "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 " + PLAIN.replace("Qwen3.8-27B", "Qwen3-8B").replace("32768", "45000")

    done, _ = check(tmp_path, script(tmp_path, text))

    assert (done.returncode, "longer than the model's positions" in done.words) == (3, True)


def test_llama_server_for_a_gpu_is_not_safe_on_a_cpu(tmp_path):
    path = f"{llama.llama_server().parent}{os.pathsep}{os.environ['PATH']}"

    done, _ = check(tmp_path, "inputs/gpu-llama.sh", arch="sm86", PATH=path)

    assert (done.returncode, "No GPU kernel ran" in done.stdout) == (3, True)
    assert "test_prompts_that_arrive_at_once" in (tmp_path / "report" / "report.json").read_text()


def test_change_that_keeps_speculation_leads_and_the_others_are_offered(tmp_path):
    done, _ = check(tmp_path, "mtp-defaults.sh", own=["--all-changes"])

    assert "+  -cc.cudagraph_mode=PIECEWISE \\\n+  --no-async-scheduling\n" in done.stdout
    assert "  no speculation\n    It gives up" in done.stdout
    assert "  TQCONF_BACKEND=1\n    It gives up" in done.stdout
    assert re.search(f"not reached: .*{P}", done.stdout, re.DOTALL)


@pytest.mark.parametrize("build", [{"edits": edits_of()}, {"TQCONF_BACKEND": "1"}], ids=["patched", "backend"])
def test_answer_follows_the_build(tmp_path, build):
    done, found = check(tmp_path, "mtp-defaults.sh", **build)

    assert (done.returncode, found) == (0, set())


def test_older_release_has_its_own_faults(tmp_path):
    done, found = check(tmp_path, "mtp-defaults.sh", release="0.21.0")

    assert done.returncode == 1
    # With speculation, it captures only verify steps. So nothing is reserved for a step of one token.
    assert found == {G, H, "workspace-locked-prefill", "workspace-locked-decode"}


def test_planted_fault_makes_a_safe_file_unsafe(tmp_path):
    mutant = next(one for one in load_mutants() if one.name == "vllm-engine/cached-keys-not-rotated-back")

    done, found = check(tmp_path, "with-workarounds.sh", edits=mutant.edits)

    assert (done.returncode, found) == (1, set())
    assert "ENG-7 mismatch" in done.stdout


def test_run_that_leaves_cases_out_is_never_safe(tmp_path):
    done, _ = check(tmp_path, "mtp-defaults.sh", "-k", "test_distortion")

    assert done.returncode == 3
    assert "COULD NOT TELL" in done.stdout


def test_llama_server_with_a_fault_that_needs_speculation_is_told_to_drop_it(tmp_path):
    stuck = f'exec {sys.executable} {ROOT}/tests/e2e/stuck_server.py "$@"'
    script = f'#!/bin/sh\ncase "$*" in *ngram*) {stuck};; esac\nexec {llama.llama_server()} "$@"\n'
    (tmp_path / "llama-server").write_text(script)
    (tmp_path / "llama-server").chmod(0o755)
    (tmp_path / "run.sh").write_text(
        f"llama-server -m dense-canary -t 1 -c 200 {llama.QUANTIZED} --spec-type ngram-simple\n"
    )
    path = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}

    done = tqconf("check", "run.sh", "--", "--tq-report=report", cwd=tmp_path, env=os.environ | path)

    assert done.returncode == 1, done.stdout + done.stderr
    assert "UNSAFE: run.sh" in done.stdout
    assert f"\n+llama-server -m dense-canary -t 1 -c 200 {llama.QUANTIZED}\n" in done.stdout
    assert json.loads((tmp_path / "report" / "report.json").read_text())["verdict"] == "fail"


def test_isolate_names_what_fails(tmp_path):
    recipe = llama.recipe(tmp_path, f"-ctk q4_0 -ctv q4_0 -fa off -c 200 {llama.NGRAM}")

    done = tqconf("isolate", recipe, "--logs", tmp_path)

    assert done.returncode == 1, done.stderr
    assert "right  an unquantized cache" in done.stdout
    assert "Smallest failing combination: TurboQuant\n" in done.stdout
