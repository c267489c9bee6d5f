//! A scripted team that builds the sample PRD. Like a model, it knows only what each request shows it.

use serde_json::{Value, json};

use crate::support::gateway::{Answer, Call};
use crate::support::modelled::pass;

/// How each station's prompt starts.
const STATIONS: [(&str, &str); 6] = [
    ("architect", "You are the Architect"),
    ("plan-review", "You review an Architect's plan"),
    ("testing", "You write the tests"),
    ("implementing", "You write the code"),
    ("review", "You review one piece"),
    ("probing", "You look for bugs"),
];

pub const GAP: &str = "No test has an empty duration, which the code takes for 0.";

pub struct Piece {
    pub id: &'static str,
    depends_on: &'static [&'static str],
    tests: &'static str,
    code_file: &'static str,
    code: &'static str,
}

pub static PIECES: [Piece; 3] = [
    Piece {
        id: "reading",
        depends_on: &[],
        tests: r#"import unittest
from timesheet.reading import minutes
class Reading(unittest.TestCase):
    def test_forms(self):
        self.assertEqual([minutes(it) for it in ("2h", "45m", "1h30m")], [120, 45, 90])
"#,
        code_file: "timesheet/reading.py",
        code: r#"import re
def minutes(text):
    found = re.fullmatch(r"(?:(\d+)h)?(?:(\d+)m)?", text)
    if not found:
        raise ValueError(text)
    return int(found[1] or 0) * 60 + int(found[2] or 0)
"#,
    },
    Piece {
        id: "showing",
        depends_on: &[],
        tests: r#"import unittest
from timesheet.showing import shown
class Showing(unittest.TestCase):
    def test_forms(self):
        self.assertEqual([shown(it) for it in (0, 120, 130)], ["0m", "2h", "2h10m"])
"#,
        code_file: "timesheet/showing.py",
        code: r#"def shown(total):
    return "".join(f"{count}{unit}" for count, unit in zip(divmod(total, 60), "hm") if count) or "0m"
"#,
    },
    Piece {
        id: "totals",
        depends_on: &["reading", "showing"],
        tests: r#"import subprocess, sys, unittest
class Totals(unittest.TestCase):
    def test_totals(self):
        ran = subprocess.run([sys.executable, "-m", "timesheet"], input=b"b 1h\n\na 5m\nb 70m\n", capture_output=True)
        self.assertEqual(ran.stdout, b"a 5m\nb 2h10m\n")
"#,
        code_file: "timesheet/__main__.py",
        code: r#"import collections, sys
from timesheet.reading import minutes
from timesheet.showing import shown
totals = collections.Counter()
for number, line in enumerate(sys.stdin, 1):
    try:
        if line.strip():
            name, duration = line.split()
            totals[name] += minutes(duration)
    except ValueError:
        sys.exit(f"line {number} is no entry")
for name, total in sorted(totals.items()):
    print(name, shown(total))
"#,
    },
];

impl Piece {
    pub fn test_file(&self) -> String {
        format!("tests/test_{}.py", self.id)
    }

    fn objective(&self) -> String {
        format!("Build the {} part.", self.id)
    }
}

pub fn plan(pieces: &[Piece]) -> Value {
    let child = |piece: &Piece| {
        json!({
            "id": piece.id, "objective": piece.objective(), "acceptance": ["As the PRD says."], "context": "None.",
            "depends_on": piece.depends_on, "tests": [piece.test_file()], "code": [piece.code_file],
        })
    };
    let children: Value = pieces.iter().map(child).collect();
    json!({"subject": "Add timesheet totals", "body": "People want each project's total.", "children": children})
}

/// The station, the child or nothing, and the turn.
pub fn place(call: &Call) -> (&'static str, &'static str, usize) {
    let station = STATIONS.iter().find(|(_, start)| call.prompt.starts_with(start)).expect("a known prompt").0;
    let is_its_own = |piece: &&Piece| call.prompt.contains(&piece.objective()) && !station.contains("plan");
    let piece = PIECES.iter().find(is_its_own).filter(|_| station != "architect");
    (station, piece.map_or("", |piece| piece.id), call.turn)
}

pub fn write(path: &str, content: &str) -> Answer {
    Answer::tools(&[("Write", json!({"path": path, "content": content}))])
}

pub fn bash(command: &str) -> Answer {
    Answer::tools(&[("Bash", json!({"command": command}))])
}

/// It overlooks one case in `reading` until the review finds it, and `showing` tries to write a sibling's file.
pub fn answer(call: &Call) -> Answer {
    let (station, id, turn) = place(call);
    let piece = PIECES.iter().find(|piece| piece.id == id).unwrap_or(&PIECES[0]);
    let (test_file, is_rework) = (piece.test_file(), call.prompt.contains(GAP));
    match (station, turn) {
        ("architect", 0) => bash("git ls-files"),
        ("architect", _) => Answer::json(plan(&PIECES)),
        ("testing", 0) if is_rework => {
            let test = "    def test_empty(self):\n        self.assertRaises(ValueError, minutes, '')\n";
            write(&test_file, &[piece.tests, test].concat())
        }
        ("testing", 0) => write(&test_file, piece.tests),
        ("implementing", 0) if is_rework => {
            let edit =
                json!({"path": piece.code_file, "old_string": "not found:", "new_string": "not (found and text):"});
            Answer::tools(&[("Edit", edit)])
        }
        ("implementing", 0) => write(piece.code_file, piece.code),
        ("implementing", 1) => bash(&format!("python3 -m unittest {test_file}")),
        ("implementing", 2) if id == "showing" => write(PIECES[0].code_file, "raise SystemExit('not mine')\n"),
        ("testing" | "implementing", _) => Answer::text("Done."),
        ("review", 0) => Answer::tools(&[("Read", json!({"path": test_file}))]),
        ("review", _) if id == "reading" && !call.results[0].text.contains("test_empty") => {
            Answer::json(json!({"verdict": "reject", "findings": [GAP], "return_to": "testing"}))
        }
        ("probing", 0) if id == "showing" => {
            write("$TMPDIR/probe.py", "import timesheet.showing as it\nprint(it.shown(61))")
        }
        ("probing", 1) => bash("python3 $TMPDIR/probe.py"),
        _ => pass(),
    }
}
