//! A session of packets lends each of its connections to its user, who sends sectcp records on it.
//!
//! The session still makes the connections and judges the peer's liveness. It keeps no message and resends none.

use std::future::poll_fn;
use std::task::Poll;

use secmpi_proto::liveness::{FailureDetector, Loss};
use secmpi_wire::handshake::HandshakeError;
use secmpi_wire::record::{Opener, Sealer};
use secmpi_wire::{JobId, Suite, packet_keys};
use tokio::sync::oneshot;
use tokio_rustls::TlsStream;

use crate::buffered::Io;
use crate::pipe::{Loan, Pipe};
use crate::tls::Carrier;

/// A connection that has left TLS behind.
pub struct RecordStream {
    pub stream: Box<dyn Io>,
    pub sealer: Sealer,
    pub opener: Opener,
    /// The client sends first. Anything that the server sent before could end up in the client's TLS buffers.
    pub is_client: bool,
}

impl Carrier {
    pub fn into_records(self, job: JobId, suite: Suite) -> Result<RecordStream, HandshakeError> {
        let (stream, keys, is_client) = match *self.stream {
            TlsStream::Client(stream) => {
                let (stream, connection) = stream.into_inner();
                (stream, packet_keys(&connection, true, job, suite), true)
            }
            TlsStream::Server(stream) => {
                let (stream, connection) = stream.into_inner();
                (stream, packet_keys(&connection, false, job, suite), false)
            }
        };
        let (sealer, opener) = keys?;
        Ok(RecordStream { stream: stream.into_inner(), sealer, opener, is_client })
    }
}

/// Returns when the user has no more use for the connection. Cancelling this takes the connection back.
pub(crate) async fn lend(pipe: &Pipe, carrier: Carrier) {
    pipe.heard();
    let (lender, returned) = oneshot::channel();
    let borrower = {
        let mut state = pipe.state();
        state.loan = Some(Loan { carrier, lender });
        state.receiver.take()
    };
    if let Some(borrower) = borrower {
        borrower.wake();
    }
    // Nothing is ever sent, so this waits for the sender to be dropped.
    let _ = returned.await;
    pipe.observe(FailureDetector::disconnected);
}

impl Pipe {
    /// The next connection of a session of packets, or why there will be none. Only one task may wait.
    pub async fn borrow_connection(&self) -> Result<Loan, Loss> {
        poll_fn(|context| {
            let mut state = self.state();
            if let Some(loan) = state.loan.take() {
                return Poll::Ready(Ok(loan));
            }
            state.receiver = Some(context.waker().clone());
            self.loss().map_or(Poll::Pending, |loss| Poll::Ready(Err(loss)))
        })
        .await
    }

    /// Notes that an authenticated record has arrived.
    pub fn heard(&self) {
        self.observe(FailureDetector::heard);
    }
}
