"""Load vLLM's plugins as its workers do, since patch sets such as Genesis arrive that way."""

from vllm import plugins


def load_plugins() -> dict[str, str]:
    """Returns what a report should say about them."""
    plugins.load_general_plugins()
    return {"plugins": ", ".join(sorted(plugins.load_plugins_by_group("vllm.general_plugins"))) or "none"}
