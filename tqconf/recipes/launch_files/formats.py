"""Tell a launch file's format by what is in it, and choose one of its servers."""

import re
from typing import Literal

from tqconf.recipes.launch_files.commands import read_script
from tqconf.recipes.launch_files.compose import read_compose
from tqconf.recipes.launch_files.config_file import is_config, read_config
from tqconf.recipes.launch_files.context import FoundServer, LaunchFileContext, refusal
from tqconf.recipes.launch_files.kubernetes import read_manifest
from tqconf.recipes.launch_files.recipe_yaml import OWN_KEYS, read_recipe
from tqconf.recipes.launch_files.shell_syntax import has_outside_here_documents
from tqconf.recipes.launch_files.yaml_tree import Entry, documents
from tqconf.text.bad_input import BadInput
from tqconf.text.user_files import parse_yaml_documents

Format = Literal["script", "compose", "manifest", "config", "recipe", "log"]

_FIRST_STATEMENT = re.compile(r"(?m)^[ \t]*(?!#|---|```|%YAML)(\S.*)")
_YAML_START = re.compile(r"""\{|["']?[\w-]+["']? *:(\s|$)""")
_TEMPLATE = re.compile(
    r"""(?m)^[^#\n]*?(\{\{-? *[.$]|\{\{-? *(if|range|with|include|end|toYaml|tpl|template)\b"""
    r"""|(?<![\w"'])\{\{ *\w+ *\}\})"""
)
_LOG_LINE = re.compile(r"(?m)^.{0,80}\b(INFO|WARNING|ERROR)\b[ :]+\d|^(llama_\w+|main|srv +\w+|build|ggml_\w+): ")
_NAMES_A_SERVER = re.compile(r"(?m)^[^#\n]*?(vllm serve|vllm-openai|\.api_server|llama-server)")
_GIVE_IT_RENDERED = "give what it is rendered to, as by `helm template`, or the server's log"
_NOT_A_SHELL_SCRIPT = {
    r"(?m)^[ \t]*FROM +\S": "a Dockerfile does not say what its container is run with",
    r"(?m)^[ \t]*(ExecStart[ \t]*=|\[(Service|Container)\][ \t]*$)": "the suite does not read systemd's units",
    r"(?m)^[ \t]*\[program:.*\]": "the suite does not read supervisord's files",
    r"(?m) [\^`]$(?=\n[ \t]*-)": "the suite reads no batch files or PowerShell, and only a backslash continues a line",
}


def servers_in_file(file_context: LaunchFileContext) -> tuple[Format, list[FoundServer]]:
    """Return the file's format and its servers, of which there is at least one."""
    kind, servers = _read_by_format(file_context)
    if not servers:
        file = file_context.file(file_context.path)
        reason = "it runs no `vllm serve` or `llama-server` that the suite can see"
        if named := _NAMES_A_SERVER.search(file.text):
            reason += f", although {file.where(named.end())} names one"
        raise refusal(reason)
    return kind, servers


def _read_by_format(file_context: LaunchFileContext) -> tuple[Format, list[FoundServer]]:
    file = file_context.file(file_context.path)
    if len(_LOG_LINE.findall(file.text)) > 2 and not re.search(r"(?m)^services:|^#!", file.text):
        reason = "it seems to be a log, but has no line with vLLM's `non-default args`"
        raise refusal(reason, "give the log from the server's start, or the command")
    first = _FIRST_STATEMENT.search(file.text)
    if not (first and _YAML_START.match(first[1])):
        for pattern, cause in _NOT_A_SHELL_SCRIPT.items():
            if (found := re.search(pattern, file.text)) and has_outside_here_documents(pattern, file.text):
                raise refusal(f"{file.where(found.start())}: {cause}")
        return "script", read_script(file_context)

    text = file.excerpt().blanked(r"(?m)^```.*|(?<=:)\xa0").text  # as pasted from a web page
    try:
        data = parse_yaml_documents(text, file_context.path)
    except BadInput:
        if found := _TEMPLATE.search(text):
            raise refusal(f"{file.where(found.start())}: this is a template", _GIVE_IT_RENDERED) from None
        raise
    roots = [root for root in documents(file, text) if not root.is_null]
    if any("apiVersion" in root.fields and "kind" in root.fields for root in roots):
        return "manifest", read_manifest(file_context, roots)
    if len(roots) != 1:
        raise BadInput(f"{roots[1].where}: a second YAML document starts: give one" if roots else "it has no server")
    (root,) = roots
    if "services" in root.fields:
        return "compose", read_compose(file_context, root)
    if is_config(root) and not any(key.lower() in OWN_KEYS for key in root.fields):
        return "config", [read_config(root, text)]
    _check_is_recipe(root)
    return "recipe", [read_recipe(file_context, root, next(filter(None, data), {}))]


def _check_is_recipe(root: Entry) -> None:
    """Refuse another tool's YAML, such as a Helm chart's values. A recipe's own reader names a misspelt key."""
    others = [key for key, _ in root.pairs if key.text.lower() not in ("model", *OWN_KEYS)]
    if 2 * len(others) > len(root.pairs):
        reason = f"{others[0].where}: no compose file, manifest, --config file or recipe has the key {others[0].text!r}"
        raise refusal(reason, _GIVE_IT_RENDERED)


def _likely(servers: list[FoundServer]) -> list[FoundServer]:
    return [server for server in servers if server.is_sure] or servers


def candidates(servers: list[FoundServer], service: str | None) -> list[FoundServer]:
    """Return the servers that the user may mean, by a name or a number, or by giving neither."""
    chosen = likely = _likely(servers)
    if service:
        chosen = [server for server in servers if service in server.names]
        chosen = [server for server in chosen if server.is_sure] or chosen
        chosen = chosen or [server for number, server in enumerate(likely, 1) if str(number) == service]
    return chosen


def choose(servers: list[FoundServer], service: str | None, option: str) -> FoundServer:
    """Return the file's only server, or the one with this name or number. `option` is how the user gives that."""
    chosen, likely = candidates(servers, service), _likely(servers)
    if len(chosen) == 1:
        return chosen[0]
    if chosen and all(server.refusal for server in chosen):
        raise BadInput(str(chosen[0].refusal))
    names = [server.names[0] if server.names else "" for server in likely]
    listing = ", ".join(
        f"{name if name and names.count(name) == 1 else number} ({server.where})"
        for number, (name, server) in enumerate(zip(names, likely, strict=True), 1)
    )
    problem = f"it has {len(chosen)} servers" if chosen else f"it has no server {service!r}"
    raise BadInput(f"{problem}: choose with {option} among {listing}")
