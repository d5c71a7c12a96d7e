//! A loopback proxy that can lose replies, cut connections and turn new ones away.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Notify;

#[derive(Default)]
pub struct Faults {
    /// Passes the next COMMIT on, and drops its connection in place of the reply.
    pub swallow_commit: AtomicBool,
    /// Drops each connection that sends LISTEN.
    pub refuse_listen: AtomicBool,
    pub cut_listeners: Notify,
    pub listen_seen: Notify,
}

pub async fn start(target: u16) -> (u16, Arc<Faults>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, faults) = (listener.local_addr().unwrap().port(), Arc::<Faults>::default());
    let shared = Arc::clone(&faults);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            tokio::spawn(carry(client, target, Arc::clone(&shared)));
        }
    });
    (port, faults)
}

async fn carry(mut client: TcpStream, target: u16, faults: Arc<Faults>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    let (mut up, mut down, mut listens) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
    let mut cut = std::pin::pin!(faults.cut_listeners.notified());
    loop {
        tokio::select! {
            read = client.read(&mut up) => {
                let request = &up[..read?];
                let says = |word: &[u8]| request.windows(word.len()).any(|window| window == word);
                if says(b"LISTEN \"") {
                    listens = true;
                    faults.listen_seen.notify_one();
                }
                if request.is_empty() || (listens && faults.refuse_listen.load(SeqCst)) {
                    return Ok(());
                }
                server.write_all(request).await?;
                if says(b"COMMIT\0") && faults.swallow_commit.swap(false, SeqCst) {
                    return server.read(&mut down).await.map(drop);
                }
            }
            read = server.read(&mut down) => match read? {
                0 => return Ok(()),
                length => client.write_all(&down[..length]).await?,
            },
            () = &mut cut, if listens => return Ok(()),
        }
    }
}
