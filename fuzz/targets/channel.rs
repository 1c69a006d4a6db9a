//! The streams between launcher and agent, fed by an owner that has proved its key and then sends any frames.
#![no_main]

use std::sync::Arc;

use arbitrary::Arbitrary;
use secmpi_fuzz::key;
use secmpi_proto::control::{ALPN, Request};
use secmpi_wire::tls;
use tokio::io::AsyncWriteExt;

#[derive(Arbitrary, Debug)]
enum Step {
    Frame {
        kind: u8,
        stream: u8,
        number: u32,
    },
    Data {
        stream: u8,
        bytes: Vec<u8>,
    },
    Raw(Vec<u8>),
    /// Lets the other end catch up.
    Pause,
}

impl Step {
    fn encode(&self) -> Vec<u8> {
        let header =
            |kind: u8, stream: u8, number: u32| [&[kind, stream % 4, 0, 0, 0][..], &number.to_le_bytes()].concat();
        match self {
            Self::Frame { kind, stream, number } => header(kind % 8, *stream, *number),
            Self::Data { stream, bytes } => [&header(1, *stream, bytes.len() as u32)[..], bytes].concat(),
            Self::Raw(bytes) => bytes.clone(),
            Self::Pause => Vec::new(),
        }
    }
}

async fn run(steps: Vec<Step>) {
    let (near, far) = tokio::io::duplex(1 << 20);
    let connector = tokio_rustls::TlsConnector::from(tls::client_config(Arc::new(key(0)), ALPN, |_| true));
    let agent = secmpi_channel::accept(far, Arc::new(key(1)), |_| true);
    let (owner, agent) = tokio::join!(connector.connect(tls::server_name(), near), agent);
    let (mut owner, mut agent) = (owner.unwrap(), agent.unwrap());

    let serve = async {
        let mut handlers = tokio::task::JoinSet::new();
        while let Some(mut stream) = agent.incoming.recv().await {
            handlers.spawn(async move {
                while let Ok(request) = secmpi_channel::receive::<Request>(&mut stream).await {
                    let _ = secmpi_channel::send(&mut stream, &request).await;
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
                tokio::time::sleep(std::time::Duration::from_millis(1)).await;
            }
        }
    };
    // The clock is simulated, so this passes only when every task waits for something that cannot come.
    let ended = tokio::time::timeout(10 * secmpi_channel::SILENCE_LIMIT, async { tokio::join!(serve, send) }).await;
    ended.expect("a stream outlived its connection");
}

libfuzzer_sys::fuzz_target!(|steps: Vec<Step>| {
    tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap()
        .block_on(run(steps));
});
