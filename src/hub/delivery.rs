//! The one path that every commit takes, this process's own and followed ones alike.
//!
//! A commit has a [`Delivery`] for each receiver that it concerns, decoded beforehand. All of them
//! are applied before any is announced. So whoever hears of a commit from one store finds it in
//! every other store that it changed.

/// One receiver's share of one commit. Neither step may fail or wait.
pub(crate) trait Delivery: Send {
    /// Brings caches up to date, and tells nobody.
    fn apply(&mut self) {}

    /// Wakes watches and subscribers.
    fn announce(&mut self) {}
}

pub(crate) fn deliver(commit: &mut [impl Delivery]) {
    commit.iter_mut().for_each(Delivery::apply);
    commit.iter_mut().for_each(Delivery::announce);
}

impl Delivery for Box<dyn Delivery> {
    fn apply(&mut self) {
        (**self).apply();
    }

    fn announce(&mut self) {
        (**self).announce();
    }
}

impl<A: Delivery, B: Delivery> Delivery for (A, B) {
    fn apply(&mut self) {
        self.0.apply();
        self.1.apply();
    }

    fn announce(&mut self) {
        self.0.announce();
        self.1.announce();
    }
}
