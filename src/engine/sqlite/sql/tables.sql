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

-- A managed store's entries and tombstones, and the versions of adopted rows that the log no longer has.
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

CREATE INDEX IF NOT EXISTS flowstore_keys ON flowstore_log (store, key) WHERE codec BETWEEN 'row' AND 'row:z';

-- An adopted row's version is that of its last log row, so pruning must keep it.
CREATE TRIGGER IF NOT EXISTS flowstore_keep_version AFTER DELETE ON flowstore_log
WHEN OLD.codec IN ('row', 'row:some', 'row:key', 'row:removed') AND OLD.key IS NOT NULL
    AND EXISTS (SELECT 1 FROM flowstore_stores WHERE name = OLD.store AND adopted)
BEGIN
    INSERT INTO flowstore_entries (store, key, version, codec, removed_in)
    VALUES (OLD.store, OLD.key, OLD.version, 'row', CASE WHEN OLD.value IS NULL OR OLD.codec = 'row:removed' THEN 0 END)
    ON CONFLICT (store, key) DO UPDATE SET version = excluded.version, removed_in = excluded.removed_in
    WHERE version < excluded.version;
END;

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

-- A store's Avro schemas. At position -1, an adopted table's fingerprint and what its triggers log.
-- At -2, the mark of a dropped store. At -3, the least version of an adopted table's rows.
-- At -5, a note of the schema, which fingerprints go by.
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
