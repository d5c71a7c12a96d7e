//! The faults in `tests/support` really happen. If they did not, the tests that use them would pass for nothing.

use std::time::Duration;

use flowstore::sqlx::Postgres;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use crate::place::Place;
use crate::proxy;
use crate::servers::Server;
use crate::streams::eventually;

fn on(server: &Server) -> Place<Postgres> {
    Place::at(server.postgres_url("postgres"), tempfile::tempdir().unwrap())
}

/// The client's and the server's end of a connection through the proxy, which has carried a byte each way.
async fn connect(port: u16, listener: &TcpListener) -> (TcpStream, TcpStream) {
    let mut client = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
    let (mut server, _) = listener.accept().await.unwrap();
    client.write_u8(1).await.unwrap();
    server.write_u8(2).await.unwrap();
    assert_eq!((server.read_u8().await.unwrap(), client.read_u8().await.unwrap()), (1, 2));
    (client, server)
}

async fn assert_hears_nothing(end: &mut TcpStream) {
    let heard = tokio::time::timeout(Duration::from_millis(50), end.read_u8()).await;
    assert!(heard.is_err(), "{heard:?}");
}

#[tokio::test]
async fn a_silent_connection_passes_no_byte_and_no_close() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, proxy) = proxy::start(listener.local_addr().unwrap().port()).await;
    let (mut client, mut server) = connect(port, &listener).await;
    proxy.silence();
    client.write_u8(3).await.unwrap();
    server.write_u8(4).await.unwrap();
    connect(port, &listener).await;
    assert_hears_nothing(&mut client).await;
    drop(client);
    assert_hears_nothing(&mut server).await;
    proxy.close_silent();
    assert!(server.read_u8().await.is_err());
}

#[tokio::test]
async fn a_text_reaches_the_server_and_silences_only_its_first_sender() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (port, proxy) = proxy::start(listener.local_addr().unwrap().port()).await;
    let happened = proxy.silence_after("x");
    let (mut first, mut second) = (connect(port, &listener).await, connect(port, &listener).await);
    for (client, server) in [&mut first, &mut second] {
        client.write_u8(b'x').await.unwrap();
        assert_eq!(server.read_u8().await.unwrap(), b'x');
        server.write_u8(5).await.unwrap();
    }
    happened.await;
    assert_eq!(second.0.read_u8().await.unwrap(), 5);
    assert_hears_nothing(&mut first.0).await;
}

#[test]
fn a_crash_keeps_commits_and_empties_unlogged_tables() {
    let mut server = Server::postgres_with(&["wal_writer_delay=10s"]);
    let place = on(&server);
    place.shell("CREATE TABLE kept AS SELECT 1; CREATE UNLOGGED TABLE lost AS SELECT 1");
    server.crash();
    assert_eq!(place.shell("SELECT (SELECT count(*) FROM kept), (SELECT count(*) FROM lost)"), "1|0");
    assert_eq!(place.shell("SHOW wal_writer_delay"), "10s");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_follows_until_it_is_promoted() {
    let primary = Server::postgres(false);
    let standby = Server::standby_of(&primary);
    on(&primary).shell("CREATE TABLE t (n int)");
    eventually(async || on(&standby).shell("SELECT to_regclass('t'), pg_is_in_recovery()") == "t|t").await;
    standby.promote();
    assert_eq!(on(&standby).shell("INSERT INTO t VALUES (7) RETURNING n"), "7");
}
