//! Sessions over a network that the test breaks, on a simulated clock.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::FutureExt;
use secmpi_proto::control::{Request, SendInput};
use secmpi_proto::frame;
use secmpi_proto::liveness::Loss;
use secmpi_proto::session::{ALPN, Hello, MAX_MESSAGE, Opening, Record, Retirement, SessionKind, Welcome};
use secmpi_session::{Connection, Pipe, Sessions, WINDOW, expect_key};
use secmpi_wire::{SigningKey, tls};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, sleep};

const PATIENCE: u32 = 600;

#[derive(Clone, Copy, PartialEq)]
enum Weather {
    Fine,
    /// Nothing passes, and nobody is told.
    Silent,
    /// Connections are closed, and new ones refused.
    Refusing,
    /// New connections are refused, and old ones hear nothing.
    Rejecting,
    /// Each connection is closed after so many bytes in one direction.
    Cutting(usize),
    Altering,
}

#[derive(Clone)]
struct Network {
    weather: watch::Sender<Weather>,
    server_key: Arc<Mutex<Arc<SigningKey>>>,
    sessions: Sessions,
    begun: mpsc::UnboundedSender<Pipe>,
}

fn key() -> Arc<SigningKey> {
    Arc::new(SigningKey::generate().unwrap())
}

fn out_of_patience() -> Loss {
    Loss::Unreachable(format!("no answer for {PATIENCE} s"))
}

impl Network {
    fn new() -> (Self, mpsc::UnboundedReceiver<Pipe>) {
        let (begun, arrivals) = mpsc::unbounded_channel();
        let (weather, server_key) = (watch::Sender::new(Weather::Fine), Arc::new(Mutex::new(key())));
        (Self { weather, server_key, sessions: Sessions::default(), begun }, arrivals)
    }

    fn connect(&self) -> DuplexStream {
        let ((near, one), (other, far), this) = (duplex(1 << 16), duplex(1 << 16), self.clone());
        let weather = self.weather.subscribe();
        tokio::spawn(async move {
            let ((from_one, to_one), (from_other, to_other)) = (tokio::io::split(one), tokio::io::split(other));
            tokio::select! {
                _ = pass(from_one, to_other, weather.clone()) => {}
                _ = pass(from_other, to_one, weather) => {}
            }
        });
        tokio::spawn(async move {
            let key = this.server_key.lock().unwrap().clone();
            let admitted = this.sessions.admit(secmpi_session::accept(far, key, |_| true).await?).await?;
            Ok::<_, Loss>(admitted.map(|(_, pipe)| this.begun.send(pipe).is_ok()))
        });
        near
    }

    async fn session() -> (Self, Pipe, Pipe) {
        let (network, mut arrivals) = Self::new();
        let (this, own, server) = (network.clone(), key(), network.server_key.lock().unwrap().public());
        let dial = move || {
            let (this, own) = (this.clone(), own.clone());
            async move {
                let weather = *this.weather.borrow();
                match weather {
                    Weather::Silent => Err(Loss::Unreachable("no route".into())),
                    Weather::Refusing | Weather::Rejecting => Err(Loss::Unreachable("refused".into())),
                    _ => expect_key(secmpi_session::connect(this.connect(), own, |_| true).await?, server).await,
                }
            }
            .boxed()
        };
        let client = secmpi_session::dial(SessionKind::Streams, PATIENCE, None, dial);
        client.until_up().await.unwrap();
        (network, client, arrivals.recv().await.unwrap())
    }

    /// A client that has proved `own`, says `hello`, and then whatever the test likes.
    async fn raw(&self, own: Arc<SigningKey>, hello: &Hello) -> (impl AsyncWriteExt + Unpin + use<>, Option<Welcome>) {
        let connector = tokio_rustls::TlsConnector::from(tls::client_config(own, ALPN, |_| true));
        let mut stream = connector.connect(tls::server_name(), self.connect()).await.unwrap();
        frame::send(&mut stream, &Opening::Hello(hello.clone())).await.unwrap();
        let welcome = frame::receive(&mut stream).await.ok();
        (stream, welcome)
    }
}

async fn pass(
    mut from: impl AsyncReadExt + Unpin,
    mut to: impl AsyncWriteExt + Unpin,
    mut weather: watch::Receiver<Weather>,
) -> Option<()> {
    let (mut buffer, mut passed) = ([0; 5000], 0);
    loop {
        let length = from.read(&mut buffer).await.ok().filter(|&length| length > 0)?;
        let now = *weather.wait_for(|now| !matches!(now, Weather::Silent | Weather::Rejecting)).await.ok()?;
        passed += length;
        match now {
            Weather::Refusing => return None,
            Weather::Cutting(limit) if passed > limit => return None,
            Weather::Altering => buffer[length - 1] ^= 1,
            _ => {}
        }
        to.write_all(&buffer[..length]).await.ok()?;
    }
}

async fn exchange(client: &Pipe, server: &Pipe) {
    for (from, to) in [(client, server), (server, client)] {
        assert!(from.try_send("word".into()));
        assert_eq!(to.receive().await.unwrap(), "word");
    }
}

#[tokio::test(start_paused = true)]
async fn streams_lose_and_repeat_no_byte_however_often_the_connection_is_cut() {
    let (network, client, server) = Network::session().await;
    network.weather.send_replace(Weather::Cutting(333_333));
    let ((connection, _), (_, mut incoming)) = (Connection::client(client), Connection::server(server));
    tokio::spawn(async move {
        let mut stream = incoming.recv().await.unwrap();
        frame::receive::<Request>(&mut stream).await.unwrap();
        secmpi_session::reply::<SendInput>(&mut stream, Ok(())).await.unwrap();
        let (mut from, mut to) = tokio::io::split(stream);
        tokio::io::copy(&mut from, &mut to).await.unwrap();
    });
    let (mut from, mut to) = tokio::io::split(connection.open(SendInput).await.unwrap());
    let (sent, mut echoed) = (Vec::from_iter((0..1u32 << 20).flat_map(u32::to_le_bytes)), Vec::new());
    let send = async { to.write_all(&sent).await.and(to.shutdown().await) };
    tokio::try_join!(send, from.read_to_end(&mut echoed)).unwrap();
    assert!(echoed == sent && connection.pipe.outages() > 10);
}

#[tokio::test(start_paused = true)]
async fn an_outage_is_reported_within_30_s_and_waited_out() {
    for weather in [Weather::Silent, Weather::Rejecting, Weather::Refusing] {
        let (network, client, server) = Network::session().await;
        let (reports, began, watched) = (Arc::new(Mutex::new(Vec::new())), Instant::now(), server.clone());
        let log = reports.clone();
        tokio::spawn(async move {
            watched.report_outages(|silent| log.lock().unwrap().push((silent, began.elapsed()))).await
        });
        network.weather.send_replace(weather);
        assert!(client.try_send("during".into()));
        sleep(Duration::from_secs(590)).await;
        network.weather.send_replace(Weather::Fine);
        assert_eq!(server.receive().await.unwrap(), "during");
        exchange(&client, &server).await;
        sleep(Duration::from_secs(1)).await;
        assert!(matches!(reports.lock().unwrap()[..], [(true, when), (false, _)] if when.as_secs() < 30));
    }
}

#[tokio::test(start_paused = true)]
async fn patience_has_an_end_and_that_is_not_a_failed_authentication() {
    let (network, client, server) = Network::session().await;
    network.weather.send_replace(Weather::Silent);
    assert_eq!([client.until_lost().await, server.until_lost().await], [(); 2].map(|()| out_of_patience()));
    assert!(!client.try_send("late".into()));
}

#[tokio::test(start_paused = true)]
async fn refusals_are_no_proof_that_a_peer_is_gone() {
    let (network, client, _server) = Network::session().await;
    let began = Instant::now();
    network.weather.send_replace(Weather::Refusing);
    assert_eq!(client.until_lost().await, out_of_patience());
    assert!(began.elapsed().as_secs() >= PATIENCE.into());
}

/// Another key answers when the client next connects. Its server has retired the keys that `retire` names.
async fn after_a_change_of_key(retire: impl Fn(Arc<SigningKey>) -> Arc<SigningKey>) -> Loss {
    let (network, client, server) = Network::session().await;
    let old_key = std::mem::replace(&mut *network.server_key.lock().unwrap(), key());
    network.sessions.retirements.add(&retire(old_key));
    network.weather.send_replace(Weather::Cutting(20_000));
    client.try_send(vec![0; 30_000].into());
    let loss = client.until_lost().await;
    server.until_lost().await;
    assert_eq!(server.receive().await, None, "the session went on with another key");
    loss
}

#[tokio::test(start_paused = true)]
async fn another_key_ends_a_session_only_with_the_old_keys_signature() {
    assert_eq!(after_a_change_of_key(|old| old).await, Loss::Gone("its agent has erased the job".into()));
    assert_eq!(after_a_change_of_key(|_| key()).await, out_of_patience());
}

#[tokio::test(start_paused = true)]
async fn a_retirement_that_another_key_has_signed_is_refused() {
    let (near, far) = duplex(1 << 16);
    let expected = key().public();
    let impostor = async {
        let own = key();
        let acceptor = tokio_rustls::TlsAcceptor::from(tls::server_config(own.clone(), ALPN, |_| true));
        let mut stream = acceptor.accept(far).await.unwrap();
        let _: Opening = frame::receive(&mut stream).await.unwrap();
        frame::send(&mut stream, &Some(Retirement(own.sign("key retirement", &expected.0)))).await.unwrap();
        stream
    };
    let owner = async { expect_key(secmpi_session::connect(near, key(), |_| true).await?, expected).await };
    assert!(matches!(tokio::join!(owner, impostor).0, Err(Loss::Unreachable(_))));
}

#[tokio::test(start_paused = true)]
async fn a_session_resumes_neither_for_another_client_nor_on_an_earlier_attempt() {
    let ((network, mut arrivals), own) = (Network::new(), key());
    let first = Hello { session: [7; 16], kind: SessionKind::Streams, patience: PATIENCE, attempt: 5, received: None };
    let _held = network.raw(own.clone(), &first).await;
    let again = Hello { attempt: 6, received: Some(0), ..first };
    assert!(matches!(network.raw(key(), &again).await.1, Some(Welcome::Unknown)));
    assert!(network.raw(own.clone(), &Hello { attempt: 4, ..again }).await.1.is_none());
    assert!(arrivals.recv().await.unwrap().is_up());
    assert!(matches!(network.raw(own, &again).await.1, Some(Welcome::Received(0))));
    assert!(arrivals.is_empty());
}

#[tokio::test(start_paused = true)]
async fn an_altered_byte_ends_the_session_and_is_not_passed_on() {
    let (network, client, server) = Network::session().await;
    exchange(&client, &server).await;
    network.weather.send_replace(Weather::Altering);
    client.try_send("word".into());
    assert!(matches!(server.until_lost().await, Loss::Untrusted(why) if why.contains("authentication failed")));
    assert_eq!(server.receive().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_slow_reader_stops_its_sender_and_is_not_silent() {
    let (_network, client, server) = Network::session().await;
    let fill =
        || std::iter::from_fn(|| client.try_send(vec![0; MAX_MESSAGE].into()).then_some(MAX_MESSAGE)).sum::<usize>();
    assert!(fill() <= WINDOW + MAX_MESSAGE);
    sleep(Duration::from_secs(2 * u64::from(PATIENCE))).await;
    assert_eq!((fill(), client.outages()), (0, 0));
    server.receive().await.unwrap();
    sleep(Duration::from_secs(3)).await;
    assert_eq!(fill(), MAX_MESSAGE);
}

#[tokio::test(start_paused = true)]
async fn what_was_sent_before_a_farewell_arrives() {
    let (_network, client, server) = Network::session().await;
    client.try_send("last".into());
    client.close("done");
    assert_eq!(
        (server.receive().await.unwrap(), server.until_lost().await),
        ("last".into(), Loss::Closed("done".into()))
    );
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_ignores_the_limits_is_dropped() {
    let full = [frame::encode(&Record::Message(MAX_MESSAGE as u32)), vec![0; MAX_MESSAGE]].concat();
    for (bytes, what) in [
        (frame::encode(&Record::Message(MAX_MESSAGE as u32 + 1)), "too long a message"),
        (frame::encode(&Record::Consumed(1)), "a wrong count"),
        (full.repeat(WINDOW / MAX_MESSAGE + 2), "more than its window"),
    ] {
        let (network, mut arrivals) = Network::new();
        let hello =
            Hello { session: [7; 16], kind: SessionKind::Streams, patience: PATIENCE, attempt: 1, received: None };
        let (mut stream, _) = network.raw(key(), &hello).await;
        let _ = stream.write_all(&bytes).await.and(stream.flush().await);
        assert_eq!(arrivals.recv().await.unwrap().until_lost().await, Loss::Untrusted(format!("the peer sent {what}")));
    }
}
