/* flowstore's tables for SQLite, format 3. */

CREATE TABLE IF NOT EXISTS flowstore_meta (
    only_row    INTEGER PRIMARY KEY CHECK (only_row = 1),
    format      INTEGER NOT NULL,
    database_id INTEGER NOT NULL UNIQUE,
    era         INTEGER NOT NULL,
    origin      TEXT NOT NULL,
    horizon     TEXT,             -- a cursor: log rows behind it may be gone
    version     INTEGER NOT NULL,  -- the last one drawn
    tags        TEXT               -- on their way from a trigger to its log row
);
INSERT OR IGNORE INTO flowstore_meta (only_row, format, database_id, era, origin, version)
VALUES (1, 3, random() & 0xffffffffffff, 0, '', 0);

CREATE TABLE IF NOT EXISTS flowstore_stores (
    name       TEXT NOT NULL PRIMARY KEY,
    kind       TEXT NOT NULL,  -- managed, adopted, tracked or gone
    old_values INTEGER NOT NULL,
    settings   TEXT,           -- what a table's triggers log, as JSON
    stamp      TEXT,           -- its last fingerprint for which the log is whole
    floor      INTEGER NOT NULL DEFAULT 0,  -- the least version of its rows
    next_floor TEXT
);

-- A note of the schema, which fingerprints go by.
CREATE TABLE IF NOT EXISTS flowstore_noted (name TEXT NOT NULL PRIMARY KEY, id TEXT NOT NULL, definition TEXT NOT NULL);

-- The unique values that a table's last BEFORE trigger expected its row to get.
CREATE TABLE IF NOT EXISTS flowstore_expected (name TEXT NOT NULL PRIMARY KEY, expected TEXT) WITHOUT ROWID;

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
    key       TEXT,  -- null in a reset, and in a tracked table's rows
    codec     TEXT NOT NULL,
    old_codec TEXT,  -- null if the old value is not recorded
    value     BLOB,  -- null is a removal
    old_value BLOB,
    tags      TEXT   -- the trigger's generation, which columns changed, and the tagged columns' values
);

CREATE INDEX IF NOT EXISTS flowstore_keys ON flowstore_log (store, key) WHERE codec BETWEEN 'row' AND 'row:z';

-- An adopted row's version is that of its last log row, so pruning must keep it.
CREATE TRIGGER IF NOT EXISTS flowstore_keep_version AFTER DELETE ON flowstore_log
WHEN OLD.codec IN ('row', 'row:some', 'row:key', 'row:removed') AND OLD.key IS NOT NULL
    AND EXISTS (SELECT 1 FROM flowstore_stores WHERE name = OLD.store AND kind = 'adopted')
BEGIN
    INSERT INTO flowstore_entries (store, key, version, codec, removed_in)
    VALUES (OLD.store, OLD.key, OLD.version, 'row', CASE WHEN OLD.codec = 'row:removed' OR OLD.value IS NULL AND OLD.codec <> 'row:key' THEN 0 END)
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

-- A store's Avro schemas.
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
