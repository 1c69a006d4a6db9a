//! A mock of S3 on loopback, with one bucket, `bucket`. Its lists have two keys a page, and it can be made unreliable.

use std::collections::{BTreeMap, HashMap};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

#[derive(Default)]
pub struct State {
    pub objects: BTreeMap<String, Vec<u8>>,
    /// Every fifth request then fails, in turn with 503, with 500, and with half a reply after it has taken effect.
    pub is_unreliable: bool,
    pub is_full: bool,
    pub faults: usize,
    pub later_pages: usize,
    requests: usize,
}

pub struct S3 {
    endpoint: String,
    state: Arc<Mutex<State>>,
}

impl S3 {
    pub fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mock = Self { endpoint: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let state = mock.state.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let state = state.clone();
                std::thread::spawn(move || serve(stream, &state));
            }
        });
        mock
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    /// Gives a command the endpoint and the credentials.
    pub fn adopt(&self, mut command: Command) -> Command {
        command.env("AWS_ENDPOINT_URL", &self.endpoint);
        command.env("AWS_ACCESS_KEY_ID", "owner").env("AWS_SECRET_ACCESS_KEY", "s3-secret");
        command
    }
}

fn decode(text: &str) -> String {
    let mut parts = text.split('%');
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend(part[2..].bytes());
    }
    String::from_utf8(bytes).unwrap()
}

fn error(status: u16, code: &str) -> (u16, Vec<u8>) {
    (status, format!("<Error><Code>{code}</Code></Error>").into())
}

fn serve(mut output: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let mut input = BufReader::new(output.try_clone()?);
    loop {
        let head: Vec<_> = input.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let Some(request) = head.first() else { return Ok(()) };
        let header = |name: &str| head.iter().find_map(|line| Some(line.to_lowercase().strip_prefix(name)?.to_owned()));
        let mut body = vec![0; header("content-length: ").map_or(0, |length| length.parse().unwrap())];
        input.read_exact(&mut body)?;

        let mut state = state.lock().unwrap();
        state.requests += 1;
        let fault = (state.is_unreliable && state.requests.is_multiple_of(5)).then_some(state.faults % 3);
        state.faults += usize::from(fault.is_some());
        let (status, body) = match fault {
            Some(0) => error(503, "SlowDown"),
            Some(1) => error(500, "InternalError"),
            _ => state.answer(request, header("range: bytes="), body),
        };
        drop(state);
        let reply = [format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n\r\n", body.len()).into(), body].concat();
        if fault == Some(2) {
            return output.write_all(&reply[..reply.len() / 2]);
        }
        output.write_all(&reply)?;
    }
}

impl State {
    fn answer(&mut self, request: &str, range: Option<String>, body: Vec<u8>) -> (u16, Vec<u8>) {
        let [method, target, _] = request.split(' ').collect::<Vec<_>>()[..] else { return error(400, "BadRequest") };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        let query: HashMap<_, _> = pairs.map(|(name, value)| (name, decode(value))).collect();
        if !query.get("X-Amz-Credential").is_some_and(|credential| credential.starts_with("owner/")) {
            return error(403, "InvalidAccessKeyId");
        }
        let Some(key) = path.strip_prefix("/bucket/").map(decode) else { return error(404, "NoSuchBucket") };
        match (method, self.objects.get(&key), range) {
            ("GET", ..) if key.is_empty() => (200, self.list(&query["prefix"], query.get("continuation-token")).into()),
            ("GET", None, _) => error(404, "NoSuchKey"),
            ("GET", Some(object), None) => (200, object.clone()),
            ("GET", Some(object), Some(range)) => {
                let (first, last) = range.split_once('-').unwrap();
                let part = object.get(first.parse().unwrap()..object.len().min(last.parse::<usize>().unwrap() + 1));
                part.filter(|part| !part.is_empty()).map_or(error(416, "InvalidRange"), |part| (206, part.into()))
            }
            ("PUT", ..) if self.is_full => error(507, "InsufficientStorage"),
            ("PUT", ..) => {
                self.objects.insert(key, body);
                (200, Vec::new())
            }
            _ => {
                self.objects.remove(&key);
                (204, Vec::new())
            }
        }
    }

    fn list(&mut self, prefix: &str, after: Option<&String>) -> String {
        self.later_pages += usize::from(after.is_some());
        let rest: Vec<_> =
            self.objects.iter().filter(|(key, _)| key.starts_with(prefix) && Some(*key) > after).collect();
        let mut xml = String::from(r#"<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">"#);
        for (key, object) in rest.iter().take(2) {
            xml += &format!("<Contents><Key>{key}</Key><Size>{}</Size></Contents>", object.len());
        }
        if rest.len() > 2 {
            xml += &format!("<NextContinuationToken>{}</NextContinuationToken>", rest[1].0);
        }
        xml + &format!("<IsTruncated>{}</IsTruncated></ListBucketResult>", rest.len() > 2)
    }
}
