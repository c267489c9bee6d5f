"""The flow's steps that take no model's word for anything. Each starts at the top of the run's clone."""

import codecs
import contextlib
import graphlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

NOTES = Path(".ai-team")
QUOTED_CHARS_MAX = 6000
PRD_CHARS_MAX = 200_000
# As a shell exits for a program that it cannot run, or cannot find.
NOT_STARTED = (126, 127)

Child = dict[str, Any]


class TestRun(NamedTuple):
    code: int | None
    output: str

    def __str__(self) -> str:
        ending = "did not end in time" if self.code is None else f"exited with {self.code}"
        return f"`{os.environ['TEST_COMMAND']}` {ending}:\n{self.output}"


def git(*args: str) -> str:
    return os.fsdecode(subprocess.run(["git", *args], stdout=subprocess.PIPE, check=True).stdout)


def run_tests(paths: list[str]) -> TestRun:
    """Runs them all in a fresh clone to which only `paths` are added, so that nobody else's work counts."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, tempfile.TemporaryFile() as log:
        git("clone", "--quiet", "--shared", ".", scratch)
        for path in filter(os.path.isfile, paths):
            Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, Path(scratch, path))
        command = os.environ["TEST_COMMAND"]
        tests = subprocess.Popen(command, shell=True, cwd=scratch, stdout=log, stderr=log, start_new_session=True)
        with contextlib.suppress(subprocess.TimeoutExpired):
            tests.wait(float(os.environ["TEST_TIMEOUT_SECONDS"]))
        with contextlib.suppress(ProcessLookupError):
            os.killpg(tests.pid, signal.SIGKILL)
        log.seek(max(0, os.fstat(log.fileno()).st_size - QUOTED_CHARS_MAX))
        return TestRun(tests.returncode, log.read().decode(errors="replace").replace(scratch + "/", "").strip())


def read_text(path: Path) -> str:
    content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        sys.exit(f"{path.name} is not text; give the PRD as Markdown or plain text, in UTF-8")


def read_request() -> tuple[str, list[str]]:
    """The text and the attachments of a message. Any other input is the PRD itself."""
    text = read_text(Path(os.environ["CONDUIT_INPUT"]))
    with contextlib.suppress(ValueError):
        event = json.loads(text)
        if isinstance(event, dict) and ("text" in event or "files" in event):
            return event.get("text") or "", [file["path"] for file in event.get("files") or []]
    return text, []


def read_children() -> list[Child]:
    return list(json.loads(read_text(NOTES / "plan.json"))["children"])


def files_of(child: Child) -> list[str]:
    return [*child["tests"], *child["code"]]


def read_card() -> tuple[Child, list[str]]:
    """This card's child, and the files of all those that it depends on, directly or not."""
    children = {child["id"]: child for child in read_children()}
    own = children.pop(os.environ["CONDUIT_CARD_ID"])
    needed, files = list(own["depends_on"]), []
    while needed:
        if child := children.pop(needed.pop(), None):
            needed += child["depends_on"]
            files += files_of(child)
    return own, files


def give_verdict(findings: list[str], **more: str) -> None:
    print(json.dumps({"verdict": "reject" if findings else "pass", "findings": findings, **more}))


def brief() -> None:
    (NOTES / ".gitignore").write_text("*\n")
    text, attachments = read_request()
    prd = "\n\n".join([text, *(read_text(Path(path)) for path in attachments)]).strip()
    if not 0 < len(prd) <= PRD_CHARS_MAX:
        sys.exit(f"The PRD has {len(prd)} characters; write or attach one of 1 to {PRD_CHARS_MAX}")
    baseline = run_tests([])
    if baseline.code is None or baseline.code in NOT_STARTED:
        sys.exit(f"{baseline}\nCorrect TEST_COMMAND in flow.yaml. A program in your home needs `security.readable`.")
    print(json.dumps({"prd": prd, "test_command": os.environ["TEST_COMMAND"], "baseline": str(baseline)}))


def objection_to(name: str) -> str | None:
    path = PurePosixPath(name)
    flow_dir = Path(os.environ["CONDUIT_FLOW_DIR"]).name
    if not path.parts or str(path) != name or path.is_absolute() or ".." in path.parts or not name.isprintable():
        return "is not a plain path from the top of the repository"
    if ".git" in path.parts or path.parts[0] in (NOTES.name, flow_dir):
        return "belongs to git or to this flow"
    if os.path.realpath(name) != os.path.abspath(name):
        return "is a link, or lies behind one"
    if os.path.isdir(name) or not (path.suffix or os.path.isfile(name)):
        return "is not a file; list each file, and give a new one an extension"
    if subprocess.run(["git", "check-ignore", "--quiet", f"./{name}"]).returncode != 1:
        return "could not be committed, since git ignores it"
    return None


def check_plan() -> None:
    children = read_children()
    ids, files = [child["id"] for child in children], [name for child in children for name in files_of(child)]
    findings = [f"More than one child is named {it}." for it in ids if ids.count(it) > 1]
    findings += [f"{it!r} is listed twice; give each file to one child." for it in files if files.count(it) > 1]
    findings += [f"{it[:200]!r} {why}." for it in files if (why := objection_to(it))]
    for child in children:
        unknown = [it for it in child["depends_on"] if it not in ids]
        findings += [f"{child['id']} depends on {it}, which is no child." for it in unknown]
    try:
        graphlib.TopologicalSorter({child["id"]: child["depends_on"] for child in children}).prepare()
    except graphlib.CycleError as cycle:
        findings.append(f"These children wait for one another: {', '.join(cycle.args[1][1:])}.")
    give_verdict(list(dict.fromkeys(findings)))


def assign() -> None:
    print(json.dumps({"children": [{**child, "owned_paths": files_of(child)} for child in read_children()]}))


def faults_of_tests(child: Child, given: list[str]) -> list[str]:
    before = run_tests(given + child["tests"])
    if before.code == 0:
        return [f"The tests pass without the code, so they miss the new behaviour or are not being found. {before}"]
    return [f"Without the code, {before}"] if before.code is None else []


def check_tests() -> None:
    give_verdict(faults_of_tests(*read_card()))


def check_code() -> None:
    child, given = read_card()
    after = run_tests(given + files_of(child))
    if after.code != 0:
        give_verdict([f"On a clean copy with this work and what it depends on, {after}"])
    # Whoever wrote the code could also change the tests.
    elif findings := faults_of_tests(child, given):
        give_verdict(findings, return_to="testing")
    else:
        give_verdict([])


def planned_files() -> list[str]:
    return [name for child in read_children() for name in files_of(child)]


def gather() -> None:
    # A child's checks find an owned file that nobody has written empty, so that is what has been tested.
    for path in (Path(name) for name in planned_files() if not os.path.lexists(name)):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"")


def verify() -> None:
    planned = planned_files()
    together = run_tests(planned)
    if together.code != 0:
        sys.exit(f"{together}\nEach child's tests passed, but not all together. Mend the workspace, and retry.")
    print(together)
    status = git("--no-optional-locks", "status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
    changed = {entry[3:] for entry in status.split("\0") if entry}
    if strays := changed.difference(planned, read_request()[1]):
        sys.exit(f"These changes are not in the plan; undo them in the workspace, and retry: {sorted(strays)}")


if __name__ == "__main__":
    steps = [brief, check_plan, assign, check_tests, check_code, gather, verify]
    {step.__name__.replace("_", "-"): step for step in steps}[sys.argv[1]]()
