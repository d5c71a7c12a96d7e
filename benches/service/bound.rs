//! The most that a cache in each process could do, if it reloads what a write outdates.
//!
//! It is no correct cache. Writes and reloads are the peers' single statements, a datagram tells the other process
//! what to drop, and nobody reads a log or guards against a race.

use std::path::PathBuf;
use std::sync::Arc;

use flowstore::Database;
use flowstore::sql::DatabaseOptions;
use flowstore::sqlx::PgPool;
use serde_json::Value;
use tokio::net::UnixDatagram;

use crate::forum::{Page, Post, Service, Write};
use crate::peers::InMemory;

pub struct Bound {
    caches: Arc<InMemory>,
    socket: Arc<UnixDatagram>,
    other_process: PathBuf,
}

/// Gives the tables the triggers that they have under flowstore.
pub async fn adopt(pool: PgPool) -> flowstore::Result<()> {
    let db = Database::new_with(pool, DatabaseOptions::new().retention(None)).await?;
    db.adopt::<Value, Value>("posts").install().await?;
    db.adopt::<Value, Value>("likes").install().await?;
    db.adopt::<Value, Value>("comments").columns(["post_id"]).install().await.map(drop)
}

impl Bound {
    /// Each process's socket is at `sockets`, with its number added.
    pub fn new(pool: PgPool, process: u32, sockets: &str) -> Self {
        let socket = Arc::new(UnixDatagram::bind(format!("{sockets}{process}")).unwrap());
        let caches = Arc::new(InMemory::new(pool, None));
        let (inbox, outdated) = (Arc::clone(&socket), Arc::clone(&caches));
        tokio::spawn(async move {
            let mut message = [0; 32];
            loop {
                let length = inbox.recv(&mut message).await.unwrap();
                let (post, is_edit) = serde_json::from_slice(&message[..length]).unwrap();
                outdated.forget(post, is_edit);
            }
        });
        Self { caches, socket, other_process: format!("{sockets}{}", 1 - process).into() }
    }
}

impl Service for Bound {
    async fn post(&self, id: i64) -> Arc<Post> {
        self.caches.post(id).await
    }

    async fn posts_by(&self, author: i64) -> usize {
        self.caches.posts_by(author).await
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        self.caches.page(post).await
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        let (written, is_edit) = (self.caches.write(post, write).await, matches!(write, Write::EditPost));
        self.caches.forget(post, is_edit);
        self.socket.send_to(&serde_json::to_vec(&(post, is_edit)).unwrap(), &self.other_process).await.unwrap();
        written
    }
}
