//! Throwaway servers on loopback, for tests, benchmarks and the soak. A missing binary is a panic.
#![allow(dead_code, reason = "each user needs some of it")]

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::os::unix::fs::{MetadataExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use tempfile::TempDir;

/// PostgreSQL and PgBouncer refuse to run as root.
const NOBODY: u32 = 65534;

/// Finds a program on `PATH`, or where Debian puts servers.
pub fn program(name: &str) -> PathBuf {
    let mut versions: Vec<PathBuf> = Path::new("/usr/lib/postgresql")
        .read_dir()
        .into_iter()
        .flatten()
        .flatten()
        .map(|version| version.path().join("bin"))
        .collect();
    versions.sort();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::env::split_paths(&path).chain(versions.into_iter().rev()).chain(["/usr/sbin".into()]);
    let found = folders.map(|folder| folder.join(name)).find(|file| file.is_file());
    found.unwrap_or_else(|| panic!("{name} is not installed; scripts/test or scripts/test-kafka installs it"))
}

/// Runs a command to its end, and gives its output.
pub fn run(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{command:?} failed: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// A port that stays free until its server starts, and while it restarts.
///
/// It is below those that the system gives to outgoing connections. Holding the UDP port of the same number until the
/// process ends keeps other tests, in any process, from choosing it.
pub fn free_port() -> u16 {
    let claim = |port: u16| {
        let held = UdpSocket::bind(("127.0.0.1", port)).ok()?;
        TcpListener::bind(("127.0.0.1", port)).ok()?;
        std::mem::forget(held);
        Some(port)
    };
    (20_000..32_000).find_map(claim).expect("no port is free")
}

/// A server and its folder. Both go when this is dropped, or when the process dies in any way.
pub struct Server {
    pub port: u16,
    process: Option<Child>,
    command: Vec<String>,
    stop_signal: &'static str,
    as_nobody: bool,
    sweeper: Child,
    folder: TempDir,
}

impl Server {
    fn new(stop_signal: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let as_nobody = folder.path().metadata().unwrap().uid() == 0;
        if as_nobody {
            chown(folder.path(), Some(NOBODY), Some(NOBODY)).unwrap();
        }
        let mut sweeper = Command::new("sh");
        sweeper.args(["-c", r#"read -r _ || { sleep 2; rm -rf "$0"; }"#]).arg(folder.path());
        let sweeper = sweeper.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { port: free_port(), process: None, command: Vec::new(), stop_signal, as_nobody, sweeper, folder }
    }

    pub fn path(&self, name: &str) -> String {
        self.folder.path().join(name).to_str().unwrap().to_owned()
    }

    fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = Command::new(program.as_ref());
        command.current_dir(self.folder.path());
        if self.as_nobody {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    fn launch(mut self, name: &str, arguments: &[&str]) -> Self {
        self.command = vec![program(name).to_str().unwrap().to_owned()];
        self.command.extend(arguments.iter().map(ToString::to_string));
        self.start();
        self
    }

    pub fn start(&mut self) {
        // The shell stops the server once its input closes, or names another signal to send.
        let usual = self.stop_signal;
        let script = format!(r#""$@" >log 2>&1 & echo $! >pid; read -r signal; kill -${{signal:-{usual}}} $!; wait"#);
        let mut shell = self.command("sh");
        shell
            .args(["-c", &script, "sh"])
            .args(&self.command)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        self.process = Some(shell.spawn().unwrap());
        let started = Instant::now();
        while !self.is_ready() {
            assert!(
                started.elapsed() < Duration::from_secs(60),
                "no start: {:?}",
                std::fs::read_to_string(self.path("log"))
            );
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn is_ready(&self) -> bool {
        let starting_up =
            || !std::fs::read_to_string(self.path("data/postmaster.pid")).is_ok_and(|state| state.contains("ready"));
        TcpStream::connect(("127.0.0.1", self.port)).is_ok()
            && !(self.command[0].ends_with("postgres") && starting_up())
    }

    pub fn stop(&mut self) {
        if let Some(mut shell) = self.process.take() {
            shell.wait().unwrap();
        }
    }

    pub fn pid(&self) -> u32 {
        std::fs::read_to_string(self.path("pid")).unwrap().trim().parse().unwrap()
    }

    /// With `durable`, commits wait for the disk as they do in production.
    pub fn postgres(durable: bool) -> Self {
        Self::postgres_with(&[&format!("fsync={durable}")])
    }

    /// Takes settings such as `wal_writer_delay=10s`. `fsync` is off unless one of them says otherwise.
    pub fn postgres_with(settings: &[&str]) -> Self {
        let server = Self::new("INT");
        let options = ["-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"];
        run(server.command(program("initdb")).args(["-D", "data"]).args(options));
        server.launch_postgres(settings)
    }

    fn launch_postgres(self, settings: &[&str]) -> Self {
        let port = self.port.to_string();
        let mut arguments = vec!["-D", "data", "-h", "127.0.0.1", "-p", &port, "-k", ""];
        let settings = ["max_connections=400", "fsync=off"].iter().chain(settings);
        arguments.extend(settings.flat_map(|setting| ["-c", setting]));
        self.launch("postgres", &arguments)
    }

    /// A hot standby that streams from `primary`, with the default settings.
    pub fn standby_of(primary: &Self) -> Self {
        let server = Self::new("INT");
        let options = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync"];
        let source = primary.postgres_url("postgres");
        run(server.command(program("pg_basebackup")).args(["-D", "data", "-d", &source]).args(options));
        server.launch_postgres(&[])
    }

    /// Makes a standby a primary, and returns once it takes writes.
    pub fn promote(&self) {
        run(self.command(program("pg_ctl")).args(["promote", "--wait", "-D", "data"]));
    }

    /// Stops PostgreSQL as `pg_ctl stop -m immediate` does, so that WAL that it has not written out is lost.
    pub fn stop_immediately(&mut self) {
        let shell = self.process.as_mut().expect("the server is not running");
        shell.stdin.as_mut().unwrap().write_all(b"QUIT\n").unwrap();
        self.stop();
    }

    /// Stops PostgreSQL immediately, and returns once it has recovered, on the same port.
    pub fn crash(&mut self) {
        self.stop_immediately();
        self.start();
    }

    /// Copies a folder inside a stopped server's, as a file-level backup or restore does.
    pub fn copy(&self, from: &str, to: &str) {
        run(self.command("sh").args(["-c", r#"rm -rf "$1" && cp -a "$0" "$1""#, from, to]));
    }

    pub fn pgbouncer(postgres_port: u16) -> Self {
        Self::pgbouncer_with(postgres_port, 8)
    }

    pub fn pgbouncer_with(postgres_port: u16, sessions: u32) -> Self {
        let server = Self::new("TERM");
        let settings = format!(
            "[databases]\n* = host=127.0.0.1 port={postgres_port} user=postgres\n[pgbouncer]\nlisten_addr = 127.0.0.1\n\
             listen_port = {}\nunix_socket_dir =\nauth_type = any\npool_mode = transaction\ndefault_pool_size = {sessions}\n\
             server_round_robin = 1\n",
            server.port
        );
        std::fs::write(server.path("pgbouncer.ini"), settings).unwrap();
        server.launch("pgbouncer", &["pgbouncer.ini"])
    }

    pub fn nats() -> Self {
        let server = Self::new("KILL");
        let port = server.port.to_string();
        server.launch("nats-server", &["-a", "127.0.0.1", "-p", &port, "-js", "-sd", "data"])
    }

    /// A Kafka-protocol broker that keeps its topics in memory, so a restart loses them.
    pub fn nisshi() -> Self {
        let server = Self::new("KILL");
        let url = format!("tcp://127.0.0.1:{}", server.port);
        server.launch("nisshi", &["broker", "--listener-url", &url, "--advertised-listener-url", &url])
    }

    pub fn redis() -> Self {
        let server = Self::new("KILL");
        let port = server.port.to_string();
        server.launch("redis-server", &["--bind", "127.0.0.1", "--port", &port, "--save", ""])
    }

    pub fn postgres_url(&self, database: &str) -> String {
        format!("postgres://postgres@127.0.0.1:{}/{database}?sslmode=disable", self.port)
    }

    pub fn kafka_address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn nats_url(&self) -> String {
        format!("nats://127.0.0.1:{}", self.port)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.stop();
        let _ = self.sweeper.kill();
        let _ = self.sweeper.wait();
    }
}
