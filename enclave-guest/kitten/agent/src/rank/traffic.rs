//! Tells the job how many bytes its rank has encrypted.
//!
//! The rank counts them in a page that the agent maps for it, which costs it no system call. The agent reads the page
//! a few times a second, and once more when the rank ends, however it ends.

use std::time::{Duration, Instant};

use libc::{PROT_READ, PROT_WRITE};
use secmpi_proto::rank::Report;

use super::process::{Event, Rank};
use crate::files::Outcome;
use crate::pool::PAGE;

const REPORT_INTERVAL: Duration = Duration::from_millis(250);

impl Rank {
    /// The counter's address in the rank's memory. The first call maps it.
    pub(super) fn map_traffic_counter(&mut self) -> Outcome<u64> {
        if let Some(address) = self.traffic.address {
            return Ok(address);
        }
        let page = self.memory.find_room(PAGE as u64)?;
        self.memory.map(page.clone(), PROT_READ | PROT_WRITE)?;
        self.memory.write_words(page.start, &[0])?;
        self.traffic.address = Some(page.start);
        Ok(page.start)
    }

    /// `None` if there are none, or if the rank has unmapped its counter.
    fn unreported_bytes(&mut self) -> Option<u64> {
        let [count] = self.memory.read_words(self.traffic.address?).ok()?;
        count.checked_sub(self.traffic.reported).filter(|&bytes| bytes > 0)
    }

    pub(super) fn report_traffic_if_due(&mut self) {
        let Some(sealed) = self.unreported_bytes() else { return };
        let now = Instant::now();
        if now < self.traffic.next_report {
            return;
        }
        self.traffic.next_report = now + REPORT_INTERVAL;
        // If the channel is full, a later report includes these bytes.
        if self.tell(|_| Ok(Event::Report(Report::Stats { sealed }))).is_ok() {
            self.traffic.reported += sealed;
        }
    }

    /// When an idle VM must wake up to report, if there is anything to report.
    pub(super) fn time_of_next_traffic_report(&mut self) -> Option<Instant> {
        self.unreported_bytes().map(|_| self.traffic.next_report)
    }
}

impl Drop for Rank {
    fn drop(&mut self) {
        if let Some(sealed) = self.unreported_bytes()
            && let Some(place) = self.traffic.last_report.take()
        {
            place.send(Event::Report(Report::Stats { sealed }));
        }
    }
}
