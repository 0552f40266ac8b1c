"""Find the root cause in a server's log. It is read once, in pieces, by the readers of this package."""

from dataclasses import dataclass, replace
from typing import BinaryIO, Literal

from tqconf.diagnosis.advice import fitted, is_ruled_out
from tqconf.diagnosis.errors import Kind
from tqconf.diagnosis.origin import Cache, Engine, OriginReader
from tqconf.diagnosis.progress import ProgressReader
from tqconf.diagnosis.quoting import Quoter
from tqconf.diagnosis.reading import pieces
from tqconf.diagnosis.settings import SettingsReader
from tqconf.diagnosis.signatures import Finding, SignatureReader, faults_of_error, most_specific, with_spelling_checked
from tqconf.diagnosis.timeline import FirstError, LogTimeline


@dataclass(frozen=True)
class Diagnosis:
    engine: Engine | None
    cache: Cache
    findings: list[Finding]  # in the log's order
    unproven: list[Finding]  # these hold only if TurboQuant is in use, which the log does not show
    failure: FirstError | None
    death: FirstError | None  # the first abort, signal or kill
    earlier: FirstError | None  # how a start failed that came before the one with the cause, or with `failure`
    why_inconclusive: str | None  # why the log does not show a server that came up and stayed up
    conditions: dict[str, bool] | None  # of the latest start, if the log has all of its arguments

    def of_kind(self, kind: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.fault.kind == kind]

    @property
    def cause(self) -> Finding | None:
        """The first known fault. What follows is, as a rule, other processes dying of it. A sickness comes last."""
        faults = sorted(self.of_kind("fault"), key=lambda finding: finding.is_sickness)
        return next((finding for finding in faults if not (finding.is_sickness and self.failure)), None)

    @property
    def status(self) -> Literal["known", "unknown", "clean"]:
        if self.cause:
            return "known"
        return "unknown" if self.failure or self.why_inconclusive or self.unproven or self.of_kind("echo") else "clean"

    @property
    def is_servers_log(self) -> bool:
        """Any program prints "error", so that is no sign of one. A traceback or an exception may be pasted from one."""
        if self.engine or self.findings or self.unproven or not self.why_inconclusive:
            return True
        error = self.failure
        return error is not None and (error.kind < Kind.MESSAGE or "Error: " in error.lines[-1][1:])


def diagnose(log: BinaryIO) -> Diagnosis:
    origin, settings, timeline, signatures = OriginReader(), SettingsReader(), LogTimeline(), SignatureReader()
    progress, quoter = ProgressReader(settings), Quoter()
    for piece in pieces(log):
        for reader in (origin, settings, timeline, signatures, progress, quoter):
            reader.read(piece)

    failure = timeline.failure
    why_inconclusive = timeline.why_inconclusive or (
        "the engine's last report shows work that makes no progress" if progress.is_stalled else None
    )
    engine = origin.engine(failed=failure is not None)

    def can_be(finding: Finding) -> bool:
        if finding.fault.kind == "echo" and finding.level == "WARNING" and not (failure or why_inconclusive):
            return False  # the server got over it
        if engine and not finding.fault.can_be_in(engine.name):
            return False
        if is_ruled_out(finding.fault, conditions_at(finding.position)):
            return False
        return not finding.fault.blames_turboquant or cache_at(finding.position).turboquant is not False

    def cache_at(position: int | None) -> Cache:
        cache = origin.cache(timeline.run_around(position))
        is_default = cache.turboquant is None and settings.at(position).values.get("kv_cache_dtype") == "auto"
        return Cache("auto", turboquant=False) if is_default else cache

    def conditions_at(position: int | None) -> dict[str, bool]:
        return settings.at(position).conditions() | cache_at(position).conditions()

    def as_shown(finding: Finding) -> Finding:
        at, text = finding.position, quoter.line(finding.text)
        return replace(
            finding, text=text, fault=fitted(finding.fault, text, conditions_at(at), settings.at(at).version)
        )

    findings = [
        with_spelling_checked(found, failure) for found in most_specific([*filter(can_be, signatures.findings)])
    ]
    unproven = [found for found in findings if found.fault.log_is_vague and not cache_at(found.position).turboquant]
    findings = [found for found in findings if found not in unproven]
    if failure and not any(found.fault.kind == "fault" and found.line >= failure.line for found in findings):
        findings += [*filter(can_be, faults_of_error(failure))][:1]
    findings.sort(key=lambda finding: finding.line)
    shown = next((found for found in findings if found.fault.kind == "fault"), failure)
    findings = sorted(findings + progress.findings(can_be), key=lambda finding: finding.line)
    return Diagnosis(
        engine=engine,
        cache=cache_at(failure.position if failure else None),
        findings=[*map(as_shown, findings)],
        unproven=[*map(as_shown, unproven)],
        failure=quoter.error(failure),
        death=quoter.error(timeline.death),
        earlier=quoter.error(timeline.failure_before(shown.position)) if shown else None,
        why_inconclusive=why_inconclusive,
        conditions=conditions_at(None) if settings.at(None).are_complete else None,
    )
