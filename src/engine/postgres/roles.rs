//! Reading flowstore's tables in a transaction that has taken a role with no right to them.

use sqlx::{PgConnection, Postgres};

use super::function::literal;
use crate::Result;
use crate::engine::{Access, Home, Query};

/// Gives no row in the usual case, that the role is the pool's.
const OTHER_ROLE: &str = "
    SELECT current_setting('role'), session_user::text, usename::text, pg_has_role(usename, $1::name, 'MEMBER')::int,
        EXISTS (SELECT FROM pg_class WHERE relname = 'flowstore_log' AND relnamespace::regnamespace::text = $2
                AND has_schema_privilege(relnamespace, 'USAGE') AND has_column_privilege(oid, 'version', 'SELECT'))::int
    FROM pg_stat_get_activity(pg_backend_pid()) session JOIN pg_user USING (usesysid) WHERE current_user <> $1::name";

pub(super) async fn access(connection: &mut PgConnection, home: &Home) -> Result<Access> {
    let other = Query::new(OTHER_ROLE).bind(&*home.role).bind(&*home.schema).optional::<Postgres>(connection).await?;
    let Some(mut row) = other else { return Ok(Access::Direct) };
    let (role, session_user, login, may_switch, may_read) =
        (row.text()?, row.text()?, row.text()?, row.flag()?, row.flag()?);
    let take = |user: &str, role: &str| {
        let set = |name: &str, value: &str| format!("SELECT set_config('{name}', {}, true);", literal(value));
        let authorize = if session_user == login { String::new() } else { set("session_authorization", user) };
        authorize + &set("role", role)
    };
    Ok(match (may_switch, may_read) {
        // Back again, since deferred triggers and the caller's listeners have yet to run.
        (true, _) => Access::Switch { to_ours: take(&login, &home.role), back: take(&session_user, &role) },
        (false, true) => Access::Direct,
        (false, false) => Access::Denied,
    })
}
