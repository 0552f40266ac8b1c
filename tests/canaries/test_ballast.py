"""The canary with ballast gives the small canary's answers, at a real model's size."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors import safe_open

from tests.canaries.test_canaries import attend
from tqconf.canaries import Canary, ballast
from tqconf.canaries.files import WEIGHTS, canary_in, write_canary
from tqconf.canaries.link_tasks import chain_task
from tqconf.canaries.sparse_file import save_sparse
from tqconf.canaries.tasks import copy_task
from tqconf.machine.gpus import GIB
from tqconf.text.bad_input import BadInput

WIDEST = replace(Canary.like("qwen3.6-27b"), width=ballast.WIDTHS[0])


def test_file_has_the_bytes_of_the_real_model_and_takes_little_disk(tmp_path):
    file = write_canary(WIDEST, tmp_path) / WEIGHTS

    assert canary_in(tmp_path) == WIDEST
    assert 14.5 * GIB < ballast.weight_bytes(WIDEST) < file.stat().st_size < 15.5 * GIB
    assert file.stat().st_blocks * 512 < 0.6 * GIB
    with safe_open(file, "np") as opened:
        assert opened.get_slice("model.language_model.layers.63.self_attn.k_proj.weight").get_shape() == [1024, 2560]


def test_wider_and_deeper_canary_gives_the_same_tokens(tmp_path):
    """Three groups of layers, so that one is all ballast."""
    canary = replace(WIDEST, width=1152)
    (tmp_path / "config.json").write_text(json.dumps(ballast.configs(canary, groups=3)["config"]))
    save_sparse(ballast.weights(canary, groups=3), tmp_path / WEIGHTS)
    transformers.AttentionInterface.register("planted", attend)
    model, loaded = transformers.Qwen3_5ForConditionalGeneration.from_pretrained(
        tmp_path, dtype=torch.float32, attn_implementation="planted", output_loading_info=True
    )

    assert all("visual" in name for name in loaded["missing_keys"])
    for task in (copy_task(24, 12, 0), chain_task(16, 0, and_back=True)):
        tokens = torch.tensor([[*task.prompt, *task.answer[:-1]]])
        with torch.no_grad():
            logits = model(tokens, logits_to_keep=len(task.answer), use_cache=False, preset="4bit_nc").logits[0]
        assert logits.argmax(-1).tolist() == task.answer


def test_ballast_is_not_written_as_gguf(tmp_path):
    with pytest.raises(BadInput, match="cannot be written as GGUF"):
        write_canary(WIDEST, tmp_path, gguf=True)
