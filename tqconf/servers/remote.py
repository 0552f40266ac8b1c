"""Servers that someone else started. The suite only ever sends them requests."""

import os
from contextlib import suppress
from dataclasses import replace

import httpx

from tqconf.canaries.tasks import hop_task
from tqconf.canaries.vocabulary import MARK, canary_named_in
from tqconf.outcomes.errors import HarnessError, Violation
from tqconf.servers.api import Settings
from tqconf.servers.client import Client
from tqconf.servers.engines import all_engines
from tqconf.servers.engines.base import ServingEngine
from tqconf.servers.server_spec import CONTROL, GIVEN, ServerSource, ServerSpec
from tqconf.servers.transport import Gone, Transport
from tqconf.spec.needs import Need
from tqconf.text.bad_input import BadInput
from tqconf.text.redaction import remember

ASSUMED_DRAFTS = 3


def connect(url: str, seconds: float, *, chat_only: bool = False) -> Client:
    """Return a client that speaks to any engine, since a proxy or a fork may hide which one is there."""
    try:
        parsed = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL:
        parsed = httpx.URL()
    remember({"password": parsed.password, **parsed.params})
    if parsed.scheme not in ("http", "https") or not parsed.host:
        raise BadInput(f"{url!r} is not a server's URL, such as http://127.0.0.1:8000")
    root = parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1"))
    transport = Transport(root, seconds, os.environ.get("TQCONF_API_KEY", "").strip())
    transport.is_watched = False
    return Client(transport, all_engines(), chat_only=chat_only)


def _speculates(client: Client) -> bool:
    """Tell whether a canary's server may draft: it does on a prompt that any drafter has a go at, or has no counter."""
    task = hop_task(100, "probe", stride=32)
    with suppress(Gone, Violation):  # the first case will meet this again, and report it
        client.generate(task.prompt, len(task.answer))
        counters = client.counters()
        return counters is None or counters.drafted > 0
    return False


def probe(url: str, control_url: str | None, seconds: float, *, may_crash: bool) -> ServerSpec:
    """Find out what a running server serves, and which needs it meets."""
    client = connect(url, seconds)
    try:
        info = client.info()
        owner = str(client.model_entry().get("owned_by"))
    except Gone:
        raise HarnessError(f"no server answers at {url}") from None
    except Violation as failure:
        raise HarnessError(f"no server answers at {url}: {failure}") from None
    engine = next((engine for engine in all_engines() if engine.is_owner(owner)), None)
    canary = canary_named_in(client.detokenize(MARK)) or canary_named_in(info.model)
    speculation = "unknown" if canary and _speculates(client) else None
    control = replace(probe(control_url, None, seconds, may_crash=may_crash), name=CONTROL) if control_url else None
    if control and control.canary != canary:
        raise BadInput("--tq-control serves another model than --tq-server: start both with the same one")
    has_completions = engine.has_completions if engine else not client.transport.lacks("/v1/completions")
    met = {
        Need.TIMING: True,
        Need.COMPLETIONS if has_completions else Need.CHAT_ONLY: True,
        Need.MAY_CRASH: may_crash,
        Need.CACHE_EVIDENCE: canary or control or info.cache_type,
        Need.KNOWN_CONTEXT: info.context,
        Need.TRAFFIC: engine and has_completions and info.context and canary and canary.has_dice and not canary.width,
    }
    features = {need for need in met if met[need]} | (engine.features(None) if engine else set())
    settings = Settings(info.preset, speculation, ASSUMED_DRAFTS, info.context, (engine or ServingEngine).default_chunk)
    return ServerSpec(GIVEN, url, engine, canary, settings, control, frozenset(features), floor_name=info.model)


class RemoteServers(ServerSource):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._clients: dict[ServerSpec, Client] = {}

    def get(self, spec: ServerSpec) -> Client:
        """Return the server's client. Once it has failed, it gets one short chance to show that it is back."""
        url = str(spec.source)
        chat_only = Need.CHAT_ONLY in spec.meets
        if spec not in self._clients:
            self._clients[spec] = connect(url, self._seconds, chat_only=chat_only)
        client = self._clients[spec]
        client.transport.is_control = spec.is_control
        if client.transport.broken:
            try:
                impatient = connect(url, min(self._seconds, 20), chat_only=chat_only)
                impatient.generate("Hello" if chat_only else [16, 17], 1)
            except (Gone, Violation):
                raise HarnessError(
                    "the server has not come back since an earlier case: restart it, and run again"
                ) from None
            client.transport.broken = False
        return client

    def assert_alive(self, spec: ServerSpec) -> None:
        if spec in self._clients:
            self._clients[spec].assert_alive()

    def describe(self, spec: ServerSpec) -> dict[str, str]:
        return self._clients[spec].describe() if spec in self._clients else {}
