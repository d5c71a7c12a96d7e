//! What a child says to the supervisor.

pub fn report(what: &str, count: u64) {
    if count > 0 {
        println!("{count} {what}");
    }
}
