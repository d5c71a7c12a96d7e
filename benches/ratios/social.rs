//! The query cache, on a social site that is written in plain SQL. Keys follow Zipf's law, and 5% of requests write.

use std::collections::HashMap;
use std::hint::black_box;
use std::sync::Arc;
use std::time::{Duration, Instant};

use flowstore::Database;
use flowstore::sql::QueryCache;
use flowstore::sqlx::postgres::{PgArguments, PgRow};
use flowstore::sqlx::query::QueryAs;
use flowstore::sqlx::{self, FromRow, Postgres, Row};

use crate::postgres::WRITERS as CLIENTS;
use crate::servers::Server;
use crate::{compare, is_wanted, micros_each, nanos_each, print, zipf};

const USERS: u64 = 2000;
const ARTICLES: u64 = 10_000;
const TABLES: [&str; 6] = ["users", "follows", "articles", "tags", "likes", "comments"];
const PATIENCE: Duration = Duration::from_secs(60);

const PROFILE: &str = "
    SELECT name, bio, (SELECT count(*) FROM follows WHERE followed = u.id), (SELECT count(*) FROM articles WHERE author = u.id)
    FROM users u WHERE id = $1";
const ARTICLE: &str = "
    SELECT title, body, u.name, (SELECT count(*) FROM likes WHERE article = a.id), (SELECT count(*) FROM comments WHERE article = a.id),
        EXISTS (SELECT FROM likes WHERE article = a.id AND liker = $2), EXISTS (SELECT FROM follows WHERE follower = $2 AND followed = u.id)
    FROM articles a JOIN users u ON u.id = a.author WHERE a.id = $1";
const COMMENTS: &str =
    "SELECT c.id, c.body, u.name FROM comments c JOIN users u ON u.id = c.author WHERE article = $1 ORDER BY c.id";
const FEED: &str = "
    SELECT a.id, title, u.name, (SELECT count(*) FROM likes WHERE article = a.id)
    FROM follows f JOIN articles a ON a.author = f.followed JOIN users u ON u.id = a.author
    WHERE f.follower = $1 ORDER BY a.id DESC LIMIT 20";
const FRONT_PAGE: &str = "
    SELECT a.id, title, u.name, (SELECT count(*) FROM likes WHERE article = a.id)
    FROM articles a JOIN users u ON u.id = a.author ORDER BY a.id DESC LIMIT 20";
const TAG_LIST: &str = "SELECT tag, count(*) FROM tags GROUP BY tag ORDER BY 2 DESC, 1 LIMIT 20";

/// Each takes an article and a user.
const LIKE: &str = "WITH undone AS (DELETE FROM likes WHERE (article, liker) = ($1, $2) RETURNING 1)
                    INSERT INTO likes SELECT $1, $2 WHERE NOT EXISTS (TABLE undone) ON CONFLICT DO NOTHING";
const OTHER_WRITES: [&str; 5] = [
    "INSERT INTO comments (article, author, body) VALUES ($1, $2, 'A comment')",
    "INSERT INTO follows SELECT $2, author FROM articles WHERE id = $1 ON CONFLICT DO NOTHING",
    "INSERT INTO articles (author, title, body) VALUES ($2, 'A reply to ' || $1, 'An article')",
    "UPDATE articles SET body = 'Edited by ' || $2 || ' at ' || clock_timestamp() WHERE id = $1",
    "UPDATE users SET last_seen = now() WHERE id = $2 AND $1 >= 0",
];

/// A row's values as they came.
#[derive(PartialEq)]
struct Line(Vec<Option<Vec<u8>>>);

impl FromRow<'_, PgRow> for Line {
    fn from_row(row: &PgRow) -> sqlx::Result<Self> {
        let value = |place| Ok(row.try_get_raw(place)?.as_bytes().ok().map(<[u8]>::to_vec));
        (0..row.len()).map(value).collect::<sqlx::Result<_>>().map(Self)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Request {
    sql: &'static str,
    arguments: Vec<i64>,
    is_write: bool,
}

impl Request {
    fn query(&self) -> QueryAs<'static, Postgres, Line, PgArguments> {
        self.arguments.iter().fold(sqlx::query_as(self.sql), |query, argument| query.bind(*argument))
    }
}

fn requests(count: usize, seed: u64) -> Vec<Request> {
    let mut random = fastrand::Rng::with_seed(seed);
    let keys = zipf::keys(ARTICLES, count, seed).into_iter().zip(zipf::keys(USERS, count, !seed));
    let request = |(article, user): (u64, u64)| {
        let (article, user, roll) = (article as i64, user as i64, random.u32(..1000));
        let (sql, arguments) = match roll {
            0..25 => (LIKE, vec![article, user]),
            25..50 => (OTHER_WRITES[roll as usize % OTHER_WRITES.len()], vec![article, user]),
            50..200 => (PROFILE, vec![user]),
            // Half of its readers have not signed in.
            200..500 => (ARTICLE, vec![article, if random.bool() { user } else { -1 }]),
            500..750 => (COMMENTS, vec![article]),
            750..850 => (FEED, vec![user]),
            850..950 => (FRONT_PAGE, vec![]),
            _ => (TAG_LIST, vec![]),
        };
        Request { sql, arguments, is_write: roll < 50 }
    };
    keys.map(request).collect()
}

#[derive(Clone)]
struct Site {
    db: Database<Postgres>,
    /// Without one, its tables have no triggers either.
    cache: Option<QueryCache<Postgres>>,
}

impl Site {
    async fn create(server: &Server, name: &'static str, is_cached: bool) -> Self {
        let first = sqlx::PgPool::connect(&server.postgres_url("postgres")).await.unwrap();
        sqlx::raw_sql(sqlx::AssertSqlSafe(format!("CREATE DATABASE {name}"))).execute(&first).await.unwrap();
        let db = Database::new(sqlx::PgPool::connect(&server.postgres_url(name)).await.unwrap()).await.unwrap();
        sqlx::raw_sql(include_str!("social.sql")).execute(db.pool()).await.unwrap();
        if !is_cached {
            return Self { db, cache: None };
        }
        db.track(TABLES).await.unwrap();
        Self { cache: Some(db.query_cache().max_bytes(256 << 20).open().await.unwrap()), db }
    }

    /// A client sees its own write in its next request.
    async fn serve(&self, request: &Request) -> Arc<[Line]> {
        if let Some(cache) = self.cache.as_ref().filter(|_| !request.is_write) {
            return cache.fetch_all(request.query()).await.unwrap();
        }
        let rows = request.query().fetch_all(self.db.pool()).await.unwrap();
        if self.cache.is_some() {
            self.db.catch_up(PATIENCE).await.unwrap();
        }
        rows.into()
    }

    async fn requests_a_second(&self, round: u64) -> f64 {
        const EACH: usize = 1500;
        let work =
            Vec::from_iter((0..CLIENTS).map(|client| (self.clone(), requests(EACH, round << 8 | u64::from(client)))));
        let started = Instant::now();
        let clients = work.into_iter().map(|(site, requests)| {
            tokio::spawn(async move {
                for request in &requests {
                    black_box(site.serve(request).await);
                }
            })
        });
        futures::future::try_join_all(clients).await.unwrap();
        1e9 / nanos_each(started, EACH * CLIENTS as usize)
    }

    /// Of the results that were dropped, how many had changed when they were next read, and how many there were.
    async fn useful_drops(&self, cache: &QueryCache<Postgres>) -> (f64, f64) {
        let (mut cached, mut changed) = (HashMap::<Request, Arc<[Line]>>::new(), 0);
        let mut all = requests(60_000, 0);
        all.retain(|request| request.sql != FRONT_PAGE);
        // Each is read once more at the end.
        for request in all.iter().chain(all.iter().filter(|request| !request.is_write)) {
            let rows = self.serve(request).await;
            changed += u32::from(cached.remove(request).is_some_and(|before| before != rows));
            if Arc::strong_count(&rows) > 1 {
                cached.insert(request.clone(), rows);
            }
        }
        (changed.into(), cache.stats().drops.values().sum::<u64>() as f64)
    }
}

pub async fn site() {
    if !is_wanted("useful_drops") && !is_wanted("social_vs_sql") {
        return;
    }
    let server = Server::postgres(true);
    let (ours, bare) = (Site::create(&server, "ours", true).await, Site::create(&server, "bare", false).await);
    if let Some(cache) = ours.cache.as_ref().filter(|_| is_wanted("useful_drops")) {
        print("useful_drops", "results", &[ours.useful_drops(cache).await]);
    }
    let rounds = |site: Site| {
        let mut round = 0;
        async move || {
            round += 1;
            site.requests_a_second(round).await
        }
    };
    compare("social_vs_sql", "requests a second", 7, rounds(ours), rounds(bare)).await;
}

async fn micros_a_key<T>(
    mut keys: impl ExactSizeIterator<Item = i64>,
    read: impl AsyncFn(i64) -> sqlx::Result<T>,
) -> f64 {
    micros_each(keys.len(), async || drop(black_box(read(keys.next().unwrap()).await.unwrap()))).await
}

pub async fn statements() {
    const POINT: &str = "SELECT id, name FROM users WHERE id = $1";
    const JOIN: &str = "SELECT a.id, u.name FROM comments c JOIN articles a ON a.id = c.article JOIN users u ON u.id = a.author WHERE c.id = $1";
    const NEVER_AGAIN: &str =
        "SELECT a.id, u.name FROM articles a JOIN users u ON u.id = a.author WHERE a.id = $1 % 10000";
    if !["query_hit_vs_select", "query_miss_vs_bare", "never_hit_vs_bare"].into_iter().any(is_wanted) {
        return;
    }
    let server = Server::postgres(true);
    let Site { db, cache: Some(cache) } = Site::create(&server, "ours", true).await else { return };
    let query = |sql: &'static str, key: i64| sqlx::query_as::<_, (i64, String)>(sql).bind(key);
    let keys = |first: i32, count: i32| (first..first + count).map(i64::from);
    let bare = async |sql| micros_a_key(keys(1, 500), async |key| query(sql, key).fetch_all(db.pool()).await).await;
    let cached = async |sql, keys| micros_a_key(keys, async |key| cache.fetch_all(query(sql, key)).await).await;

    let hits =
        async || micros_a_key(keys(0, 500_000), async |key| cache.fetch_all(query(POINT, key % 500)).await).await;
    compare("query_hit_vs_select", "µs", 15, hits, async || bare(POINT).await).await;

    let misses = async || {
        cache.invalidate_all();
        let time = cached(JOIN, keys(1, 500)).await;
        // Hits, so that its misses go on being cached.
        cached(JOIN, keys(1, 500)).await;
        assert_eq!(cache.stats().entries, 500);
        time
    };
    compare("query_miss_vs_bare", "µs", 15, misses, async || bare(JOIN).await).await;

    let mut first = 0;
    let new_keys = async || {
        first += 1000;
        cached(NEVER_AGAIN, keys(first, 1000)).await
    };
    let bare =
        async || micros_a_key(keys(0, 1000), async |key| query(NEVER_AGAIN, key).fetch_all(db.pool()).await).await;
    compare("never_hit_vs_bare", "µs", 15, new_keys, bare).await;
}
