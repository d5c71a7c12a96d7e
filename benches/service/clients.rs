//! One process of a service, and its clients. Each client sends its next request when it has the last one's answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use serde::{Deserialize, Serialize};

use crate::forum::{POSTS, Service, USERS, Write};

pub const CLIENTS: u32 = 8;

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub write_share: f64,
    pub time: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Counts {
    pub reads: u64,
    /// Reads that lacked their own client's last write.
    pub missed: u64,
    /// Of each request, in nanoseconds.
    pub times: Vec<u64>,
}

impl Counts {
    pub fn add(mut self, other: Self) -> Self {
        self.times.extend(other.times);
        Self { reads: self.reads + other.reads, missed: self.missed + other.missed, ..self }
    }
}

/// Reads everything once, and then takes runs on standard input and answers each with its counts.
pub async fn serve(service: impl Service, process: u32) {
    let service = Arc::new(service);
    let warm = async |id| drop((service.post(id).await, service.posts_by(id % USERS).await, service.page(id).await));
    futures::stream::iter(0..POSTS).for_each_concurrent(CLIENTS as usize, warm).await;
    println!("ready");
    for (round, line) in (0..).zip(std::io::stdin().lines()) {
        let Run { write_share, time } = serde_json::from_str(&line.unwrap()).unwrap();
        let clients = (process * CLIENTS..(process + 1) * CLIENTS)
            .map(|client| tokio::spawn(be_client(Arc::clone(&service), client, round, write_share, time)));
        let counts =
            futures::future::try_join_all(clients).await.unwrap().into_iter().fold(Counts::default(), Counts::add);
        println!("{}", serde_json::json!(counts));
    }
}

async fn be_client(service: Arc<impl Service>, client: u32, round: u64, write_share: f64, time: Duration) -> Counts {
    let seed = round * 1000 + u64::from(client);
    let (mut random, mut counts) = (fastrand::Rng::with_seed(!seed), Counts::default());
    let mut posts = crate::zipf::keys(POSTS as u64, 50_000, seed).into_iter().cycle();
    let (mut last_write, mut has_just_written, started) = (None, false, Instant::now());
    while started.elapsed() < time {
        let (mut post, mut kind, asked) = (posts.next().unwrap() as i64, random.u8(..3), Instant::now());
        if random.f64() < write_share {
            let write = [
                Write::EditPost,
                Write::EditComment(5 * post + random.i64(0..5)),
                Write::ToggleLike(100 + i64::from(client)),
            ][kind as usize];
            (last_write, has_just_written) = (Some((post, write, service.write(post, write).await)), true);
        } else {
            // After a write, a client looks at what it wrote, as a browser does after a form.
            if let Some((written, write, _)) = last_write.filter(|_| std::mem::take(&mut has_just_written)) {
                (post, kind) = (written, if matches!(write, Write::EditPost) { 0 } else { 2 });
            }
            counts.reads += 1;
            counts.missed +=
                u64::from(!read(&*service, post, kind, last_write.filter(|(written, ..)| *written == post)).await);
        }
        counts.times.push(asked.elapsed().as_nanos() as u64);
        // As a server does between requests.
        tokio::task::yield_now().await;
    }
    counts
}

/// False if the answer lacks the write.
async fn read(service: &impl Service, post: i64, kind: u8, written: Option<(i64, Write, i64)>) -> bool {
    match kind {
        0 => {
            let edits = service.post(post).await.edits;
            !matches!(written, Some((_, Write::EditPost, ours)) if edits < ours)
        }
        1 => service.posts_by(post % USERS).await as i64 == POSTS / USERS,
        _ => match (service.page(post).await, written) {
            (page, Some((_, Write::EditComment(id), ours))) => {
                page.comments.iter().any(|comment| comment.id == id && comment.edits >= ours)
            }
            (page, Some((_, Write::ToggleLike(user), likes))) => page.likers.contains(&user) == (likes == 1),
            _ => true,
        },
    }
}
