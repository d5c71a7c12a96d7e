//! A loopback proxy that can lose replies, cut connections, silence them and turn new ones away.
#![allow(dead_code, reason = "each user needs some of it")]

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

#[derive(Default)]
pub struct Proxy {
    /// Passes the next COMMIT on, and drops its connection in place of the reply.
    pub swallow_commit: AtomicBool,
    /// Does the same for the next statement that has this text in a parameter.
    pub swallow_reply_to: Mutex<Option<&'static str>>,
    /// Drops each connection that sends LISTEN.
    pub refuse_listen: AtomicBool,
    /// The bytes that the server has sent.
    pub received: AtomicUsize,
    pub cut_listeners: Notify,
    pub listen_seen: Notify,
    /// Shared by the connections accepted since the last `silence`.
    silenced: Mutex<CancellationToken>,
    /// Texts that silence the first connection to send them, and whom to tell.
    triggers: Mutex<Vec<(String, oneshot::Sender<()>)>>,
    /// Both ends of each silent connection, kept so that neither peer sees a close.
    silent: Mutex<Vec<[TcpStream; 2]>>,
}

/// Starts a proxy to this port, on the current runtime, and gives its own port.
pub async fn start(target: u16) -> (u16, Arc<Proxy>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, proxy) = (listener.local_addr().unwrap().port(), Arc::<Proxy>::default());
    let shared = Arc::clone(&proxy);
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let silenced = shared.silenced.lock().clone();
            tokio::spawn(Arc::clone(&shared).serve(client, target, silenced));
        }
    });
    (port, proxy)
}

enum Ending {
    Closed,
    Silent,
}

fn contains(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

impl Proxy {
    /// Every open connection goes silent, as when a firewall forgets it: no byte passes, and neither end sees the
    /// other close. New connections work.
    pub fn silence(&self) {
        std::mem::take(&mut *self.silenced.lock()).cancel();
    }

    /// Silences the next connection that sends this text, once the server has been sent it. That holds from this
    /// call on, and the future only tells when it happened.
    ///
    /// sqlx sends a prepared statement's text once for each connection, in an exchange before the one that runs it.
    /// To let such a statement run, name one of its parameters.
    pub fn silence_after(&self, text: &str) -> impl Future<Output = ()> + use<> {
        let (tell, happened) = oneshot::channel();
        self.triggers.lock().push((text.to_owned(), tell));
        async { happened.await.expect("the proxy is gone") }
    }

    /// Closes the silent connections at last, which ends their sessions on the server.
    pub fn close_silent(&self) {
        self.silent.lock().clear();
    }

    async fn serve(self: Arc<Self>, mut client: TcpStream, port: u16, silenced: CancellationToken) {
        let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)).await else { return };
        let ending = tokio::select! {
            // Checked first, or what is sent just after `silence` could still pass.
            biased;
            () = silenced.cancelled() => Ok(Ending::Silent),
            ending = self.forward(&mut client, &mut server) => ending,
        };
        if let Ok(Ending::Silent) = ending {
            self.silent.lock().push([client, server]);
        }
    }

    async fn forward(&self, client: &mut TcpStream, server: &mut TcpStream) -> std::io::Result<Ending> {
        client.set_nodelay(true)?;
        server.set_nodelay(true)?;
        let (mut up, mut down, mut listens) = (vec![0; 1 << 16], vec![0; 1 << 16], false);
        let mut cut = std::pin::pin!(self.cut_listeners.notified());
        loop {
            tokio::select! {
                read = client.read(&mut up) => {
                    let request = &up[..read?];
                    if contains(request, "LISTEN \"") {
                        listens = true;
                        self.listen_seen.notify_one();
                    }
                    if request.is_empty() || (listens && self.refuse_listen.load(SeqCst)) {
                        return Ok(Ending::Closed);
                    }
                    server.write_all(request).await?;
                    if self.fires_trigger(request) {
                        return Ok(Ending::Silent);
                    }
                    let is_named = self.swallow_reply_to.lock().take_if(|text| contains(request, text)).is_some();
                    if is_named || contains(request, "COMMIT\0") && self.swallow_commit.swap(false, SeqCst) {
                        return server.read(&mut down).await.map(|_| Ending::Closed);
                    }
                }
                read = server.read(&mut down) => match read? {
                    0 => return Ok(Ending::Closed),
                    length => {
                        self.received.fetch_add(length, SeqCst);
                        client.write_all(&down[..length]).await?;
                    }
                },
                () = &mut cut, if listens => return Ok(Ending::Closed),
            }
        }
    }

    fn fires_trigger(&self, request: &[u8]) -> bool {
        let fired = self.triggers.lock().extract_if(.., |(text, _)| contains(request, text)).next();
        fired.map(|(_, tell)| tell.send(())).is_some()
    }
}
