//! A service's processes, which are this program run again.

use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout, Command};

use crate::clients::{Counts, Run};
use crate::cpu::cpu_time;

/// Holds the design's name, its process's number and its servers' URLs, in a child.
pub const CHILD: &str = "FLOWSTORE_BENCH_SERVICE";

pub struct Running(Vec<(Child, Lines<BufReader<ChildStdout>>)>);

impl Running {
    /// Returns once every process has read everything.
    pub async fn start(design: &str, processes: u32, postgres: &str, redis: &str) -> Self {
        let start = |process| {
            let mut command = Command::new(std::env::current_exe().unwrap());
            command
                .env(CHILD, format!("{design} {process} {postgres} {redis}"))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped());
            let mut child = command.kill_on_drop(true).spawn().unwrap();
            let answers = BufReader::new(child.stdout.take().unwrap()).lines();
            (child, answers)
        };
        let mut running = Self((0..processes).map(start).collect());
        for (_, answers) in &mut running.0 {
            answers.next_line().await.unwrap().unwrap();
        }
        running
    }

    pub fn cpu_time(&self) -> Duration {
        self.0.iter().filter_map(|(child, _)| child.id()).map(|pid| cpu_time(&pid.to_string())).sum()
    }

    pub async fn run(&mut self, run: Run) -> Counts {
        for (child, _) in &mut self.0 {
            child.stdin.as_mut().unwrap().write_all(format!("{}\n", serde_json::json!(run)).as_bytes()).await.unwrap();
        }
        let mut counts = Counts::default();
        for (_, answers) in &mut self.0 {
            counts = counts.add(serde_json::from_str(&answers.next_line().await.unwrap().unwrap()).unwrap());
        }
        counts
    }
}
