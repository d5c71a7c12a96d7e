//! Processor time, as Linux counts it.

use std::time::Duration;

/// The time on a CPU of all a process's threads.
pub fn cpu_time(process: &str) -> Duration {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let nanos = threads.filter_map(|thread| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    });
    Duration::from_nanos(nanos.sum())
}

/// The same for a server, and the processes that it has started and that still run.
pub fn server_time(pid: u32) -> Duration {
    let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap_or_default();
    children.split_whitespace().map(cpu_time).sum::<Duration>() + cpu_time(&pid.to_string())
}
