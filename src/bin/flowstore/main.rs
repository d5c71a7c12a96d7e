//! The `flowstore` command.

mod arguments;
mod entries;
mod explain;
mod import;
mod input;
mod output;
mod relay;
mod schema;
mod tables;
mod tail;
mod track;

use std::process::ExitCode;

use arguments::{Arguments, Command, DatabaseCommand};
use clap::Parser;
use flowstore::Database;
use flowstore::sql::{DatabaseOptions, Dialect};
use flowstore::sqlx::sqlite::SqliteConnectOptions;
use flowstore::sqlx::{Postgres, Sqlite};
use output::{complain, print_json, print_line};

type Failure = Box<dyn std::error::Error + Send + Sync>;
type Outcome = Result<ExitCode, Failure>;

const FAILED: u8 = 2;

#[tokio::main]
async fn main() -> ExitCode {
    let outcome = match Arguments::try_parse() {
        Ok(arguments) => run(arguments).await,
        Err(help) if !help.use_stderr() => print_line(help.to_string().trim_end()).map(|()| ExitCode::SUCCESS),
        Err(mistake) => Err(mistake.to_string().trim_start_matches("error: ").trim_end().into()),
    };
    outcome.unwrap_or_else(|failure| {
        // A reader such as `head` has had enough.
        if failure.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        complain(format_args!("error: {failure}"));
        ExitCode::from(FAILED)
    })
}

async fn run(Arguments { url, transaction_pooler, command }: Arguments) -> Outcome {
    let command = match command {
        Command::Schema(check) => return schema::run(check),
        Command::Database(command) => command,
    };
    let url = url.ok_or("name the database with --url or DATABASE_URL")?;
    // Retention is the service's to set.
    let options =
        DatabaseOptions::new().retention(None).transaction_pooler(transaction_pooler).set_up(!command.only_looks());
    match url.split(':').next() {
        Some("sqlite") => {
            if !command.may_create_database() && !matches!(command, DatabaseCommand::Sql) {
                ensure_file_exists(&url)?;
            }
            run_on::<Sqlite>(&url, options, command).await
        }
        Some("postgres" | "postgresql") => run_on::<Postgres>(&url, options, command).await,
        _ => Err("the URL must start with `sqlite:` or `postgres://`".into()),
    }
}

/// A mistyped path must not read as an empty database.
fn ensure_file_exists(url: &str) -> Result<(), Failure> {
    let options: SqliteConnectOptions = url.parse()?;
    match options.get_filename() {
        file if file.try_exists()? || url.ends_with(":memory:") => Ok(()),
        file => Err(format!("there is no database file {}", file.display()).into()),
    }
}

async fn run_on<DB: Dialect>(url: &str, options: DatabaseOptions, command: DatabaseCommand) -> Outcome {
    if matches!(command, DatabaseCommand::Sql) {
        return print_line(Database::<DB>::setup_sql().trim_end()).map(|()| ExitCode::SUCCESS);
    }
    let db = Database::<DB>::connect_with(url, options).await?;
    let outcome = dispatch(&db, command).await;
    db.shutdown().await;
    db.pool().close().await;
    outcome
}

async fn dispatch<DB: Dialect>(db: &Database<DB>, command: DatabaseCommand) -> Outcome {
    match command {
        DatabaseCommand::Entries(command) => return entries::run(db, command).await,
        DatabaseCommand::Status => print_json(&db.overview().await?)?,
        DatabaseCommand::Prune { older_than } => print_json(&db.prune(older_than).await?)?,
        DatabaseCommand::Drop { store } => {
            db.drop_store(&store).await?;
            print_json(&serde_json::json!({ "dropped": store }))?;
        }
        DatabaseCommand::Track(settings) => track::run(db, settings).await?,
        DatabaseCommand::Adopt(settings) => tables::adopt(db, settings).await?,
        DatabaseCommand::Check { tables } => return tables::check(db, &tables).await,
        DatabaseCommand::Explain { sql } => explain::run(db, sql).await?,
        DatabaseCommand::Relay(settings) => relay::run(db, settings).await?,
        DatabaseCommand::Sql => {}
    }
    Ok(ExitCode::SUCCESS)
}
