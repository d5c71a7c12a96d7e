//! Runs the recipe of `docs/testing.md`. `sqlx::test` takes its server from the environment, so that needs a child process.

#[allow(dead_code, reason = "only PostgreSQL is needed here")]
#[path = "../support/servers.rs"]
mod servers;
mod service;
mod walk_through;

use std::process::Command;

use servers::{Server, program, run};

#[test]
fn the_manuals_recipe_passes_and_leaves_no_database() {
    let recipe = include_str!("service.rs").split_inclusive('\n').filter(|line| !line.starts_with("#[ignore"));
    assert!(include_str!("../../docs/testing.md").contains(&recipe.collect::<String>()));

    let server = Server::postgres(false);
    let url = server.postgres_url("postgres");
    let report = run(Command::new(std::env::current_exe().unwrap()).arg("--ignored").env("DATABASE_URL", &url));
    assert!(report.contains("1 passed"), "{report}");
    let left = "SELECT datname FROM pg_database WHERE datname LIKE '_sqlx_test%'";
    assert_eq!(run(Command::new(program("psql")).args(["-XqAt", &url, "-c", left])), "");
}
