CREATE TABLE flow_sources (
    hash TEXT PRIMARY KEY,
    source TEXT NOT NULL
);

CREATE TABLE served_flows (
    name TEXT PRIMARY KEY,
    source_hash TEXT NOT NULL,
    alert_channel TEXT,
    daily_caps TEXT NOT NULL
);

-- AUTOINCREMENT, here and below: the journal and live processes may still name a row that retention has deleted.
CREATE TABLE paused_flows (
    name TEXT PRIMARY KEY,
    since BIGINT NOT NULL
);

CREATE TABLE runs (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    flow TEXT NOT NULL,
    managed BOOLEAN NOT NULL,
    run_key TEXT,
    in_place_root TEXT,
    workspace TEXT,
    origin TEXT,
    created_at BIGINT NOT NULL,
    passes INTEGER NOT NULL DEFAULT 0,
    pass_open BOOLEAN NOT NULL DEFAULT FALSE,
    driven_ms BIGINT NOT NULL DEFAULT 0,
    outcome TEXT,
    reason TEXT,
    due_at BIGINT,
    fence BIGINT NOT NULL DEFAULT 0,
    lease_until BIGINT,
    request TEXT,
    failures INTEGER NOT NULL DEFAULT 0,
    release_at BIGINT,
    allowance TEXT,
    vacates BOOLEAN NOT NULL DEFAULT FALSE,
    idle_since BIGINT
);
CREATE INDEX runs_idle ON runs ((run_key IS NULL AND managed), idle_since) WHERE idle_since IS NOT NULL;
CREATE INDEX runs_due ON runs (flow, due_at) WHERE due_at IS NOT NULL;
CREATE INDEX runs_stopped ON runs (flow, outcome) WHERE outcome IN ('held', 'parked', 'halted');
CREATE INDEX runs_leased ON runs (lease_until) WHERE lease_until IS NOT NULL;

CREATE TABLE ingress_events (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    flow TEXT NOT NULL,
    event_id TEXT NOT NULL,
    run BIGINT NOT NULL,
    received_at BIGINT NOT NULL,
    spawn_state TEXT NOT NULL,
    waiting BOOLEAN NOT NULL,
    error TEXT,
    quiet_at BIGINT,
    overdue_at BIGINT,
    UNIQUE (event_id, flow)
);
CREATE INDEX ingress_events_waiting ON ingress_events (run) WHERE waiting;
CREATE INDEX ingress_events_unused ON ingress_events (run) WHERE NOT waiting AND spawn_state <> 'spawned';
CREATE INDEX ingress_events_unused_by_age ON ingress_events (received_at) WHERE NOT waiting AND spawn_state <> 'spawned';

CREATE TABLE ignored_deliveries (
    kind TEXT NOT NULL,
    number BIGINT NOT NULL,
    flow TEXT,
    event_id TEXT,
    run_key TEXT,
    received_at BIGINT NOT NULL,
    reason TEXT NOT NULL,
    fix TEXT,
    PRIMARY KEY (kind, number)
);

CREATE TABLE event_payloads (
    event INTEGER PRIMARY KEY,
    chat TEXT,
    substrate BLOB NOT NULL
);

CREATE TABLE passes (
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    source_hash TEXT NOT NULL,
    started_at BIGINT NOT NULL,
    ended_at BIGINT,
    outcome TEXT,
    dispatches INTEGER NOT NULL DEFAULT 0,
    stage INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run, pass)
) WITHOUT ROWID;
CREATE INDEX passes_ended ON passes (ended_at) WHERE ended_at IS NOT NULL;
CREATE INDEX passes_by_age ON passes (stage, ended_at, run, pass) WHERE ended_at IS NOT NULL;

CREATE TABLE pass_inputs (
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    input BLOB NOT NULL,
    PRIMARY KEY (run, pass)
);

CREATE TABLE run_pass_events (
    run BIGINT NOT NULL,
    event_id TEXT NOT NULL,
    pass INTEGER NOT NULL,
    position BIGINT NOT NULL,
    event BIGINT,
    PRIMARY KEY (run, event_id)
) WITHOUT ROWID;
CREATE INDEX run_pass_events_in_order ON run_pass_events (run, pass, position, event);

CREATE TABLE cards (
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    position INTEGER NOT NULL,
    id TEXT NOT NULL,
    station TEXT NOT NULL,
    state TEXT NOT NULL,
    attempt INTEGER NOT NULL,
    rework_count INTEGER NOT NULL,
    release_at BIGINT NOT NULL,
    reason TEXT,
    assignment TEXT NOT NULL,
    parks INTEGER NOT NULL,
    correction TEXT,
    walk TEXT,
    PRIMARY KEY (run, pass, position)
) WITHOUT ROWID;

CREATE TABLE station_outputs (
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    card INTEGER NOT NULL,
    station TEXT NOT NULL,
    visit INTEGER NOT NULL,
    standing TEXT NOT NULL,
    checkpoint TEXT,
    rejects INTEGER NOT NULL,
    findings TEXT NOT NULL,
    visit_open BOOLEAN NOT NULL,
    return_to TEXT,
    spent_nanos BIGINT NOT NULL,
    PRIMARY KEY (run, pass, card, station)
) WITHOUT ROWID;

CREATE TABLE active_workers (
    run BIGINT NOT NULL,
    slot INTEGER NOT NULL,
    card INTEGER NOT NULL,
    station TEXT NOT NULL,
    PRIMARY KEY (run, slot)
) WITHOUT ROWID;

CREATE TABLE intents (
    run BIGINT NOT NULL,
    idempotency_key TEXT NOT NULL,
    state TEXT NOT NULL,
    updated_at BIGINT NOT NULL,
    PRIMARY KEY (run, idempotency_key)
) WITHOUT ROWID;

CREATE TABLE model_calls (
    run BIGINT NOT NULL,
    id TEXT NOT NULL,
    pass INTEGER NOT NULL,
    card INTEGER NOT NULL,
    station TEXT NOT NULL,
    provider TEXT NOT NULL,
    model TEXT NOT NULL,
    result TEXT NOT NULL,
    ended_at BIGINT NOT NULL,
    duration_ms BIGINT NOT NULL,
    input_tokens BIGINT,
    cache_read_tokens BIGINT,
    cache_write_tokens BIGINT,
    output_tokens BIGINT,
    cost_nanos BIGINT,
    charged_tokens BIGINT NOT NULL,
    charged_nanos BIGINT NOT NULL,
    PRIMARY KEY (run, id)
) WITHOUT ROWID;

-- The sums of pruned calls. Run 0 stands for all the runs that have been forgotten.
CREATE TABLE pruned_spend (
    run BIGINT NOT NULL,
    flow TEXT NOT NULL,
    station TEXT NOT NULL,
    model TEXT NOT NULL,
    first_at BIGINT NOT NULL,
    calls BIGINT NOT NULL,
    misses BIGINT NOT NULL,
    unanswered BIGINT NOT NULL,
    counted BIGINT NOT NULL,
    input_tokens BIGINT NOT NULL,
    cache_read_tokens BIGINT NOT NULL,
    cache_write_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    priced BIGINT NOT NULL,
    cost_nanos BIGINT NOT NULL,
    charged_tokens BIGINT NOT NULL,
    charged_nanos BIGINT NOT NULL,
    PRIMARY KEY (run, flow, station, model)
) WITHOUT ROWID;

-- Calls and sums of calls in one shape. Sums are of pass 0.
CREATE VIEW all_spend AS
SELECT *, 0 AS pass, '' AS id FROM pruned_spend
UNION ALL
SELECT c.run, r.flow, station, model, ended_at, 1, CAST(result = 'missed' AS INTEGER),
       CAST(result = 'unanswered' AS INTEGER), CAST(input_tokens IS NOT NULL AS INTEGER), coalesce(input_tokens, 0),
       coalesce(cache_read_tokens, 0), coalesce(cache_write_tokens, 0), coalesce(output_tokens, 0),
       CAST(cost_nanos IS NOT NULL AS INTEGER), coalesce(cost_nanos, 0), charged_tokens, charged_nanos, pass, c.id
FROM model_calls c JOIN runs r ON r.seq = c.run;

CREATE TABLE daily_spend (
    day INTEGER NOT NULL,
    flow TEXT NOT NULL,
    charged_nanos BIGINT NOT NULL,
    PRIMARY KEY (day, flow)
) WITHOUT ROWID;

CREATE TABLE outbox (
    seq INTEGER PRIMARY KEY AUTOINCREMENT,
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    name TEXT NOT NULL,
    channel_kind TEXT NOT NULL,
    target TEXT NOT NULL,
    endpoint TEXT,
    lane TEXT NOT NULL,
    origin TEXT NOT NULL,
    purpose TEXT NOT NULL,
    marker TEXT NOT NULL,
    body TEXT NOT NULL,
    ask TEXT,
    revision INTEGER NOT NULL DEFAULT 1,
    state TEXT NOT NULL DEFAULT 'pending',
    created_at BIGINT NOT NULL,
    next_at BIGINT,
    claims INTEGER NOT NULL DEFAULT 0,
    setbacks INTEGER NOT NULL DEFAULT 0,
    deadline BIGINT NOT NULL DEFAULT 0,
    thread TEXT,
    posted TEXT,
    progress TEXT NOT NULL DEFAULT '{}',
    error TEXT,
    UNIQUE (run, name, channel_kind, target)
);
CREATE INDEX outbox_unsent ON outbox (next_at) WHERE next_at IS NOT NULL;
CREATE INDEX outbox_urgent ON outbox (next_at) WHERE next_at IS NOT NULL AND purpose <> 'status';
CREATE INDEX outbox_given_up ON outbox (created_at) WHERE state IN ('failed', 'held');
CREATE INDEX outbox_threads ON outbox (thread) WHERE thread IS NOT NULL;
CREATE INDEX outbox_asks ON outbox (ask) WHERE ask IS NOT NULL;
CREATE INDEX outbox_posted_asks ON outbox (posted) WHERE ask IS NOT NULL;

-- Runs that were unfinished in the backup that this home was made from, and so may have gone further elsewhere.
CREATE TABLE doubts (
    run BIGINT PRIMARY KEY,
    last_pass INTEGER NOT NULL,
    since BIGINT NOT NULL,
    may_pay BOOLEAN NOT NULL DEFAULT FALSE
) WITHOUT ROWID;

-- What such a run says may have been said already. A text can be looked for by its marker; a file cannot.
CREATE TRIGGER outbox_in_doubt AFTER INSERT ON outbox
WHEN EXISTS (SELECT 1 FROM doubts WHERE run = NEW.run AND last_pass >= NEW.pass) AND NEW.purpose <> 'alerts'
BEGIN
    UPDATE outbox SET state = 'unsure', created_at = (SELECT since FROM doubts WHERE run = NEW.run) WHERE seq = NEW.seq;
    UPDATE outbox SET state = 'held', next_at = NULL, error = 'it may have been sent after the backup was taken'
    WHERE seq = NEW.seq AND body ->> 'file' IS NOT NULL;
END;

CREATE TABLE asks (
    seq INTEGER PRIMARY KEY,
    correlation_id TEXT NOT NULL UNIQUE,
    token TEXT NOT NULL UNIQUE,
    run BIGINT NOT NULL,
    pass INTEGER NOT NULL,
    card INTEGER NOT NULL,
    question TEXT NOT NULL,
    expires_at BIGINT,
    escalated BOOLEAN NOT NULL,
    resolution TEXT NOT NULL,
    resolved_at BIGINT,
    live BOOLEAN NOT NULL
);
CREATE INDEX asks_by_pass ON asks (run, pass);
CREATE INDEX asks_live ON asks (run, resolved_at) WHERE live;
CREATE INDEX asks_expiring ON asks (expires_at) WHERE expires_at IS NOT NULL;

-- A listed ticket's row outlasts its run, or retention would have an unchanged ticket dispatched again.
CREATE TABLE tickets (
    flow TEXT NOT NULL,
    id TEXT NOT NULL,
    identifier TEXT NOT NULL,
    title TEXT NOT NULL,
    state TEXT NOT NULL,
    run_id TEXT,
    presence TEXT NOT NULL,
    standing TEXT NOT NULL,
    why TEXT NOT NULL,
    track TEXT,
    PRIMARY KEY (flow, id)
);
CREATE INDEX tickets_unfinished ON tickets (flow) WHERE presence <> 'finished';
CREATE INDEX tickets_by_run ON tickets (run_id) WHERE run_id IS NOT NULL;

CREATE TABLE handled_replies (
    reply TEXT PRIMARY KEY,
    handled_at BIGINT NOT NULL
);
CREATE INDEX handled_replies_by_age ON handled_replies (handled_at);

CREATE TABLE facts (
    name TEXT PRIMARY KEY,
    value TEXT NOT NULL
);

CREATE TABLE deferred_payloads (
    seq INTEGER PRIMARY KEY,
    payload TEXT NOT NULL
);
