"""Servers that someone else started. The suite only ever sends them requests."""

import os
from dataclasses import replace

import httpx

from tqconf.canaries.tasks import hop_task
from tqconf.canaries.vocabulary import MARK, canary_named_in
from tqconf.outcomes import BadInput, HarnessError, Violation
from tqconf.report.secrets import remember, scrub
from tqconf.serving.client import Client
from tqconf.serving.setups import DRAFTS, GIVEN, Setup
from tqconf.serving.transport import Transport


def connect(url: str, seconds: float, *, chat_only: bool = False) -> Client:
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise BadInput(f"{scrub(url)!r} is not a server's URL, such as http://127.0.0.1:8000")
    remember({"password": parsed.password, **parsed.params})
    root = parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1"))
    return Client(Transport(root, seconds, os.environ.get("TQCONF_API_KEY", "").strip()), chat_only=chat_only)


def _speculates(client: Client) -> bool:
    """Asked of a canary, on a prompt that any drafter has a go at."""
    task = hop_task(100, "probe", stride=32)
    client.generate(task.prompt, len(task.answer))
    return client.counters().drafted > 0


def probe(url: str, control_url: str | None, seconds: float, *, may_crash: bool) -> Setup:
    client = connect(url, seconds)
    try:
        facts = client.facts
    except Violation as failure:
        raise HarnessError(f"no server answers at {scrub(url)}: {failure}") from None
    canary = canary_named_in(client.spell(MARK)) or canary_named_in(facts.model)
    try:
        speculates = canary is not None and _speculates(client)
    except Violation:  # the first case will meet this again, and report it
        speculates = False
    control = probe(control_url, None, seconds, may_crash=may_crash) if control_url else None
    if control and control.canary != canary:
        raise BadInput("--tq-control serves another model than --tq-server")
    lacks = {} if may_crash else {"consent": "it can crash a faulty server: allow that with --tq-may-crash"}
    if not (canary or control or facts.cache):
        lacks["evidence"] = "only --tq-control can show that a real model's cache is quantized"
    if not facts.context:
        lacks["limit"] = "the server does not tell its context length"
    cache = facts.cache.removeprefix("turboquant_") if facts.cache and facts.cache != "auto" else None
    chunk = 2048 if facts.cache else 512  # vLLM's default and llama-server's; neither tells its own
    setup = Setup(GIVEN, url, canary, cache, "unknown" if speculates else None, DRAFTS, facts.context, chunk, control)
    features = frozenset(["llama"] if facts.engine == "llamacpp" else [])
    chat_only = facts.engine not in ("llamacpp", "vllm") and client.transport.lacks("/v1/completions")
    return replace(setup, lacks=tuple(lacks.items()), features=features, chat_only=chat_only)


class RunningServers:
    together = True

    def __init__(self, seconds: float) -> None:
        self._seconds, self._clients = seconds, dict[str, Client]()

    def get(self, setup: Setup) -> Client:
        """Once a server has failed, it gets one short chance in each case to show that it is back."""
        url = str(setup.source)
        if url not in self._clients:
            self._clients[url] = connect(url, self._seconds, chat_only=setup.chat_only)
        client = self._clients[url]
        if client.transport.broken:
            try:
                brief = connect(url, min(self._seconds, 20), chat_only=setup.chat_only)
                brief.generate("Hello" if setup.chat_only else [16, 17], 1)
            except Violation:
                raise HarnessError("the server has not come back since an earlier case") from None
            client.transport.broken = False
        return client

    def describe(self, setup: Setup) -> dict[str, str]:
        return self._clients[str(setup.source)].describe() if setup.source in self._clients else {}

    def memory(self, setup: Setup) -> int | None:
        return None
