//! The supervisor's handle on a child. Dropping it sends the child SIGKILL.

use std::process::Stdio;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

use crate::orders::{DONE, Order};
use crate::tally::Tally;
use crate::{Failure, PATIENCE, Role, Settings, servers};

pub struct Process {
    pub role: Role,
    /// False until it is known to have opened its stores.
    pub started: bool,
    child: Child,
    answers: mpsc::UnboundedReceiver<()>,
    /// Its start counts as an order.
    unanswered: usize,
}

impl Process {
    pub fn start(settings: &Settings, role: Role, seed: u64, tally: &Arc<Mutex<Tally>>) -> Result<Self, Failure> {
        let name = format!("{role:?}").to_lowercase();
        let mut child = Command::new(std::env::current_exe()?)
            .args(["--url", &settings.url, "--run", &settings.run.to_string()])
            .args(["--seed", &seed.to_string(), "--role", &name])
            .args(settings.broker.iter().flat_map(|url| ["--broker", url]))
            .args(settings.state_file.iter().flat_map(|file| ["--state-file".as_ref(), file.as_os_str()]))
            // The name lets the supervisor cut these connections and no others.
            .env("PGAPPNAME", settings.name("child"))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()?;
        let mut lines = BufReader::new(child.stdout.take().ok_or("no output")?).lines();
        let ((answer, answers), tally) = (mpsc::unbounded_channel(), Arc::clone(tally));
        tokio::spawn(async move {
            while let Ok(Some(line)) = lines.next_line().await {
                match line.split_once(' ') {
                    Some((count, what)) => tally.lock().add_report(&name, what, count.parse().unwrap_or(1)),
                    None if line == DONE => drop(answer.send(())),
                    None => {}
                }
            }
        });
        Ok(Self { role, started: false, child, answers, unanswered: 1 })
    }

    pub async fn order(&mut self, order: &Order) -> Result<(), Failure> {
        let line = serde_json::to_string(order)? + "\n";
        self.unanswered += 1;
        // If it has died, `finish` says so.
        if let Some(input) = &mut self.child.stdin {
            let _ = input.write_all(line.as_bytes()).await;
        }
        Ok(())
    }

    /// Waits until it has carried out all its orders.
    pub async fn finish(&mut self) -> Result<(), Failure> {
        while self.unanswered > 0 {
            let answer = tokio::time::timeout(4 * PATIENCE, self.answers.recv()).await;
            answer.ok().flatten().ok_or_else(|| format!("a {:?} died or hung", self.role))?;
            (self.started, self.unanswered) = (true, self.unanswered - 1);
        }
        Ok(())
    }

    /// Waits, since a process closes its output before it is seen to exit.
    pub async fn has_exited(&mut self) -> bool {
        tokio::time::timeout(PATIENCE, self.child.wait()).await.is_ok()
    }

    pub async fn kill(&mut self) -> Result<(), Failure> {
        Ok(self.child.kill().await?)
    }

    /// Sends a signal such as `STOP` or `CONT`.
    pub fn signal(&self, name: &str) {
        if let Some(id) = self.child.id() {
            servers::run(std::process::Command::new("sh").args(["-c", &format!("kill -{name} {id}")]));
        }
    }
}
