CREATE TABLE journal (
    seq INTEGER PRIMARY KEY,
    run BIGINT NOT NULL,
    entry TEXT NOT NULL
);
CREATE INDEX journal_by_run ON journal (run);
