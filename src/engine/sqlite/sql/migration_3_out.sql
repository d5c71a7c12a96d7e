/* From formats 1 and 2 to format 3. SQLite cannot skip an ALTER, so three tables are copied out and made again.
   A join with no rows supplies the columns that an older format lacks. On format 3 this changes nothing. */

CREATE TEMP TABLE flowstore_old_meta (format CHECK (format <= 3), database_id, era, origin, horizon, version);
INSERT INTO flowstore_old_meta SELECT format, database_id, era, origin, horizon, version FROM flowstore_meta;

CREATE TEMP TABLE flowstore_old_log AS SELECT version, token, store, key, codec, old_codec, value, old_value, tags
FROM flowstore_log NATURAL LEFT JOIN (SELECT NULL AS tags WHERE 0);

-- Tables' settings, floors and the marks of dropped stores were rows of flowstore_schemas.
CREATE TEMP TABLE flowstore_old_stores AS
SELECT name, coalesce(kind, iif(adopted, 'adopted', 'managed')) AS kind, old_values,
    coalesce(settings, (SELECT definition FROM flowstore_schemas WHERE store = name AND position = -1)) AS settings,
    coalesce(stamp, (SELECT id FROM flowstore_schemas WHERE store = name AND position = -1)) AS stamp,
    coalesce(floor, (SELECT CAST(id AS INTEGER) FROM flowstore_schemas WHERE store = name AND position = -3), 0) AS floor
FROM flowstore_stores NATURAL LEFT JOIN (SELECT NULL AS adopted, NULL AS kind, NULL AS settings, NULL AS stamp, NULL AS floor WHERE 0)
UNION ALL
SELECT store, 'gone', 0, NULL, NULL, max(position = -3) FROM flowstore_schemas
WHERE position IN (-2, -3) AND store NOT IN (SELECT name FROM flowstore_stores) GROUP BY store;
