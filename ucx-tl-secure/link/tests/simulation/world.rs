//! A seeded network in memory, with short reads and writes, small buffers, and a clock that the test moves.

use fastrand::Rng;
use secmpi_link::{Network, Stream, Token};
use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::rc::{Rc, Weak};
use std::time::Duration;

/// An address at which calls are refused, and one at which they never connect.
pub const REFUSING: usize = 100;
pub const BLACK_HOLE: usize = 101;

#[derive(Clone, Copy, Debug)]
pub enum Harm {
    Reset,
    Flip,
}

pub struct World {
    pub random: Rng,
    pub now: Duration,
    pub backlogs: Vec<VecDeque<End>>,
    /// Bytes written so far, on all streams.
    pub written: usize,
    /// What happens to the byte with this number.
    pub harm: Option<(usize, Harm)>,
    pub capacity: usize,
    /// What the next write fails with, leaving no trace for a read.
    pub write_error: Option<ErrorKind>,
    /// Since when no machine has acknowledged anything.
    pub silent_since: Option<Duration>,
    /// Bytes that streams have carried, if the test wants them.
    pub capture: Option<Vec<u8>>,
}

pub type SharedWorld = Rc<RefCell<World>>;

pub fn world(seed: u64) -> SharedWorld {
    let mut random = Rng::with_seed(seed);
    let capacity = [200, 5000, 400_000][random.usize(..3)];
    let backlogs = (0..4).map(|_| VecDeque::new()).collect();
    Rc::new(RefCell::new(World {
        random,
        now: Duration::ZERO,
        backlogs,
        written: 0,
        harm: None,
        capacity,
        write_error: None,
        silent_since: None,
        capture: None,
    }))
}

#[derive(Default)]
struct Pipe {
    bytes: [VecDeque<u8>; 2],
    closed: [bool; 2],
    reset: bool,
    unconnected: bool,
}

pub struct End {
    world: Weak<RefCell<World>>,
    pipe: Rc<RefCell<Pipe>>,
    side: usize,
    deferred: Vec<u8>,
}

impl End {
    pub fn is_hung_up(&self) -> bool {
        self.pipe.borrow().closed[1 - self.side]
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.pipe.borrow_mut().closed[self.side] = true;
    }
}

fn some_of(random: &mut Rng, most: usize) -> usize {
    if random.u8(..4) == 0 { random.usize(1..=most) } else { most }
}

impl Read for End {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        assert!(!out.is_empty(), "an empty read looks like the end of the stream");
        let pipe = &mut *self.pipe.borrow_mut();
        match pipe.bytes[self.side].len().min(out.len()) {
            _ if pipe.reset => Err(ErrorKind::ConnectionReset.into()),
            0 if pipe.closed[1 - self.side] => Ok(0),
            0 => Err(ErrorKind::WouldBlock.into()),
            most => pipe.bytes[self.side]
                .read(&mut out[..some_of(&mut self.world.upgrade().unwrap().borrow_mut().random, most)]),
        }
    }
}

impl Write for End {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        assert!(self.deferred.is_empty(), "a write would overtake deferred bytes");
        let world = self.world.upgrade().unwrap();
        let (pipe, world) = (&mut *self.pipe.borrow_mut(), &mut *world.borrow_mut());
        let most = bytes.len().min(world.capacity - pipe.bytes[1 - self.side].len());
        if let Some(kind) = world.write_error.take() {
            return Err(kind.into());
        } else if pipe.reset || pipe.closed[1 - self.side] {
            return Err(ErrorKind::BrokenPipe.into());
        } else if most == 0 || pipe.unconnected {
            return Err(ErrorKind::WouldBlock.into());
        }
        let mut taken = bytes[..some_of(&mut world.random, most)].to_vec();
        match world.harm.take_if(|(at, _)| *at < world.written + taken.len()) {
            Some((_, Harm::Reset)) => pipe.reset = true,
            Some((at, Harm::Flip)) => taken[at - world.written] ^= 4,
            None => {}
        }
        world.written += taken.len();
        world.capture.iter_mut().for_each(|capture| capture.extend(&taken));
        pipe.bytes[1 - self.side].extend(&taken);
        Ok(taken.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for End {
    fn segment(&self) -> usize {
        [1, 20_000][self.side]
    }

    fn defer(&mut self, bytes: &[u8]) -> bool {
        let takes = self.world.upgrade().unwrap().borrow_mut().random.u8(..8) > 0;
        self.deferred.extend(if takes { bytes } else { &[] });
        takes
    }

    fn recall(&mut self) -> usize {
        let deferred = std::mem::take(&mut self.deferred);
        let count = self.world.upgrade().unwrap().borrow_mut().random.usize(..=deferred.len());
        self.write(&deferred[..count]).unwrap_or(0)
    }

    fn is_silent_for(&self, time: Duration) -> bool {
        let world = self.world.upgrade().unwrap();
        let world = world.borrow();
        world.silent_since.is_some_and(|since| world.now - since >= time)
    }
}

/// One node's view of the world. It reports exactly what epoll would, so a missed wake-up stalls the test.
pub struct Port {
    world: SharedWorld,
    own: usize,
    watched: Vec<(Rc<RefCell<Pipe>>, usize, Token, bool)>,
}

impl Port {
    pub fn new(world: &SharedWorld, own: usize) -> Self {
        Self { world: world.clone(), own, watched: Vec::new() }
    }
}

impl Network for Port {
    type Stream = End;
    type Address = usize;

    fn dial(&mut self, &address: &usize) -> io::Result<End> {
        let pipe = Rc::new(RefCell::new(Pipe { unconnected: address == BLACK_HOLE, ..Pipe::default() }));
        let end = |side| End { world: Rc::downgrade(&self.world), pipe: pipe.clone(), side, deferred: Vec::new() };
        match address {
            REFUSING => return Err(ErrorKind::ConnectionRefused.into()),
            BLACK_HOLE => {}
            node => self.world.borrow_mut().backlogs[node].push_back(end(1)),
        }
        Ok(end(0))
    }

    fn accept(&mut self) -> io::Result<End> {
        self.world.borrow_mut().backlogs[self.own].pop_front().ok_or(ErrorKind::WouldBlock.into())
    }

    fn watch(&mut self, end: &End, token: Token, write: bool) -> io::Result<()> {
        self.watched.retain(|(pipe, side, ..)| !(Rc::ptr_eq(pipe, &end.pipe) && *side == end.side));
        self.watched.push((end.pipe.clone(), end.side, token, write));
        Ok(())
    }

    fn ready(&mut self, tokens: &mut Vec<Token>) {
        let world = self.world.borrow();
        tokens.extend((!world.backlogs[self.own].is_empty()).then_some(Token::LISTENER));
        self.watched.retain(|(pipe, side, ..)| !pipe.borrow().closed[*side]);
        for (pipe, side, token, write) in &self.watched {
            let pipe = pipe.borrow();
            let writable = *write && !pipe.unconnected && pipe.bytes[1 - side].len() < world.capacity;
            if writable || pipe.reset || pipe.closed[1 - side] || !pipe.bytes[*side].is_empty() {
                tokens.push(*token);
            }
        }
    }

    fn now(&self) -> Duration {
        self.world.borrow().now
    }
}
