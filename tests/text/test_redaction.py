"""Every planted secret holds PLANT, and no ordinary text does."""

import json
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT, Ran, load_recipe, tqconf
from tqconf.recipes.launch_files.changes import describe_change
from tqconf.recipes.recipe_files import read_launch
from tqconf.text import redaction
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import redact, redact_settings, remember

LAUNCH = """\
docker run --rm -e GGML_PWD=PLANT -e VLLM_NEW=PLANT \
-eMY_KEY=PLANTED-1 --env=WANDB_API_KEY=PLANTED-2 -e VLLM_API_KEY=PLANT3 vllm/vllm-openai \
--model Qwen/Qwen3-8B \\
  --kv-cache-dtype turboquant_4bit_nc --api-key PLANTED-4 PLANTED-5 \\
  --model-loader-extra-config '{"aws_secret_access_key":"PLANTED-6","token":"PLANTED-7"}'
"""
# The secret is whatever stands between the guillemets.
SECRETS = [
    '{"api_key": "«PLANT»", "n": 1}',
    '{"apiKey":"«PLANT a\\"PLANT»","token":"«PLANT»","key":"«PLANTED-1»"}',
    '{"clientSecret": "«PLANT»", "refresh_token": "«PLANT»"}',
    '{\n "api_key": [\n  "«PLANT»",\n  "«PLANT»"\n ]\n}',
    '{"name": "HF_TOKEN", "value": "«PLANT»"}',
    "non-default args: {'model': 'x', 'api_key': ['«PLANT»', '«PLANT»'], 'hf_token': '«PLANT»'}",
    "Namespace(api_key=['«PLANT»', '«PLANT»'], token='«PLANT»', password=«PLANT», port=8000)",
    "Settings(api_key=SecretStr('«PLANT»'), api_keys=('«PLANT»', '«PLANT»'))",
    "['vllm', '--api-key', '«PLANT»', '«PLANT»', '--port', '8000']",
    "[(b'authorization', b'«Bearer PLANT»'), (b'x-api-key', b'«PLANT»'), (b'host', b'x')]",
    "os.environ['HF_TOKEN'] = '«PLANT»'",
    "Authorization: «Bearer PLANT»\nHost: x",
    "authorization: «bearer PLANT»",
    'curl -H "Authorization: «Basic PLANT==»" -H "Accept: x"',
    'Proxy-Authorization: «Digest username="PLANT", response="PLANT"»',
    "Authorization: «Custom PLANT»",
    "{'Authorization': '«Token PLANT»', 'X-Api-Key': '«PLANT»'}",
    "X-Api-Key: «PLANT»\nX-Auth-Token:«PLANT»\nHost: x",
    "Cookie: «a=PLANT; b=PLANT»\nSet-Cookie: «id=PLANT; Path=/»",
    "sent Bearer «PLANT»",
    "HF_TOKEN=«PLANT» MY_KEY=«PLANT» DB_PASS=«1234» GH_PAT=«PLANT» KEY_2=«PLANT» A=1",
    "export PGPASSWORD='«PLANT PLANT»' SECRET_KEY_BASE=«PLANT,PLANT&PLANT» AWS_ACCESS_KEY_ID=«PLANT»",
    "HF_TOKEN: «PLANT»\npassword: «PLANT»\ntoken: «PLANT»\nAPI key: «PLANT»",
    "aws_secret_access_key = «PLANT/PLANT+»",
    "api_key:\n  - «PLANT»\n  - «PLANT»\nport: 1",
    "- name: HF_TOKEN\n  value: «PLANT»",
    "docker run -eMY_KEY=«PLANT» -eTOKEN=«PLANT» --env=MY_KEY=«PLANT» -e MY_KEY=«PLANT» image",
    "--api-key «PLANT» '«PLANT PLANT»' \\\n «PLANT» --port 1",
    "--api_key=«PLANT» «PLANT» | tee log",
    "--hf-token «PLANT» model --loader.token «PLANT»",
    "https://«me:PLANT»@host/v1?key=«PLANT»&n=1&X-Amz-Signature=«PLANT»&access_token=«PLANT»",
    "https://«token:PL@NT»@host/a postgres://«me:PLANT/PLANT»@host",
    "«hf_PLANT0123456789abcdef» «sk-proj-PLANT0123456789abcdef» «ghp_PLANT0123456789abcdef» «AKIAPLANT01234567890»",
    "a\n«nvapi-PLANT0123456789abcdef» «glpat-PLANT0123456789abcdef» «eyJhbGciOiJIUzI1NiJ9.eyJPLANT.PLANT»",
    "-----BEGIN RSA PRIVATE KEY-----\n«PLANT\nPLANT\n»-----END RSA PRIVATE KEY-----",
    '{"password": "«PLANT, cut short»',
    "GGML_PWD=«word» VLLM_HFTOKEN=«word» NCCL_CREDS=«word» DB_PW=«word» SLACK_WEBHOOK_URL=«word» VLLM_NEW=«PLANT1word»",
    "curl -u «me:PLANT» -su«me:PLANT» --user '«me:PLANT PLANT»' --proxy-user=«me:PLANT» -U «me:PLANT» url",
    "Command '['curl', '-u', '«me:PLANT»', '--oauth2-bearer', '«PLANT»']' returned 7",
    "docker login -u me -p «PLANT» host; sshpass -p«PLANT» ssh; redis-cli -h x -a «PLANT»; mysql -p«PLANT»",
    "get(url, auth=('«me»', '«PLANT»')), get(url, auth=HTTPBasicAuth('«me»', '«PLANT»'))",
    "POST https://hooks.example.invalid/«services/T0/PLANT» https://example.invalid/api/webhooks/«1/PLANT» failed",
]
ORDINARY = [
    "--max-num-batched-tokens 2048 --tokenizer x --api-key-file keys.txt --api-key --port 1",
    "max_tokens=3, eos_token_id=2, eos_token='</s>', pad_token: <pad>, skip_special_tokens=True",
    "right tokens 3; the first wrong token: t12; token=17; token: [1, 2]",
    '{"token": " the", "logprob": -0.1}',
    "KeyError: 3",
    "unknown key 'flgs'; wrong key codes; key distortion 0.01; key: 0.0095123456",
    "test_inputs_beyond_float16[preset=4bit_nc-element=key]",
    "PASS: reference for sm120",
    "PASS: llama-server for sm120",
    "'api_key': None, hf_token=True, HF_TOKEN=$HF_TOKEN, api_key=[], HF_TOKEN= x",
    "sorted(items, key=lambda item: item[0]); attend(key=key_cache, value=value); key = self.k_proj(x)",
    "def f(token: int, TOKEN: tl.constexpr): dst_token = dst + 1; f(stride_q_token=q.stride(0))",
    "PATH=/bin PWD=/home HF_TOKEN_PATH=/run/token",
    "docker run -u 1000:1000 -p 8000:8000 image; python -u a.py; OLDPWD=/home VLLM_USE_PER_TOKEN=1",
    "VLLM_ATTENTION_BACKEND=FLASH_ATTN LLAMA_ARG_MODEL=/models/Qwen3moe.gguf /site-packages/torch/utils/hooks.py",
    "secrets: no mistake found; secrets.sh: it names no model",
    "hf_overrides_for_this_model task-0123456789abcdefgh http://127.0.0.1:8000/a@b",
]


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(redaction, "_memory", redaction._Memory())


def planted(text):
    return re.sub("[«»]", "", text)


@pytest.mark.parametrize("text", SECRETS, ids=range(len(SECRETS)))
def test_hides_the_secret_and_nothing_else(text):
    hidden = re.sub("«[^»]*»", "***", text)

    assert redact(planted(text)) == hidden
    assert redact(hidden) == hidden


@pytest.mark.parametrize("text", SECRETS[:11], ids=range(11))
def test_finds_it_inside_json_strings_and_leaves_them_valid(text):
    once = json.dumps({"log": planted(text)})

    for escaped in (once, json.dumps({"body": once})):
        assert "PLANT" not in str(json.loads(redact(escaped)))


@pytest.mark.parametrize("text", ORDINARY, ids=range(len(ORDINARY)))
def test_leaves_ordinary_text(text):
    assert redact(text) == text


def test_leaves_real_logs_fixtures_and_case_ids():
    for pattern in (
        "tests/logs/**/*.log",
        "fixtures/**/*.*",
        "tests/released/data/*/cases/*",
        "tests/released/data/*/*.json",
    ):
        for path in ROOT.glob(pattern):
            text = path.read_text(errors="replace")  # llama-server cuts a character in two
            assert "PLANT" in text or redact(text).splitlines() == text.splitlines(), path


def test_colours_stay_only_on_request_and_hide_no_secret():
    text = "\x1b[31mapi_key\x1b[0m=\x1b[33m'\x1b[1mPLANT'\x1b[0m\r\x1b[2J\x07done"

    assert redact(text, keep_colours=True) == "api_key='***'done"
    assert redact("\x1b[31mFAIL\x1b[0m\r", keep_colours=True) == "\x1b[31mFAIL\x1b[0m\r"
    assert redact("\x1b[31mFAIL\x1b[0m\r") == "FAIL"


def test_remembers_values_in_each_spelling_but_no_common_word():
    remember({"A_TOKEN": 'PLANT/"PLANT', "B_KEY": "PLANT3", "C_KEY": "test", "D_KEY": "2048", "SIZE": "12345678"})

    assert redact('PLANT/"PLANT PLANT/\\"PLANT PLANT%2F%22PLANT PLANT3') == "*** *** *** ***"
    assert redact("test 2048 12345678") == "test 2048 12345678"
    assert redact_settings({"MY_KEY": "a", "URL": "x://a:b@c", "N": "1"}) == {
        "MY_KEY": "***",
        "URL": "***",
        "N": "1",
    }


HARMLESS = """\
VLLM_USE_FLASHINFER_SAMPLER=1 VLLM_USE_RUST_FRONTEND=auto VLLM_FLOAT32_MATMUL_PRECISION=high OMP_NUM_THREADS=16
VLLM_ATTENTION_BACKEND=FLASH_ATTN VLLM_WORKER_MULTIPROC_METHOD=spawn VLLM_LOGGING_LEVEL=DEBUG TQ_OUTLIER_FRAC=0.25
PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True,max_split_size_mb:512 CUDA_VISIBLE_DEVICES=0,1 VLLM_PLUGINS=
CUDA_DEVICE_MEMORY_LIMIT_0=24000m VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE=413138944 TORCH_CUDA_ARCH_LIST=8.6;12.0a+PTX
LLAMA_ARG_CACHE_TYPE_K=q8_0 VLLM_CACHE_ROOT=/var/cache/vllm CUDA_VERSION=13.0.2 VLLM_USE_PER_TOKEN=1 GENESIS_P67=4096
"""
UNKNOWN = [
    "PLANT1word",
    "swordfish",
    "482913",
    "two PLANT words",
    "/PLANT+x/y=",
    "https://example.invalid/PLANT",
    "-PLANT",
]


def test_shows_only_settings_that_are_known_to_be_harmless():
    harmless = dict(setting.split("=") for setting in HARMLESS.split())
    remember(harmless)

    assert (redact_settings(harmless), redact(HARMLESS)) == (harmless, HARMLESS)
    for name in ("VLLM_NEW", "VLLM_ATTENTION_BACKEND", "VLLM_CACHE_ROOT", "OTHER"):
        assert {redact_settings({name: value})[name] for value in UNKNOWN} == {"***"}


@pytest.mark.parametrize("value", UNKNOWN)
def test_hidden_variable_is_hidden_beside_its_name(value):
    remember({"VLLM_NEW": value})

    for form in ("export VLLM_NEW='{}'", "-eVLLM_NEW='{}'", '{{"VLLM_NEW": "{}"}}', "- name: VLLM_NEW\n  value: '{}'"):
        assert redact(form.format(value)) == form.format("***")
    assert redact("VLLM_NEW: it is left out") == "VLLM_NEW: it is left out"


def test_hidden_value_is_hidden_without_its_name_but_words_and_paths_are_not():
    hidden = {"A": "PLANT1word", "B": "open-sesame", "C": "https://example.invalid/T0/PLANT2part"}
    ordinary = {"D": "conformance", "E": "/home/me/serving", "F": "llm.yaml", "G": "https://github.com/vllm-project"}
    remember(hidden | ordinary)
    text = "conformance: /home/me/serving/llm.yaml https://github.com/vllm-project/vllm/issues/1"

    assert redact("sent PLANT1word, open-sesame and /T0/PLANT2part") == "sent ***, *** and /T0/***"
    assert redact(text) == text


def test_variables_that_make_up_the_command_stay(tmp_path):
    script = """\
export M=example/Qwen3moe-27B PARSER=qwen3_coder SPEC='{"method":"mtp","num_speculative_tokens":3}'
MORE="--served-model-name my-qwen"
vllm serve $M --tool-call-parser $PARSER --speculative-config "$SPEC" $MORE
"""
    (tmp_path / "mine.sh").write_text(script)

    command = shlex.join(load_recipe(str(tmp_path / "mine.sh")).arguments)

    assert (redact(script), redact(command)) == (script, command)


def test_users_own_environment_is_hidden_too():
    script = "from tqconf.text.redaction import redact; print(redact('PLANT1word open-sesame my-branch'))"
    variables = {"UNRELATED": "PLANT1word", "NCCL_NEW": "open-sesame", "CI_REF": "my-branch"}

    done = subprocess.run([sys.executable, "-c", script], env=variables, cwd=ROOT, capture_output=True, text=True)

    assert done.stdout == "*** *** my-branch\n"


def test_repeats_take_no_quadratic_time():
    units = [
        "a",
        " ",
        "\\",
        "key",
        "key-",
        "key='",
        'token=\\"',
        "://a:",
        "eyJ-",
        "--api-key a ",
        "secret=[",
        "token=&",
        "key=",
        "key=[a,",
        "A_B=",
        "A_KEY=-",
        "-u a",
        "sshpass ",
        "://hook",
        "://a/hook",
        "aB1",
    ]
    script = f"from tqconf.text.redaction import redact\nfor u in {units}: redact('key=' + u * (2**17 // len(u)))"

    subprocess.run([sys.executable, "-c", script], check=True, timeout=60, cwd=ROOT)


def test_recipes_secrets_are_hidden_even_without_their_names(tmp_path):
    (tmp_path / "mine.sh").write_text(LAUNCH.replace("--rm", "-e 'DB_PASSWORD=PLANT 8 PLANT'"))

    recipe = load_recipe(str(tmp_path / "mine.sh"))

    values = ["PLANT3", "PLANT 8 PLANT", *re.findall(r"PLANTED-\d", LAUNCH)]
    assert {redact(value) for value in values} == {"***"}
    assert "PLANT" not in redact(shlex.join([*recipe.launch, *recipe.flags.words]))


def test_yaml_error_quotes_no_part_of_a_key(tmp_path):
    (tmp_path / "mine.yaml").write_text(f"model: x\nenvironment:\n  HF_TOKEN: {'PLANT' * 20}: x\n")

    with pytest.raises(BadInput, match="line 3") as caught:
        load_recipe(str(tmp_path / "mine.yaml"))

    assert "PLANT" not in str(caught.value)


def test_no_command_shows_a_recipes_secrets(tmp_path):
    (path := tmp_path / "secrets.sh").write_text(LAUNCH)

    # With no docker on the PATH, nothing starts.
    ran = Ran(tmp_path, f"--tq-recipe={path}", "--tq-device=cpu", "suites/e2e/test_limits.py", PATH=str(tmp_path))
    doctor = tqconf("doctor", path, env={"PATH": str(tmp_path)}, cwd=ROOT)
    diagnosis = tqconf("diagnose", input="error: " + LAUNCH.replace("\\\n", "").replace("NEW=PLANT", "NEW=PLANT1word"))

    files = [file.read_text() for file in ran.folder.rglob("*") if file.is_file()]
    assert "MY_KEY=***" in ran.report["subject"]["command"]
    assert "MY_KEY=***" in diagnosis.stdout
    assert "secrets: " in doctor.stdout
    assert "PLANT" not in "".join([ran.output, *files, doctor.stdout, doctor.stderr, diagnosis.stdout])


def test_diff_of_a_launch_file_shows_no_variable_that_may_be_a_secret(tmp_path):
    (path := tmp_path / "mine.sh").write_text(
        "export NEW=PLANT\nGGML_PWD=PLANT vllm_new=PLANT-1 N=1 vllm serve model\n"
    )
    launch = read_launch(str(path))

    diff = describe_change(launch, launch.recipe.with_flags("--enforce-eager"))

    assert "+GGML_PWD=*** vllm_new=*** N=1 vllm serve model" in diff
    assert "PLANT" not in diff
