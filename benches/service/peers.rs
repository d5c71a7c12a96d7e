//! The forum on the three kinds of glue that flowstore replaces.

use std::sync::Arc;
use std::time::Duration;

use flowstore::sqlx::PgPool;
use moka::sync::Cache;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::forum::{self, Page, Post, ROOM, Service, USERS, Write};

pub struct Sql(pub PgPool);

impl Service for Sql {
    async fn post(&self, id: i64) -> Arc<Post> {
        Arc::new(forum::post(&self.0, id).await)
    }

    async fn posts_by(&self, author: i64) -> usize {
        forum::posts_by(&self.0, author).await.len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        Arc::new(forum::page(&self.0, post).await.unwrap())
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        forum::write(&self.0, post, write).await
    }
}

/// Cache-aside, on one shared connection. Each write deletes what it outdates.
pub struct Redis {
    pub pool: PgPool,
    pub connection: MultiplexedConnection,
    pub in_transactions: bool,
}

impl Redis {
    async fn cached<T: Serialize + DeserializeOwned>(&self, key: String, load: impl Future<Output = T>) -> T {
        let mut redis = self.connection.clone();
        if let Some(json) = redis.get::<_, Option<Vec<u8>>>(&key).await.unwrap() {
            return serde_json::from_slice(&json).unwrap();
        }
        let value = load.await;
        let () = redis.set_ex(key, serde_json::to_vec(&value).unwrap(), 3600).await.unwrap();
        value
    }
}

impl Service for Redis {
    async fn post(&self, id: i64) -> Arc<Post> {
        Arc::new(self.cached(format!("post:{id}"), forum::post(&self.pool, id)).await)
    }

    async fn posts_by(&self, author: i64) -> usize {
        self.cached(format!("by:{author}"), forum::posts_by(&self.pool, author)).await.len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        Arc::new(self.cached(format!("page:{post}"), async { forum::page(&self.pool, post).await.unwrap() }).await)
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        let written = if self.in_transactions {
            let mut tx = self.pool.begin().await.unwrap();
            let written = forum::write(&mut *tx, post, write).await;
            tx.commit().await.unwrap();
            written
        } else {
            forum::write(&self.pool, post, write).await
        };
        let outdated = match write {
            Write::EditPost => vec![format!("post:{post}"), format!("by:{}", post % USERS)],
            _ => vec![format!("page:{post}")],
        };
        let () = self.connection.clone().del(outdated).await.unwrap();
        written
    }
}

/// Moka. A write drops nothing.
pub struct InMemory {
    pool: PgPool,
    posts: Cache<i64, Arc<Post>>,
    by_author: Cache<i64, Arc<Vec<Post>>>,
    pages: Cache<i64, Arc<Page>>,
}

impl InMemory {
    pub fn new(pool: PgPool, time_to_live: Duration) -> Self {
        fn cache<V: Clone + Send + Sync + 'static>(time_to_live: Duration) -> Cache<i64, V> {
            Cache::builder().max_capacity(ROOM).time_to_live(time_to_live).build()
        }
        Self { pool, posts: cache(time_to_live), by_author: cache(time_to_live), pages: cache(time_to_live) }
    }

    async fn cached<T: Send + Sync + 'static>(
        cache: &Cache<i64, Arc<T>>,
        key: i64,
        load: impl Future<Output = T>,
    ) -> Arc<T> {
        if let Some(value) = cache.get(&key) {
            return value;
        }
        let value = Arc::new(load.await);
        cache.insert(key, Arc::clone(&value));
        value
    }
}

impl Service for InMemory {
    async fn post(&self, id: i64) -> Arc<Post> {
        Self::cached(&self.posts, id, forum::post(&self.pool, id)).await
    }

    async fn posts_by(&self, author: i64) -> usize {
        Self::cached(&self.by_author, author, forum::posts_by(&self.pool, author)).await.len()
    }

    async fn page(&self, post: i64) -> Arc<Page> {
        Self::cached(&self.pages, post, async { forum::page(&self.pool, post).await.unwrap() }).await
    }

    async fn write(&self, post: i64, write: Write) -> i64 {
        forum::write(&self.pool, post, write).await
    }
}
