//! The end of sessions that waits for their connections.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};

use secmpi_proto::frame;
use secmpi_proto::liveness::{FailureDetector, Loss};
use secmpi_proto::session::{Opening, SessionKind, Welcome};
use secmpi_wire::PublicKey;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::pipe::Pipe;
use crate::records;
use crate::retirement::Retirements;
use crate::tls::{Carrier, classify};

/// A session is known by its client's key too, so no other client can take it over.
type Name = (PublicKey, [u8; 16]);

/// The living sessions of one server.
#[derive(Clone, Default)]
pub struct Sessions {
    living: Arc<Mutex<HashMap<Name, Waiting>>>,
    pub retirements: Retirements,
}

struct Waiting {
    attempt: u64,
    /// Each with the number of messages that the client has received.
    carriers: UnboundedSender<(Carrier, u64)>,
}

impl Sessions {
    /// Returns the session that a connection begins, or `None` if it resumes one or only asks a question.
    pub async fn admit(&self, mut carrier: Carrier) -> Result<Option<(SessionKind, Pipe)>, Loss> {
        let hello = match frame::receive(&mut carrier.stream).await.map_err(classify)? {
            Opening::Hello(hello) => hello,
            Opening::AskForRetirement(key) => {
                frame::send(&mut carrier.stream, &self.retirements.find(key)).await.map_err(classify)?;
                return Ok(None);
            }
        };
        let name = (carrier.peer, hello.session);
        if let Some(waiting) = self.lock().get_mut(&name) {
            if hello.attempt > waiting.attempt {
                waiting.attempt = hello.attempt;
                let _ = waiting.carriers.send((carrier, hello.received.unwrap_or(0)));
            }
            return Ok(None);
        }
        if hello.received.is_some() {
            frame::send(&mut carrier.stream, &Welcome::Unknown).await.map_err(classify)?;
            return Ok(None);
        }
        let pipe = Pipe::new(hello.kind, hello.patience);
        let (carriers, arrivals) = unbounded_channel();
        pipe.observe(FailureDetector::heard);
        self.lock().insert(name, Waiting { attempt: hello.attempt, carriers });
        records::spawn(&pipe, connections(pipe.clone(), carrier, arrivals));
        let (this, ending) = (self.clone(), pipe.clone());
        tokio::spawn(async move {
            ending.until_lost().await;
            this.lock().remove(&name);
        });
        Ok(Some((hello.kind, pipe)))
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Name, Waiting>> {
        self.living.lock().expect("nothing panics while it holds the sessions")
    }
}

async fn connections(pipe: Pipe, first: Carrier, mut arrivals: UnboundedReceiver<(Carrier, u64)>) {
    let mut next = Some((first, 0));
    while let Some((mut carrier, received)) = next {
        let serve = async {
            let welcome = Welcome::Received(pipe.state().incoming.total());
            // A connection that cannot take this fails again at once.
            let _ = frame::send(&mut carrier.stream, &welcome).await;
            records::carry(&pipe, carrier, received).await;
        };
        let newer = tokio::select! {
            () = serve => None,
            Some(newer) = arrivals.recv() => Some(newer),
        };
        next = if newer.is_some() { newer } else { arrivals.recv().await };
    }
}
