# Keeps one Slack thread for each pull request: what has changed since the last look, and what a reviewer should know.
flow: pr-review

stations:
  - id: digest
    worker: { builtin: template, template_file: digest.liquid }
    inputs: [event.json]
    outputs: [digest.md]
    deliver: { message: digest.md }
    next: done

channels:
  ingress:
    type: webhook
    route: /hooks/github
    auth: { type: github, secret_env: GITHUB_WEBHOOK_SECRET }
    when:
      - { header: X-GitHub-Event, in: [pull_request] }
      # Bots include whatever answers this flow's messages, so no loop can start.
      - { json_path: $.sender.type, not_in: [Bot] }
    run_key:
      - json_path: $.repository.full_name
      - json_path: $.pull_request.number
    # Every field is present, as null if the payload lacks it. Small substrates also leave room for more `events`.
    substrate:
      action: $.body.action
      actor: $.body.sender.login
      repository: $.body.repository.full_name
      number: $.body.pull_request.number
      url: $.body.pull_request.html_url
      title: $.body.pull_request.title
      description: $.body.pull_request.body
      author: $.body.pull_request.user.login
      state: $.body.pull_request.state
      draft: $.body.pull_request.draft
      merged: $.body.pull_request.merged
      mergeable_state: $.body.pull_request.mergeable_state
      head: $.body.pull_request.head.ref
      head_sha: $.body.pull_request.head.sha
      base: $.body.pull_request.base.ref
      commits: $.body.pull_request.commits
      files: $.body.pull_request.changed_files
      additions: $.body.pull_request.additions
      deletions: $.body.pull_request.deletions
      labels: $.body.pull_request.labels
      reviewers: $.body.pull_request.requested_reviewers
      teams: $.body.pull_request.requested_teams
  egress:
    - { type: slack, target: "#pull-requests", uses: [status, alerts, delivery] }
