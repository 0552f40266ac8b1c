"""Have vLLM log its arguments, read them back from that log, and require its parser to give the same settings."""

import sys
from pathlib import Path
from unittest.mock import patch

from tqconf.recipes.recipe_files import read_launch
from tqconf.spec.target import Target
from tqconf.subjects import load_subject

FLAGS = [
    *("model", "--kv-cache-dtype", "turboquant_4bit_nc", "--kv-cache-dtype-skip-layers", "0", "sliding_window"),
    *(
        "-cc",
        '{"mode": 3, "cudagraph_mode": "PIECEWISE", "splitting_ops": [], "pass_config": {"eliminate_noops": false}}',
    ),
    *("--attention-config", '{"backend": "TURBOQUANT", "flash_attn_version": 2}', "--mamba-backend", "triton"),
    *("--kernel-config.enable_flashinfer_autotune=false", "--structured-outputs-config.backend=xgrammar"),
    *("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}', "--no-async-scheduling", "-O1"),
    *("--limit-mm-per-prompt", '{"image": 0}', "--max-model-len", "32K", "--dtype", "float16"),
    *("--hf-overrides", '{"rope_scaling": {"factor": 4.0}}', "--cudagraph-capture-sizes", "1", "2"),
    *("--reasoning-config", '{"reasoning_start_str": "<think>"}', "--eplb-config", '{"window_size": 9}'),
]


def main(log):
    load_subject(Target("vllm", 120, None))
    from vllm.entrypoints.common import startup

    from tqconf.subjects.vllm.server_flags import _parser

    given = _parser().parse_args(FLAGS)
    with patch.object(startup.logger, "info", lambda text, *values: log.write_text(text % values)):
        startup.log_non_default_args(given)

    read = _parser().parse_args(read_launch(str(log)).recipe.arguments)

    assert {name: value for name, value in vars(given).items() if repr(value) != repr(getattr(read, name))} == {}


if __name__ == "__main__":
    main(Path(sys.argv[1]))
