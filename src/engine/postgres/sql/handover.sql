-- An upgrade makes new objects. They get the owner and the readers of the old ones beside them.
DO $$ DECLARE
    statement text;
    log pg_class;
BEGIN
    SELECT * INTO log FROM pg_class WHERE oid = 'flowstore_log'::regclass;
    -- A table's own function stays with the role that captured it.
    FOR statement IN SELECT format('ALTER TABLE %s', oid::regclass) FROM pg_class WHERE relowner <> log.relowner
            AND oid = ANY ('{flowstore_secret, flowstore_lastval, flowstore_changes, flowstore_keys, flowstore_salts}'::regclass[])
        UNION ALL SELECT format('ALTER FUNCTION %s', oid::regprocedure) FROM pg_proc WHERE proowner <> log.relowner
            AND pronamespace = log.relnamespace
            AND proname ~ '^flowstore_(origin|table|source|access|reads_all|fingerprint|json|ranges|poll|own|erase|versions|guard|revision)$'
    LOOP
        EXECUTE format('%s OWNER TO %s', statement, log.relowner::regrole);
    END LOOP;

    -- A role that could dump the database still can.
    FOR statement IN SELECT format('GRANT SELECT ON %s TO %I', new, CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END)
        FROM (VALUES ('flowstore_log', 'flowstore_secret'), ('flowstore_version', 'flowstore_lastval')) pairs (old, new)
        JOIN pg_class ON oid = old::regclass, aclexplode(relacl) WHERE privilege_type = 'SELECT' AND grantee <> relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
