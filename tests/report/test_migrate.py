"""Each way in which earlier releases stored something. tests/released has whole files that they wrote."""

import json
import re

import pytest

from tests.report.samples import report_of
from tests.report.test_signatures import CASE, report_with
from tqconf.outcomes.blame import blame_for_death
from tqconf.outcomes.errors import Refused, Violation
from tqconf.outcomes.watchdog import Death
from tqconf.report.baseline import Baseline
from tqconf.report.expectations import load_baseline, write_expectations
from tqconf.report.identity import differences, identity_of
from tqconf.report.model import NOT_APPLICABLE, Result

FLAGS = ["-ctk", "q4_0", "--served-model-name", "a", "b", "--sizes", "1", "2", "--config", '{"a": 1, "b": "c d"}']
TRITON = ["--gdn-prefill-backend", "triton"]
HYBRID = "hybrid-canary-8x2-v3"
MADE_FOR = identity_of("vllm", "sm86", [], {})


def stored_report(folder, report, **scope):
    """Load a report without the keys that 16d9681 lacked."""
    data = {"schema": 1, **report.to_dict()}
    data["scope"] = {key: value for key, value in data["scope"].items() if key not in ("unmet_needs", "also_excused")}
    data["scope"] |= scope
    for result in data["results"]:
        del result["signature"]
    (folder / "report.json").write_text(json.dumps(data))
    return load_baseline(folder)


def stored_expectations(folder, text):
    (folder / "old.toml").write_text(f"schema = 1\n{text}")
    return load_baseline(folder / "old.toml")


def crash(signature):
    return Violation("crash", "in any words", signature=signature)


LOG = " (log: /runs/logs/1-a.log)"
STOPPED = "the server stopped answering (RemoteProtocolError)"
TOO_LONG = "RuntimeError: shape mismatch: value tensor of shape [64, 2, 118] cannot be broadcast"
FAILURES = [  # as a release told one, and as it is raised now
    ("crash", "KeyError: 3 (at a.py:1 in f)", crash("KeyError: 4 (at a.py:2 in f)")),
    ("crash", "KeyError: 'q' (at a.py:1 in f)", crash("KeyError: 'q' (at a.py:1 in f)")),
    ("crash", "AssertionError:  (at a.py:1 in f)", crash("AssertionError:  (at a.py:2 in f)")),
    ("crash", TOO_LONG, crash(TOO_LONG)),
    ("crash", "the subject was ended by SIGSEGV (at a.py:1 in f)", blame_for_death(Death(-11))),
    ("crash", "the subject exited with status 3", blame_for_death(Death(3))),
    ("hang", "the subject did not return within the time limit", blame_for_death(Death(1, timed_out=True))),
    ("crash", "ggml ended its process: /a/ggml.c:5: no (at its end, it exited)", crash("/b/ggml.c:7: no")),
    ("crash", f"{STOPPED}: RuntimeError: no blocks{LOG}", crash("disconnected: RuntimeError: no blocks")),
    ("crash", f"{STOPPED}: its last words were 'idle'{LOG}", crash("disconnected")),
    ("crash", f"after its last answer, {STOPPED}: ValueError: x{LOG}", crash("disconnected: ValueError: x")),
    ("crash", f"HTTP 500 'dead': ValueError: x{LOG}", crash("HTTP 500: ValueError: x")),
    ("crash", f"the server does not boot: ValueError: no room{LOG}", crash("boot: ValueError: no room")),
    ("crash", f"the server does not boot: its last words were 'a'{LOG}", crash("boot")),
    ("crash", "the server does not boot: it made no progress for 900 s", crash("boot timeout")),
    ("hang", f"no answer within 1.5 s: its last words were 'a'{LOG}", Violation("hang", "in any words")),
    ("refused", "ValueError: no hybrids (at a.py:1 in f)", Refused("ValueError: no hybrids (at a.py:1 in f)")),
    ("out-of-bounds", "kernel _k2 reads memory outside", Violation("out-of-bounds", "", signature="_k2 reads")),
    ("slot-size", "a slot has 9 bytes, not 8", Violation("slot-size", "in any words")),
]


@pytest.mark.parametrize(("symptom", "message", "now"), FAILURES, ids=[row[1][:40] for row in FAILURES])
def test_stored_failure_is_excused_and_another_is_not(tmp_path, symptom, message, now):
    # This is how both releases shortened a message for an expectations file.
    start = re.sub(r"\d+(\.\d+)?", "N", re.split(r" \((?:at|log:) |['\"]", message)[0])[:60].strip()
    baselines = [
        stored_report(tmp_path, report_of([Result(CASE, "ENG-1", "failed", None, symptom, message)])),
        stored_expectations(tmp_path, f'[cases]\n"{CASE}" = {{fails = "{symptom}: {start}"}}'),
    ]
    others = ["AssertionError: no", "KeyError: x", "boot: TypeError: no", "SIGBUS", "HTTP"]

    for baseline in baselines:
        assert baseline.compare(report_with(now)).as_expected == 1
        for other in others:
            assert baseline.compare(report_with(Violation(symptom, "", signature=other))).as_expected == 0


def test_failure_that_46f07dd_named_after_another_engines_fault_is_excused(tmp_path):
    baseline = stored_expectations(tmp_path, f'[cases]\n"{CASE}" = {{fails = "prefill-drops-cached-prefix"}}')

    same, other = (Result(CASE, "E2E-8", "failed", None, symptom) for symptom in ("batch-drops-context", "loop"))

    assert [baseline.compare(report_of([result])).as_expected for result in (same, other)] == [1, 0]


def test_reason_for_leaving_out_becomes_a_name(tmp_path):
    old = report_of([], left_out={CASE: "ggml has neither pages nor Triton kernels"}, made_for=MADE_FOR)
    text = 'Left_Out = ["ggml has neither pages nor Triton kernels"]\n[made_for]\nrecipe = "none"'

    assert (
        stored_report(tmp_path, old).left_out
        == stored_expectations(tmp_path, text).left_out
        == {"blocks", "triton", "traffic"}
    )


def test_case_that_46f07dd_passed_without_its_stimulus_is_not_worse_now(tmp_path):
    old = report_of([Result(CASE, "ENG-1", "passed")])
    new = report_of([Result(CASE, "ENG-1", "unsupported", symptom=NOT_APPLICABLE)])

    assert stored_report(tmp_path, old).compare(new).worse == []
    assert stored_expectations(tmp_path, "").compare(new).worse == []
    assert stored_report(tmp_path, old, made_for=MADE_FOR).compare(new).worse != []
    assert Baseline.of(old, "current").compare(new).worse != []


def made_for_command(folder, command):
    old = report_of([])
    old.subject = {"name": "server", "command": command}
    return stored_report(folder, old).made_for


@pytest.mark.parametrize(
    "program",
    ["llama-server", "vllm serve", "docker run --rm -v /a:/b image:1", "nice -n 5 /bin/server", "python -m a.b"],
)
def test_command_of_46f07dd_is_compared_from_its_model_on(tmp_path, program):
    made_for = made_for_command(tmp_path, f"""{program} /models/qwen {" ".join(FLAGS[:-1])} '{FLAGS[-1]}'""")

    assert differences(made_for, identity_of("server", "sm86", ["/elsewhere/qwen", *FLAGS], {})) == []
    assert differences(made_for, identity_of("server", "sm86", ["llama", *FLAGS], {})) != []
    assert differences(made_for, identity_of("server", "sm86", ["qwen", *FLAGS[2:]], {})) != []


@pytest.mark.parametrize(("model", "flags", "holds"), [(HYBRID, [], True), (HYBRID, TRITON, True), ("qwen", [], False)])
def test_flag_that_46f07dd_gave_every_hybrid_canary_is_optional(tmp_path, model, flags, holds):
    made_for = made_for_command(tmp_path, " ".join(["vllm serve", model.removesuffix("-v3"), *TRITON, "--x"]))

    assert (differences(made_for, identity_of("server", "sm86", [model, *flags, "--x"], {})) == []) == holds


def test_variables_of_16d9681_are_hidden_as_they_are_now(tmp_path):
    variables = {"GGML_PWD": "PLANT", "VLLM_NEW": "PLANT a=PLANT", "VLLM_URL": "x://a:PLANT@c", "VLLM_PER_TOKEN": "1"}
    variables |= {"own_switch": "1"}
    stored = "GGML_PWD=PLANT VLLM_NEW=PLANT a=PLANT VLLM_PER_TOKEN=*** VLLM_URL=x://***@c own_switch=1"

    made_for = stored_expectations(tmp_path, f'[made_for]\nvariables = "{stored}"').made_for

    assert differences(made_for, identity_of("vllm", None, [], variables)) == []
    assert differences(made_for, identity_of("vllm", None, [], variables | {"VLLM_NEW": "other"})) != []
    assert "PLANT" not in str(made_for)


def test_update_upgrades_the_entries_that_it_keeps_with_their_comments(tmp_path):
    entry = '"suites/kernels/a.py::b" = {Fails = "crash: KeyError: N"}  # mine'
    stored_expectations(tmp_path, f'left_out = ["needs a GPU"]  # for now\n[cases]\n{entry}\n')

    new = write_expectations(report_of([], paths=["suites/kernels/test_x.py"]), tmp_path / "old.toml")

    text = (tmp_path / "old.toml").read_text()
    assert (str(new.failed["suites/kernels/a.py::b"]), "gpu" in new.left_out) == ("crash: KeyError: N...", True)
    assert all(kept in text for kept in ("schema = 2", "# mine", "# for now"))


@pytest.mark.parametrize(
    "text",
    [
        'cases."a".fails = "crash: KeyError: N"\nseed = 1\ncases."b".refused = true\nmade_for.Subject = "vllm"',
        '[cases."a"]\nfails = "crash: KeyError: N"\n[made_for]\nSubject = "vllm"\n[cases."b"]\nrefused = true',
    ],
    ids=["dotted keys", "tables out of order"],
)
def test_file_is_upgraded_in_any_layout_of_toml(tmp_path, text):
    loaded = stored_expectations(tmp_path, text)
    updated = write_expectations(report_of([]), tmp_path / "old.toml")

    assert loaded.made_for == {"subject": "vllm"}
    assert [(str(one.failed["a"]), one.refused) for one in (loaded, updated)] == [("crash: KeyError: N...", {"b"})] * 2


def test_path_that_was_cut_short_still_excuses_its_crash(tmp_path):
    entry = "crash: ggml ended its process: /home/conda/feedstock_root/build_art"
    baseline = stored_expectations(tmp_path, f'[cases]\n"{CASE}" = {{fails = "{entry}"}}')

    assert baseline.compare(report_with(crash("/home/conda/feedstock_root/ggml.c:7: no"))).as_expected == 1
