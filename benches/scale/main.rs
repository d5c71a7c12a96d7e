//! How time, memory and the database's load grow. Linux only. An argument, `growth` or
//! `followers`, runs one half.

#[path = "../support/cpu.rs"]
mod cpu;
mod followers;
mod growth;
#[path = "../../tests/support/servers.rs"]
mod servers;

fn main() {
    let half = std::env::args().skip(1).find(|argument| !argument.starts_with('-'));
    if half.as_deref() != Some("followers") {
        growth::measure();
    }
    if half.as_deref() != Some("growth") {
        tokio::runtime::Runtime::new().unwrap().block_on(followers::measure());
    }
}
