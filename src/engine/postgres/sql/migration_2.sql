-- From format 1 to format 2.
DO $$ BEGIN
    IF to_regclass('flowstore_meta') IS NULL THEN RETURN; END IF;
    IF NOT EXISTS (SELECT FROM flowstore_meta WHERE format = 1) THEN RETURN; END IF;

    ALTER TABLE flowstore_log ADD slot bigint, ADD stamp timestamptz;
    DROP FUNCTION IF EXISTS flowstore_read;
    UPDATE flowstore_meta SET format = 2;
END $$;
