//! The supervisor's handle on a child. Dropping it sends the child SIGKILL.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::tally::Tally;
use crate::{Failure, Role, Settings};

pub struct Process {
    pub role: Role,
    pub child: Child,
    stages: mpsc::UnboundedReceiver<()>,
    pub started: bool,
}

impl Process {
    pub fn start(settings: &Settings, role: Role, seed: u64, tally: &Arc<Mutex<Tally>>) -> Result<Self, Failure> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args(["--url", &settings.url, "--run", &settings.run.to_string(), "--seed", &seed.to_string()]);
        command
            .args(["--role", &format!("{role:?}").to_lowercase()])
            .args(settings.broker.iter().flat_map(|url| ["--broker", url]));
        // The name lets the supervisor cut these connections and no others.
        let mut child = command
            .env("PGAPPNAME", settings.name("child"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let ((reached, stages), tally) = (mpsc::unbounded_channel(), Arc::clone(tally));
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match line.split_once(' ') {
                    Some((_, "started" | "stopped" | "compared")) => drop(reached.send(())),
                    Some((count, what)) => tally.lock().add(what, count.parse().unwrap_or(1)),
                    None => {}
                }
            }
        });
        Ok(Self { role, child, stages, started: false })
    }

    pub async fn next_stage(&mut self) -> Result<(), Failure> {
        self.started = true;
        let reached = tokio::time::timeout(Duration::from_secs(120), self.stages.recv()).await;
        reached.ok().flatten().ok_or_else(|| format!("a {:?} died or hung", self.role).into())
    }

    pub async fn order(&mut self, line: &str) -> Result<(), Failure> {
        Ok(self.child.stdin.as_mut().ok_or("no input")?.write_all(format!("{line}\n").as_bytes()).await?)
    }
}
