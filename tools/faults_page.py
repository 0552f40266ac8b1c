"""Write docs/faults.md from the faults, findings and public bugs in fixtures/."""

from collections.abc import Iterable
from typing import Any

from tqconf.report.markdown import table
from tqconf.spec.catalog import Fault, faults, load_fixture
from tqconf.spec.patches import patches

VLLM_ISSUES = "https://github.com/vllm-project/vllm/issues"


def _name(fault: Fault) -> str:
    return f"[`{fault.slug}`]({fault.link})" if fault.link else f"`{fault.slug}`"


def _faults(members: Iterable[Fault]) -> str:
    return table(["Name", "What happens", "Workaround"], [[_name(f), f.summary, f.workaround] for f in members])


def _patch(fault: Fault) -> str:
    return f"[{patches()[fault.patch].title}](../fixtures/patches/{fault.patch}.toml)" if fault.patch else ""


def _faults_of_cases(members: Iterable[Fault]) -> str:
    rows = [[_name(fault), fault.users_see, fault.summary, fault.workaround, _patch(fault)] for fault in members]
    return table(["Name", "What users see", "Cause", "Workaround", "Patch"], rows)


def release_marks(failure: str) -> dict[str, str]:
    """Return a failure's mark for each tested release of vLLM, as `tqconf matrix` prints it."""
    findings = load_fixture("findings")
    entry = findings["failures"][failure]
    marks = dict.fromkeys(entry["found_in"], "X") | dict.fromkeys(entry.get("unknown_in", ()), "?")
    return {release: marks.get(release, ".") for release in findings["releases"]}


def _releases() -> list[str]:
    findings = load_fixture("findings")
    rows = [
        [f"`{name}` {entry.get('summary', '')}".strip(), *release_marks(name).values()]
        for name, entry in findings["failures"].items()
    ]
    return [
        "## Which vLLM release has which fault",
        "These results are emulated for sm86, so they leave out the faults that only a running server shows. "
        "`X` means that the release has the fault, `.` that it does not, and `?` that the suite could not tell. "
        "A failure that has no name is listed by its requirement and symptom.",
        table(["Fault", *findings["releases"]], rows),
    ]


def _other_builds() -> list[str]:
    parts = ["## What else the suite has found"]
    for build, found in load_fixture("findings")["other_builds"].items():
        parts += [f"### {build}", "\n".join(f"- {finding}" for finding in found)]
    return parts


def _bug(entry: dict[str, Any]) -> str:
    source = entry.get("source")
    link = f"{VLLM_ISSUES}/{source}" if isinstance(source, int) else source
    fixed = f"It was fixed in {entry['fixed_in']}." if "fixed_in" in entry else ""
    return " ".join(filter(None, [entry["bug"], fixed, f"([report]({link}))" if link else ""]))


def _public_bugs() -> list[str]:
    parts = [
        "## Other public bugs, and whether the suite catches them",
        "A model collected these bugs from issue trackers and from the changes between vLLM's releases. "
        "Where the column *Seen to fail on* is empty, the bug was not reproduced, and the case was chosen only "
        "by reading the report. A name with a slash is a fault that was planted by `tools/mutants/`.",
    ]
    for project, bugs in load_fixture("public-bugs").items():
        caught = [
            [_bug(bug), ", ".join(f"`{case}`" for case in bug["cases"]), bug.get("seen_on", ""), bug.get("note", "")]
            for bug in bugs
            if "cases" in bug
        ]
        missed = [[_bug(bug), bug["note"]] for bug in bugs if "cases" not in bug]
        parts += [f"### {project}", table(["Bug", "Caught by", "Seen to fail on", "Note"], caught)]
        parts += [table(["Bug", "Why no case catches it"], missed)]
    return parts


def faults_page() -> str:
    known = faults().values()
    from_logs = [fault for fault in known if not fault.seen_as and fault.kind == "fault"]
    parts = [
        "# Known faults",
        "Reports and `tqconf diagnose` use the names on this page. A failure is named by how the build behaves, "
        "never by the build's version. `make docs` generates the page from `fixtures/`.",
        "## Faults that the cases find",
        "[`tqconf patch NAME`](bug-reports.md#4-patch-your-build) prints a fault's patch as a diff.",
        _faults_of_cases(fault for fault in known if fault.seen_as),
        *_releases(),
        "## Faults that a server's log shows",
        _faults(fault for fault in from_logs if not fault.of_the_machine),
        "## Faults of the machine",
        "These faults say nothing about the build, so a case that meets one ends as `error`, and not as `failed`.",
        _faults(fault for fault in from_logs if fault.of_the_machine),
        "## Errors that hide their cause",
        _faults(fault for fault in known if fault.kind == "echo"),
        "## Harmless warnings",
        _faults(fault for fault in known if fault.kind == "benign"),
        *_other_builds(),
        *_public_bugs(),
    ]
    return "\n\n".join(parts) + "\n"
