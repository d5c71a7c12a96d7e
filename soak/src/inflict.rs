//! How the supervisor inflicts each fault.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use tokio::time::sleep;

use crate::faults::Fault;
use crate::orders::Order;
use crate::plain_sql::PlainSql;
use crate::proxy::Proxy;
use crate::servers::Server;
use crate::supervisor::Supervisor;
use crate::throwaway::Throwaway;
use crate::writes::plain_begin;
use crate::{Failure, Role, comes_true, retry};

impl<DB: PlainSql> Supervisor<DB> {
    pub fn possible_faults(&self) -> Vec<Fault> {
        let is_possible = |fault: &Fault| match fault {
            Fault::KillWriter | Fault::KillConsumer | Fault::StallFollower => true,
            Fault::Migrate | Fault::SlowMigrate | Fault::DisableTriggers => true,
            Fault::TerminateBackends => DB::NAME != "SQLite",
            Fault::KillRelay | Fault::RestartBroker => self.broker.is_some(),
            Fault::Restore | Fault::Prune => self.throwaway.is_some(),
            Fault::Crash | Fault::IdleCrash | Fault::SlowRestore | Fault::Silence => {
                self.throwaway.as_ref().is_some_and(|own| own.postgres.is_some())
            }
        };
        let wanted = Fault::value_variants().iter().filter(|fault| !self.settings.without.contains(fault));
        wanted.copied().filter(is_possible).collect()
    }

    /// Inflicts each at least once, with no wait for the children to recover in between.
    pub async fn inflict_in_turn(&mut self, faults: &[Fault], length: Duration) -> Result<(), Failure> {
        self.order(Order::Run { fault: None, writes: true }).await?;
        let started = Instant::now();
        loop {
            for fault in faults {
                sleep(Duration::from_millis(self.random.u64(300..900))).await;
                self.inflict(*fault).await?;
            }
            self.let_writers_commit().await?;
            if started.elapsed() >= length {
                return Ok(());
            }
        }
    }

    /// A fault with a round of its own begins with the children paused.
    pub async fn inflict(&mut self, fault: Fault) -> Result<(), Failure> {
        let mut count = 1;
        match fault {
            // One writer lives throughout.
            Fault::KillWriter => self.replace_one_of(&self.places_of(Role::Writer)[1..]).await?,
            Fault::KillConsumer => {
                self.replace_one_of(&self.places_of(Role::Consumer)).await?;
                self.replace_one_of(&self.places_of(Role::Copier)).await?;
            }
            Fault::StallFollower => self.stall_follower().await?,
            Fault::Prune => self.prune_past_copier().await?,
            Fault::KillRelay => self.replace_one_of(&self.places_of(Role::Relay)).await?,
            Fault::TerminateBackends => count = self.terminate_backends().await?,
            Fault::RestartBroker => self.restart_broker().await?,
            Fault::Crash => self.crash().await?,
            Fault::IdleCrash => self.crash_when_idle().await?,
            Fault::Restore => self.restore().await?,
            Fault::SlowRestore => self.restore_slowly().await?,
            Fault::Silence => self.silence().await?,
            Fault::Migrate => count = self.migrate().await?,
            Fault::SlowMigrate => self.migrate_slowly().await?,
            Fault::DisableTriggers => self.disable_triggers().await?,
        }
        self.tally.lock().add(fault.label(), count);
        Ok(())
    }

    async fn replace_one_of(&mut self, places: &[usize]) -> Result<(), Failure> {
        let place = *self.random.choice(places).ok_or("no such child")?;
        self.replace(place).await
    }

    /// A reader that keeps up seldom finds that a value has been overwritten. This one always does.
    async fn stall_follower(&mut self) -> Result<(), Failure> {
        let follower = self.places_of(Role::Follower)[0];
        // On SQLite this takes the write lock, so the follower cannot stop with that in its hands.
        let lock = retry(async || self.db.pool().begin_with(plain_begin::<DB>()).await).await?;
        self.children[follower].signal("STOP");
        drop(lock);
        self.let_writers_commit().await?;
        self.children[follower].signal("CONT");
        Ok(())
    }

    async fn terminate_backends(&self) -> Result<u64, Failure> {
        let ours = format!("application_name = '{}' AND random() < 0.3", self.settings.name("child"));
        let terminate = format!("SELECT count(pg_terminate_backend(pid)) FROM pg_stat_activity WHERE {ours}");
        Ok(self.sql(&terminate).await?[0][0] as u64)
    }

    async fn prune_past_copier(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::Prune).await?;
        let copier = self.places_of(Role::Copier)[0];
        self.children[copier].kill().await?;
        self.let_writers_commit().await?;
        retry(async || self.db.prune(Duration::ZERO).await).await?;
        self.replace(copier).await
    }

    async fn restart_broker(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::RestartBroker).await?;
        let broker = self.broker.as_mut().ok_or("no broker")?;
        broker.stop();
        broker.start();
        self.let_writers_commit().await
    }

    async fn crash(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::Crash).await?;
        self.postgres()?.0.crash();
        self.let_writers_commit().await
    }

    /// A transaction that only takes an id flushes no WAL, so after a crash the server gives its id to another. A
    /// reader that counts the id as seen would skip that commit. Any write would flush the WAL, hence the idleness.
    async fn crash_when_idle(&mut self) -> Result<(), Failure> {
        for _ in 0..20 {
            self.sql("SELECT pg_current_xact_id()::text::bigint").await?;
        }
        // Time for the readers to poll, and for the consumer to save its cursor.
        sleep(Duration::from_millis(300)).await;

        // A reader that came back before the ids were used again would see that the server had gone back.
        let consumer = self.places_of(Role::Consumer)[0];
        let readers = [self.places_of(Role::Follower), self.places_of(Role::Relay)].concat();
        self.children[consumer].kill().await?;
        readers.iter().for_each(|place| self.children[*place].signal("STOP"));
        self.postgres()?.0.crash();
        self.send(Order::Run { fault: Some(Fault::IdleCrash), writes: true }).await?;
        self.let_writers_commit().await?;
        readers.iter().for_each(|place| self.children[*place].signal("CONT"));
        self.replace(consumer).await
    }

    async fn restore(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::Restore).await?;
        self.throwaway()?.back_up().await?;
        self.let_writers_commit().await?;
        // Half the time the consumer is away, and comes back with a cursor from the history that was undone.
        let away = self.random.bool().then(|| self.places_of(Role::Consumer)[0]);
        if let Some(consumer) = away {
            self.children[consumer].kill().await?;
        }
        self.throwaway()?.restore(&self.settings.name("counters")).await?;
        self.let_writers_commit().await?;
        match away {
            Some(consumer) => self.replace(consumer).await,
            None => Ok(()),
        }
    }

    /// Writes would break the restore, and would hide a stale entry by replacing it.
    async fn restore_slowly(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::SlowRestore).await?;
        self.throwaway()?.back_up().await?;
        self.let_writers_commit().await?;
        self.order(Order::Pause).await?;
        self.order(Order::Run { fault: Some(Fault::SlowRestore), writes: false }).await?;
        self.throwaway()?.restore_slowly(&self.settings.name("adopted")).await
    }

    async fn silence(&mut self) -> Result<(), Failure> {
        self.start_writing(Fault::Silence).await?;
        // The worst moment is when every connection of a pool is in the middle of a load, so a lock holds loads up.
        let mut lock = self.db.pool().begin().await?;
        DB::run(&mut lock, &format!("LOCK TABLE {}", self.settings.name("adopted"))).await?;
        self.order(Order::Flood).await?;
        sleep(Duration::from_secs(1)).await;
        self.postgres()?.1.silence();
        lock.rollback().await?;
        self.order(Order::Recover(self.commit_marker().await?)).await?;
        // Only this frees the writers' own transactions, which have no timeout.
        self.postgres()?.1.close_silent();
        self.let_writers_commit().await
    }

    pub async fn start_writing(&mut self, fault: Fault) -> Result<(), Failure> {
        self.order(Order::Run { fault: Some(fault), writes: true }).await?;
        self.let_writers_commit().await
    }

    /// Slow writers pass, however slow. Only a long time with no commit at all is a failure.
    pub async fn let_writers_commit(&mut self) -> Result<(), Failure> {
        let more = self.random.u64(40..120);
        let commits = || self.tally.lock().count("commits");
        let enough = commits() + more;
        while let Some(seen) = Some(commits()).filter(|seen| *seen < enough) {
            if !comes_true(async || Ok(commits() > seen)).await? {
                return Err("the writers have stopped committing".into());
            }
        }
        Ok(())
    }

    fn throwaway(&self) -> Result<&Throwaway, Failure> {
        Ok(self.throwaway.as_ref().ok_or("the database is not the soak's own")?)
    }

    fn postgres(&mut self) -> Result<(&mut Server, &Proxy), Failure> {
        let own = self.throwaway.as_mut().and_then(|own| own.postgres.as_mut());
        Ok(own.map(|(server, proxy)| (server, &**proxy)).ok_or("the server is not the soak's own")?)
    }
}
