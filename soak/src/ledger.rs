//! Two more adopted tables, whose numbers always add up to 0, read through an index, a derived value, a query cache
//! and a mirror.
//!
//! Teams pay their members, members change teams, and a team that is dissolved takes its members with it. Each such
//! transaction first raises the stamp of team 0. So a result's stamp tells how old its state is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use flowstore::sql::{
    AdoptedStore, Derived, Index, Mirror, MirrorIndex, MirrorSnapshot, MirrorTable, QueryCache, SqlTx,
};
use flowstore::{Database, Error, Result};
use serde::{Deserialize, Serialize};

use crate::faults::Fault;
use crate::oracle::{Contents, now};
use crate::orders::report;
use crate::plain_sql::PlainSql;
use crate::round::Round;
use crate::writes::LIMIT_SILENCE;
use crate::{Failure, PATIENCE, Settings, retry};

const TEAMS: i64 = 4;
const MEMBERS: i64 = 12;

#[derive(Serialize, Deserialize)]
struct Team {
    n: i64,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Member {
    team: i64,
    n: i64,
    stamp: i64,
}

#[derive(Serialize, Deserialize)]
struct Stamped {
    n: i64,
    stamp: i64,
}

pub fn table_names(settings: &Settings) -> [String; 2] {
    ["teams", "members"].map(|part| settings.name(part))
}

pub fn create_tables(settings: &Settings) -> String {
    let [teams, members] = table_names(settings);
    format!(
        "CREATE TABLE {teams} (id bigint PRIMARY KEY, n bigint, stamp bigint DEFAULT 0); INSERT INTO {teams} (id, n) VALUES (0, 0), (1, 0), (2, 0), (3, 0);
         CREATE TABLE {members} (id bigint PRIMARY KEY, team bigint REFERENCES {teams} ON DELETE CASCADE, n bigint, stamp bigint)"
    )
}

/// Keeps the total, and raises every stamp.
pub fn update_every_row(settings: &Settings) -> String {
    let [teams, members] = table_names(settings);
    format!(
        "UPDATE {teams} SET stamp = stamp + 1, n = n + CASE WHEN id = 0 THEN 1 - {TEAMS} ELSE 1 END;
         UPDATE {members} SET stamp = stamp + 1"
    )
}

/// A table's `n` by its `id`, by plain SQL.
pub async fn truth_of<DB: PlainSql>(db: &Database<DB>, table: &str) -> Result<Contents, Failure> {
    let rows =
        retry(async || DB::run(&mut *db.pool().acquire().await?, &format!("SELECT id, n FROM {table}")).await).await?;
    Ok(rows.into_iter().map(|row| (row[0], row[1])).collect())
}

/// The teams, the members, and the members by team.
type Mirrored = (MirrorTable<i64, Stamped>, MirrorTable<i64, Member>, MirrorIndex<i64, i64, Member>);

pub struct Ledger<DB: PlainSql> {
    db: Database<DB>,
    settings: Settings,
    teams: AdoptedStore<i64, Team, DB>,
    members: AdoptedStore<i64, Member, DB>,
    by_team: Index<i64, i64, Member>,
    /// The stamp and the total. The key is the team that is read by `cx.get` and `cx.find`, and not by SQL.
    totals: Derived<i64, (i64, i64)>,
    /// The same with no SQL, and so from memory.
    joined: Derived<(), (i64, i64)>,
    queries: QueryCache<DB>,
    mirror: Mirror,
    mirrored: Mirrored,
    /// The newest stamp that this process has committed, and those that each key of `totals`, the mirror and `joined` have shown.
    committed: AtomicI64,
    shown: [AtomicI64; TEAMS as usize + 2],
    round: Round,
}

impl<DB: PlainSql> Ledger<DB> {
    pub async fn open(db: &Database<DB>, settings: &Settings, round: Round) -> Result<Self> {
        let [team_table, member_table] = table_names(settings);
        let (teams, stamped) =
            (db.adopt(&team_table).open().await?, db.adopt::<i64, Stamped>(&team_table).open().await?);
        let members = db.adopt::<i64, Member>(&member_table).open().await?;
        let by_team = members.index("team").max_age(None).max_capacity(MEMBERS as u64).open().await?;

        let mut builder = db.mirror();
        let tables = (builder.table(&stamped), builder.table(&members));
        let mirrored = (tables.0, tables.1, builder.index(&tables.1, |member| member.team));

        let (store, index) = (stamped.clone(), by_team.clone());
        let joined = db.derive("joined", move |cx, (): ()| async move {
            let teams = cx.get_many(&store, 0..TEAMS).await?;
            let mut total = teams.iter().flatten().map(|team| team.n).sum();
            for team in 0..TEAMS {
                total += cx.find(&index, &team).await?.iter().map(|(_, member)| member.n).sum::<i64>();
            }
            Ok((teams[0].as_ref().map_or(0, |team| team.stamp), total))
        });
        let joined = joined.max_age(None).open().await?;

        let index = by_team.clone();
        let totals = db.derive("totals", move |cx, team: i64| async move {
            let sum = |rows: String| format!("SELECT CAST(coalesce(sum(n), 0) AS bigint) FROM {rows}");
            let mut total = DB::number(&cx, &sum(format!("{team_table} WHERE id <> {team}"))).await?;
            total += cx.get(&stamped, &team).await?.map_or(0, |team| team.n);
            total += cx.find(&index, &team).await?.iter().map(|(_, member)| member.n).sum::<i64>();
            total += DB::number(&cx, &sum(format!("{member_table} WHERE team <> {team}"))).await?;
            Ok((cx.get(&stamped, &0).await?.map_or(0, |team| team.stamp), total))
        });
        // With a maximum age, a stale result could go before it is found.
        let (totals, mirror) = (totals.max_age(None).open().await?, builder.open().await?);
        let (committed, shown) = Default::default();
        Ok(Self {
            db: db.clone(),
            settings: settings.clone(),
            teams,
            members,
            by_team,
            totals,
            joined,
            queries: db.query_cache().max_age(None).open().await?,
            mirror,
            mirrored,
            committed,
            shown,
            round,
        })
    }

    /// A member's stamp, with those of their team and their team's members. The query cache follows it by two joins.
    fn teammates_sql(&self, member: i64) -> String {
        let [teams, members] = table_names(&self.settings);
        format!(
            "SELECT m.stamp, t.n, mate.id, mate.stamp FROM {members} m JOIN {teams} t ON t.id = m.team
             JOIN {members} mate ON mate.team = t.id WHERE m.id = {member} ORDER BY mate.id"
        )
    }

    async fn query(&self, sql: &str) -> Option<Arc<[Vec<i64>]>> {
        let rows = self.round.answer(DB::run_cached(&self.queries, sql).await.map_err(Error::from));
        rows.inspect(|_| report("query reads", 1))
    }

    async fn first_row(tx: &mut SqlTx<'_, DB>, sql: &str) -> Result<Vec<i64>> {
        DB::run(tx.connection(), sql).await?.into_iter().next().ok_or_else(|| Error::other("no row"))
    }

    /// One transaction, and a check that this process then reads it.
    pub async fn write(&self, random: &mut fastrand::Rng, may_go_silent: bool) -> Result<()> {
        let ([teams, members], counters) = (table_names(&self.settings), self.settings.name("counters"));
        let (id, team, pay, now) = (random.i64(0..MEMBERS), random.i64(1..TEAMS), random.i64(1..100), now());
        let mut tx = self.db.begin().await?;
        if may_go_silent {
            DB::run(tx.connection(), LIMIT_SILENCE).await?;
        }
        // Every writer locks the counters' table first, as restores do.
        let raise = format!(
            "UPDATE {counters} SET n = n WHERE 1 = 0;
             UPDATE {teams} SET stamp = CASE WHEN stamp < {now} THEN {now} ELSE stamp + 1 END WHERE id = 0 RETURNING stamp"
        );
        let stamp = Self::first_row(&mut tx, &raise).await?[0];
        let fund = self.teams.get_in(&mut tx, &team).await?.map_or(0, |team| team.n);
        let member =
            Member { team, n: self.members.get_in(&mut tx, &id).await?.map_or(0, |member| member.n) + pay, stamp };
        let way = random.u8(..5);
        let mut changed = vec![id];
        if way == 0 {
            let rows = DB::run(tx.connection(), &format!("SELECT id, n FROM {members} WHERE team = {team}")).await?;
            changed = rows.iter().map(|row| row[0]).collect();
            let points: i64 = rows.iter().map(|row| row[1]).sum();
            self.teams.remove(&mut tx, &team).await?;
            self.teams.put(&mut tx, &team, Team { n: fund + points }).await?;
        } else if way < 3 {
            self.teams.put(&mut tx, &team, Team { n: fund - pay }).await?;
            self.members.put(&mut tx, &id, member).await?;
        } else {
            let plain = format!(
                "UPDATE {teams} SET n = n - {pay} WHERE id = {team}; DELETE FROM {members} WHERE id = {id};
                 INSERT INTO {members} VALUES ({id}, {team}, {}, {stamp})",
                member.n
            );
            DB::run(tx.connection(), &plain).await?;
        }
        tx.commit().await?;
        report("transfers", 1);

        self.committed.fetch_max(stamp, SeqCst);
        for group in 0..TEAMS {
            // A row that it did not change may be older: the feed may have yet to bring another process's commit.
            if let Some(rows) = self.round.answer(self.by_team.get(&group).await) {
                self.report_missed_commit(rows.iter().any(|(key, row)| changed.contains(key) && row.stamp < stamp));
            }
        }
        for member in changed {
            let rows = self.query(&self.teammates_sql(member)).await;
            self.report_missed_commit(rows.iter().flat_map(|rows| rows.iter()).any(|row| row[0] < stamp));
        }
        Ok(())
    }

    /// A restore goes back, and a slow one passes through states that do not add up.
    fn report(&self, what: &str, is_so: bool) {
        report(what, u64::from(is_so && !self.round.is(Fault::restores)));
    }

    /// A commit that no trigger saw is read only once the damage is noticed.
    fn report_missed_commit(&self, is_so: bool) {
        self.report("missed own commits", is_so && !self.round.is(|fault| fault == Fault::DisableTriggers));
    }

    async fn read_total(&self, shown: &AtomicI64, read: impl Future<Output = Result<Arc<(i64, i64)>>>) {
        let (committed, before) = (self.committed.load(SeqCst), shown.load(SeqCst));
        if let Some(&(stamp, total)) = self.round.answer(read.await).as_deref() {
            report("derived reads", 1);
            self.report("wrong totals", total != 0);
            self.report_missed_commit(stamp < committed);
            self.report("backwards reads", stamp < before);
            shown.fetch_max(stamp, SeqCst);
        }
    }

    /// Reads fail during some faults. Those that succeed must be right.
    pub async fn read(&self, team: i64) {
        self.read_total(&self.shown[team as usize], self.totals.get(&team)).await;
        self.read_total(&self.shown[TEAMS as usize + 1], self.joined.get(&())).await;
        self.round.answer(self.by_team.get(&team).await);
        let [teams, members] = table_names(&self.settings);
        // It names the members first, as the slow migration does. In the other order the bare query would deadlock that too.
        let whole = format!(
            "SELECT stamp, CAST((SELECT sum(n) FROM {teams}) + paid AS bigint)
             FROM (SELECT coalesce(sum(n), 0) AS paid FROM {members}) AS everyone, {teams} WHERE id = 0"
        );
        let committed = self.committed.load(SeqCst);
        if let Some([row]) = self.query(&whole).await.as_deref() {
            self.report("wrong totals", row[1] != 0);
            self.report_missed_commit(row[0] < committed);
        }
        self.query(&self.teammates_sql(fastrand::i64(0..MEMBERS))).await;
        let before = self.shown[TEAMS as usize].load(SeqCst);
        if let Ok(now) = self.mirror.snapshot() {
            self.check_mirror(&now, before);
        }
    }

    fn check_mirror(&self, now: &MirrorSnapshot, before: i64) {
        let (teams, members, by_team) = &self.mirrored;
        let total: i64 =
            now.iter(teams).map(|(_, team)| team.n).chain(now.iter(members).map(|(_, member)| member.n)).sum();
        let stamp = now.get(teams, &0).map_or(0, |team| team.stamp);
        let mut sorted = Vec::from_iter(now.iter(members));
        sorted.sort_by_key(|(key, member)| (member.team, **key));
        report("mirror reads", 1);
        report("wrong indexes", u64::from(!now.range(by_team, ..).eq(sorted)));
        self.report("wrong totals", total != 0);
        self.report("backwards reads", stamp < before);
        self.shown[TEAMS as usize].fetch_max(stamp, SeqCst);
    }

    pub fn pick_team(random: &mut fastrand::Rng) -> i64 {
        random.i64(0..TEAMS)
    }

    /// The stamp and the members, by plain SQL.
    async fn truth(&self) -> Result<(i64, BTreeMap<i64, Member>), Failure> {
        let [teams, members] = table_names(&self.settings);
        let select =
            format!("SELECT id, team, n, stamp FROM {members}; SELECT id, id, id, stamp FROM {teams} WHERE id = 0");
        let mut rows = retry(async || DB::run(&mut *self.db.pool().acquire().await?, &select).await).await?;
        let stamp = rows.pop().ok_or("team 0 is gone")?[3];
        Ok((stamp, rows.iter().map(|row| (row[0], Member { team: row[1], n: row[2], stamp: row[3] })).collect()))
    }

    /// Of the index, the derived values and the query cache, at rest.
    pub async fn stale_keys(&self) -> Result<u64, Failure> {
        let ((stamp, truth), mut stale) = (self.truth().await?, 0);
        for team in 0..TEAMS {
            let group = retry(async || self.by_team.get(&team).await).await?;
            stale += u64::from(!group.iter().eq(truth.iter().filter(|(_, member)| member.team == team)));
            stale += u64::from(*retry(async || self.totals.get(&team).await).await? != (stamp, 0));
        }
        for sql in (0..MEMBERS).map(|member| self.teammates_sql(member)) {
            let truth = retry(async || DB::run(&mut *self.db.pool().acquire().await?, &sql).await).await?;
            stale += u64::from(*retry(async || DB::run_cached(&self.queries, &sql).await).await? != truth);
        }
        Ok(stale + u64::from(*retry(async || self.joined.get(&()).await).await? != (stamp, 0)))
    }

    /// At rest.
    pub async fn compare(&self) -> Result<(), Failure> {
        retry(async || self.db.catch_up(PATIENCE).await).await?;
        report("stale keys", self.stale_keys().await?);
        let ([teams, _], (stamp, truth)) = (table_names(&self.settings), self.truth().await?);
        let now = retry(async || self.mirror.snapshot()).await?;
        let funds = now.iter(&self.mirrored.0).map(|(key, team)| (*key, team.n));
        report(
            "stale keys",
            u64::from(!now.iter(&self.mirrored.1).eq(&truth) || !funds.eq(truth_of(&self.db, &teams).await?)),
        );
        // A restore may have undone what was seen.
        self.shown.iter().chain([&self.committed]).for_each(|seen| seen.store(stamp, SeqCst));
        Ok(())
    }
}
