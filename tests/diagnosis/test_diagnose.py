"""tests/logs/README.md says where each log is from."""

import io
import json
import re
import textwrap
from pathlib import Path

import pytest

from tests.support import tqconf
from tqconf.diagnosis import diagnose, reading
from tqconf.spec.catalog import faults

LOGS = Path(__file__).parents[1] / "logs"
CRASH, HEALTHY = ((LOGS / f"vllm-{name}.log").read_text() for name in ("workspace-locked", "healthy"))
SIGNATURE_LOGS = sorted((LOGS / "signatures").glob("*.log"))


def each_line(change):
    return lambda text: "".join(f"{change(line)}\n" for line in text.splitlines()).encode()


def cut(line, prefix=""):
    return "\n".join(prefix + line[at : at + 37] for at in range(0, len(line), 37))


WHOLE_LINES = {
    "plain": str.encode,
    "crlf": each_line(lambda line: f"{line}\r"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no-break-spaces": lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-without-mark": lambda text: text.encode("utf-16-le"),
    "colours": each_line(lambda line: re.sub(r"(\(\w+ pid=\d+\)|ERROR|locked)", "\x1b[1;36m\\1\x1b[0m", line)),
    "compose": each_line(lambda line: f"vllm-1  | 2026-05-06T10:00:00.123456789Z {line}"),
    "kubernetes": each_line(lambda line: f"[pod/vllm-0/server] 2026-05-06T10:00:00.1Z stderr F {line}"),
    "journald": each_line(lambda line: f"May  6 10:00:00 gpu-1 vllm[812]: {line}"),
    "journald-iso": each_line(lambda line: f"2026-05-06T10:00:00+0200 gpu-1 docker[812]: {line}"),
    "buildkite": each_line(lambda line: f"[2026-05-06T10:00:00Z] {line}"),
    "ray": each_line(lambda line: f"10:00:00 (Map(Batches(Actor)) pid=12, ip=192.0.2.1) {line}"),
    "docker-file": each_line(lambda line: json.dumps({"log": f"{line}\n", "stream": "stderr"}, separators=",:")),
}
WRAPPED = {
    "wrapped-at-spaces": each_line(lambda line: textwrap.fill(line, 60)),
    "wrapped-anywhere": each_line(cut),
    "wrapped-with-prefixes": each_line(lambda line: cut(line, "vllm-1  | ")),
}


def of(text):
    return diagnose(io.BytesIO(text if isinstance(text, bytes) else text.encode()))


def named(found):
    return [finding.fault.slug for finding in found.findings + found.unproven]


@pytest.mark.parametrize("save", (WHOLE_LINES | WRAPPED).values(), ids=WHOLE_LINES | WRAPPED)
def test_real_crash_and_real_healthy_log(save):
    healthy = of(save(HEALTHY))

    assert [finding.fault.slug for finding in of(save(CRASH)).of_kind("fault")] == ["workspace-locked-unchunked"]
    assert (healthy.status, healthy.engine.name, healthy.cache.type) == ("clean", "vllm", "turboquant_4bit_nc")


@pytest.mark.parametrize("save", WHOLE_LINES.values(), ids=WHOLE_LINES)
def test_unknown_error_gives_the_first_real_traceback(save):
    text = re.sub("AssertionError: Workspace is locked.*", "AssertionError: something new", CRASH)

    found = of(save(text))

    assert (found.cause, found.failure.lines[-1]) == (None, "AssertionError: something new")
    assert "ERROR" in text.splitlines()[found.failure.line - 1]


@pytest.mark.parametrize("size", [1000, 4093, 65536])
def test_pieces_change_nothing(monkeypatch, size):
    whole = of(text := HEALTHY * 9 + CRASH)
    monkeypatch.setattr(reading, "PIECE_BYTES", size)
    monkeypatch.setattr(reading, "OVERLAP_BYTES", 30_000)

    assert of(text) == whole
    assert "Workspace is locked" in text.splitlines()[whole.cause.line - 1]


@pytest.mark.parametrize(
    ("fault", "signature"), [(f, s) for f in faults().values() for s in f.log], ids=lambda x: getattr(x, "slug", "")
)
def test_no_signature_is_hidden_by_another(fault, signature):
    frames = f"{fault.log_frame} {list(signature[1:])}"
    text = f"{fault.log_after}\nTraceback (most recent call last):\n  {frames}\nError: {signature[0]}"

    assert named(of(text)) == [fault.slug]


@pytest.mark.parametrize("path", SIGNATURE_LOGS, ids=lambda path: path.stem)
def test_signature_matches_what_the_program_wrote(path):
    for save in (WHOLE_LINES | WRAPPED if faults()[path.stem].log else WHOLE_LINES).values():
        assert named(of(save(path.read_text()))) == [path.stem]


def test_same_message_from_other_code_is_unknown():
    message = "RuntimeError: Cannot copy between CPU and CUDA tensors during CUDA graph capture"

    assert of(message).cause.fault.slug == "capture-host-read"
    assert of(f'Traceback (most recent call last):\n  File "sampler.py", line 1, in f\n{message}').cause is None


def test_cause_is_found_behind_an_earlier_echo():
    text = """[rank0]:[E] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)
Traceback (most recent call last):
  File "turboquant_attn.py", line 9, in _continuation_prefill
torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 50.00 MiB."""

    done = tqconf("diagnose", input=text)

    assert done.returncode == 1
    assert done.stdout.startswith("Root cause: long-prefill-out-of-memory")
    assert "Line 1 is most likely a consequence" in done.stdout


def test_command_hides_secrets_and_names_bad_input(tmp_path):
    done = tqconf(
        "diagnose", "--json", input="Traceback (most recent call last):\nOSError: https://me:planted@example.org"
    )

    assert json.loads(done.stdout)["status"] == "unknown"
    assert "planted" not in done.stdout
    missing = tqconf("diagnose", tmp_path / "absent")
    assert (missing.returncode, missing.stderr.count("\n")) == (2, 1)


KEY = "ZQ" * 12  # any two letters of it show a leak
NAMED_KEYS = [f"HF_TOKEN={KEY}", f"'api_key': ['{KEY}', '{KEY}']", f"Authorization: Bearer {KEY}", f"hf_{KEY}"]


def leaks(text):
    found = of(text)
    assert found.cause or found.failure
    return re.findall("ZQ|QZ", repr([found.failure, [finding.text for finding in found.findings]]))


@pytest.mark.parametrize("secret", NAMED_KEYS, ids=range(len(NAMED_KEYS)))
def test_key_at_a_cut_is_hidden(secret):
    for shift in range(0, 60, 7):
        end_of_shown = "OSError: " + "x" * (540 + shift)
        start_of_read = "x" * (reading.LONGEST_LINE // 2 - shift)
        end_of_read = "OSError: password=" + "x" * (reading.LONGEST_LINE - 20 - shift)

        assert not leaks(f"{end_of_shown} {secret}")
        assert not leaks(f"{secret} {start_of_read} Unsupported cache type: x")
        assert not leaks(f"{end_of_read} {secret}")


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_command_repeats_none_of_a_logs_own_secrets(options):
    done = tqconf("diagnose", *options, LOGS / "reported" / "secrets.log")

    assert "failed with *** and ***" in done.stdout
    assert "PLANT" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    "naming",
    [
        "non-default args: {{'api_key': ['other', '{}']}}",
        '{{\n "api_key": [\n  "{}"\n ]\n}}',
        "+ curl -u me:{} url",
        "Authorization: Bearer {}",
        "export HF_TOKEN={}",
    ],
    ids=range(5),
)
@pytest.mark.parametrize("key", [KEY, "qzqz"])
def test_key_is_hidden_wherever_the_log_names_it(monkeypatch, naming, key):
    monkeypatch.setattr(reading, "PIECE_BYTES", 1009)
    monkeypatch.setattr(reading, "OVERLAP_BYTES", 3000)
    error = f"OSError: [Errno 28] No space left on device: {key} {'x' * 540} {key}\n"
    named = f"INFO 05-06 10:00:00 [a.py:9] {naming.format(key)}\n"

    for text in (named + HEALTHY + error, error + HEALTHY + named):
        assert not re.search("(?i)zq|qz", repr(of(text)))


def test_key_hides_no_line_after_it():
    found = of(f"+ llama-server --api-key {KEY}\nerror while handling argument: Unsupported cache type: x")

    assert found.cause.text == "error while handling argument: Unsupported cache type: x"
