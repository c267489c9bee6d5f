# Tests and reviews each push to a pull request, and merges that commit once somebody approves in Slack.
flow: pr-gate
prerequisites: [git, make]

forge:
  kind: github
  repo: example-org/shop
  token: $GITHUB_TOKEN

x-models:
  reviewer: &reviewer gpt-4.1

budgets:
  per_card: { max_tokens: 200_000, max_execution_attempts: 2 } # one push

state:
  tests_passed: { type: boolean, writers: [tests], initial: false }
  test_log: { type: string, writers: [tests], initial: null }
  approves: { type: boolean, writers: [review], initial: false }

# The workspace is the repository, so the flow's own files go in a directory that the checkout leaves alone.
stations:
  - id: pending
    worker: { builtin: commit_status, role: starting, status: pending, description: Testing and reviewing }
    inputs: [.pr-gate/event.json]

  # For a fork, this first asks whether the commit may run.
  - id: checkout
    worker: { builtin: checkout, role: checking out }

  # The pull request's code gets no network and no secret, and cannot change what the reviewer will be shown.
  - id: tests
    worker: { command: sh, args: [pr-gate-test.sh], role: testing, under_law: true, read_only: true, timeout_seconds: 900 }
    writes: [tests_passed, test_log]
    result: { from: exit_code, key: tests_passed, output_key: test_log, output_max_chars: 1000 }

  - id: diff
    worker: { command: sh, args: [pr-gate-diff.sh], role: reading the change, under_law: true }
    outputs: [.pr-gate/change.diff]

  - id: review
    worker:
      model: *reviewer
      role: reviewing
      prompt_file: review.md
      output_schema:
        fields:
          - { name: approves, type: boolean, required: true }
          - { name: summary, type: string, required: true, description: plain text for the author }
    inputs: [.pr-gate/event.json, .pr-gate/change.diff]
    outputs: [.pr-gate/review.json]
    writes: [approves]

  - id: report
    worker: { builtin: template, role: reporting, template_file: report.liquid }
    inputs: [.pr-gate/review.json]
    outputs: [.pr-gate/report.txt]
    deliver: { message: .pr-gate/report.txt }

  - id: verdict
    worker:
      builtin: commit_status
      role: reporting
      passed_key: approves
      description: >-
        {% if state.approves %}Tested and reviewed{% elsif state.tests_passed %}The review asks for changes{% else %}The
        tests fail{% endif %}

  # The model's word is never enough: the change itself could have talked it round.
  - id: approval
    inputs: [.pr-gate/event.json, .pr-gate/report.txt]
    check:
      kind: approval
      class: risk
      ask_template: |
        Merge {{ event.pull_request.html_url }} into {{ event.pull_request.base.ref }} at {{ event.pull_request.head.sha | slice: 0, 12 }}?
        {{ event.pull_request.title }}

        {{ report }}

  # Name your other CI in `required_checks`, or a check that has yet to start is not waited for.
  - id: merge
    worker: { builtin: merge_pr, role: merging, method: squash, delete_branch: true }

entry: pending
edges:
  - { from: pending, to: checkout }
  - { from: checkout, to: tests }
  - { from: tests, to: diff, when: state.tests_passed }
  - { from: tests, to: report }
  - { from: diff, to: review }
  - { from: review, to: report }
  - { from: report, to: verdict }
  - { from: verdict, to: approval, when: state.approves }
  - { from: verdict, to: __end__ }
  - { from: approval, to: merge }
  - { from: merge, to: __end__ }

channels:
  ingress:
    type: webhook
    route: /hooks/pr-gate
    auth: { type: github, secret_env: GITHUB_WEBHOOK_SECRET }
    when:
      - { header: X-GitHub-Event, in: [pull_request] }
      - { json_path: $.action, in: [opened, reopened, synchronize, ready_for_review] }
      - { json_path: $.pull_request.draft, not_in: [true] }
    # The flow's own merge closes it too, and must not cut the pass short.
    cancel_when:
      - { json_path: $.action, in: [closed] }
      - { json_path: $.pull_request.merged, not_in: [true] }
    run_key:
      - json_path: $.repository.full_name
      - json_path: $.pull_request.number
    on_new_event: supersede
    substrate:
      repository: $.body.repository
      pull_request: $.body.pull_request
  egress:
    - { type: pull_request, uses: [status, delivery] }
    - { type: slack, target: "#pull-requests", uses: [status, hitl, alerts] }
