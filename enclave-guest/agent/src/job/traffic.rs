//! How many bytes this node's ranks have encrypted with sectcp.
//!
//! Each rank counts in memory that it shares with the agent. So the total is up to date while the job runs, and stays
//! exact when a rank is killed.

use std::cell::{Cell, RefCell};
use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use secmpi_proto::rank::SharedCounter;
use tokio::io::Interest;
use tokio::net::UnixStream;

#[derive(Default)]
pub(crate) struct SectcpTraffic {
    connected_ranks: RefCell<Vec<Rc<SharedCounter>>>,
    /// The sum of the last counts of the ranks that have gone.
    of_departed_ranks: Cell<u64>,
}

/// Keeps one rank's counter in the total. Dropping it takes the rank's last count, and unmaps the counter.
#[must_use = "the rank is counted only until this is dropped"]
pub(crate) struct CountedRank<'a> {
    traffic: &'a SectcpTraffic,
    counter: Rc<SharedCounter>,
}

impl SectcpTraffic {
    /// Hands a new counter to the rank at the other end of `stream`. Keep the result until that connection ends.
    pub async fn hand_out_counter(&self, stream: &UnixStream) -> io::Result<CountedRank<'_>> {
        let counter = stream.async_io(Interest::WRITABLE, || SharedCounter::hand_out(stream.as_fd())).await?;
        let counter = Rc::new(counter);
        self.connected_ranks.borrow_mut().push(counter.clone());
        Ok(CountedRank { traffic: self, counter })
    }

    /// The total so far. A rank can write any number into its counter, so the sum saturates.
    pub fn bytes(&self) -> u64 {
        let ranks = self.connected_ranks.borrow();
        let counts = ranks.iter().map(|counter| counter.value().load(Relaxed));
        counts.fold(self.of_departed_ranks.get(), u64::saturating_add)
    }
}

impl Drop for CountedRank<'_> {
    fn drop(&mut self) {
        let last_count = self.counter.value().load(Relaxed);
        self.traffic.of_departed_ranks.update(|sum| sum.saturating_add(last_count));
        self.traffic.connected_ranks.borrow_mut().retain(|other| !Rc::ptr_eq(other, &self.counter));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn the_total_has_each_rank_once_whether_it_runs_or_has_gone() {
        let traffic = SectcpTraffic::default();
        let mut ranks = Vec::new();
        for bytes in [100, 20, 3] {
            let (agent_end, rank_end) = UnixStream::pair().unwrap();
            ranks.push(traffic.hand_out_counter(&agent_end).await.unwrap());
            SharedCounter::receive(rank_end.as_fd()).unwrap().value().fetch_add(bytes, Relaxed);
        }
        assert_eq!(traffic.bytes(), 123);
        ranks.truncate(1);
        assert_eq!(traffic.bytes(), 123);
        assert_eq!(traffic.connected_ranks.borrow().len(), 1);
    }
}
