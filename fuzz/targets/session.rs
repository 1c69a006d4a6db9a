//! A session between owner and agent, fed by an owner that has proved its key and then sends any records.
#![no_main]

use std::sync::Arc;
use std::time::Duration;

use arbitrary::Arbitrary;
use secmpi_fuzz::key;
use secmpi_proto::control::Request;
use secmpi_proto::frame;
use secmpi_proto::session::{ALPN, Hello, Opening, Record, SessionKind};
use secmpi_session::{Connection, Sessions};
use secmpi_wire::tls;
use tokio::io::AsyncWriteExt;

const PATIENCE: u32 = 20;

#[derive(Arbitrary, Debug)]
enum Step {
    /// A frame of yamux, in a message of its own.
    Frame {
        kind: u8,
        flags: u8,
        stream: u8,
        number: Option<u32>,
        bytes: Vec<u8>,
    },
    Consumed(u8),
    Raw(Vec<u8>),
    /// Lets the other end catch up.
    Pause,
}

impl Step {
    fn encode(&self) -> Vec<u8> {
        match self {
            Self::Frame { kind, flags, stream, number, bytes } => {
                let number = number.unwrap_or(bytes.len() as u32).to_be_bytes();
                let message = [&[0, kind % 4, 0, flags % 16, 0, 0, 0, stream % 4][..], &number, bytes].concat();
                [frame::encode(&Record::Message(message.len() as u32)), message].concat()
            }
            Self::Consumed(count) => frame::encode(&Record::Consumed((*count).into())),
            Self::Raw(bytes) => bytes.clone(),
            Self::Pause => Vec::new(),
        }
    }
}

async fn run(steps: Vec<Step>) {
    let (near, far) = tokio::io::duplex(1 << 20);
    let connector = tokio_rustls::TlsConnector::from(tls::client_config(Arc::new(key(0)), ALPN, |_| true));
    let agent = secmpi_session::accept(far, Arc::new(key(1)), |_| true);
    let (owner, agent) = tokio::join!(connector.connect(tls::server_name(), near), agent);
    let (mut owner, sessions) = (owner.unwrap(), Sessions::default());
    let hello = Hello { session: [0; 16], kind: SessionKind::Streams, patience: PATIENCE, attempt: 1, received: None };
    frame::send(&mut owner, &Opening::Hello(hello)).await.unwrap();
    let (_, pipe) = sessions.admit(agent.unwrap()).await.unwrap().unwrap();
    let (_connection, mut incoming) = Connection::server(pipe);

    let serve = async {
        let mut handlers = tokio::task::JoinSet::new();
        while let Some(mut stream) = incoming.recv().await {
            handlers.spawn(async move {
                while let Ok(request) = frame::receive::<Request>(&mut stream).await {
                    let _ = frame::send(&mut stream, &request).await;
                }
            });
        }
        handlers.join_all().await;
    };
    let send = async move {
        for step in steps {
            let _ = owner.write_all(&step.encode()).await;
            let _ = owner.flush().await;
            if matches!(step, Step::Pause) {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    };
    // The clock is simulated, so this passes only when every task waits for something that cannot come.
    let ended = tokio::time::timeout(Duration::from_secs(10) * PATIENCE, async { tokio::join!(serve, send) }).await;
    ended.expect("a stream outlived its session");
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(run(steps));
});
