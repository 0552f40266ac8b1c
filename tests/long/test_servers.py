"""What takes long or depends on timing, with a real llama-server."""

import os
import zipfile

import pytest

from tests import llama, scripted_gpus
from tests.faulty_proxy import paced, proxy
from tests.support import Ran, outcomes, tqconf

pytestmark = pytest.mark.servers

TOKEN_SECONDS = 0.02  # about twice what one core takes


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("canary")
    tqconf("canary", folder)
    with llama.running(folder / "canary.gguf", f"{llama.QUANTIZED} -c 240", folder) as url:
        yield url


def symptoms(ran):
    return [result["symptom"] for result in ran.report["results"]]


def test_slowdown_of_a_fifth_fails_a_calibrated_floor_and_a_baseline(url, tmp_path):
    floors = tmp_path / "floors.toml"
    with proxy(url, paced(lambda request: TOKEN_SECONDS)) as healthy:
        assert tqconf("calibrate", "-o", floors, "--", f"--tq-server={healthy}").returncode == 0
        good = Ran(tmp_path, f"--tq-server={healthy}", f"--tq-floors={floors}", "-m", "throughput")
    good.folder.rename(tmp_path / "good")

    with proxy(url, paced(lambda request: TOKEN_SECONDS / 0.8)) as slow:
        by_floor = Ran(tmp_path, f"--tq-server={slow}", f"--tq-floors={floors}", "-m", "throughput")
        assert (good.status, symptoms(by_floor)) == (0, ["too-slow", None])
        by_baseline = Ran(tmp_path, f"--tq-server={slow}", "--tq-baseline=good", "-m", "throughput")
    assert by_baseline.status == 1
    assert "WORSE  slower" in by_baseline.output


def test_speed_that_lies_on_both_sides_of_its_floor_is_not_judged(url, tmp_path):
    floors = tmp_path / "floors.toml"
    with proxy(url, paced(lambda request: TOKEN_SECONDS)) as healthy:
        tqconf("calibrate", "-o", floors, "--", f"--tq-server={healthy}")

    with proxy(url, paced(lambda request: TOKEN_SECONDS * (1.5 if request % 2 else 1))) as uneven:
        ran = Ran(tmp_path, f"--tq-server={uneven}", f"--tq-floors={floors}", "-k", "decode_speed")

    assert (ran.status, symptoms(ran)) == (3, ["not-judged"]), ran.output
    assert "after 100 runs" in ran.output


def test_server_far_slower_than_its_control_fails(url, tmp_path):
    with proxy(url, paced(lambda request: 3 * TOKEN_SECONDS)) as slow:
        assert symptoms(Ran(tmp_path, f"--tq-server={slow}", f"--tq-control={url}", "-k", "decode_speed")) == [
            "too-slow"
        ]


@pytest.mark.parametrize(
    ("slowing", "cases", "symptom"),
    [
        (lambda request: 1 + request / 50, ["-k", "steady"], "speed-decays"),
        (lambda request: 1.3 if request % 9 >= 5 else 1, ["-k", "steady"], "speed-cycles"),
        (lambda request: 1 + request / 500, ["-m", "slow", "--tq-may-crash"], "speed-decays"),
        (lambda request: 1, ["-m", "slow", "--tq-may-crash"], "not-judged"),  # only its memory is not seen
    ],
    ids=["decay", "five-fast-four-slow", "decay-in-a-soak", "healthy-soak"],
)
def test_speed_over_time(url, tmp_path, slowing, cases, symptom):
    with proxy(url, paced(lambda request: TOKEN_SECONDS * slowing(request))) as server:
        assert symptoms(Ran(tmp_path, f"--tq-server={server}", *cases)) == [symptom]


def test_twenty_reruns_raise_no_alarm(url, tmp_path):
    for seed in range(20):
        ran = Ran(tmp_path, f"--tq-server={url}", "--tq-may-crash", f"--tq-seed={seed}", "-k", "not decode_speed")

        assert (ran.status, outcomes(ran.report)) == (0, {"passed"}), ran.output


def test_real_model_beside_its_control(tmp_path):
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 300", llama.trained_model())
    speed = "suites/e2e/test_throughput.py::test_decode_speed[server=given-depth=shallow-concurrency=1]"

    ran = Ran(tmp_path, f"--tq-recipe={recipe}", "suites/e2e/test_active.py", speed)

    assert outcomes(ran.report) == {"passed"}, ran.output
    assert [result["requirement"] for result in ran.report["results"]] == ["E2E-5", "E2E-11", "E2E-4"]


def test_real_model_that_answers_exactly_as_its_control_is_not_quantized(tmp_path):
    with llama.running(llama.trained_model(), "-c 300", tmp_path) as url:
        ran = Ran(tmp_path, f"--tq-server={url}", f"--tq-control={url}", "-k", "quantized_cache")

    assert symptoms(ran) == ["not-quantized"]


def test_bundle_has_floors_that_a_later_run_is_held_to(tmp_path):
    """The server is real, and runs on the CPU. Only the GPU that the run is told of is scripted."""
    recipe = llama.recipe(tmp_path, f"{llama.QUANTIZED} -c 240 --api-key PLANTED-42")
    variables = scripted_gpus.variables([scripted_gpus.RTX_3090]) | {"CUDA_VISIBLE_DEVICES": "0"}
    case = "suites/e2e/test_throughput.py::test_decode_speed[server=given-depth=shallow-concurrency=1]"
    arguments = ["-m", "sm86", f"--tq-recipe={recipe}", case]

    done = tqconf("bundle", *arguments, cwd=tmp_path, env=os.environ | variables)

    assert "and 1 speeds" in done.stdout, done.stdout + done.stderr
    with zipfile.ZipFile(tmp_path / "tqconf-bundle.zip") as archive:
        assert "fixtures/architectures.yaml" in archive.namelist()
        assert sum(name.startswith("logs/") for name in archive.namelist()) == 2, "the server's and its control's"
        assert [name for name in archive.namelist() if b"PLANTED" in archive.read(name)] == []
        floors = archive.extract("fixtures/floors.toml", tmp_path)
    later = Ran(tmp_path, *arguments, f"--tq-floors={floors}", **variables)
    assert "its floor is" in later.report["results"][0]["facts"]["judged"]
