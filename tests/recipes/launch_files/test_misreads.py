"""Files that a reader can easily take for another server than the one that they start."""

import cProfile
import pstats

import pytest

from tests.recipes.launch_files.files import SAMPLES, command, read
from tests.recipes.launch_files.test_formats import POD, SERVICE, TWO_SERVICES
from tests.support import load_recipe
from tqconf.recipes.recipe_files import read_launch
from tqconf.servers.containers import ContainerRun
from tqconf.text.bad_input import BadInput

INPUTS = SAMPLES / "inputs"
LLM = SERVICE + "    command: m\n"
MAP = "---\napiVersion: v1\nkind: ConfigMap\nmetadata: {name: c}\ndata: {VLLM_A: '1'}\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("name", ["sourced/start.sh", "dotenv-colon/compose.yml", "two-namespaces.yaml"])
def test_input_has_16_requests(name):
    launch = read_launch(str(INPUTS / name))

    assert (launch.recipe.flags.value("--max-num-seqs"), launch.open_questions, launch.setup) == ("16", (), ())


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("compose-file/compose.yml", "COMPOSE_FILE makes compose read compose.mtp.yml"),
        ("other-folder/start.sh", "line 3: --config names llm.yaml, which is not at hand"),
        ("indented.service", "the suite does not read systemd's units"),
        ("sglang.sh", "this is SGLang, which the suite cannot launch.*--tq-server="),
    ],
)
def test_input_is_refused(name, reason):
    with pytest.raises(BadInput, match=reason):
        read_launch(str(INPUTS / name))


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("docker run ghcr.io/huggingface/text-generation-inference --model-id m --kv-cache-dtype fp8_e5m2", "TGI"),
        ("trtllm-serve m --kv_cache_dtype fp8", "TensorRT-LLM"),
        ("OLLAMA_KV_CACHE_TYPE=q4_0 ollama serve", "Ollama"),
        ("services:\n  a: {image: lmsysorg/sglang, command: sglang serve --model-path m}", "SGLang"),
    ],
)
def test_other_server_is_named_with_what_works_instead(text, name, tmp_path):
    with pytest.raises(BadInput, match=f"this is {name}, .*--tq-server="):
        read(tmp_path, text)


def test_other_server_does_not_hide_one_that_can_be_read(tmp_path):
    assert command(read(tmp_path, LLM + "  b: {image: ollama/ollama}")) == "m"


def test_error_advises_the_option_that_the_command_has(tmp_path):
    write(tmp_path, {"mine": TWO_SERVICES})

    with pytest.raises(BadInput, match="choose with --tq-service among"):
        read_launch(str(tmp_path / "mine"), option="--tq-service")


@pytest.mark.parametrize(
    ("text", "variables"),
    [
        ("A='$B'\nC=\"\\$B\"", {"A": "$B", "C": "$B"}),
        ("A=$B", {"A": "from .env"}),
        ("B=1\nA=$B", {"A": "from .env", "B": "1"}),
        ("A=${C}x", {"A": "firstx", "C": "first"}),
        ("A= #b", {"A": "#b"}),
    ],
)
def test_env_file_is_interpolated_as_compose_does_it(text, variables, tmp_path):
    write(tmp_path, {".env": "B=from .env\n", "first.env": "C=first\n", "second.env": text + "\n"})

    launch = read(tmp_path, LLM + "    env_file: [first.env, second.env]")

    assert launch.variables == {"C": "first"} | variables


def test_name_with_no_value_outside_unsets_that_of_an_env_file(tmp_path):
    write(tmp_path, {"a.env": "UNSET=1\n"})

    assert read(tmp_path, LLM + "    env_file: a.env\n    environment: [UNSET]").variables == {}


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (LLM + "    env_file: rejected.env", "line 2 of rejected.env: compose rejects this line"),
        (LLM + "    env_file: [a.env, gone.env]", "takes variables from gone.env"),
        ("docker run --env-file a.env --env-file gone.env vllm/vllm-openai m", "takes variables from gone.env"),
        (
            POD + "    args: [m]\n    envFrom: [{configMapRef: {name: c}}, {secretRef: {name: s}}]\n" + MAP,
            "the cluster",
        ),
        ("source ./windows.env; vllm serve m", "windows.env, which was saved for Windows"),
        (LLM + "    enviroment: [VLLM_A=1]", "does not know a service's key 'enviroment'"),
        (LLM + "    environment: {VLLM_A: 010}", "compose rewrites this value"),
        (SERVICE + "    command: [m, --x, 1]", "put 1 in quotes"),
        (SERVICE + "    command: m --x a;b --y", "`;` does not do what it seems to"),
        (
            SERVICE + '    entrypoint: |\n      sh -c "vllm serve m \\\n        --x"',
            r"`\\` does not do what it seems to",
        ),
        (LLM + "    volumes: [cache:/c]", "which the file does not declare"),
        ("docker run -v c.yaml:/c.yaml vllm/vllm-openai m --config /c.yaml", "not at hand"),
        ("docker run -w /a -v ./:/a --entrypoint sh vllm -c 'cd /b; vllm serve m --config c.yaml'", "not at hand"),
        ("echo VLLM_A=2 > a.env; source ./a.env; vllm serve m", "an earlier command may write a.env"),
        ("echo VLLM_A=2 | tee -a a.env; docker run --env-file a.env vllm m/n", "an earlier command may write a.env"),
        ("sed -i s/1/2/ c.yaml; vllm serve m --config c.yaml", "an earlier command may write c.yaml"),
        (POD + "    args: [m]\n    env: [{name: VLLM_A, value: 1}]", "put 1 in quotes"),
        ("vllm serve m --config c.yaml --config c.yaml", "reads only one --config file"),
    ],
)
def test_file_that_is_not_what_it_seems_is_refused(text, reason, tmp_path):
    write(
        tmp_path, {"a.env": "VLLM_A=1\n", "rejected.env": "A=1\nB 2\n", "windows.env": "A=1\r\n", "c.yaml": "port: 1"}
    )

    with pytest.raises(BadInput, match=reason):
        read(tmp_path, text)


def test_source_at_hand_wins_over_an_earlier_one_that_is_not(tmp_path):
    write(tmp_path, {"a.env": "VLLM_A=1\n"})

    assert read(tmp_path, LLM + "    env_file: [gone.env, a.env]").variables == {"VLLM_A": "1"}


def test_compose_service_is_started_with_its_storage(tmp_path):
    text = LLM + (
        "    volumes: [cache:/c, {type: bind, source: ./m, target: /m, read_only: true}]\n"
        "    user: '7:8'\n    read_only: true\n    tmpfs: /tmp\n"
        "    deploy: {resources: {reservations: {devices: [{capabilities: [gpu], device_ids: ['1', '2']}]}}}\n"
        "volumes: {cache: }\nname: stack"
    )

    launch = read(tmp_path, text).recipe.launch

    run = ContainerRun.of(launch)
    assert run.values("--volume") == ["stack_cache:/c", f"{tmp_path}/m:/m:ro"]
    assert (run.values("--user"), run.values("--tmpfs"), run.gpu_names) == (["7:8"], ["/tmp"], "1,2")
    assert "--read-only" in launch


def test_pod_is_started_with_its_storage(tmp_path):
    text = POD + (
        "    args: [m]\n    securityContext: {runAsUser: 7, readOnlyRootFilesystem: true}\n"
        "    volumeMounts: [{name: a, mountPath: /m, subPath: b, readOnly: true}, {name: b, mountPath: /tmp}]\n"
        "  securityContext: {runAsGroup: 8}\n"
        "  volumes: [{name: a, hostPath: {path: /models}}, {name: b, emptyDir: {}}]"
    )

    launch = read(tmp_path, text).recipe.launch

    run = ContainerRun.of(launch)
    assert (run.values("--volume"), run.values("--user")) == (["/models/b:/m:ro", "/tmp"], ["7:8"])
    assert "--read-only" in launch


@pytest.mark.parametrize(
    "text",
    [
        POD + "    args: [m]\n    volumeMounts: [{name: a, mountPath: /m}]\n"
        "  volumes: [{name: a, persistentVolumeClaim: {claimName: a}}]",
        LLM + "    volumes: [nfs:/m]\nvolumes: {nfs: {driver_opts: {type: nfs}}}",
    ],
    ids=["claim", "driver"],
)
def test_storage_that_docker_run_cannot_give_is_read_but_not_started(text, tmp_path):
    assert command(read(tmp_path, text)) == "m"
    with pytest.raises(BadInput, match=r"only (the cluster|compose)"):
        load_recipe(str(tmp_path / "mine"))


def test_container_is_started_with_the_variables_that_its_script_leaves(tmp_path):
    recipe = read(
        tmp_path, "docker run -e A=1 -e B=1 --entrypoint sh vllm -c 'unset B; A=2; vllm serve m --x $A'"
    ).recipe

    assert (recipe.environment, ContainerRun.of(recipe.launch).variables) == ((("A", "2"),), {})


@pytest.mark.parametrize(
    "lines",
    [
        ["A+=(--f#)"],
        ["if ls; then A+=(--f#); fi"],
        ["export V#=1", "python3 a#.py"],
        ["V#=1", "ls && B=1"],
        ["set -- " + "a " * 9, "export V#=$(ls)"],
    ],
    ids=["appends", "appends-in-branches", "exports", "chains", "unknown-values"],
)
def test_reading_takes_steps_in_proportion_to_the_script(lines, tmp_path):
    def steps(count):
        text = "".join(line.replace("#", str(number)) + "\n" for line in lines for number in range(count))
        with cProfile.Profile() as profile:
            read(tmp_path, text + "vllm serve m")
        return pstats.Stats(profile).total_calls

    few, some, many = (steps(count) for count in (200, 200, 400))

    assert many < 2.05 * min(few, some)  # the first reading fills caches
