# Paste this at https://api.slack.com/apps, under "Create New App", "From a manifest". See docs/slack-setup.md.
display_information:
  name: Conduit
  description: Runs flows, asks when it needs you, and hands back the result
features:
  bot_user:
    display_name: conduit
oauth_config:
  scopes:
    bot:
      - channels:history # hear messages and answers, and check whether a post arrived
      - channels:read # find a channel by its name
      - chat:write
      - files:read # download attachments, and check whether an upload arrived
      - files:write
      - reactions:read # answers by emoji
settings:
  socket_mode_enabled: true
  token_rotation_enabled: false
  interactivity:
    is_enabled: true
  event_subscriptions:
    bot_events:
      - message.channels
      - reaction_added
