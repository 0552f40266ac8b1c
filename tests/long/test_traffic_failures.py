"""Traffic on a real llama-server, through a proxy that plants a fault."""

import shutil

import pytest

from tests import faulty_proxy, llama
from tests.support import Ran, tqconf
from tqconf.canaries import CANARIES
from tqconf.canaries.files import GGUF, cached_canary
from tqconf.traffic.schedule import SavedFailure

pytestmark = pytest.mark.servers


def lose_top_k(fields):
    fields["top_k"] = 0


def test_lost_field_fails_its_own_case_and_is_shrunk_held_by_a_baseline_and_replayed(tmp_path):
    model = cached_canary(CANARIES["dense"], gguf=True) / GGUF
    with (
        llama.running(model, f"{llama.QUANTIZED} -c 2048 -np 2", tmp_path) as url,
        faulty_proxy.proxy(url, change_request=lose_top_k) as faulty,
    ):
        options = [f"--tq-server={faulty}", "--tq-may-crash", "-k", "under_traffic and (sampling or ending)"]
        ran = Ran(tmp_path, *options)

        ending, sampling = ran.report["results"]
        assert (ending["outcome"], sampling["outcome"], sampling["symptom"]) == ("passed", "failed", "wrong-sampling")
        (file,) = ran.folder.glob("traffic/*")
        assert [request.fields.top_k > 0 for request in SavedFailure.read(file).schedule.requests] == [True]
        assert f"tqconf repro {file} --" in ran.output

        done = tqconf("repro", file, "--", f"--tq-server={faulty}", "--tq-may-crash")
        assert done.returncode == 1, done.stdout + done.stderr

        own = tmp_path / "own"
        own.mkdir()
        (own / "tqconf.yaml").touch()
        shutil.copy(file, own)
        for server, outcome in [(faulty, "failed"), (url, "passed")]:
            (result,) = Ran(own, own, f"--tq-server={server}", "--tq-may-crash").report["results"]
            assert (result["id"], result["outcome"]) == (f"own/{file.name}::test_replay[server=given]", outcome)

        assert tqconf("baseline", ran.folder, "-o", tmp_path / "baseline.toml").returncode == 0
        assert Ran(tmp_path, *options, "--tq-seed=1", f"--tq-baseline={tmp_path}/baseline.toml").status == 0
