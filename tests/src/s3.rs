//! A mock of S3 on loopback, with one bucket, `bucket` or `tenant:bucket`. Its lists have two keys a page.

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
    /// The most bytes that it holds.
    capacity: Option<usize>,
    /// The attribute of a list's root element, if it is not Amazon's.
    pub namespace: Option<&'static str>,
    /// A request for an absent key gets 403, as it does from those who may not list the whole bucket.
    pub hides_absence: bool,
    /// A key that may be listed but not read.
    pub forbidden: Option<String>,
    /// An access key that works besides `owner`. While there is one, any other has expired.
    pub temporary_key: Option<String>,
    /// How many requests have come with each access key.
    pub uses: HashMap<String, usize>,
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

    pub fn endpoint(&self) -> &str {
        &self.endpoint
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
    fn size(&self) -> usize {
        self.objects.values().map(Vec::len).sum()
    }

    /// Leaves it no byte free.
    pub fn fill(&mut self) {
        self.capacity = Some(self.size());
    }

    fn answer(&mut self, request: &str, range: Option<String>, body: Vec<u8>) -> (u16, Vec<u8>) {
        let [method, target, _] = request.split(' ').collect::<Vec<_>>()[..] else { return error(400, "BadRequest") };
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        let pairs = query.split('&').filter_map(|pair| pair.split_once('='));
        let query: HashMap<_, _> = pairs.map(|(name, value)| (name, decode(value))).collect();
        let access_key = query.get("X-Amz-Credential").and_then(|credential| credential.split('/').next());
        *self.uses.entry(access_key.unwrap_or_default().into()).or_default() += 1;
        match &self.temporary_key {
            _ if access_key == Some("owner") => {}
            Some(key) if access_key == Some(key) => {}
            Some(_) => return error(400, "ExpiredToken"),
            None => return error(403, "InvalidAccessKeyId"),
        }
        let key = path.strip_prefix("/bucket/").or(path.strip_prefix("/tenant%3Abucket/"));
        let Some(key) = key.map(decode) else { return error(404, "NoSuchBucket") };
        let is_full = self.capacity.is_some_and(|capacity| self.size() + body.len() > capacity);
        match (method, self.objects.get(&key), range) {
            ("GET", ..) if key.is_empty() => (200, self.list(&query["prefix"], query.get("continuation-token")).into()),
            ("GET", ..) if self.forbidden.as_ref() == Some(&key) => error(403, "AccessDenied"),
            ("GET", None, _) if self.hides_absence => error(403, "AccessDenied"),
            ("GET", None, _) => error(404, "NoSuchKey"),
            ("GET", Some(object), None) => (200, object.clone()),
            ("GET", Some(object), Some(range)) => {
                let (first, last) = range.split_once('-').unwrap();
                let part = object.get(first.parse().unwrap()..object.len().min(last.parse::<usize>().unwrap() + 1));
                part.filter(|part| !part.is_empty()).map_or(error(416, "InvalidRange"), |part| (206, part.into()))
            }
            ("PUT", ..) if is_full => error(507, "InsufficientStorage"),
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
        let namespace = self.namespace.unwrap_or(r#" xmlns="http://s3.amazonaws.com/doc/2006-03-01/""#);
        let mut xml = format!(r#"<?xml version="1.0" encoding="UTF-8"?><ListBucketResult{namespace}>"#);
        for (key, object) in rest.iter().take(2) {
            xml += &format!("<Contents><Key>{key}</Key><Size>{}</Size></Contents>", object.len());
        }
        if rest.len() > 2 {
            xml += &format!("<NextContinuationToken>{}</NextContinuationToken>", rest[1].0);
        }
        xml + &format!("<IsTruncated>{}</IsTruncated></ListBucketResult>", rest.len() > 2)
    }
}
