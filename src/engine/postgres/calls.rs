//! Tells which of a query's functions, operators and casts are known to read nothing.
//!
//! It goes by name, so a name is safe only if all that it could mean is. No function's source is looked at.

use sqlx::{PgConnection, Postgres};

use crate::Result;
use crate::engine::planning::{NOW, is_among, is_time_type, may_parse_time};
use crate::engine::{Calls, Gap, GapKind, Inventory, Query, Verdict};

/// Built-in functions that are STABLE only because they go by the session's time zone, locale or a type's output.
const FORMATTERS: &str = "array_to_json array_to_string concat concat_ws convert convert_from convert_to current_database date \
    date_add date_part date_subtract date_trunc extract format generate_series length make_timestamptz money numeric overlaps \
    pg_column_size pg_typeof phraseto_tsquery plainto_tsquery quote_literal quote_nullable row_to_json time timestamp \
    timestamptz timetz timezone to_char to_date to_json to_jsonb to_number to_timestamp to_tsquery to_tsvector ts_headline \
    websearch_to_tsquery";

const CLOCK_OR_RANDOM: &str = "age array_sample array_shuffle clock_timestamp gen_random_uuid now random random_normal \
    statement_timestamp timeofday transaction_timestamp uuidv4 uuidv7";
const CLOCK_WORDS: &str = "current_date current_time current_timestamp localtime localtimestamp";

const SESSION: &str = "current_query current_schema current_schemas current_setting current_user currval getpgusername \
    inet_client_addr inet_client_port lastval pg_backend_pid pg_cursor pg_has_role pg_listening_channels pg_my_temp_schema \
    pg_prepared_statement pg_show_all_settings row_security_active session_user set_config system_user";
const SESSION_WORDS: &str = "current_role current_schema current_user session_user system_user user";

/// Types that are read and printed by the catalog, and columns that change with no trigger.
const CATALOG_WORDS: &str = "regclass regcollation regnamespace regoper regoperator regproc regprocedure regrole regtype \
    ctid xmin xmax cmin cmax";

/// Gives each function that a name could mean: whether it is built in, whether it is IMMUTABLE and in C, whether it
/// aggregates, and whether it is IMMUTABLE. Then the same for casts and operators that are not built in. Languages 12 and 13 are `internal` and C.
///
/// An extension's overload of a built-in name counts only if the query can have a value of its type.
const CALLED: &str = "
    WITH RECURSIVE named AS (
        SELECT p.* FROM pg_proc p
        WHERE proname = ANY (($1 || $2)::name[]) AND (proname = ANY ($1::name[]) OR pronargs > 0 AND pronargs - pronargdefaults <= 1)
            AND (pg_function_is_visible(p.oid) OR pronamespace IN (SELECT oid FROM pg_namespace WHERE nspname = ANY ($3::name[])))
    ), types (id) AS (
        (SELECT atttypid FROM pg_attribute WHERE attrelid = ANY ($4::oid[]) AND attnum > 0
         UNION SELECT reltype FROM pg_class WHERE oid = ANY ($4::oid[]) UNION SELECT oid FROM pg_type WHERE typname = ANY ($3::name[])
         UNION SELECT unnest($5::regtype[]::oid[])
         UNION SELECT prorettype FROM named WHERE proname NOT IN (SELECT proname FROM named WHERE oid < 16384))
        UNION
        SELECT part FROM types JOIN pg_type t ON t.oid = id,
            unnest(ARRAY[typelem, typarray, typbasetype] || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)) part
        WHERE id >= 16384
    ), called (name, code, operands, is_sure) AS (
        SELECT proname::text, oid, proargtypes::oid[],
            NOT EXISTS (SELECT FROM named b WHERE b.oid < 16384 AND (b.proname, b.pronargs) = (p.proname, p.pronargs)) FROM named p
        UNION ALL SELECT 'a cast to ' || casttarget::regtype, castfunc, ARRAY[castsource, casttarget], false FROM pg_cast WHERE oid >= 16384
        UNION ALL SELECT 'the operator ' || oprname, oprcode, ARRAY[oprleft, oprright], false FROM pg_operator
            WHERE oid >= 16384 AND (strpos($6, oprname) > 0 OR oprname = ANY ('{=, <>, <, <=, >, >=, ~, !~, ~~, !~~, ~~*, !~~*}'))
    )
    SELECT DISTINCT name, (code < 16384 AND name = proname)::int,
        (provolatile = 'i' AND (code < 16384 OR prolang IN (12, 13) AND NOT EXISTS (
            SELECT FROM pg_aggregate, pg_proc part WHERE aggfnoid = code AND part.oid >= 16384
                AND part.oid IN (aggtransfn, aggfinalfn, aggcombinefn, aggmtransfn, aggminvtransfn, aggmfinalfn)
                AND (part.provolatile <> 'i' OR part.prolang NOT IN (12, 13)))))::int,
        (prokind = 'a')::int, (provolatile = 'i')::int
    FROM called JOIN pg_proc ON pg_proc.oid = code
    WHERE is_sure OR 16384 > ALL (operands) OR operands && ARRAY(SELECT id FROM types WHERE id >= 16384) ORDER BY 1";

/// Gives the built-in types that are inside the columns of the relations `$1`, or with a 1, inside the types that are cast to: by
/// the names `$2`, or by calling the domains `$3`.
const TYPES_WITHIN: &str = "
    WITH RECURSIVE types (id, is_named) AS (
        (SELECT atttypid, 0 FROM pg_attribute WHERE attrelid = ANY ($1::oid[]) AND attnum > 0
         UNION SELECT oid, 1 FROM pg_type WHERE typname = ANY ($2::name[]) AND (oid >= 16384 OR typtype <> 'b' OR typelem <> 0)
             OR typname = ANY ($3::name[]) AND typtype = 'd')
        UNION
        SELECT part, is_named FROM types JOIN pg_type t ON t.oid = id, unnest(ARRAY[typelem, typbasetype]
            || ARRAY(SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0)
            || ARRAY(SELECT rngsubtype FROM pg_range r WHERE id::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid'))) part
    )
    SELECT typname::text, is_named FROM types JOIN pg_type t ON t.oid = id WHERE id < 16384";

/// A domain, an array, a range or a record can hide a type that reads the clock or the catalog.
async fn hidden_in_types(connection: &mut PgConnection, inventory: &Inventory, calls: &Calls) -> Result<Vec<Gap>> {
    let relations = Vec::from_iter(inventory.relations.iter().map(|relation| relation.id.to_string()));
    let [named, called] = [&calls.cast_to, &calls.functions].map(|names| Vec::from_iter(names.iter().cloned()));
    let mut gaps = Vec::new();
    for mut row in Query::new(TYPES_WITHIN).bind(relations).bind(named).bind(called).all::<Postgres>(connection).await?
    {
        let (name, is_named) = (row.text()?, row.flag()?);
        if is_among(&name, CATALOG_WORDS) {
            gaps.push(GapKind::Unfollowed.because(format!("it may read the catalog, by a value of type {name}")));
        } else if is_named && is_time_type(&name) {
            gaps.push(may_parse_time());
        }
    }
    Ok(gaps)
}

pub(super) async fn judge(connection: &mut PgConnection, inventory: &Inventory, calls: &Calls) -> Result<Verdict> {
    let mut verdict = Verdict::default();
    let called = [&calls.functions, &calls.fields, &calls.names]
        .into_iter()
        .fold(Query::new(CALLED), |query, names| query.bind(Vec::from_iter(names.iter().cloned())))
        .bind(Vec::from_iter(inventory.relations.iter().map(|relation| relation.id.to_string())))
        .bind(inventory.parameter_types.clone())
        .bind(&*calls.symbols);
    for mut row in called.all::<Postgres>(connection).await? {
        let (name, is_built_in, is_pure) = (row.text()?, row.flag()?, row.flag()?);
        verdict.aggregates.extend(row.flag()?.then(|| name.clone()));
        verdict.may_be_folded |= row.flag()? && !is_pure;
        match is_built_in {
            _ if is_pure => {}
            true => verdict.gaps.extend(of_built_in(&name)),
            false => verdict.gaps.push(unknown(&name)),
        }
    }
    verdict.gaps.extend(hidden_in_types(connection, inventory, calls).await?);
    let kinds = [(CLOCK_WORDS, GapKind::Unfollowed, "the clock"), (SESSION_WORDS, GapKind::Private, "the session")];
    for (words, kind, what) in kinds {
        let used = calls.keywords.iter().filter(|word| is_among(word, words));
        verdict.gaps.extend(used.map(|word| kind.because(format!("it reads {what}, by {word}"))));
    }
    // A SELECT INTO makes a table, and takes no lock until it runs.
    verdict.gaps.extend(calls.keywords.contains("into").then(|| GapKind::Writes.because("it writes, by INTO")));
    let of_catalog = calls.names.iter().filter(|name| is_among(name, CATALOG_WORDS));
    verdict.gaps.extend(of_catalog.map(|name| GapKind::Unfollowed.because(format!("it reads the catalog, by {name}"))));
    let words = calls.literals.iter().flat_map(|literal| literal.split(|char: char| !char.is_ascii_alphabetic()));
    let times = words.filter(|word| NOW.iter().any(|now| word.eq_ignore_ascii_case(now)));
    verdict.gaps.extend(times.map(|word| GapKind::Unfollowed.because(format!("it may read the clock, by '{word}'"))));
    Ok(verdict)
}

fn unknown(name: &str) -> Gap {
    GapKind::Opaque.because(format!("it calls {name}, which may read anything"))
}

/// For one that is not IMMUTABLE.
fn of_built_in(name: &str) -> Vec<Gap> {
    // Those that make records can read a time from their text.
    let is_json = (name.starts_with("json_") || name.starts_with("jsonb_")) && !name.contains("record");
    if is_json || is_among(name, FORMATTERS) {
        Vec::new()
    } else if is_among(name, CLOCK_OR_RANDOM) {
        vec![GapKind::Unfollowed.because(format!("it calls `{name}`, which reads the clock or a random number"))]
    } else if name.contains("_advisory_") || is_among(name, "nextval setval pg_notify") {
        vec![GapKind::Writes.because(format!("it writes or locks, by {name}"))]
    } else if name.starts_with("has_") || is_among(name, SESSION) {
        let private = GapKind::Private.because(format!("it reads the session, by {name}"));
        [private].into_iter().chain((name == "set_config").then(|| unknown(name))).collect()
    } else {
        vec![unknown(name)]
    }
}
