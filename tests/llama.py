"""A real llama-server, and a small trained model for it."""

import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

from tests.support import ROOT, unavailable
from tqconf.servers.client import Client
from tqconf.servers.engines.llama import LlamaServer
from tqconf.servers.ports import reserve_port
from tqconf.servers.process import Command, ServerProcess
from tqconf.servers.transport import Transport

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
QUANTIZED = "-ctk q4_0 -ctv q4_0 -fa on"
MTP = "--spec-type draft-mtp --spec-draft-n-max 3"
NGRAM = "--spec-type ngram-simple --spec-draft-n-max 4 --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4"


def llama_server():
    program = ROOT / ".venvs" / "llama" / "bin" / "llama-server"
    if not program.exists():
        unavailable(f"llama.cpp is not installed: `make {program.relative_to(ROOT)}` says why")
    return program


def recipe(folder, flags, model="dense-canary"):
    (folder / "recipe.sh").write_text(f"{llama_server()} -m {model} -t 1 \\\n  {flags}\n")
    return folder / "recipe.sh"


@contextmanager
def running(model, flags, folder):
    """Yields its URL."""
    port = reserve_port()
    words = [str(llama_server()), "-m", str(model), "-t", "1", "--host", "127.0.0.1", "--port", str(port)]
    process = ServerProcess(Command([*words, *flags.split()]), folder / f"{port}.log")
    try:
        client = Client(Transport(url := f"http://127.0.0.1:{port}", 5), [LlamaServer()])
        while not client.healthy():
            assert process.alive, process.root_cause()
            time.sleep(0.1)
        yield url
    finally:
        process.stop()


def convert(config_file, tokenizer_file, weights_file, path):
    from safetensors.torch import load_file

    from tqconf.canaries.to_gguf import gguf_writer

    config, tokenizer = json.loads(config_file.read_text()), json.loads(tokenizer_file.read_text())
    weights = {name: x.half().numpy() for name, x in load_file(weights_file).items()}
    vocabulary, special = tokenizer["model"]["vocab"], {token["id"] for token in tokenizer["added_tokens"]}
    with gguf_writer(path, "llama", config, weights) as writer:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
        writer.add_token_types([3 if token in special else 1 for token in range(len(vocabulary))])
        writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
        writer.add_bos_token_id(config["bos_token_id"])
        writer.add_eos_token_id(config["eos_token_id"])
        writer.add_add_bos_token(False)
        writer.add_chat_template(Path(__file__).with_name("chat_with_tools.jinja").read_text())


def trained_model():
    """Downloaded and converted once. Its own chat template has no tools, so it gets one that has."""
    from huggingface_hub import hf_hub_download

    path = llama_server().parents[1] / "smollm2-360m.gguf"
    if not path.exists():
        try:
            files = [Path(hf_hub_download(MODEL, f)) for f in ("config.json", "tokenizer.json", "model.safetensors")]
        except OSError as error:
            unavailable(f"cannot download {MODEL}: {error}")
        half, draft = path.with_suffix(f".{os.getpid()}.f16"), path.with_suffix(f".{os.getpid()}.q8")
        convert(*files, half)
        subprocess.run(
            [llama_server().with_name("llama-quantize"), half, draft, "Q8_0"], check=True, capture_output=True
        )
        half.unlink()
        draft.rename(path)
    return path
