"""The reader of shell scripts, with bash as its oracle."""

import shutil
import subprocess

import pytest

from tests.recipes.launch_files.files import command, read
from tests.support import load_recipe
from tqconf.recipes.recipe_files import read_launch
from tqconf.text.bad_input import BadInput

FAKE_VLLM = """#!/bin/sh\nprintf '%s\\0' "${VLLM_A-unset}" "$@" >> "$RECORD"\n"""
SOURCED = 'A=sourced FIRST=${1:-}; HERE=$(dirname "${BASH_SOURCE[0]}"); [[ ${BASH_SOURCE[0]} == "$0" ]] && A=main'
AS_BASH_RUNS_THEM = {
    "split": 'A="--x 1 \\\n --y"; A+=" 2"; vllm serve m $A',
    "array": 'A=(\n --x "1 2" # note\n # --enforce-eager\n); A+=(--y); vllm serve m "${A[@]}"',
    "defaults": 'A=1; unset A; : "${B:=2}"; vllm serve m --x ${A:-5} $B ${EAGER:+--enforce-eager} "$@"',
    "quotes": """vllm serve m --x "{\\"n\\":$((1 + 2))}" 'a'"'"'b' $'a\\tb' a#b "a\\\nb" """,
    "comments": "vllm serve m `# why` --x 1 \\\n `# --enforce-eager` \\\n --y 2 # --z \\\necho --w",
    "function": 'A=0; f() { local A=1; m=$1; shift; vllm serve "$m" --x $A "$@"; }; f m --y',
    "subshells": "A=1; (A=2); echo | A=3; A=4 true; f() { A=5; }; B=$(f); vllm serve m --x $A",
    "command-in-a-variable": 'C="vllm serve m"; C="$C --y"; $C',
    "eval": """eval "vllm serve m --x '{\\"a\\": 1}'" """,
    "inner-shell": """A=1; VLLM_A=2 bash -c 'exec vllm serve "$0" "$@" ${A:-3}' m --x""",
    "not-exported": "VLLM_A=1; vllm serve m",
    "all-exported": "set -a; VLLM_A=1; set +a; nohup vllm serve m > log 2>&1 &\nwait",
    "env": "export VLLM_A=1; env -u VLLM_A vllm serve m",
    "sourced": "source lib/common.sh; vllm serve m --x $A $HERE",
    "typographic-text": "echo 'it\u2019s up'\nvllm serve m --x \"say \u201chi\u201d\" 'it\u2019s'",
    "usage-text": "cat <<'EOF'\n```\n$ vllm serve other\n```\nFROM here\nEOF\nvllm serve m",
    "chain": "ls > log && export VLLM_A=1 && vllm serve m",
    "already-running": "ls missing && exit 0\nvllm serve m",
    "if": 'N=0; if [ "$N" -gt 0 ]; then A=1; elif [[ $N == 1 || $N = 2 ]]; then A=2; else A=3; fi; vllm serve m --x $A',
    "case": 'N=3x; case $N in "*") A=1;; ""|*[!0-9]*) A=2;; *) A=3;; esac; vllm serve m --x $A',
    "pattern": "M=Qwen-FP8; A=0; [[ $M == *FP8* ]] && A=1; ! test -n $A || A=2$A; vllm serve m --x $A",
    "arithmetic": "N=3; A=0; if (( N > 0 )); then A=1; fi; (( $N <= 2 )) && A=2; ((N)) && A=$A$N; vllm serve m --x $A",
    "exec-in-a-branch": "ON=true; if $ON; then exec vllm serve a; fi; exec vllm serve b",
    "array-is-not-exported": "export VLLM_A=1; VLLM_A=(2 3); vllm serve m",
    "unset-outside-an-inner-shell": "export A=1 VLLM_A=1; bash -c 'unset VLLM_A; vllm serve m --x $A'",
    "source-with-arguments": "source lib/common.sh given; vllm serve m --x $FIRST",
    "variable-in-front-of-eval": "A=1; A=2 eval 'B=$A'; vllm serve m --x $A $B",
    "function-of-a-subshell": "f() { A=1; }; (f() { A=2; }); f; vllm serve m --x $A",
    "exit-after-a-server": "if true; then vllm serve a; exit; fi; vllm serve b",
    "own-folder": "vllm serve m --x $PWD $(pwd)",
    "return": "f() { [ $1 = a ] && return; A=2; }; A=1; f a; vllm serve m --x $A",
}
UNCERTAIN = {
    "A=1\n[ -f x ] && A=2\nvllm serve m --x $A": "$A depends on the condition at line 2",
    "A=1\npython -c 'import x' && A=2\nvllm serve m --x $A": "$A depends on the condition at line 2",
    "ls x && export VLLM_A=1 && echo on\nvllm serve m": "$VLLM_A depends on the condition at line 1",
    "F=1; A=0\nfor i in 1 2; do [ $F = 0 ] && A=2; F=0; done\nvllm serve m --x $A": "the loop at line 2",
    "A=0\nif [[ ! a == a || a == a ]]; then A=1; fi\nvllm serve m --x $A": "the branch at line 2",
    "A=0\nif [[ a == b && a == a || a == a ]]; then A=1; fi\nvllm serve m --x $A": "the branch at line 2",
    "N=$(nproc); A=0\nif (( N > 0 )); then A=1; fi\nvllm serve m --x $A": "the branch at line 2",
    "N=0; A=0\n(( N++ > 0 )) && A=1\nvllm serve m --x $A": "the condition at line 2",
    "vllm serve m \\\n --x 1 \\  # why\n --enforce-eager": "line 3: a shell ends the command above this line",
    "case a in a) A=1;& b) A=2;; esac\nvllm serve m --x $A": "the branch at line 1",
    "if nvidia-smi; then\n vllm serve m\nfi": "line 2: whether this server starts depends on the branch at line 1",
    "ls x && exec vllm serve a\nvllm serve b": "it has 2 servers: choose with --service among 1 (line 1), 2 (line 2)",
    "[ -f x ] || A=--y\nvllm serve $A --model m": "$A depends on the condition at line 1",
    "A=1\nsource missing.env\nvllm serve m --x $A": "line 2 takes variables from missing.env",
    'A=1\neval "true; $(tool)"\nvllm serve m --x $A': "`eval` at line 2 may set any variable",
    "A=1\nbuiltin export A=2\nvllm serve m --x $A": "line 2: the suite does not follow `builtin export`",
    "M=/models/*.gguf\nllama-server -m $M": "line 2: a pattern stands for whichever files there are",
    "vllm serve m --x ${RANDOM:-1}": "the shell itself sets $RANDOM",
    "readonly A=1\nexport A=2\nvllm serve m --x $A": "$A, which is read-only",
    "declare -r A=1\nf() { local A=2; }; f\nvllm serve m --x $A": "$A, which is read-only",
    "export VLLM_A=1\nsource missing.env\nvllm serve m": "line 2 takes variables from missing.env",
    "f() { export VLLM_A=2; }\nVLLM_A=1 f\nvllm serve m": "$VLLM_A is set both before and by the command at line 2",
    "export VLLM_A=1\nls x && unset VLLM_A\nVLLM_A=2\nvllm serve m": "$VLLM_A depends on the condition at line 2",
    "if ls x; then f() { A=2; }; else f() { :; }; fi\nA=1; f\nvllm serve m --x $A": "$A depends on the branch",
    "cat <<< ${A:=2} > $(ls)\nB=$(ls); : ${B:-${A:=2}}\nvllm serve m --x ${A:-1}": "$A may get a default",
    "f() { export VLLM_A; }\nVLLM_A=1 f\nvllm serve m": "$VLLM_A is set both before and by the command at line 2",
    "set -a\ndeclare +x VLLM_A=1\nvllm serve m": "line 2: the suite does not follow `declare +x` after `set -a`",
    "f() { declare -x VLLM_A=2; }\nVLLM_A=1 f\nvllm serve m": "$VLLM_A is set both before and by the command",
    "[ -f x ] && export VLLM_A=1\nbash -c 'VLLM_A=2; vllm serve m'": "$VLLM_A depends on the condition at line 1",
    "export VLLM_A={1,2}\nvllm serve m": "a shell splits a word at the commas",
    "A=/a:~/b\nvllm serve m --x $A": "write $HOME",
    "A='*'\nvllm serve m --x $A": "a pattern stands for whichever files there are",
    "MODEL=m vllm serve $MODEL": "a shell expands $MODEL before it sets it",
    "vllm serve m $UNSET": "line 1: $UNSET is not set",
    "vllm serve m --enforce-eager=false": "line 1: --enforce-eager takes no value",
    "vllm serve m --x 'a' --y \u201cb c\u201d": "line 1: typographic quotes",
    "vllm serve m \u2013enforce-eager": "line 1: a flag starts with a typographic dash",
    "vllm serve <model> --x 1": "line 1: <model> is a placeholder",
    "ssh gpu vllm serve m": "line 1: `ssh` may change",
    "echo\ndocker compose run --rm vllm serve m": "line 2: the entry point and the variables of this service",
    "bash <<EOF\nvllm serve m\nEOF": "although line 2 names one",
    "FROM vllm/vllm-openai\nCMD vllm serve m": "line 1: a Dockerfile",
    "[Service]\nExecStart=vllm serve m": "line 1: the suite does not read systemd's units",
    "llama-server -m m.gguf ^\n -c 8": "line 1: the suite reads no batch files",
}


@pytest.mark.parametrize("script", AS_BASH_RUNS_THEM.values(), ids=AS_BASH_RUNS_THEM)
def test_server_gets_what_bash_gives_it(script, tmp_path):
    (tmp_path / "vllm").write_text(FAKE_VLLM)
    (tmp_path / "vllm").chmod(0o755)
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "common.sh").write_text(SOURCED)

    launch = read(tmp_path, script.replace("lib/", f"{tmp_path}/lib/"))
    variables = {"PATH": f"{tmp_path}:/usr/bin:/bin", "RECORD": tmp_path / "record"}
    subprocess.run([shutil.which("bash"), launch.path], cwd=tmp_path, env=variables, capture_output=True, check=True)

    ours = [launch.variables.get("VLLM_A", "unset"), "serve", *(word.text for word in launch.server.arguments)]
    assert ours == (tmp_path / "record").read_text().split("\0")[:-1]


@pytest.mark.parametrize(("script", "reason"), UNCERTAIN.items())
def test_uncertain_script_is_refused(script, reason, tmp_path):
    with pytest.raises(BadInput) as caught:
        read(tmp_path, script)

    assert reason in str(caught.value)


@pytest.mark.parametrize(
    "text",
    [
        "Start it so:\n```bash\nvllm serve m \\\n  --x '{\"a\": 1}'\n```\nIt's done.",
        "(venv) me@box:~$ vllm serve m \\\n> --x '{\"a\": 1}'",
        "vllm\u00a0serve m --x \u2018{\u201ca\u201d: 1}\u2019",
        "$ vllm serve m \\  \n --x '{\"a\": 1}'",
        '[ -n "${UNSET:-}" ] || { A=2; exit 1; }\nvllm serve m --x "{\\"a\\": ${A:-1}}"',
    ],
    ids=["markdown", "terminal", "blog", "padded", "guard"],
)
def test_text_is_read_as_meant(text, tmp_path):
    assert command(read(tmp_path, text)) == "m --x '{\"a\": 1}'"


@pytest.mark.parametrize(
    "text",
    [
        "vllm serve m \\\n  # --x \\\n  --enforce-eager",
        "exec vllm serve m \\\n  # --x \\\n  --enforce-eager",
        "vllm serve m \\\n  --x 1\n  --enforce-eager",
        "vllm serve m\n\n  --enforce-eager",
        "#!/bin/bash\nvllm serve m \\ \n  --enforce-eager",
        "$ vllm serve m \\\n --x 1 \\ # why\n  --enforce-eager",
        "docker run --rm \\\n  # -it \\\n  -e A=1 vllm/vllm-openai --model m",
    ],
    ids=["comment", "exec", "one-backslash", "every-backslash", "space", "pasted", "docker"],
)
def test_flags_that_a_shell_would_lose_are_refused_by_every_command(text, tmp_path):
    (tmp_path / "mine").write_text(text)

    for reader in (read_launch, load_recipe):
        with pytest.raises(BadInput, match="line 3: a shell ends the command above this line"):
            reader(str(tmp_path / "mine"))


def test_word_after_a_number_is_refused_unless_the_flag_takes_both(tmp_path):
    mixed = "m --kv-cache-dtype-skip-layers 0 sliding_window"

    assert command(read(tmp_path, f"vllm serve {mixed}")) == mixed
    with pytest.raises(BadInput, match="--max-num-seqs takes one value, and has 2"):
        read(tmp_path, "vllm serve m --max-num-seqs 4 sliding_window")


def test_nothing_is_run(tmp_path):
    mark = tmp_path / "mark"

    launch = read(tmp_path, f"touch {mark}; A=$(touch {mark}); [ `touch {mark}` ] || true; vllm serve m > {mark}")

    assert (command(launch), mark.exists()) == ("m", False)


@pytest.mark.parametrize(
    ("script", "note"),
    [
        ("vllm serve ${MODEL:-m}", "these variables not set: MODEL"),
        ("vllm serve ${1:-m}", "given no arguments"),
    ],
)
def test_callers_part_is_noted(script, note, tmp_path):
    launch = read(tmp_path, script)

    assert command(launch) == "m"
    assert note in " ".join(launch.notes)
    assert launch.open_questions == ()
