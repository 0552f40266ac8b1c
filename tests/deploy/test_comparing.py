"""Which type of cache `--compare` recommends. The runs that verify a type are scripted."""

from types import SimpleNamespace

import pytest

from tqconf.deploy import comparing
from tqconf.deploy.judging import VariantResults
from tqconf.report.model import CacheCost, CacheRow, Result
from tqconf.servers.engines.base import Recipe
from tqconf.servers.engines.vllm import VLLM

INPUTS = SimpleNamespace(recipe=Recipe("run", VLLM, "model"))
LONGEST = {"auto": 30_000, "fp8": 60_000, "k8v4": 80_000, "4bit_nc": 115_000}


def recommendation(monkeypatch, context, *, failing=(), too_lossy=()):
    def judge(title, arguments, variants):
        outcome = "failed" if title.split()[-1] in failing else "passed"
        result = Result("suites/kernels/test_x.py::test", "KER-5", outcome, fault="ampere-key-clip")
        return {variants[0]: VariantResults([result], [])}

    monkeypatch.setattr(comparing, "judge", judge)
    rows = [
        CacheRow(name, "", "unsure", longest_context=longest, cost=CacheCost(is_unusable=name in too_lossy))
        for name, longest in LONGEST.items()
    ]
    return comparing._recommend(INPUTS, rows, {}, context, [])


@pytest.mark.parametrize(
    ("context", "faults", "expected"),
    [
        (20_000, {}, ["Take --kv-cache-dtype auto:"]),
        (50_000, {}, ["Take --kv-cache-dtype fp8:", "Still open: only a GPU can test its kernels"]),
        (70_000, {}, ["turboquant_k8v4: it is the finest usable type that holds your context of 70,000"]),
        (70_000, {"failing": ["k8v4"]}, ["turboquant_4bit_nc:", "k8v4 fails with ampere-key-clip"]),
        (200_000, {}, ["turboquant_4bit_nc: no usable type holds your context"]),
        (100_000, {"too_lossy": ["4bit_nc"]}, ["turboquant_k8v4: no usable type holds your context"]),
        (70_000, {"failing": list(LONGEST)}, ["No type can be recommended: k8v4 fails with"]),
    ],
)
def test_finest_type_that_holds_the_context_and_passes(monkeypatch, context, faults, expected):
    text = recommendation(monkeypatch, context, **faults)

    assert [words for words in expected if words not in text] == []
