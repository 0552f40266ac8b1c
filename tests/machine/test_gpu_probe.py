"""The probe for a light load, started as the suite starts it. A scripted torch stands in for the GPU."""

import re

import pytest

from tests import scripted_gpus
from tqconf.machine import gpu_load
from tqconf.machine.gpu_probe import share_lost
from tqconf.machine.gpus import visible_gpus
from tqconf.outcomes.errors import Inconclusive
from tqconf.outcomes.measurements import take_notes

SCRIPTED_TORCH = """
import os
from contextlib import nullcontext
from types import SimpleNamespace

print("a build's greeting")
piece, now = 0, 0.0

class Graph:
    def replay(self):
        global piece, now
        piece += 1
        now += {milliseconds}

class Event:
    def __init__(self, enable_timing):
        assert enable_timing
    def record(self):
        self.at = now
    def elapsed_time(self, later):
        return later.at - self.at

def zeros(size, device):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == {uuid!r}
    return 0

cuda = SimpleNamespace(CUDAGraph=Graph, Event=Event, graph=nullcontext, synchronize=lambda: None)
"""


@pytest.fixture
def gpu(monkeypatch):
    scripted_gpus.install(monkeypatch, [scripted_gpus.RTX_3090] * 2)
    return visible_gpus()[1]


@pytest.fixture
def torch_file(gpu, monkeypatch, tmp_path):
    folder = tmp_path / "scripted-torch"
    folder.mkdir()
    monkeypatch.setenv("PYTHONPATH", str(folder))
    return folder / "torch.py"


@pytest.mark.parametrize(
    ("times", "share"), [([0.2] * 100, 0), ([0.2] * 9 + [0.7], 0.2), ([0.2] * 9 + [0.1], 0), ([0.2] * 9 + [2.2], 0.5)]
)
def test_probe_counts_the_time_of_interruptions(times, share):
    assert share_lost(times) == pytest.approx(share)


@pytest.mark.parametrize(
    ("milliseconds", "share"),
    [
        pytest.param("0.7 if piece % 10 == 0 else 0.2", 0.2, id="every tenth piece is interrupted"),
        pytest.param("0.8 if piece < 500 else 0.2", 0, id="an idle GPU raises its clock"),
    ],
)
def test_probe_reports_what_the_chosen_gpu_loses(gpu, torch_file, milliseconds, share):
    torch_file.write_text(SCRIPTED_TORCH.format(milliseconds=milliseconds, uuid=gpu.uuid))

    assert gpu_load.probe(gpu) == pytest.approx(share, abs=0.001)
    assert "light load" not in take_notes().facts


def test_probe_that_does_not_end_leaves_the_speed_unjudged(gpu, torch_file, monkeypatch):
    torch_file.write_text("import time; time.sleep(60)")
    monkeypatch.setattr(gpu_load, "PROBE_SECONDS", 0.2)

    with pytest.raises(Inconclusive, match="did not end within"):
        gpu_load.probe(gpu)


def test_probe_that_cannot_use_the_gpu_says_why(gpu, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('from the current folder')")
    monkeypatch.chdir(tmp_path)

    assert gpu_load.probe(gpu) == 0
    assert re.search("the probe does not run: .*(CUDA|NVIDIA)", take_notes().facts["light load"])
