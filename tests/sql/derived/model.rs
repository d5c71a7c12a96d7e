//! Random writes and reads from two processes and an outsider, against the list of states that the database has had.
//!
//! The seed decides each step. How far the runs and the log's readers have got by then is up to the database.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use flowstore::sql::{AdoptedStore, Derived, Index, QueryCache};
use flowstore::{Database, Receipt};
use futures::FutureExt;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use super::settle;
use crate::place::{Place, sql};
use crate::queries::{Argument, Asks};
use crate::streams::PATIENCE;

on_each_database!(every_result_is_a_state_that_the_reader_may_see);

const TEAMS: i64 = 4;
const MEMBERS: i64 = 8;

#[derive(Serialize, Deserialize)]
struct Team {
    fund: i64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Member {
    team: i64,
    points: i64,
}

/// Funds and points always add up to 0.
#[derive(Clone, Default)]
struct State {
    funds: [i64; TEAMS as usize],
    members: BTreeMap<i64, Member>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Question {
    /// The index's group.
    Members(i64),
    /// By `cx.get` and `cx.find`, from memory.
    Worth(i64),
    /// The same for every team.
    Sums,
    /// By SQL on one group.
    Points(i64),
    /// By SQL on each table.
    Totals,
    /// A team's points, by the query cache.
    Queried(i64),
    /// The fund of a member's team, by a join in the query cache.
    Backing(i64),
}

impl State {
    fn answer(&self, question: Question) -> Vec<i64> {
        let of = |team| self.members.iter().filter(move |(_, member)| member.team == team);
        let points = |team| of(team).map(|(_, member)| member.points).sum();
        match question {
            Question::Members(team) => of(team).flat_map(|(id, member)| [*id, member.points]).collect(),
            Question::Worth(team) => vec![self.funds[team as usize], points(team)],
            Question::Points(team) | Question::Queried(team) => vec![points(team)],
            Question::Backing(id) => vec![self.members.get(&id).map_or(0, |member| self.funds[member.team as usize])],
            Question::Sums | Question::Totals => vec![self.funds.iter().sum(), (0..TEAMS).map(points).sum()],
        }
    }
}

/// A commit that a process made itself.
struct OwnCommit {
    /// The state that it made.
    state: usize,
    team: i64,
    /// The members that it wrote or deleted.
    members: Vec<i64>,
    /// The teams that they were in just before.
    left: Vec<i64>,
    is_dissolution: bool,
}

impl OwnCommit {
    /// Whether an answer from this earlier state would miss one of its writes. If not, the answer may still be
    /// given: making a commit does not wait for the feed to bring other processes' earlier ones.
    fn is_missed_by(&self, earlier: &State, question: Question) -> bool {
        let had_member = |team| self.members.iter().filter_map(|id| earlier.members.get(id)).any(|m| m.team == team);
        match question {
            Question::Members(team) => had_member(team) || self.team == team && !self.is_dissolution,
            // SQL's results go by the rows as the commit found them.
            Question::Points(team) | Question::Queried(team) => {
                self.left.contains(&team) || self.team == team && !self.is_dissolution
            }
            Question::Backing(id) => {
                let has_moved = self.members.contains(&id) && (self.is_dissolution || self.left != [self.team]);
                has_moved || earlier.members.get(&id).is_some_and(|member| member.team == self.team)
            }
            Question::Worth(team) => had_member(team) || self.team == team,
            Question::Sums | Question::Totals => true,
        }
    }
}

/// What a process knew when it began a read.
#[derive(Clone, Copy, Debug)]
struct Read {
    place: usize,
    question: Question,
    /// The earliest state that it may be answered from.
    floor: usize,
    own_commits: usize,
}

/// Runs that have begun to read, and wait. `None` lets all pass.
type Held = Arc<Mutex<Option<Vec<oneshot::Sender<()>>>>>;

async fn pause(held: &Held) {
    let (release, released) = oneshot::channel();
    match &mut *held.lock() {
        Some(held) => held.push(release),
        None => return,
    }
    let _ = released.await;
}

#[derive_where::derive_where(Clone)]
struct Caches<DB: Asks> {
    by_team: Index<i64, i64, Member>,
    /// Apart from `answers`, whose SQL has its runs begin in a snapshot.
    joined: Derived<Question, Vec<i64>>,
    answers: Derived<Question, Vec<i64>>,
    queries: QueryCache<DB>,
}

impl<DB: Asks> Caches<DB> {
    async fn ask(self, question: Question) -> Vec<i64> {
        let (sql, argument) = match question {
            Question::Members(team) => {
                let group = self.by_team.get(&team).await.unwrap();
                return group.iter().flat_map(|(id, member)| [*id, member.points]).collect();
            }
            Question::Queried(team) => (sum("points", "members WHERE team = $1"), team),
            Question::Backing(id) => (sum("fund", "members JOIN teams ON teams.id = team WHERE members.id = $1"), id),
            Question::Worth(_) | Question::Sums => return self.joined.get(&question).await.unwrap().to_vec(),
            _ => return self.answers.get(&question).await.unwrap().to_vec(),
        };
        vec![DB::cached(&self.queries, &sql, &[Argument::Int(argument)]).await.unwrap()[0].parse().unwrap()]
    }
}

struct Process<DB: Asks> {
    db: Database<DB>,
    teams: AdoptedStore<i64, Team, DB>,
    members: AdoptedStore<i64, Member, DB>,
    caches: Caches<DB>,
    /// The last state that it waited for.
    floor: usize,
    commits: Vec<OwnCommit>,
    /// The earliest state that each last answer can stand for.
    answered: HashMap<Question, usize>,
}

impl<DB: Asks> Process<DB> {
    async fn open(place: &Place<DB>, held: Held) -> Self {
        let db = place.connect().await;
        let teams = db.adopt::<i64, Team>("teams").open().await.unwrap();
        let members = db.adopt::<i64, Member>("members").open().await.unwrap();
        let by_team = members.index("team").max_capacity(6).open().await.unwrap();
        let (store, index, gate) = (teams.clone(), by_team.clone(), held.clone());
        let joined = db.derive("joined", move |cx, question| async move {
            let teams = if let Question::Worth(team) = question { team..team + 1 } else { 0..TEAMS };
            let funds = cx.get_many(&store, teams.clone()).await?.iter().flatten().map(|team| team.fund).sum();
            pause(&gate).await;
            let groups = cx.find_many(&index, teams).await?;
            Ok(vec![funds, groups.iter().flat_map(|group| group.iter()).map(|(_, member)| member.points).sum()])
        });
        let joined = joined.max_capacity(4).load_timeout(PATIENCE).open().await.unwrap();
        let answers = db.derive("answers", move |cx, question| async move {
            Ok(match question {
                Question::Points(team) => {
                    let points = DB::number(&cx, &sum("points", &format!("members WHERE team = {team}"))).await?;
                    pause(&held).await;
                    vec![points]
                }
                _ => {
                    let funds = DB::number(&cx, &sum("fund", "teams")).await?;
                    pause(&held).await;
                    vec![funds, DB::number(&cx, &sum("points", "members")).await?]
                }
            })
        });
        let answers = answers.max_capacity(4).load_timeout(PATIENCE).open().await.unwrap();
        let queries = db.query_cache().max_bytes(10_000).open().await.unwrap();
        Self {
            db,
            teams,
            members,
            caches: Caches { by_team, joined, answers, queries },
            floor: 0,
            commits: Vec::new(),
            answered: HashMap::new(),
        }
    }
}

fn sum(column: &str, rows: &str) -> String {
    format!("SELECT CAST(coalesce(sum({column}), 0) AS bigint) FROM {rows}")
}

struct Model<DB: Asks> {
    random: fastrand::Rng,
    processes: [Process<DB>; 2],
    states: Vec<State>,
    /// Each with the state that it made.
    receipts: Vec<(Receipt, usize)>,
    held: Held,
    reads: JoinSet<(Read, Vec<i64>)>,
    overtaken_runs: usize,
}

impl<DB: Asks> Model<DB> {
    /// Moves a member to a team and has that pay them, or dissolves a team and founds it again.
    async fn write(&mut self) {
        let (mut state, random) = (self.states[self.states.len() - 1].clone(), &mut self.random);
        let (id, team, pay, way) = (random.i64(0..MEMBERS), random.i64(0..TEAMS), random.i64(1..1000), random.u8(..8));
        let (made, process) = (self.states.len(), &mut self.processes[random.usize(..2)]);
        let fund = &mut state.funds[team as usize];
        let points = state.members.get(&id).map_or(0, |member| member.points) + pay;
        let mut own = OwnCommit { state: made, team, members: vec![id], left: Vec::new(), is_dissolution: way < 2 };
        let plain = if own.is_dissolution {
            let gone: BTreeMap<_, _> = state.members.extract_if(.., |_, member| member.team == team).collect();
            *fund += gone.values().map(|member| member.points).sum::<i64>();
            own.members = gone.into_keys().collect();
            format!("DELETE FROM teams WHERE id = {team}; INSERT INTO teams VALUES ({team}, {fund})")
        } else {
            *fund -= pay;
            state.members.insert(id, Member { team, points });
            format!(
                "UPDATE teams SET fund = {fund} WHERE id = {team};
                 INSERT INTO members VALUES ({id}, {team}, {points}) ON CONFLICT (id) DO UPDATE SET team = {team}, points = {points}"
            )
        };
        own.left = own.members.iter().filter_map(|id| Some(self.states[made - 1].members.get(id)?.team)).collect();
        if way % 4 == 0 {
            sql(&process.db, &format!("{}; {plain}; COMMIT", DB::pick("BEGIN IMMEDIATE", "BEGIN"))).await;
        } else {
            let mut tx = process.db.begin().await.unwrap();
            if way < 4 {
                DB::run(tx.connection(), &plain).await.unwrap();
            } else {
                process.teams.put(&mut tx, &team, Team { fund: *fund }).await.unwrap();
                process.members.put(&mut tx, &id, Member { team, points }).await.unwrap();
            }
            self.receipts.push((tx.commit().await.unwrap(), made));
            process.commits.push(own);
        }
        self.states.push(state);
        self.overtaken_runs += self.held.lock().iter().flatten().count();
    }

    fn start_read(&mut self, place: usize, question: Question) {
        let process = &self.processes[place];
        let floor = process.floor.max(process.answered.get(&question).copied().unwrap_or(0));
        let read = Read { place, question, floor, own_commits: process.commits.len() };
        self.reads.spawn(process.caches.clone().ask(question).map(move |answer| (read, answer)));
    }

    fn check(&mut self, (read, answer): (Read, Vec<i64>)) {
        let Read { place, question, floor, own_commits } = read;
        let commits = &self.processes[place].commits[..own_commits];
        let fits = |number: &usize| {
            let (state, mut later) = (&self.states[*number], commits.iter().filter(|own| own.state > *number));
            state.answer(question) == answer && !later.any(|own| own.is_missed_by(state, question))
        };
        let state = (floor..self.states.len()).find(fits);
        let state = state.unwrap_or_else(|| panic!("{read:?} gave {answer:?}, which no state that it may see had"));
        let answered = self.processes[place].answered.entry(question).or_default();
        *answered = state.max(*answered);
    }

    fn questions() -> Vec<Question> {
        let of_teams = (0..TEAMS).flat_map(|team| {
            [Question::Members(team), Question::Worth(team), Question::Points(team), Question::Queried(team)]
        });
        of_teams.chain((0..MEMBERS).map(Question::Backing)).chain([Question::Sums, Question::Totals]).collect()
    }

    async fn step(&mut self) {
        let place = self.random.usize(..2);
        match self.random.u8(..100) {
            0..12 => self.write().await,
            12..16 => {
                if let Some((receipt, state)) = self.receipts.pop() {
                    self.processes[place].db.wait_for(&receipt, PATIENCE).await.unwrap();
                    self.processes[place].floor = state.max(self.processes[place].floor);
                }
            }
            16..50 => {
                self.held
                    .lock()
                    .iter_mut()
                    .for_each(|held| drop((!held.is_empty()).then(|| held.remove(self.random.usize(..held.len())))));
                // Gives the run about the time of one query.
                sql(&self.processes[place].db, "SELECT 1 WHERE 1 = 0").await;
            }
            _ => {
                let question = self.random.choice(Self::questions()).unwrap();
                self.start_read(place, question);
            }
        }
        tokio::task::yield_now().await;
        while let Some(read) = self.reads.try_join_next() {
            self.check(read.unwrap());
        }
    }

    /// At rest, only the last state will do.
    async fn come_to_rest(&mut self) {
        *self.held.lock() = None;
        for read in std::mem::take(&mut self.reads).join_all().await {
            self.check(read);
        }
        for process in &self.processes {
            settle(&process.db).await;
            for question in Self::questions() {
                assert_eq!(
                    process.caches.clone().ask(question).await,
                    self.states[self.states.len() - 1].answer(question),
                    "{question:?}"
                );
            }
        }
        *self.held.lock() = Some(Vec::new());
    }
}

async fn every_result_is_a_state_that_the_reader_may_see<DB: Asks>(place: Place<DB>) {
    place.shell(
        "CREATE TABLE teams (id bigint PRIMARY KEY, fund bigint); INSERT INTO teams VALUES (0, 0), (1, 0), (2, 0), (3, 0);
         CREATE TABLE members (id bigint PRIMARY KEY, team bigint REFERENCES teams ON DELETE CASCADE, points bigint)",
    );
    let held = Held::default();
    let mut model = Model {
        random: fastrand::Rng::with_seed(1),
        processes: [Process::open(&place, held.clone()).await, Process::open(&place, held.clone()).await],
        states: vec![State::default()],
        receipts: Vec::new(),
        held,
        reads: JoinSet::new(),
        overtaken_runs: 0,
    };
    for _ in 0..20 {
        model.come_to_rest().await;
        for _ in 0..150 {
            model.step().await;
        }
    }
    model.come_to_rest().await;
    let Caches { by_team, joined, answers, queries } = &model.processes[0].caches;
    let seen = [
        model.overtaken_runs as u64,
        by_team.stats().hits,
        joined.stats().hits,
        joined.stats().loads,
        answers.stats().hits,
        answers.stats().loads,
        queries.stats().hits,
        queries.stats().loads,
    ];
    assert!(seen.iter().all(|count| *count > 20), "too little happened to prove anything: {seen:?}");
}
