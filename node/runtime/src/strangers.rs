//! The connections that have not yet proved a key, and which of them gives way when there are too many.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

use tokio::task::AbortHandle;

/// Whether a connection has sent anything.
pub(crate) type HasSpoken = Rc<Cell<bool>>;

/// Oldest first.
#[derive(Default)]
pub(crate) struct Strangers(RefCell<VecDeque<(AbortHandle, HasSpoken)>>);

impl Strangers {
    /// `task` ends when the connection is admitted or refused.
    pub fn add(&self, task: AbortHandle, has_spoken: HasSpoken) {
        self.0.borrow_mut().push_back((task, has_spoken));
    }

    /// Leaves fewer than `limit`. A newcomer is never turned away, so strangers cannot lock an owner out.
    pub fn make_room(&self, limit: usize) {
        self.0.borrow_mut().retain(|(task, _)| !task.is_finished());
        while self.0.borrow().len() >= limit.max(1) {
            self.drop_one();
        }
    }

    /// Drops the oldest. If most have sent nothing, it is the oldest of those, so that idle connections displace no
    /// handshake. If few have, they are likely to be newcomers whose first bytes are on their way.
    pub fn drop_one(&self) {
        let mut all = self.0.borrow_mut();
        let is_silent = |(_, has_spoken): &(AbortHandle, HasSpoken)| !has_spoken.get();
        let most_are_silent = 2 * all.iter().filter(|stranger| is_silent(stranger)).count() > all.len();
        let oldest = all.iter().position(|stranger| !most_are_silent || is_silent(stranger));
        if let Some((task, _)) = oldest.and_then(|index| all.remove(index)) {
            task.abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 8;

    fn arrive(strangers: &Strangers, has_spoken: bool) -> tokio::task::Id {
        strangers.make_room(LIMIT);
        let task = tokio::spawn(std::future::pending::<()>());
        strangers.add(task.abort_handle(), Rc::new(Cell::new(has_spoken)));
        assert!(strangers.0.borrow().len() <= LIMIT);
        task.id()
    }

    fn is_kept(strangers: &Strangers, id: tokio::task::Id) -> bool {
        strangers.0.borrow().iter().any(|(task, _)| task.id() == id)
    }

    #[tokio::test]
    async fn idle_connections_displace_no_handshake() {
        let strangers = Strangers::default();
        let handshake = arrive(&strangers, true);
        let idle = Vec::from_iter((0..100).map(|_| arrive(&strangers, false)));
        assert!(is_kept(&strangers, handshake) && !is_kept(&strangers, idle[0]));
    }

    #[tokio::test]
    async fn stalled_handshakes_give_way_to_a_newcomer_that_has_not_spoken_yet() {
        let strangers = Strangers::default();
        let stalled = Vec::from_iter((0..LIMIT).map(|_| arrive(&strangers, true)));
        let newcomer = arrive(&strangers, false);
        for _ in 1..LIMIT {
            arrive(&strangers, true);
        }
        assert!(is_kept(&strangers, newcomer) && !is_kept(&strangers, stalled[0]));
    }
}
