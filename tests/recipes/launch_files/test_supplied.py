"""Values that a file cannot give: one refusal names them all, and the user's values take their places."""

import shlex

import pytest

from tests.recipes.launch_files.differential import recorded
from tests.recipes.launch_files.files import command
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.recipe_files import read_launch
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import redact

# Each has a script, what `./site.sh` holds on the machine where bash runs it, and the answer to each question.
AS_BASH_RUNS_THEM = {
    "outputs": ("A=$(echo 2); B=`echo 3`; vllm serve m --a $A --b $B", "", "A=2 B=3"),
    "output-in-a-flag": (
        'vllm serve m --a $(echo 2 3) --b "$(echo a=b c)"',
        "",
        "'$(echo 2 3)=2 3' '$(echo a=b c)=a=b c'",
    ),
    "expansion-in-a-flag": ("A=x.y; vllm serve m --a ${A%.y}", "", "'${A%.y}=x'"),
    "halved": ("N=$(echo 8); N=$((N / 2)); vllm serve m --a $N", "", "N=8"),
    "corrected-later": ('K=$(echo auto); [ "$K" = auto ] && K=fp8; vllm serve m --a $K', "", "K=auto"),
    "read-before": ("N=1; A=$N; N=$(echo 2); vllm serve m --a $A --n $N", "", "N=2"),
    "what-decides": ("M=$(echo a); if [ $M = a ]; then A=1 B=2; else A=3 B=4; fi; vllm serve m --a $A $B", "", "M=a"),
    "later-branch": (
        "M=$(echo 1); N=$(echo 2); A=0; if [ $M = 0 ]; then A=1; elif [ $N = 2 ]; then A=2; fi; vllm serve m --a $A",
        "",
        "M=1 N=2",
    ),
    "undecidable": ("A=1; [ -d / ] && A=2; vllm serve m --a $A", "", "A=2"),
    "set-in-one-branch": ("M=$(echo 0); if [ $M = 1 ]; then A=--a; fi; vllm serve m $A", "", "A="),
    "appended": ('A=$(echo --a); M=$(echo 1); [ $M = 1 ] && A="$A --b"; vllm serve m $A', "", "A=--a M=1"),
    "array": ('A=(--a); ls / && A+=("b c"); A+=(--d); vllm serve m "${A[@]}"', "", "\"A=--a 'b c'\""),
    "which-server": (
        "M=$(echo 0); N=$(echo 4); if [ $M = 1 ]; then exec vllm serve a; else exec vllm serve b --n $N; fi",
        "",
        "M=0 N=4",
    ),
    "sourced": (
        "A=1; export VLLM_A=1; . ./site.sh; vllm serve m --a $A ${B:-} ${C:+--c}",
        "B=5",
        "A=1 B=5 C= VLLM_A=1",
    ),
    "default-in-a-branch": (
        '. ./site.sh; if [ "${M:-}" = 1 ]; then : ${A:=2}; else : ${A:=3}; fi; vllm serve m --a $A',
        "M=1",
        "A= M=1",
    ),
    "default-of-a-default": (". ./site.sh; vllm serve m --a ${A:-$B}", "B=2", "A= B=2"),
    "not-exported": (". ./site.sh; vllm serve m --a $VLLM_A", "VLLM_A=1", "VLLM_A=1"),
    "exported": ("export VLLM_A=$(echo 1); VLLM_B=$(echo 2); vllm serve m --b $VLLM_B", "", "VLLM_A=1 VLLM_B=2"),
}
HELPER = """probe() { ./probe-links | grep -q fast; }
if probe; then LINKED=1; else LINKED=0; fi
export VLLM_FROM_HELPER=1
unset -f probe
"""
COMPOSE = """services:
  llm:
    image: vllm/vllm-openai:v1
    volumes: [./helper.sh:/opt/helper.sh:ro]
    environment: ["DRAFTS=${DRAFTS:-3}"]
    entrypoint:
      - bash
      - -c
      - |
        source /opt/helper.sh
        if [ "$$LINKED" = 1 ]; then exec vllm serve "$$@" --drafts $$DRAFTS; fi
        exec vllm serve "$$@" --drafts $$DRAFTS --disable-custom-all-reduce
      - --
    command: [m, --max-num-seqs, "${SEQS:-1}"]
"""
POD = """apiVersion: v1
kind: Pod
metadata: {name: llm}
spec:
  containers:
    - name: llm
      image: vllm/vllm-openai:v1
      args: [m, --max-num-seqs, $(SEQS)]
      env:
        - {name: SEQS, valueFrom: {configMapKeyRef: {name: site, key: seqs}}}
        - {name: VLLM_A, valueFrom: {configMapKeyRef: {name: site, key: a}}}
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *settings, **options):
        (tmp_path / "mine").write_text(text)
        return read_launch(str(tmp_path / "mine"), None, settings, command=["tqconf", "doctor", "mine"], **options)

    return read


@pytest.fixture
def asked(read):
    def asked(text, *settings, **options):
        """Return what the command at the end of the refusal would supply."""
        with pytest.raises(BadInput, match="values that the file cannot give") as caught:
            read(text, *settings, **options)
        words = shlex.split(str(caught.value).splitlines()[-1])
        assert words[:3] == ["tqconf", "doctor", "mine"]
        return sorted(word.removeprefix("--tq-set=") for word in words[3:])

    return asked


def questions(launch):
    return " ".join(question.found for question in launch.open_questions)


@pytest.mark.parametrize(("script", "site", "answers"), AS_BASH_RUNS_THEM.values(), ids=AS_BASH_RUNS_THEM)
def test_one_retry_gives_what_bash_gives(script, site, answers, read, asked, tmp_path):
    answers = sorted(shlex.split(answers))
    names = [setting.rpartition("=")[0] for setting in asked(script)]
    assert [answer.startswith(f"{name}=") for name, answer in zip(names, answers, strict=True)] == [True] * len(names)

    launch = read(script, *answers)

    (tmp_path / "site.sh").write_text(site)
    ((words, variables),) = recorded(tmp_path, ["/bin/bash", "mine"], tmp_path, {})
    assert [word.text for word in launch.server.arguments] == words[2:]
    assert launch.variables == {name: value for name, value in variables.items() if name.startswith("VLLM_")}
    assert "stood for several" not in questions(launch)
    assert bool(site) == ("variables that were not seen" in questions(launch))


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        ('vllm serve "$1" --a $2 --b $UNSET', ["@='my model' 2", "UNSET=3"], "'my model' --a 2 --b 3"),
        ("case $1 in a) N=1;; *) N=2;; esac; vllm serve m --n $N", ["@=a"], "m --n 1"),
        (
            "docker run -e HF_TOKEN=$NO_TOKEN $NO_IMAGE m --a $UNSET",
            ["NO_IMAGE=vllm/vllm-openai", "UNSET=1"],
            "m --a 1",
        ),
        (
            "services:\n  a:\n    image: vllm/vllm-openai\n    command: m --a ${SEQS} $MORE",
            ["MORE=", "SEQS=2"],
            "m --a 2",
        ),
        ("model: m\nflags: --a $SEQS", ["SEQS=2"], "m --a 2"),
        (POD, ["SEQS=2", "VLLM_A=1"], "m --max-num-seqs 2"),
    ],
    ids=["arguments", "case", "docker", "compose", "recipe", "manifest"],
)
def test_every_format_asks_once(text, answers, expected, read, asked):
    assert asked(text) == [answer.partition("=")[0] + "=..." for answer in answers]
    assert command(read(text, *answers)) == expected


def test_two_missing_files_are_refused_once_and_stay_open(read, asked):
    script = (
        'source /gone/link.sh\nREDUCE=""\nif [ "$LINKED" != 1 ]; then REDUCE=--disable-custom-all-reduce; fi\n'
        '[ -f /gone/local.env ] && . /gone/local.env\nif [ -n "${MORE:-}" ]; then EXTRA=$MORE; fi\n'
        "exec vllm serve m $REDUCE $EXTRA"
    )
    assert asked(script) == ["EXTRA=...", "REDUCE=..."]

    launch = read(script, "EXTRA=", "REDUCE=--disable-custom-all-reduce")

    assert command(launch) == "m --disable-custom-all-reduce"
    assert "local.env, which is not at hand" in questions(launch)
    assert launch.setup == ("source /gone/link.sh", ". /gone/local.env")


def test_mounted_helper_is_read_and_what_it_runs_stays_open(read, asked, tmp_path):
    (tmp_path / "helper.sh").write_text(HELPER)
    assert asked(COMPOSE) == ["LINKED=..."]

    launch = read(COMPOSE, "LINKED=0", "SEQS=4", "DRAFTS=2")

    assert command(launch) == "m --max-num-seqs 4 --drafts 2 --disable-custom-all-reduce"
    assert launch.variables == {"DRAFTS": "2", "VLLM_FROM_HELPER": "1"}
    assert launch.setup == ("source /opt/helper.sh",)
    assert command(read(COMPOSE, "LINKED=1")) == "m --max-num-seqs 1 --drafts 3"


@pytest.mark.parametrize("helper", [None, "DRAFTS=1; declare -n A=DRAFTS", "f() { :; }; unset -f f; f"])
def test_helper_that_cannot_be_followed_may_change_any_variable(helper, read, asked, tmp_path):
    if helper:
        (tmp_path / "helper.sh").write_text(helper)
    assert [setting.partition("=")[0] for setting in asked(COMPOSE)] == ["DRAFTS", "LINKED"]

    launch = read(COMPOSE, "DRAFTS=3", "LINKED=1")

    assert command(launch) == "m --max-num-seqs 1 --drafts 3"
    assert launch.setup == ("source /opt/helper.sh",)
    assert "variables that were not seen" in questions(launch)


def test_helper_does_not_get_its_path_outside_the_container(asked, tmp_path):
    (tmp_path / "helper.sh").write_text('f() { DRAFTS=$(dirname "$BASH_SOURCE"); }; f; LINKED=1')

    assert asked(COMPOSE) == ["DRAFTS=..."]


def test_values_from_before_a_missing_file_are_filled_in(asked):
    assert asked(COMPOSE) == ["DRAFTS=3", "LINKED=..."]


def test_missing_file_may_set_the_flags_that_llama_server_takes_from_variables(read, asked):
    script = ". /gone/site.sh; llama-server -m m.gguf -c 512"
    printed = asked(script)
    assert "LLAMA_ARG_CACHE_TYPE_K=" in printed
    assert "LLAMA_ARG_CTX_SIZE=" not in printed

    assert command(read(script, *printed, "LLAMA_ARG_CACHE_TYPE_K=q8_0")) == "m.gguf --cache-type-k q8_0 --ctx-size 512"


def test_only_a_start_needs_the_mounts(read, asked):
    script = "docker run -v $WEIGHTS:/m vllm/vllm-openai m --a $UNSET"

    assert asked(script) == ["UNSET=..."]
    assert asked(script, to_start=True) == ["UNSET=...", "WEIGHTS=..."]
    assert read(script, "UNSET=1", "WEIGHTS=/w").why_cannot_start is None


def test_supplied_value_wins_over_the_environment_which_replaces_no_assignment(read, asked, monkeypatch):
    monkeypatch.setenv("SEQS", "2")

    assert command(read("vllm serve m --a ${SEQS:-1}", "SEQS=3")) == "m --a 3"
    assert command(read("vllm serve m --a ${SEQS:-1}", "SEQS=")) == "m --a 1"
    assert read("docker run -e SEQS vllm/vllm-openai m", "SEQS=3").variables == {"SEQS": "3"}
    assert read("vllm serve m", "VLLM_A=3").variables == {"VLLM_A": "3"}
    assert asked("SEQS=$(nproc); vllm serve m --a $SEQS") == ["SEQS=..."]


@pytest.mark.parametrize("first", ["N=$(a); A=$N", "A=${N:-1}"])
def test_one_value_for_two_things_is_an_open_question(first, read):
    launch = read(f"{first}\nN=$(b); vllm serve m --a $A --n $N", "N=2")

    assert "Your value of N stood for several" in questions(launch)


@pytest.mark.parametrize(
    ("script", "setting", "reason"),
    [
        ("vllm serve m --a $SEQS", "SEQS", "takes NAME=VALUE"),
        ("vllm serve m --a $SEQS", "SEQS=...", "still has a placeholder for SEQS"),
        ("vllm serve m --a $SEQS", "SEQS=***", "still has a placeholder for SEQS"),
        ("vllm serve m --a ${SEQS:-1}", "SEQ=2", "the file uses no SEQ,"),
        ("vllm serve m", "@=a", "the file uses no arguments"),
        ('vllm serve m "$@"', "@='a", "no closing quotation"),
        ("SEQS=1; vllm serve m --a $SEQS", "SEQS=2", "the file itself sets SEQS"),
        ("VLLM_A=1 vllm serve m", "VLLM_A=2", "the file itself sets VLLM_A"),
        (". /gone/site.sh; vllm serve m --a ${SEQS-1}", "SEQS=", "whether .SEQS is empty or not set"),
    ],
)
def test_value_that_cannot_count_is_refused(script, setting, reason, read):
    with pytest.raises(BadInput, match=reason):
        read(script, setting)


def test_value_that_was_asked_for_may_turn_out_not_to_be_needed(read, asked):
    script = "A=1; if [ $MORE = 1 ]; then A=$(nproc); fi; vllm serve m --a $A"

    assert asked(script) == ["A=...", "MORE=..."]
    assert command(read(script, "A=4", "MORE=0")) == "m --a 1"


def test_change_is_still_a_diff_of_the_file(read):
    launch = read("N=$(nproc)\nvllm serve m --a $N\n", "N=2")

    assert "+vllm serve m --a $N --enforce-eager" in describe_change(
        launch, launch.recipe.with_flags("--enforce-eager")
    )


def test_printed_values_keep_all_but_secrets(read, asked):
    script = "STYLE=${STYLE:-plain}; vllm serve m --api-key $SITE_TOKEN --hf-token $SITE_WORD"
    options = "--tq-set=STYLE=thrifty --tq-set=SITE_TOKEN={} --tq-set=SITE_WORD={}"

    read(script, "STYLE=thrifty", "SITE_TOKEN=plantedfirst", "SITE_WORD=plantedsecond")

    assert redact(options.format("plantedfirst", "plantedsecond")) == options.format("***", "***")
    assert asked("DB_PASSWORD=plantedthird; . /gone/site.sh; vllm serve m --a $DB_PASSWORD") == ["DB_PASSWORD=***"]
