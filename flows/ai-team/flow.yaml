# Turns a PRD into one commit whose tests pass. This directory goes at the top of your repository.
flow: ai-team
project_root: ..
prerequisites: [git, python3]

# What to change for your project.
x-env: &env
  # Runs all the tests from the top of a fresh clone, without a network, and exits with 0 only if they pass.
  TEST_COMMAND: python3 -m unittest discover -s tests
  TEST_TIMEOUT_SECONDS: "240"
  PYTHONDONTWRITEBYTECODE: "1"
  PYTHONPATH: . # so that a script in an agent's $TMPDIR can import the project
x-agent: &agent
  kind: agentic
  model: gpt-4.1
  bash: { allow: [python3, git], timeout_seconds: 240 }
  env: *env
# Agents and tests cannot read your home, so they get the system's python3 and not pyenv's. List what they need from there.
# Tests that use multiprocessing also need `writable: [/dev/shm]`.
security: { readable: [] }

# The script is taken from the project, so it need not be committed and no agent can change it.
x-script: &script { command: sh, under_law: true, env: *env }
x-run: &run 'exec python3 -I "$CONDUIT_FLOW_DIR/steps.py" "$0"'

budgets:
  run: { max_tokens: 5_000_000, wall_clock_minutes: 180 }
  per_card: { max_execution_attempts: 3 }
  token_weights: { cache_read: 0.1 }
defaults: { workspace: git, concurrency: 4, enforce_owned_paths: true, cap_policy: hold }

stations:
  - id: briefing
    worker: { <<: *script, role: reading the PRD, args: [-c, *run, brief] }
    inputs: [.ai-team/request]
    outputs: [.ai-team/brief.json]
    next: architect

  # What a script can check is checked before the Reviewer is paid.
  - id: architect
    worker:
      <<: *agent
      role: planning
      read_only: true
      prompt_file: prompts/architect.md
      output_schema: plan.schema.json
    inputs: [.ai-team/brief.json]
    outputs: [.ai-team/plan.json]
    check:
      critic: { <<: *script, args: [-c, *run, check-plan] }
      on_reject: [architect]
      rework_cap: 3
    next: plan-review

  - id: plan-review
    inputs: [.ai-team/brief.json, .ai-team/plan.json]
    check:
      critic: { <<: *agent, role: reviewing the plan, prompt_file: prompts/plan-review.md }
      on_reject: [architect]
      rework_cap: 2
    next: assign

  - id: assign
    worker: { <<: *script, role: handing out the work, args: [-c, *run, assign] }
    inputs: [.ai-team/plan.json]
    outputs: [.ai-team/children.json]
    fan_out: 12
    child_entry: testing
    child_terminal: probing
    resume_at: gather

  - id: testing
    worker: { <<: *agent, role: writing tests, prompt_file: prompts/testing.md }
    inputs: [.ai-team/brief.json]
    wip: 4
    check:
      critic: { <<: *script, args: [-c, *run, check-tests] }
      on_reject: [testing]
      rework_cap: 2
    next: implementing

  - id: implementing
    worker: { <<: *agent, role: writing code, prompt_file: prompts/implementing.md }
    inputs: [.ai-team/brief.json]
    wip: 4
    check:
      critic: { <<: *script, args: [-c, *run, check-code] }
      on_reject: [implementing, testing]
      rework_cap: 3
    next: review

  - id: review
    inputs: [.ai-team/brief.json]
    wip: 4
    check:
      critic: { <<: *agent, role: reviewing, prompt_file: prompts/review.md }
      on_reject: [implementing, testing]
      rework_cap: 2
    next: probing

  # A bug that the tests missed gets a test first.
  - id: probing
    inputs: [.ai-team/brief.json]
    wip: 4
    check:
      critic: { <<: *agent, role: probing for bugs, tools: [Read, Write, Bash], prompt_file: prompts/probing.md }
      on_reject: [testing, implementing]
      rework_cap: 2

  # The status shows this role for as long as the card waits for its children.
  - id: gather
    fan_in: all
    worker: { <<: *script, role: building and testing the parts, args: [-c, *run, gather] }
    inputs: [.ai-team/plan.json]
    next: commit

  # With no outputs, the adapter commits every change. The script sees to it that those are the plan's files, and the
  # tests that it runs can change none.
  - id: commit
    worker: { <<: *script, role: testing the whole, read_only: true, args: [-c, *run, verify] }
    inputs: [.ai-team/plan.json]
    adapter: { type: git-commit, message: "{{ plan.subject }}\n\n{{ plan.body }}" }
    on_failure: hold
    next: patch

  - id: patch
    worker: { <<: *script, role: writing the patch, command: git, args: [format-patch, "-1", --stdout] }
    outputs: [.ai-team/change.patch]
    deliver: { files: [.ai-team/change.patch], caption: "All tests pass. Read the patch, then apply it with git am." }
    next: done

channels:
  ingress: { type: slack, transport: socket, channel: "#development", trigger: mention }
  egress: [{ type: slack, target: "#development" }]
