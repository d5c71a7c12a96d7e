//! A database of the soak's own, which it may crash, cut off and restore.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::process::Command;

use crate::proxy::{self, Proxy};
use crate::servers::{Server, program};
use crate::{Failure, retry};

/// The children take their locks in many orders, so under load this nearly always meets a deadlock. It then keeps
/// the locks that it has, and ends the sessions that hold the next, as an administrator would.
const LOCK_EVERY_TABLE: &str = "
    DO $$ DECLARE next regclass; BEGIN
        FOR next IN SELECT oid FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'v')
                    ORDER BY relname <> '{first}', relkind LOOP
            LOOP
                BEGIN
                    EXECUTE 'LOCK TABLE ' || next;
                    EXIT;
                EXCEPTION WHEN deadlock_detected THEN
                    PERFORM pg_terminate_backend(pid) FROM pg_locks WHERE relation = next AND granted;
                END;
            END LOOP;
        END LOOP;
    END $$";

pub struct Throwaway {
    /// For the supervisor.
    pub url: String,
    /// Through the proxy, if there is one.
    pub children_url: String,
    pub postgres: Option<(Server, Arc<Proxy>)>,
    backup: PathBuf,
}

async fn run(command: &mut Command) -> Result<(), Failure> {
    let output = command.output().await?;
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

impl Throwaway {
    /// `None` unless the URL is only the name of a kind of database.
    pub async fn start(url: &str, folder: &Path) -> Option<Self> {
        let backup = folder.join("backup");
        match url {
            "sqlite" => {
                let url = format!("sqlite:{}", folder.join("soak.db").display());
                Some(Self { children_url: url.clone(), url, postgres: None, backup })
            }
            "postgres" => {
                // An acknowledged commit is on disk. Other WAL stays in memory for long, so that a crash loses it.
                let server = Server::postgres_with(&["fsync=on", "synchronous_commit=on", "wal_writer_delay=10s"]);
                let (url, (port, proxy)) = (server.postgres_url("postgres"), proxy::start(server.port).await);
                let children_url = url.replace(&format!(":{}/", server.port), &format!(":{port}/"));
                Some(Self { url, children_url, postgres: Some((server, proxy)), backup })
            }
            _ => None,
        }
    }

    async fn sqlite3(&self, verb: &str) -> Result<(), Failure> {
        let (file, command) = (self.url.trim_start_matches("sqlite:"), format!("{verb} '{}'", self.backup.display()));
        run(Command::new(program("sqlite3")).args(["-bail", "-cmd", ".timeout 30000", file, &command])).await
    }

    async fn psql(&self, options: &[&str]) -> Result<(), Failure> {
        let mut psql = Command::new(program("psql"));
        run(psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", &self.url]).args(options).arg("-f").arg(&self.backup)).await
    }

    pub async fn back_up(&self) -> Result<(), Failure> {
        if self.postgres.is_none() {
            // `.backup` starts over at each write by another process, and these never stop.
            let _ = std::fs::remove_file(&self.backup);
            return self.sqlite3("VACUUM INTO").await;
        }
        run(Command::new(program("pg_dump")).args(["--clean", "--if-exists", &self.url, "-f"]).arg(&self.backup)).await
    }

    /// Restores the backup in one transaction. `first` is the table that every writer begins with.
    pub async fn restore(&self, first: &str) -> Result<(), Failure> {
        let lock = LOCK_EVERY_TABLE.replace("{first}", first);
        let options = ["--single-transaction", "-c", "SET deadlock_timeout = 100", "-c", &lock];
        match self.postgres {
            None => retry(async || self.sqlite3(".restore").await).await,
            Some(_) => retry(async || self.psql(&options).await).await,
        }
    }

    /// Restores a dump statement by statement, as `pg_restore` does by default, and waits while this table is empty.
    pub async fn restore_slowly(&self, table: &str) -> Result<(), Failure> {
        let (dump, copy) = (std::fs::read_to_string(&self.backup)?, format!("COPY public.{table} "));
        let (before, after) = dump.split_once(&copy).ok_or("the dump lacks the table")?;
        // Longer than a reader backs off after finding the log gone.
        std::fs::write(&self.backup, format!("{before}SELECT pg_catalog.pg_sleep(4);\n{copy}{after}"))?;
        retry(async || self.psql(&[]).await).await
    }
}
