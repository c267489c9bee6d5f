//! An entry of `stations`.

use serde_json::{Value, json};

use super::shapes::{anything, choice, count, either, flag, list, map, number, object, text};
use crate::load::Vendors;

pub fn network() -> Value {
    choice(&["allow", "deny"])
}

pub fn cap_policy() -> Value {
    choice(&["scrap", "proceed_with_findings", "hold"])
}

pub fn station(vendors: Vendors) -> Value {
    let formats: Vec<&str> = vendors.formats.iter().map(|(name, _)| *name).chain(["git-commit"]).collect();
    let adapter =
        object([("type", choice(&formats), "The format"), ("message", text(), "For `git-commit`: a template")]);
    let join = object([
        ("policy", text(), "`all`, `best_effort` or `quorum`"),
        ("k", count(), "For `quorum`: the children that must survive"),
    ]);
    let deliver = object([
        ("message", text(), "A text file to post"),
        ("files", list(text()), "Files or directories to upload"),
        ("thread_from", text(), "The field of the input that names the thread"),
        ("caption", text(), "Goes with the first file"),
    ]);
    let skip = object([
        ("source", text(), "`seed` or `output`"),
        ("station", text(), "For `output`: an earlier model station"),
        ("field", text(), "The field to compare"),
        ("equals", text(), "The value at which the station is skipped"),
    ]);
    let image = object([("path", text(), "An image file"), ("from", choice(&["attachments"]), "The event's images")]);
    let input_scope = object([("owned_dir", list(text()), "The inputs that lie in the card's directory")]);
    let result = object([
        ("from", choice(&["exit_code", "stdout"]), "Where the result comes from"),
        ("format", choice(&["text", "json"]), "Of standard output"),
        ("key", text(), "The key of the state that it goes to"),
        ("output_key", text(), "The key for the end of what it printed"),
        ("output_max_chars", count(), "How much of that, 3,000 by default"),
    ]);
    let mut station = object([
        ("id", text(), "The station's name"),
        ("worker", worker(), "A command, a model, an agent, a template or a subflow"),
        ("next", text(), "A station or a terminal lane"),
        ("wip", count(), "Cards of one run here at once"),
        ("overlap", flag(), "False lets in one card at a time, whatever `wip` says"),
        ("effectful", flag(), "It does something that must not happen twice"),
        ("on_failure", choice(&["hold", "scrap"]), "Where the card goes once the station has failed for good"),
        ("inputs", list(text()), "Files or directories that it reads"),
        ("outputs", list(text()), "Files or directories that it makes"),
        ("input_scope", input_scope, "Where a child finds its inputs"),
        ("output_scope", choice(&["project_root", "owned_dir"]), "Where a child's outputs go"),
        ("check", check(), "A critic or a person who judges the result"),
        ("depends_on", list(text()), "Stations that must come earlier"),
        ("network_egress", network(), "Whether its commands have the network"),
        ("fan_out", count(), "The number of variants, or the most children that it may propose"),
        ("child_entry", text(), "The first station of proposed children"),
        ("child_terminal", text(), "Where proposed children end"),
        ("resume_at", text(), "Where the parent goes on"),
        ("child_stagger_seconds", number(), "A pause for the children after the first"),
        ("fan_in", either(join, text()), "How many children must survive: `all`, `best_effort` or a number"),
        ("deliver", deliver, "What to hand over once the station has passed"),
        ("writes", list(text()), "The keys of the state that it may write"),
        ("result", result, "What a command writes to the state"),
        ("max_turns", count(), "How often an agent may stop before it says that it is done"),
        ("on_error", choice(&["continue", "fail"]), "With `continue`, a failure takes the usual edges"),
        ("join_when", choice(&["all_success", "one_success", "all_done"]), "What its branches must have done"),
        ("skip_when", skip, "When a card passes by"),
        ("materialize", choice(&["on_approval"]), "Run only on what an earlier check approved"),
        ("adapter", either(adapter, choice(&formats)), "An outside format for the result"),
        ("image_inputs", list(either(image, text())), "Images that the model is shown"),
    ]);
    station["required"] = json!(["id"]);
    station
}

fn worker() -> Value {
    let bash = object([
        ("allow", list(text()), "The programs that it may run, from among the flow's"),
        ("deny_shell_metachars", flag(), "False gives it a shell"),
        ("timeout_seconds", number(), "For each command, 120 by default"),
    ]);
    object([
        (
            "kind",
            choice(&["deterministic", "shell", "builtin", "transform", "agentic", "harness", "subflow"]),
            "Needed for an agent or a subflow",
        ),
        ("role", text(), "Names it in the status, and its prompt under prompts/"),
        ("command", text(), "The program; there is no shell"),
        ("args", list(text()), "Its exact arguments"),
        ("cwd", text(), "Where it starts"),
        ("env", either(list(text()), map(anything())), "`NAME`, `NAME=value` or `NAME=env:OTHER`"),
        ("timeout_seconds", number(), "600 for a command and 300 for a model, by default"),
        ("network_egress", network(), "Whether the command has the network"),
        ("model", text(), "The model's name"),
        ("provider", text(), "A built-in provider, or one from the manifest"),
        ("prompt", text(), "A Liquid template"),
        ("prompt_file", text(), "A file that holds the prompt"),
        ("prompt_version", text(), "Part of the stamp"),
        ("uses", list(text()), "Skills, from skills/NAME"),
        ("params", map(anything()), "Added to the request as written"),
        ("output_schema", anything(), "`fields`, a JSON Schema, or a file that holds one"),
        ("output_format", choice(&["text", "json", "image"]), "What the model answers with"),
        ("under_law", flag(), "The command reads and writes no more than an agentic station could"),
        ("read_only", flag(), "It changes nothing in the workspace, and what it says is its output"),
        ("tools", list(text()), "The agent's tools"),
        ("tool_calling", choice(&["auto", "native", "prompted"]), "How the model calls its tools"),
        ("max_turns", count(), "Model calls in one attempt, 50 by default"),
        ("max_tokens", count(), "Tokens in one attempt, 2,000,000 by default"),
        ("bash", bash, "What the Bash tool may do"),
        ("harness", text(), "A profile under `agents`, or `claude` or `codex`"),
        ("agent", text(), "For a harness: a named agent, defined in agents/NAME.md"),
        ("unrestricted_tools", flag(), "The harness keeps all its tools"),
        ("idle_timeout_seconds", number(), "How long the command or the harness may print nothing"),
        ("run", text(), "A script for `bash -lc`"),
        ("builtin", choice(&crate::load::builtin::names()), "One of the kernel's own workers"),
        ("writes_key", text(), "The key of the state for a builtin's answer"),
        ("text_key", text(), "For `comment` and `has_plan`: the key of the state that holds the text"),
        ("marker", text(), "For `has_plan`: how the comment starts"),
        ("authors", list(text()), "For `has_plan`: whose comments count, beside Conduit's own"),
        ("validation_type", text(), "For `record_validation`: the check's name"),
        ("passed_key", text(), "The key that says whether it passed"),
        ("summary_key", text(), "The key that holds its output"),
        ("forks", choice(&["ask", "allow", "never"]), "For `checkout`: whether a fork's code is taken"),
        ("approvers", list(text()), "For `checkout`: the Slack members who may approve a fork's commit"),
        ("title", text(), "For `publish_handoff`: a Liquid template"),
        ("body", text(), "For `publish_handoff`: a Liquid template"),
        ("labels", list(text()), "For a new pull request"),
        ("draft", flag(), "A new pull request is a draft"),
        ("allow_uncommitted", flag(), "Publish the commit even if the workspace has other changes"),
        ("method", choice(&["merge", "squash", "rebase"]), "For `merge_pr`; `squash` by default"),
        ("delete_branch", flag(), "After the merge"),
        ("required_checks", list(text()), "Checks to wait for even before they are reported"),
        ("wait_minutes", number(), "How long `merge_pr` waits for checks; 60 by default"),
        ("status", choice(&["pending", "success", "failure", "error"]), "For `commit_status`"),
        ("context", text(), "The status's name; `conduit/FLOW` by default"),
        ("description", text(), "The status's text, a Liquid template"),
        ("template", text(), "A Liquid template"),
        ("template_file", text(), "A file that holds the template"),
        ("flow", text(), "The subflow's file"),
    ])
}

fn check() -> Value {
    let mut critic = worker();
    if let Some(keys) = critic["properties"].as_object_mut() {
        keys.retain(|key, _| !key.starts_with("output_"));
    }
    object([
        ("kind", choice(&["gate", "rank", "market", "approval"]), "`gate` by default"),
        ("class", choice(&["taste", "risk"]), "A risk check never lets a card go on with findings"),
        ("critic", critic, "A model or a command"),
        ("on_reject", list(text()), "Where a rejected card goes"),
        ("rework_cap", count(), "Reworks for each card"),
        ("cap_policy", cap_policy(), "What becomes of a card that is out of reworks"),
        ("progress_signal", choice(&["findings_hash"]), "The same findings twice count as the cap"),
        ("candidates_from", text(), "A JSON list for a person to pick from"),
        ("ranking_out", text(), "The file for a critic's ranking"),
        ("ask_template", text(), "The question, or a file that holds it"),
        ("ask_attach", list(text()), "Files that are uploaded ahead of the question"),
        ("selection_out", text(), "The file for the answer"),
        ("approvers", list(text()), "The member ids that may answer"),
        ("no_selection_policy", choice(&["scrap", "proceed_with_findings"]), "For a rank with nobody to ask"),
    ])
}
