-- Grants reach the log that nobody meant for it, as default privileges and `ON ALL TABLES` do. This leaves it open only
-- to roles that may read every captured table. No other role can dump the whole database anyway.
CREATE OR REPLACE FUNCTION flowstore_guard(home text) RETURNS void LANGUAGE plpgsql SET search_path = '' SET lock_timeout = 100 AS $$
DECLARE
    log pg_catalog.pg_class;
    tables oid[];
    has_orphans boolean;
    barred name[];
    readers name[];
    marked name[];
    borrowers name[];
    own_columns text;
    role name;
    hides_rows boolean;
    read_all oid := to_regrole('pg_read_all_data');
BEGIN
    PERFORM set_config('search_path', home || ', pg_temp', true);
    SELECT * INTO log FROM pg_class WHERE oid = 'flowstore_log'::regclass;
    IF NOT pg_has_role(log.relowner, 'USAGE') THEN RETURN; END IF;
    -- As after a restore with --no-acl, or a REVOKE on all tables.
    IF NOT has_sequence_privilege('public', 'flowstore_lastval', 'UPDATE') OR EXISTS (
        SELECT FROM unnest('{flowstore_changes, flowstore_keys, flowstore_salts}'::text[]) v WHERE NOT has_table_privilege('public', v, 'SELECT'))
    THEN
        GRANT SELECT ON flowstore_changes, flowstore_keys, flowstore_salts TO PUBLIC;
        GRANT USAGE, UPDATE ON SEQUENCE flowstore_lastval TO PUBLIC;
    END IF;

    tables := ARRAY(SELECT flowstore_source(flowstore_table(name, log.oid), name, log.oid)
        FROM flowstore_stores WHERE kind IN ('adopted', 'tracked'));
    -- Nothing tells who may read the rows of a table that is gone. So only backup roles keep the log, and nobody gains it.
    has_orphans := array_position(tables, NULL) IS NOT NULL;
    -- A grant on the column `store` marks a role that was barred here, and gets the log back once it may.
    SELECT coalesce(array_agg(name) FILTER (WHERE is_barred), '{}'),
        coalesce(array_agg(name) FILTER (WHERE may_read AND NOT is_barred), '{}')
    INTO barred, readers FROM (
        SELECT r.name, CASE WHEN has_orphans THEN has_table_privilege(r.name, log.oid, 'SELECT')
                            ELSE has_column_privilege(r.name, log.oid, 'store', 'SELECT') END AS may_read,
            EXISTS (SELECT FROM unnest(tables) t WHERE flowstore_access(r.name, t) < 2)
                OR has_orphans AND NOT flowstore_reads_all(r.name) AS is_barred
        FROM (SELECT rolname, pg_has_role(oid, read_all, 'MEMBER') FROM pg_roles WHERE NOT pg_has_role(oid, log.relowner, 'USAGE')
                  AND (oid >= 16384 OR oid IN (SELECT roleid FROM pg_auth_members)) UNION ALL SELECT 'public', false) r (name, is_member)
        WHERE is_member OR has_column_privilege(r.name, log.oid, 'store', 'SELECT') OR has_table_privilege(r.name, log.oid, 'UPDATE, TRIGGER')
            OR has_table_privilege(r.name, 'flowstore_secret', 'SELECT') OFFSET 0) roles;

    -- A grant on the column `secret` marks a role that is lent the log, in place of a group of its that is barred.
    borrowers := ARRAY(SELECT pg_get_userbyid(grantee) FROM pg_attribute, aclexplode(attacl)
        WHERE attrelid = 'flowstore_secret'::regclass AND attname = 'secret' AND grantor = log.relowner AND grantee <> 0);
    FOR role IN SELECT DISTINCT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END FROM pg_class, aclexplode(relacl)
        WHERE oid IN (log.oid, 'flowstore_secret'::regclass) AND grantor = log.relowner AND privilege_type IN ('SELECT', 'UPDATE', 'TRIGGER')
    LOOP
        CONTINUE WHEN role <> ALL (barred) OR role = ANY (borrowers);
        EXECUTE format('REVOKE SELECT, UPDATE, TRIGGER ON flowstore_log, flowstore_secret FROM %I CASCADE;', role)
            || CASE WHEN has_column_privilege(role, log.oid, 'version', 'SELECT')
                    THEN format('GRANT SELECT (xid, version, token, store) ON flowstore_log TO %I;', role) ELSE '' END
            || CASE WHEN has_column_privilege(role, log.oid, 'token', 'UPDATE')
                    THEN format('GRANT UPDATE (token) ON flowstore_log TO %I', role) ELSE '' END;
    END LOOP;
    marked := ARRAY(SELECT CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END FROM pg_attribute, aclexplode(attacl)
        WHERE attrelid = log.oid AND attname = 'store' AND privilege_type = 'SELECT');
    FOREACH role IN ARRAY marked LOOP
        CONTINUE WHEN role <> ALL (readers) OR has_table_privilege(role, log.oid, 'SELECT');
        EXECUTE format('GRANT SELECT ON flowstore_log, flowstore_secret TO %I', role);
    END LOOP;

    -- A grant keeps a role from being dropped. So a member gets one only for its dumps, and only while it needs it.
    FOREACH role IN ARRAY borrowers LOOP
        CONTINUE WHEN role <> ALL (barred) AND EXISTS (SELECT FROM unnest(marked) m WHERE NOT has_table_privilege(m, log.oid, 'SELECT')
            AND CASE m WHEN 'public' THEN true ELSE pg_has_role(role, m, 'USAGE') END);
        own_columns := (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute, aclexplode(attacl)
            WHERE attrelid = log.oid AND privilege_type = 'SELECT' AND pg_get_userbyid(grantee) = role);
        EXECUTE format('REVOKE SELECT ON flowstore_log, flowstore_secret FROM %I;', role)
            || coalesce('GRANT SELECT (' || own_columns || ') ON flowstore_log TO ' || quote_ident(role), '');
    END LOOP;
    FOREACH role IN ARRAY readers LOOP
        CONTINUE WHEN has_table_privilege(role, log.oid, 'SELECT') OR NOT has_column_privilege(role, log.oid, 'store', 'SELECT');
        CONTINUE WHEN NOT flowstore_reads_all(role);
        EXECUTE format('GRANT SELECT ON flowstore_log TO %1$I; GRANT SELECT, SELECT (secret) ON flowstore_secret TO %1$I', role);
    END LOOP;

    -- Nothing can be revoked from pg_read_all_data. Row security is the last resort, since it stops others' dumps.
    -- It is its members that count, even those that must first take it with SET ROLE.
    hides_rows := has_orphans AND log.relrowsecurity
        OR EXISTS (SELECT FROM unnest(barred) r LEFT JOIN pg_roles ON rolname = r WHERE r <> 'pg_read_all_data'
                   AND (has_table_privilege(r, log.oid, 'SELECT') OR pg_has_role(oid, read_all, 'MEMBER')));
    IF hides_rows <> log.relrowsecurity THEN
        EXECUTE format('ALTER TABLE flowstore_log %1$s ROW LEVEL SECURITY; ALTER TABLE flowstore_secret %1$s ROW LEVEL SECURITY',
            CASE WHEN hides_rows THEN 'ENABLE' ELSE 'DISABLE' END);
        DROP POLICY IF EXISTS readable ON flowstore_log;
        CREATE POLICY readable ON flowstore_log USING (split_part(codec, ':', 1) NOT IN ('row', 'tags')
            OR NOT (SELECT has_table_privilege('flowstore_log'::regclass, 'SELECT'))
            OR flowstore_access(current_user, flowstore_source(flowstore_table(store, 'flowstore_log'), store, 'flowstore_log')) = 2)
            WITH CHECK (true);
    END IF;
END
$$;

-- Rises when a function or a view above changes. That is no new format.
CREATE OR REPLACE FUNCTION flowstore_revision() RETURNS int LANGUAGE sql AS 'SELECT 2';
