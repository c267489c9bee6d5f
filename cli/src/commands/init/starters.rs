//! The flows under `flows/`, built into the binary. `tests/starters.rs` fails if a file is missing here.

#[derive(Clone)]
pub struct Starter {
    pub name: &'static str,
    pub about: &'static str,
    /// It works on the git repository at whose top its directory lies.
    pub needs_repository: bool,
    /// One of its files that `conduit run` can take as the input.
    pub input: Option<&'static str>,
    /// Each by its path from the flow's directory.
    pub files: &'static [(&'static str, &'static [u8])],
}

macro_rules! starter {
    ($name:literal, $about:literal: $($file:literal)*) => {
        Starter {
            name: $name,
            about: $about,
            needs_repository: false,
            input: None,
            files: &[$(($file, include_bytes!(concat!(env!("CARGO_MANIFEST_DIR"), "/flows/", $name, "/", $file)))),*],
        }
    };
}

/// The first is the default.
pub static STARTERS: &[Starter] = &[
    starter!("pr-review", "Keeps a Slack thread for each pull request":
        "digest.liquid" "flow.yaml" "sample.json"
    ),
    starter!("pr-gate", "Tests, reviews and merges pull requests":
        "flow.yaml" "pr-gate-diff.sh" "pr-gate-test.sh" "report.liquid" "review.md" "sample.json"
    ),
    starter!("deploy-on-push", "Runs a deploy script on a push to main":
        "conduit-deploy.rules" "conduit-deploy.service" "flow.yaml" "sample.json" "start-unit.sh"
    ),
    starter!("slack-picker", "Asks what to do with a text file":
        "apply.sh" "files.liquid" "flow.yaml" "options.json" "read.sh" "sample.json" "sample.txt"
    ),
    starter!("photo-edit", "Edits a photo as a message asks":
        "choose.sh" "flow.yaml" "newest.liquid" "read.md" "sample.json" "sample.png"
    ),
    starter!("autocut", "Cuts a video down":
        "bounds.sh" "cuts.liquid" "flow.yaml" "plan.schema.json" "probe.sh" "prompts/plan.md" "prompts/review.md"
        "render.sh" "request.json" "sample.json" "sample.mp4" "source.liquid" "timeline.liquid" "video.sh"
    ),
    starter!("studio", "Turns an idea into ads":
        "ask.liquid" "brand.md" "campaign.json" "copy.schema.json" "flow.yaml" "idea.json" "plan.schema.json"
        "prompts/direct-critic.md" "prompts/direct.md" "prompts/plan-critic.md" "prompts/plan.md"
        "prompts/rank-critic.md" "prompts/risk-critic.md" "prompts/write.md" "sample.json" "skills/ad-copy/SKILL.md"
    ),
    starter!("ticket-to-pr", "Turns a labelled ticket into a merged pull request":
        "WORKFLOW.md" "nodes/_finish.md" "nodes/_plan.md" "nodes/implement.md" "nodes/land.md" "nodes/plan.md"
        "nodes/review.md" "sample.json"
    ),
    Starter {
        needs_repository: true,
        input: Some("prd.md"),
        ..starter!("ai-team", "Turns a PRD into a tested commit":
            "flow.yaml" "plan.schema.json" "prd.md" "prompts/architect.md" "prompts/implementing.md"
            "prompts/plan-review.md" "prompts/probing.md" "prompts/review.md" "prompts/testing.md" "sample.json"
            "steps.py"
        )
    },
];
