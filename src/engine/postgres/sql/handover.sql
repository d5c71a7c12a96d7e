-- An upgrade makes new objects. They get the rights of the old ones beside them.
DO $$ DECLARE
    statement text;
BEGIN
    -- A role that could dump the database still can.
    FOR statement IN SELECT format('GRANT SELECT ON %s TO %I', new, CASE grantee WHEN 0 THEN 'public' ELSE pg_get_userbyid(grantee) END)
        FROM (VALUES ('flowstore_log', 'flowstore_secret'), ('flowstore_version', 'flowstore_lastval')) pairs (old, new)
        JOIN pg_class ON oid = old::regclass, aclexplode(relacl) WHERE privilege_type = 'SELECT' AND grantee <> relowner
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;
