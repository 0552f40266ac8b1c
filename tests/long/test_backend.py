"""What the backend's plugin does to a real vLLM, apart from attention."""

import json
import os
import subprocess

import pytest

from tests.support import ROOT, vllm_python

pytestmark = pytest.mark.workflows

CHOOSE_FRONTEND = """
from argparse import Namespace
from vllm.entrypoints.launchers.frontend_selection import ModelFacts, outside_rollout_scope
from vllm.plugins import load_general_plugins

load_general_plugins()
print(outside_rollout_scope(Namespace(api_server_count=1), ModelFacts("generate", False, False, False)))
"""
BUILD_LAYERS = """
import json, sys
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

arch, layers = sys.argv[1:]
load_subject(Target("vllm", int(arch), None))
from vllm.config import KVTransferConfig, VllmConfig, set_current_vllm_config
from reference_backend.attention import Impl

config, refused = VllmConfig(), []
for preset, connector, options in json.loads(layers):
    config.kv_transfer_config = KVTransferConfig(
        kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=options
    )
    try:
        with set_current_vllm_config(config):
            Impl(8, 128, 0.1, 2, None, None, "turboquant_" + preset)
        refused.append(False)
    except NotImplementedError as error:
        refused.append("another format" in str(error))
print(json.dumps(refused))
"""


def last_line(program, *arguments, **variables):
    command = [vllm_python("0.36.0"), "-c", program, *arguments]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()[-1]


def test_plugin_does_not_rule_out_the_rust_frontend():
    assert last_line(CHOOSE_FRONTEND, VLLM_USE_RUST_FRONTEND="auto") == "None"
    assert last_line(CHOOSE_FRONTEND, VLLM_USE_RUST_FRONTEND="0") == "general-plugin: tqconf_backend"


@pytest.mark.parametrize("arch", ["86", "120"])
def test_k8v4_blocks_from_outside_are_refused_where_stock_writes_another_format(arch):
    outside = [
        ("k8v4", "OffloadingConnector", {"spec_name": "TieringOffloadingSpec"}),
        ("k8v4", "SimpleCPUOffloadConnector", {"disk_path": "/blocks"}),
        ("k8v4", "LMCacheConnectorV1", {}),
    ]
    harmless = [("k8v4", "OffloadingConnector", {}), ("4bit_nc", "LMCacheConnectorV1", {})]

    refused = json.loads(last_line(BUILD_LAYERS, arch, json.dumps(outside + harmless), TQCONF_BACKEND="1"))

    assert refused == [arch == "86"] * len(outside) + [False] * len(harmless)
