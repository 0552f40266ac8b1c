"""Well-known servers that the suite cannot launch, so that a refusal can say what works instead."""

import re
from typing import NamedTuple


class OtherServer(NamedTuple):
    name: str
    command: str  # a regular expression for a word of its command, without the folder, and any that must follow
    image: str
    port: int  # its default


_SERVERS = (
    OtherServer("SGLang", r"sglang\.launch_server|sglang serve", "sglang", 30000),
    OtherServer("TGI", "text-generation-launcher", "text-generation-inference", 3000),
    OtherServer("TensorRT-LLM", r"trtllm-serve|tensorrt_llm\.commands\.serve", "tensorrt[-_]llm|trtllm", 8000),
    OtherServer("Ollama", "ollama (serve|run)", "ollama/ollama", 11434),
    OtherServer("LMDeploy", "lmdeploy serve", "lmdeploy", 23333),
    OtherServer("Aphrodite", r"aphrodite run|aphrodite\.endpoints\.\S+", "aphrodite", 2242),
    OtherServer("llama-cpp-python", r"llama_cpp\.server", "llama-cpp-python", 8000),
    OtherServer("KoboldCpp", r"koboldcpp\S*", "koboldcpp", 5001),
)


def why_not_launched(*, command: str = "", image: str = "") -> str | None:
    """Return the refusal for a command or an image of one of these servers, or None for any other."""
    for server in _SERVERS:
        if re.search(rf"(^|[ /])({server.command})( |$)", command) or re.search(server.image, image):
            return (
                f"this is {server.name}, which the suite cannot launch: start it yourself, and test it with "
                f"`tqconf run --tq-server=http://127.0.0.1:{server.port}`, or whichever port it has"
            )
    return None
