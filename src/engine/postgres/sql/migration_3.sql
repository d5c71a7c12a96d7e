-- From format 2 to format 3.
DO $$ DECLARE
    definition text;
BEGIN
    IF to_regclass('flowstore_meta') IS NULL THEN RETURN; END IF;
    IF NOT EXISTS (SELECT FROM flowstore_meta WHERE format = 2) THEN RETURN; END IF;

    DROP VIEW IF EXISTS flowstore_changes;
    DROP FUNCTION IF EXISTS flowstore_access, flowstore_between, flowstore_poll, flowstore_list, flowstore_page,
        flowstore_own, flowstore_next, flowstore_delete;

    -- Tables' settings, floors and the marks of dropped stores were rows of flowstore_schemas.
    ALTER TABLE flowstore_stores ALTER adopted TYPE text USING CASE adopted WHEN 0 THEN 'managed' ELSE 'adopted' END,
        ADD settings text, ADD stamp text, ADD floor bigint NOT NULL DEFAULT 0, ADD next_floor text;
    ALTER TABLE flowstore_stores RENAME adopted TO kind;
    INSERT INTO flowstore_stores (name, kind, old_values)
    SELECT store, 'gone', 0 FROM flowstore_schemas WHERE position IN (-2, -3) ON CONFLICT DO NOTHING;
    UPDATE flowstore_stores SET settings = s.definition, stamp = id FROM flowstore_schemas s WHERE store = name AND position = -1;
    UPDATE flowstore_stores SET floor = greatest(id::bigint, (kind = 'gone')::int) FROM flowstore_schemas WHERE store = name AND position = -3;
    DELETE FROM flowstore_schemas WHERE position < 0;

    -- The versions of adopted rows were kept under the key's plain hash, or with no value, under the key.
    CREATE TABLE flowstore_secret AS SELECT uuid_send(gen_random_uuid()) AS secret;
    WITH kept AS (
        DELETE FROM flowstore_entries WHERE store IN (SELECT name FROM flowstore_stores WHERE kind = 'adopted') RETURNING *
    )
    INSERT INTO flowstore_entries (store, key, version, codec, value, removed_in)
    SELECT DISTINCT ON (1, 2) store, encode(sha256(sha256(secret || convert_to(store, 'UTF8'))
        || CASE WHEN value IS NULL THEN sha256(convert_to(key, getdatabaseencoding())) ELSE decode(key, 'hex') END), 'hex'),
        version, codec, value, removed_in
    FROM kept, flowstore_secret WHERE version > 0 ORDER BY 1, 2, version DESC;

    -- Triggers of format 1 would go on keeping them so. Until they are replaced, they give their log row its slot instead.
    FOR definition IN SELECT pg_get_functiondef(oid) FROM pg_proc WHERE proname ~ '^flowstore_[0-9a-f]{16}_capture$'
        AND pronamespace = (SELECT relnamespace FROM pg_class WHERE oid = 'flowstore_meta'::regclass) AND prosrc ~ 'IF gone THEN'
    LOOP
        EXECUTE regexp_replace(definition, E'IF gone THEN.*?DELETE FROM (.*?)flowstore_entries .*?excluded.version;.*?END IF;',
            E'UPDATE \\1flowstore_log SET slot = hashtextextended(key, hashtext(store)) WHERE xid = pg_current_xact_id() AND version = drawn;', 'g');
    END LOOP;
    -- They had no stamp, and their function has just changed.
    UPDATE flowstore_stores SET stamp = NULL WHERE settings IS NULL OR settings::json ->> 'logged' = '[]';

    ALTER TABLE flowstore_log ADD tags bigint[], ADD changed boolean[];
    UPDATE flowstore_meta SET format = 3;
END $$;
