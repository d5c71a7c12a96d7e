//! How time, memory and the database's load grow. Linux only. An argument, `growth` or
//! `followers`, runs one half.

mod followers;
mod growth;
#[path = "../../tests/support/servers.rs"]
mod servers;

use std::time::Duration;

/// The time on a CPU of all a process's threads.
fn cpu_time(process: &str) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let nanos = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanos.sum())
}

fn main() {
    let half = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    if half.as_deref() != Some("followers") {
        growth::measure();
    }
    if half.as_deref() != Some("growth") {
        tokio::runtime::Runtime::new().unwrap().block_on(followers::measure());
    }
}
