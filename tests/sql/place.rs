//! A new, empty database for each test.

use std::marker::PhantomData;
use std::process::Command;
use std::time::Duration;

use flowstore::sql::{DatabaseOptions, SqlStore};
use flowstore::sqlx::Sqlite;
use flowstore::{Database, FlowStore, Receipt};
use tempfile::TempDir;

use crate::plain_sql::PlainSql;
use crate::servers::run;

pub type Numbers<DB> = SqlStore<String, i64, DB>;

/// Dropping it deletes a SQLite database, so keep it in a variable for as long as a handle is used.
pub struct Place<DB> {
    pub url: String,
    pub folder: TempDir,
    dialect: PhantomData<DB>,
}

pub trait Engine: PlainSql {
    fn place() -> Place<Self>;

    /// The database's own shell, with its default settings.
    fn shell(place: &Place<Self>) -> Command;

    fn back_up(place: &Place<Self>);
    fn restore(place: &Place<Self>);

    /// SQL that logs this value for the keys "1" to "COUNT", far faster than a store would.
    fn log_sql(store: &str, count: u32, value: &str) -> String {
        let keys = format!("WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {count})");
        let version = Self::pick("(SELECT version FROM flowstore_meta) + i", "nextval('flowstore_version')");
        let then = Self::pick(format!("; UPDATE flowstore_meta SET version = version + {count}"), String::new());
        format!(
            "{keys} INSERT INTO flowstore_log (version, store, key, codec, value)
             SELECT {version}, '{store}', '\"' || i || '\"', 'json', {value} FROM n{then}"
        )
    }

    /// The first on SQLite, the second on PostgreSQL.
    fn pick<T>(sqlite: T, postgres: T) -> T {
        if Self::NAME == "SQLite" { sqlite } else { postgres }
    }
}

impl Engine for Sqlite {
    fn place() -> Place<Self> {
        let folder = tempfile::tempdir().unwrap();
        Place::at(format!("sqlite:{}", folder.path().join("test.db").display()), folder)
    }

    fn shell(place: &Place<Self>) -> Command {
        let mut shell = Command::new(crate::servers::program("sqlite3"));
        shell.args(["-bail", "-cmd", ".timeout 30000", &place.file("test.db")]);
        shell
    }

    fn back_up(place: &Place<Self>) {
        place.shell(&format!(".backup {}", place.file("backup")));
    }

    fn restore(place: &Place<Self>) {
        place.shell(&format!(".restore {}", place.file("backup")));
    }
}

#[cfg(feature = "postgres")]
pub fn shared_postgres() -> &'static crate::servers::Server {
    static SERVER: std::sync::LazyLock<crate::servers::Server> =
        std::sync::LazyLock::new(|| crate::servers::Server::postgres(false));
    &SERVER
}

#[cfg(feature = "postgres")]
impl Engine for flowstore::sqlx::Postgres {
    fn place() -> Place<Self> {
        let (server, name) = (shared_postgres(), format!("test_{}", fastrand::u64(..)));
        Place::<Self>::at(server.postgres_url("postgres"), tempfile::tempdir().unwrap())
            .shell(&format!("CREATE DATABASE {name}"));
        Place::at(server.postgres_url(&name), tempfile::tempdir().unwrap())
    }

    fn shell(place: &Place<Self>) -> Command {
        let mut shell = Command::new(crate::servers::program("psql"));
        shell.args(["-XqAt", "-v", "ON_ERROR_STOP=1", &place.url, "-c"]);
        shell
    }

    fn back_up(place: &Place<Self>) {
        run(Command::new(crate::servers::program("pg_dump")).args(["-Fc", "-f", &place.file("backup"), &place.url]));
    }

    fn restore(place: &Place<Self>) {
        run(Command::new(crate::servers::program("pg_restore")).args([
            "--clean",
            "--if-exists",
            "-1",
            "-d",
            &place.url,
            &place.file("backup"),
        ]));
    }
}

impl<DB: Engine> Place<DB> {
    pub fn at(url: String, folder: TempDir) -> Self {
        Self { url, folder, dialect: PhantomData }
    }

    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    /// A handle of its own, which shares nothing with others, as another process's would not.
    pub async fn connect(&self) -> Database<DB> {
        self.connect_with(DatabaseOptions::new().poll_interval(Duration::from_millis(20))).await
    }

    pub async fn connect_with(&self, options: DatabaseOptions) -> Database<DB> {
        Database::connect_with(&self.url, options).await.unwrap()
    }

    /// A handle and its store `numbers`.
    pub async fn numbers(&self) -> (Database<DB>, Numbers<DB>) {
        with_numbers(self.connect().await).await
    }

    pub fn is_postgres_before(&self, major: u32) -> bool {
        DB::NAME != "SQLite" && self.shell("SHOW server_version_num").parse::<u32>().unwrap() < major * 10_000
    }

    pub fn shell(&self, sql: &str) -> String {
        run(DB::shell(self).arg(sql)).trim().to_owned()
    }
}

pub async fn with_numbers<DB: Engine>(db: Database<DB>) -> (Database<DB>, Numbers<DB>) {
    let numbers = db.store("numbers").buffered_commits(10_000).open().await.unwrap();
    (db, numbers)
}

pub async fn put<DB: Engine>(db: &Database<DB>, store: &Numbers<DB>, key: &str, value: i64) -> Receipt {
    db.auto_commit().put(store, key, value).await.unwrap()
}

pub async fn get(store: &FlowStore<String, i64>, key: &str) -> Option<i64> {
    store.get(key).await.unwrap().map(|value| *value)
}

pub async fn sql<DB: Engine>(db: &Database<DB>, sql: &str) -> Vec<Vec<i64>> {
    DB::run(&mut db.pool().acquire().await.unwrap(), sql).await.unwrap()
}

pub fn one(key: &str, value: i64) -> [(String, Option<i64>); 1] {
    [(key.into(), Some(value))]
}
