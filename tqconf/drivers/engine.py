"""The engine layer's driver. Like a scheduler, it owns requests and their pages; a case says what happens next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from reference_kernels import oracle
from reference_kernels.formats import SlotFormat
from tqconf.checks.limits import note
from tqconf.drivers.bench import Bench
from tqconf.drivers.cache import PagedCache, Placement
from tqconf.drivers.inputs import Inputs
from tqconf.drivers.runner import Runner, Work
from tqconf.emulation.operations import peak_bytes
from tqconf.outcomes import Violation, subject_code
from tqconf.subjects.api import Deployment, Layer, Subject


@dataclass
class Request:
    pages: list[int]
    length: int = 0


@dataclass(frozen=True)
class Row:
    """One request's part in a step."""

    request: int
    cached: int
    prefilling: bool
    queries: Tensor
    keys: Tensor
    values: Tensor
    context: Tensor  # its slots after the step, the new tokens' included
    output: Tensor


@dataclass(frozen=True)
class Step:
    layer: Layer
    format: SlotFormat
    rows: list[Row]
    replayed: bool
    host_slack: int
    rerun: Callable[..., "Step"]  # the same tokens again, with `only=`, `eager=` or `host_slack=` changed


class Engine:
    def __init__(
        self, subject: Subject, deployment: Deployment, device: torch.device, seed: int, placement: Placement
    ) -> None:
        self.deployment, layer = deployment, deployment.layer
        self.requests: list[Request] = []
        self._inputs = Inputs(layer, device, seed)
        self._format = Bench(subject, layer, device, seed, Placement()).format
        with subject_code(configuring=True):
            self._backend = subject.backend(deployment)
        if self._backend.slot_bytes != self._format.size:
            raise Violation("slot-size", f"a slot has {self._backend.slot_bytes} bytes, not {self._format.size}")
        pages = deployment.max_requests * -(-deployment.max_context // layer.page_size)
        self._cache = PagedCache(layer, self._format.size, pages, device, placement)
        self._page_order = self._inputs.shuffled(self._cache.pages)
        self._runner = Runner(self._backend, deployment, self._cache)
        note("graph mode", self._backend.graph_mode.name)

    def capture(self, requests: Sequence[int] | None = None) -> None:
        """Capture graphs for batches of these sizes, or of the largest, if the build's graph mode has any."""
        self._runner.capture(requests or [self.deployment.max_requests])

    def lock_workspace(self) -> None:
        with subject_code():
            self._backend.lock_workspace()

    def workspace(self) -> Tensor:
        with subject_code():
            return self._backend.workspace()

    def prefill(self, lengths: Sequence[int]) -> None:
        """Admit requests with this many tokens already cached, by the oracle's encoder. Zero is a fresh prompt."""
        for length in lengths:
            self.requests.append(request := Request(pages=[]))
            if length == 0:
                continue
            self._grow(request, length)
            context = oracle.encode(self._inputs.vectors(length), self._inputs.vectors(length), self._format)
            self._cache.write(self._cache.slots(request.pages, 0, length), context)

    def share_prefix(self, request: int) -> None:
        """Admit a request that hits the prefix cache on all the full pages of another."""
        full = self.requests[request].length // self._cache.page_size
        self.requests.append(Request(self.requests[request].pages[:full], full * self._cache.page_size))

    def reject(self, request: int, drafts: int) -> None:
        """Take back the last tokens. Their slots keep what was written."""
        self.requests[request].length -= drafts

    def finish(self, request: int) -> None:
        """Its pages are the next to be handed out, with their old contents."""
        del self.requests[request]

    def step(self, new_tokens: Sequence[int], host_slack: int = 0) -> Step:
        """Run one batch with this many new tokens for each request; zero leaves a request out.

        With `host_slack`, the host believes that every decoding request is that much longer than it is,
        as under async scheduling after rejected drafts.
        """
        return self._execute(self._schedule(new_tokens), host_slack=host_slack)

    def step_memory(self, new_tokens: Sequence[int]) -> int:
        """The most bytes that the subject holds at once during this step, beyond what it had before."""
        batch = list(self._schedule(new_tokens).values())
        return peak_bytes(lambda: self._run(batch, host_slack=0, eager=True))

    def _schedule(self, new_tokens: Sequence[int]) -> dict[int, Work]:
        works = {}
        for index, (request, count) in enumerate(zip(self.requests, new_tokens, strict=True)):
            if count:
                cached, inputs = request.length, self._inputs
                self._grow(request, count)
                qkv = torch.cat([inputs.queries(count), inputs.vectors(count), inputs.vectors(count)], dim=1)
                prefilling = cached == 0 or count > self.deployment.decode_len
                works[index] = Work(tuple(request.pages), cached, qkv, prefilling)
        return works

    def _grow(self, request: Request, tokens: int) -> None:
        request.length += tokens
        taken = {page for other in self.requests for page in other.pages}
        free = [page for page in self._page_order if page not in taken]
        request.pages += free[: max(self._cache.pages_for(request.length) - len(request.pages), 0)]

    def _run(self, batch: list[Work], host_slack: int, eager: bool) -> tuple[Tensor, bool]:
        """A locked workspace is named after the step that ran into it, whatever the function that asked for more."""
        try:
            return self._runner.run(batch, host_slack, eager=eager)
        except Violation as violation:
            if "Workspace is locked" not in violation.message:
                raise
            chunk = "prefill" if self.deployment.chunked_prefill else "unchunked"
            kind = chunk if any(work.prefilling for work in batch) else "decode"
            raise Violation(f"workspace-locked-{kind}", violation.message) from violation

    def _execute(
        self, works: dict[int, Work], *, host_slack: int, only: int | None = None, eager: bool = False
    ) -> Step:
        order = [index for index in works if only in (None, index)]
        order.sort(key=lambda index: len(works[index].qkv) > self._backend.decode_threshold)
        batch, cache = [works[index] for index in order], self._cache
        with cache.only_writing(torch.cat([cache.slots(w.pages, w.cached, w.length) for w in batch])):
            output, replayed = self._run(batch, host_slack, eager)

        rows = []
        for index, work, part in zip(order, batch, output.split([len(w.qkv) for w in batch]), strict=True):
            queries, keys, values = work.qkv.split(self._runner.head_counts, dim=1)
            context = cache.read(cache.slots(work.pages, 0, work.length))
            rows.append(Row(index, work.cached, work.prefilling, queries, keys, values, context, part))
        rerun = partial(self._execute, works, host_slack=host_slack)
        return Step(self.deployment.layer, self._format, rows, replayed, host_slack, rerun)
