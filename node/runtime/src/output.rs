//! Sending the program's kept output to one of the owner's commands.

use std::cell::RefCell;
use std::collections::VecDeque;

use anyhow::Result;
use secmpi_node::CommandId;
use secmpi_proto::control::Follow;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::stdio::LogEntry;
use secmpi_session::{Stream, reply};

use crate::job::Job;

/// Counts a command among the output's readers for as long as this lives.
struct Registration<'a, L> {
    job: &'a Job<L>,
    reader: CommandId,
}

impl<L> Drop for Registration<'_, L> {
    fn drop(&mut self) {
        self.job.output.send_modify(|log| log.remove_reader(self.reader));
    }
}

/// Sends the output, and learns what was shown, until the command closes the stream.
pub(crate) async fn follow<L: 'static>(
    job: &Job<L>,
    reader: CommandId,
    from: Follow,
    mut stream: Stream,
) -> Result<()> {
    let mut cursor = None;
    job.output.send_modify(|log| cursor = Some(log.add_reader(reader, from)));
    let mut cursor = cursor.expect("the closure has run");
    let _registration = Registration { job, reader };
    reply::<Follow>(&mut stream, Ok(())).await?;

    let (mut from_owner, mut to_owner) = tokio::io::split(stream);
    // The position after each piece that was sent, and is not yet acknowledged.
    let in_flight = RefCell::new(VecDeque::new());
    let send_entries = async {
        let mut changes = job.output.subscribe();
        loop {
            let next = changes.borrow_and_update().read(&mut cursor);
            let Some(entry) = next else {
                changes.changed().await?;
                continue;
            };
            if matches!(entry, LogEntry::Stdout(_) | LogEntry::Stderr(_)) {
                in_flight.borrow_mut().push_back(cursor.position());
            }
            send(&mut to_owner, &entry).await?;
            if matches!(entry, LogEntry::End) {
                return anyhow::Ok(());
            }
        }
    };
    let count_acknowledgements = async {
        while receive::<()>(&mut from_owner).await.is_ok()
            && let Some(position) = in_flight.borrow_mut().pop_front()
        {
            let is_driver = job.machine().driver() == Some(reader);
            job.output.send_modify(|log| log.acknowledge(reader, position, is_driver));
        }
    };
    // What the command said before it left is counted first.
    tokio::select! {
        biased;
        () = count_acknowledgements => Ok(()),
        Err(error) = send_entries => Err(error),
    }
}
