/* flowstore's tables for SQLite, format 2. This also upgrades format 1. Run it in one transaction. */

CREATE TABLE IF NOT EXISTS flowstore_meta (
    only_row    INTEGER PRIMARY KEY CHECK (only_row = 1),
    format      INTEGER NOT NULL,
    database_id INTEGER NOT NULL,
    era         INTEGER NOT NULL,
    origin      TEXT NOT NULL,
    horizon     TEXT,             -- a cursor: log rows behind it may be gone
    version     INTEGER NOT NULL  -- the last one drawn
);
INSERT INTO flowstore_meta VALUES (1, 2, random() & 0xffffffffffff, 0, '', NULL, 0)
ON CONFLICT (only_row) DO UPDATE SET format = max(format, 2);

CREATE TABLE IF NOT EXISTS flowstore_stores (
    name       TEXT NOT NULL PRIMARY KEY,
    adopted    INTEGER NOT NULL,
    old_values INTEGER NOT NULL
);

-- A managed store's entries and tombstones, and the versions of an adopted table's rows.
CREATE TABLE IF NOT EXISTS flowstore_entries (
    store      TEXT NOT NULL,
    key        TEXT NOT NULL,  -- JSON
    version    INTEGER NOT NULL,
    codec      TEXT NOT NULL,
    removed_in INTEGER,        -- set in a tombstone
    value      BLOB,
    PRIMARY KEY (store, key)
);
CREATE INDEX IF NOT EXISTS flowstore_tombstones ON flowstore_entries (removed_in) WHERE removed_in IS NOT NULL;

CREATE TABLE IF NOT EXISTS flowstore_log (
    version   INTEGER PRIMARY KEY,
    token     INTEGER NOT NULL DEFAULT (random() & 0x7fffffff),  -- tells a restored copy's rows apart
    store     TEXT NOT NULL,
    key       TEXT,  -- null resets the store
    codec     TEXT NOT NULL,
    old_codec TEXT,  -- null if the old value is not recorded
    value     BLOB,  -- null is a removal
    old_value BLOB
);

-- Where commits end in the log, as far as is known.
CREATE TABLE IF NOT EXISTS flowstore_commits (last_version INTEGER PRIMARY KEY);

-- What had committed at past times, for pruning.
CREATE TABLE IF NOT EXISTS flowstore_marks (
    id       INTEGER PRIMARY KEY,
    taken_at INTEGER NOT NULL,
    horizon  TEXT NOT NULL,
    floor    INTEGER NOT NULL,
    barrier  INTEGER NOT NULL
);

CREATE TABLE IF NOT EXISTS flowstore_schemas (
    store      TEXT NOT NULL,
    position   INTEGER NOT NULL,
    id         TEXT NOT NULL,
    definition TEXT NOT NULL,
    PRIMARY KEY (store, position)
);

CREATE TABLE IF NOT EXISTS flowstore_relays (
    name       TEXT NOT NULL PRIMARY KEY,
    epoch      INTEGER NOT NULL,
    expires_at INTEGER NOT NULL,
    cursor     TEXT
);
