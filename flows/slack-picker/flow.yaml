# Mention the bot with a text file. It asks what to do with the lines, and hands the result back in the thread.
# A later message in that thread works on the same file again.
flow: slack-picker

stations:
  - id: list
    worker: { builtin: template, template_file: files.liquid, role: fetching your file }
    inputs: [event.json]
    outputs: [files.txt]

  - id: read
    worker: { command: sh, args: [read.sh], role: reading your file }
    inputs: [files.txt]
    outputs: [summary.txt]

  - id: choose
    inputs: [summary.txt]
    check:
      kind: rank
      candidates_from: options.json
      ask_template: "{{ summary | strip }} What shall I do with them?"
      selection_out: choice.json

  - id: name-choice
    worker: { builtin: template, template: "{{ choice.selection }}", role: noting your choice }
    inputs: [choice.json]
    outputs: [choice.txt]

  - id: apply
    worker: { command: sh, args: [apply.sh], role: making your file }
    inputs: [choice.txt]
    outputs: [result.txt]
    deliver: { files: [result.txt], caption: Here you are. }

channels:
  ingress:
    type: slack
    transport: socket
    channel: "#conduit"
    trigger: mention
    require_files: [text]
    run_key: thread
  egress:
    - { type: slack, hold_timeout_minutes: 1440, on_timeout: scrap }
