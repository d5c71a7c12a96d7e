-- Captured tables, as the catalog has them. None of these functions locks a user's table.

-- A store's table. An unqualified name is in the schema of `log`.
CREATE OR REPLACE FUNCTION flowstore_table(store text, log regclass) RETURNS oid LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text[] := parse_ident(store);
BEGIN
    RETURN (SELECT oid FROM pg_class WHERE relname = name[cardinality(name)]::name AND relnamespace =
        CASE cardinality(name) WHEN 1 THEN (SELECT relnamespace FROM pg_class WHERE oid = log)
                               ELSE (SELECT oid FROM pg_namespace WHERE nspname = name[1]::name) END);
END
$$;

-- The table, if it has the store's triggers. One that has only taken the name is not where the log's rows came from.
CREATE OR REPLACE FUNCTION flowstore_source(relation oid, store text, log regclass) RETURNS oid LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    bytes bytea := convert_to(store, 'UTF8');
    high bigint := 3421674724;
    low bigint := 2216829733;
BEGIN
    -- The triggers' function is named by the FNV-1a hash of the store's name. In halves, since bigint does not wrap.
    FOR place IN 0 .. length(bytes) - 1 LOOP
        low := low # get_byte(bytes, place);
        high := (high * 435 + low * 256 + low * 435 / 4294967296) % 4294967296;
        low := low * 435 % 4294967296;
    END LOOP;
    RETURN (SELECT tgrelid FROM pg_trigger JOIN pg_proc f ON f.oid = tgfoid WHERE tgrelid = relation
        AND proname = format('flowstore_%s_capture', lpad(to_hex(high << 32 | low), 16, '0'))::name
        AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = log) LIMIT 1);
END
$$;

-- What a role may select from a table: 2 for all of it, 1 for at least its key, or 0. Null if there is no such table.
CREATE OR REPLACE FUNCTION flowstore_access(reader name, relation oid) RETURNS int LANGUAGE plpgsql STABLE
SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT CASE WHEN NOT has_schema_privilege(reader, relnamespace, 'USAGE') THEN 0
        WHEN relrowsecurity AND NOT EXISTS (SELECT FROM pg_roles r WHERE rolname = reader
            AND (rolsuper OR rolbypassrls OR NOT relforcerowsecurity AND pg_has_role(r.oid, relowner, 'USAGE'))) THEN 0
        WHEN has_table_privilege(reader, relation, 'SELECT') THEN 2
        WHEN (SELECT bool_and(has_column_privilege(reader, relation, part, 'SELECT')) FROM pg_constraint, unnest(conkey) part
              WHERE conrelid = relation AND contype = 'p') THEN 1
        ELSE 0 END FROM pg_class WHERE oid = relation);
END
$$;

-- Whether a role may read all of the user's tables, as it must to dump the database.
CREATE OR REPLACE FUNCTION flowstore_reads_all(reader name) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN NOT EXISTS (SELECT FROM pg_class c WHERE relkind IN ('r', 'p') AND relpersistence <> 't' AND oid >= 16384
        AND NOT starts_with(relname, 'flowstore_')
        AND (NOT has_table_privilege(reader, oid, 'SELECT') OR NOT has_schema_privilege(reader, relnamespace, 'USAGE')
             OR relrowsecurity AND flowstore_access(reader, oid) < 2)
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e')));
END
$$;

-- Changes with any DDL that can change what a table's rows read as, or let a write go unlogged.
-- A catalog row's xmin changes with the row, so a change that was undone since shows too.
CREATE OR REPLACE FUNCTION flowstore_fingerprint(relation oid, log regclass, versions regclass) RETURNS text LANGUAGE plpgsql STABLE
SET jit = off SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    RETURN (
        WITH RECURSIVE tree (id) AS (
            SELECT relation UNION SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = id
        ), types (id) AS (
            SELECT atttypid FROM pg_attribute WHERE attrelid = relation AND atttypid >= 16384
            UNION
            SELECT inner_type FROM types JOIN pg_type t ON t.oid = id,
                unnest(ARRAY[typelem, typbasetype] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid)) inner_type
            WHERE inner_type >= 16384
        ), facts (fact) AS (
            -- A partition's file changes when it is truncated, which fires no trigger of its parent's.
            SELECT concat_ws(',', id, relpersistence, relrowsecurity, nullif(relfilenode, CASE id WHEN relation THEN relfilenode END))
            FROM tree JOIN pg_class c ON c.oid = id
            UNION ALL SELECT concat_ws(',', attnum, xmin) FROM pg_attribute WHERE attrelid = relation AND attnum > 0
            UNION ALL SELECT oid::text FROM pg_constraint WHERE conrelid = relation AND contype = 'p'
            UNION ALL SELECT concat_ws(',', t.oid, t.xmin, f.xmin, has_table_privilege(proowner, log, 'INSERT'),
                                       has_sequence_privilege(proowner, versions, 'USAGE, UPDATE'))
            FROM tree JOIN pg_trigger t ON tgrelid = id JOIN pg_proc f ON f.oid = tgfoid WHERE starts_with(proname, 'flowstore_')
            UNION ALL SELECT concat_ws(',', id, t.xmin, ARRAY(SELECT e.xmin FROM pg_enum e WHERE enumtypid = id ORDER BY e.oid),
                                       ARRAY(SELECT a.xmin FROM pg_attribute a WHERE attrelid = typrelid ORDER BY attnum))
            FROM types JOIN pg_type t ON t.oid = id
        )
        SELECT hashtextextended(coalesce(string_agg(fact, ' ' ORDER BY fact COLLATE "C"), ''), 0)::text FROM facts
    );
END
$$;

-- JSON that does not depend on the session's settings, as the triggers print it.
CREATE OR REPLACE FUNCTION flowstore_json(anyelement) RETURNS text LANGUAGE plpgsql STABLE
SET timezone = 'UTC' SET extra_float_digits = 3 SET bytea_output = 'hex' SET datestyle = 'ISO, YMD' SET intervalstyle = 'iso_8601'
AS 'BEGIN RETURN pg_catalog.to_json($1); END';
