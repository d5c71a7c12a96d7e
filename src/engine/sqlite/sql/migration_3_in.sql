REPLACE INTO flowstore_meta SELECT 1, 3, database_id, era, origin, horizon, version, NULL FROM flowstore_old_meta;
INSERT INTO flowstore_log SELECT * FROM flowstore_old_log;
-- Format 1 had no stamps.
INSERT INTO flowstore_stores SELECT name, kind, old_values, settings,
    coalesce(stamp, (SELECT id FROM flowstore_noted AS noted WHERE noted.name = old.name)), floor, NULL FROM flowstore_old_stores AS old;
DELETE FROM flowstore_schemas WHERE position < 0;
DROP TABLE flowstore_old_meta;
DROP TABLE flowstore_old_log;
DROP TABLE flowstore_old_stores;

-- Format 1 kept a row's version under its key as JSON. Later triggers do not escape control characters.
UPDATE OR IGNORE flowstore_entries SET key = iif(key GLOB '[[]*', '[', '') || (
    SELECT group_concat(iif(part.type = 'text', '"' || replace(replace(part.value, '\', '\\'), '"', '\"') || '"', part.value))
    FROM json_each(flowstore_entries.key) AS part) || iif(key GLOB '[[]*', ']', '')
WHERE codec = 'row' AND instr(key, '\') AND json_valid(key);
