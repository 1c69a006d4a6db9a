//! The `UCX_SECTCP_*` settings, which UCX parses and `ucx_info -c` shows.

use crate::job::Job;
use crate::ucx::Ucx;
use secmpi_link::Settings;
use secmpi_link::tcp::SocketOptions;
use secmpi_link::wire::record::{MAX_BODY, MAX_EPOCH};
use std::ffi::{CStr, CString, c_int, c_uint};
use std::mem::offset_of;
use std::ops::RangeInclusive;
use std::time::Duration;

/// How UCX stores "inf" and "auto".
const INFINITE: usize = usize::MAX;
const AUTO: usize = usize::MAX - 1;

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Config {
    /// `uct_iface_config_t`, with room to grow.
    base: [usize; 32],
    pub(crate) seg_size: usize,
    record_size: usize,
    ratchet: usize,
    burst: usize,
    sndbuf: usize,
    rcvbuf: usize,
    timeout: f64,
    port_range: [c_uint; 2],
    connections: c_uint,
    threads: c_uint,
    end_job: c_int,
}

/// One of UCX's parsers: the suffixes of its read, write and clone functions, and its help text.
type Type = ([&'static str; 3], &'static CStr);
const BYTES: Type = (["memunits", "memunits", "ulong"], c"memory units: <number>[b|kb|mb|gb], \"inf\", or \"auto\"");
const COUNT: Type = (["ulunits", "ulunits", "ulong"], c"unsigned long: <number>, or \"inf\"");
const NUMBER: Type = (["uint", "uint", "uint"], c"unsigned integer");
const TIME: Type = (["time", "time", "double"], c"time value: <number>[s|us|ms|ns]");
const RANGE: Type = (["range_spec", "range_spec", "range_spec"], c"numbers range: <number>-<number>");
const BOOL: Type = (["bool", "bool", "int"], c"<y|n>");

#[rustfmt::skip]
const FIELDS: [(&CStr, &CStr, usize, Type, &CStr); 11] = [
    (c"PORT_RANGE", c"0", offset_of!(Config, port_range), RANGE,
     c"Ports on which ranks listen, unless the job names a range. 0 takes any free port."),
    (c"TIMEOUT", c"0", offset_of!(Config, timeout), TIME,
     c"The longest outage that ranks wait out. 0 takes the job's patience."),
    (c"END_JOB", c"y", offset_of!(Config, end_job), BOOL,
     c"End the job when a peer is lost. With n, only UCX's error handler is called.\n\
       A record that fails authentication always ends the job."),
    (c"RATCHET", c"1G", offset_of!(Config, ratchet), BYTES,
     c"How many bytes are encrypted under one key before it is replaced, at most 4G."),
    (c"SEG_SIZE", c"65600", offset_of!(Config, seg_size), BYTES,
     c"The longest active message, 1K to 256K. It must be the same in all ranks."),
    (c"RECORD_SIZE", c"auto", offset_of!(Config, record_size), BYTES,
     c"The longest record of a put or get, 1K to 256K. It is cut to fill whole TCP segments.\n\
       auto takes 256K where the level 2 cache has 1M or more, and otherwise 128K."),
    (c"BURST", c"16", offset_of!(Config, burst), COUNT,
     c"How many short sends to one peer go out singly between two progress calls.\nFurther ones share one system \
          call, at the next progress call or within a millisecond."),
    (c"CONNECTIONS", c"1", offset_of!(Config, connections), NUMBER,
     c"Connections to each peer, up to 8. UCX stripes long messages over as many as\n\
       UCX_MAX_RNDV_RAILS allows. Read from the environment only. It has no effect\n\
       where UCX_NET_DEVICES names devices: each of those is one connection.\n\
       With 0 a rank uses tcp on the job's private network instead."),
    (c"THREADS", c"0", offset_of!(Config, threads), NUMBER,
     c"Extra threads, 0 to 7, that encrypt long transfers beside the rank's own thread. Each needs a free core."),
    (c"SNDBUF", c"auto", offset_of!(Config, sndbuf), BYTES, c"The size of each socket's send buffer."),
    (c"RCVBUF", c"auto", offset_of!(Config, rcvbuf), BYTES, c"The size of each socket's receive buffer."),
];

/// An array of `ucs_config_field_t`, as words, since UCX 1.17 added a function to each field's parser.
pub(crate) fn table(ucx: &Ucx) -> Result<Vec<usize>, String> {
    let find = |name: String| {
        let symbol = CString::new(format!("ucs_config_{name}")).expect("our names hold no NUL");
        ucx.library.find(&symbol).map(|address| address as usize).ok_or(format!("this UCX does not export {symbol:?}"))
    };
    let doc = if ucx.minor >= 17 { Some(find("doc_nop".into())?) } else { None };
    let text = |text: &CStr| text.as_ptr() as usize;

    let parent =
        ucx.library.find(c"uct_iface_config_table").ok_or("this UCX does not export its interface settings")?;
    let mut words = vec![text(c""), text(c""), 0, offset_of!(Config, base), find("sscanf_table".into())?, 0];
    for function in ["clone", "release", "help"] {
        words.push(find(format!("{function}_table"))?);
    }
    words.extend(doc.into_iter().chain([parent as usize]));
    let field_words = words.len();

    for (name, default, offset, ([read, write, clone], help), description) in FIELDS {
        words.extend([text(name), text(default), text(description), offset]);
        for function in [
            &format!("sscanf_{read}"),
            &format!("sprintf_{write}"),
            &format!("clone_{clone}"),
            "release_nop",
            "help_generic",
        ] {
            words.push(find(function.into())?);
        }
        words.extend(doc.into_iter().chain([text(help)]));
    }
    words.resize(words.len() + field_words, 0);
    Ok(words)
}

impl Config {
    pub(crate) fn check(&self) -> Result<(), String> {
        let [first, last] = self.port_range;
        let rules = [
            ((1024..=MAX_BODY).contains(&self.seg_size), "SEG_SIZE must be 1K to 256K"),
            ((1024..=MAX_BODY).contains(&self.record_size()), "RECORD_SIZE must be 1K to 256K, or auto"),
            ((1..=MAX_EPOCH).contains(&(self.ratchet as u64)), "RATCHET must be 1 byte to 4G"),
            (self.threads < 8, "THREADS must be 0 to 7"),
            (self.burst > 0, "BURST must be at least 1"),
            (self.timeout == 0.0 || (1.0..=1e6).contains(&self.timeout), "TIMEOUT must be 0, or 1s to 1000000s"),
            (first <= last && last <= u16::MAX.into(), "PORT_RANGE must be FIRST-LAST, within 0-65535"),
            (
                (1..=crate::devices::MAX_CONNECTIONS).contains(&self.connections),
                "CONNECTIONS must be 1 to 8, or 0 in a job with a private network",
            ),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |(_, rule)| Err(format!("UCX_SECTCP_{rule}")))
    }

    /// A record, its plaintext and the kernel's copy of it should all stay in the level 2 cache.
    fn record_size(&self) -> usize {
        if self.record_size != AUTO {
            return self.record_size;
        }
        // SAFETY: this only asks. Where the size is not known, the answer is 0 or -1.
        let cache = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
        if cache >= 1 << 20 { MAX_BODY } else { MAX_BODY / 2 }
    }

    fn timeout(&self, job: &Job) -> Duration {
        if self.timeout == 0.0 { job.patience } else { Duration::from_secs_f64(self.timeout) }
    }

    pub(crate) fn settings(&self, job: &Job) -> Settings {
        Settings {
            record_size: self.record_size(),
            ratchet_bytes: self.ratchet as u64,
            burst: self.burst.try_into().unwrap_or(u32::MAX),
            sealing_threads: self.threads as usize,
            timeout: self.timeout(job),
        }
    }

    pub(crate) fn socket_options(&self, job: &Job) -> SocketOptions {
        let size = |size| (!matches!(size, AUTO | INFINITE)).then(|| size.min(1 << 30));
        SocketOptions {
            send_buffer: size(self.sndbuf),
            receive_buffer: size(self.rcvbuf),
            source: Job::blank_socket,
            patience: self.timeout(job),
        }
    }

    pub(crate) fn ports(&self) -> RangeInclusive<u16> {
        self.port_range[0] as u16..=self.port_range[1] as u16
    }

    pub(crate) fn ends_job(&self) -> bool {
        self.end_job != 0
    }
}
