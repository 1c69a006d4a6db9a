//! A network of one stream in memory, and a window that refuses addresses outside itself.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind, Read, Write};
use std::rc::Rc;
use std::time::Duration;

use secmpi_link::{Memory, Network, Span, Stream, Token};
use secmpi_wire::record::MAX_BODY;

/// Holds the longest record at any 16-bit address.
pub const WINDOW: usize = MAX_BODY + (1 << 16);

#[derive(Default)]
pub struct Ends {
    pub inbound: VecDeque<u8>,
    pub outbound: VecDeque<u8>,
    piece: Option<usize>,
    full: bool,
    ended: bool,
}

#[derive(Clone, Default)]
pub struct Pipe(pub Rc<RefCell<Ends>>);

impl Pipe {
    pub fn throttle(&self, piece: usize, full: bool) {
        let ends = &mut *self.0.borrow_mut();
        (ends.piece, ends.full) = (Some(piece), full);
    }

    pub fn end(&self) {
        self.throttle(usize::MAX, false);
        self.0.borrow_mut().ended = true;
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let ends = &mut *self.0.borrow_mut();
        if ends.inbound.is_empty() && !ends.ended {
            return Err(ErrorKind::WouldBlock.into());
        }
        let most = buffer.len().min(ends.piece.unwrap_or(usize::MAX));
        ends.inbound.read(&mut buffer[..most])
    }
}

impl Write for Pipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let ends = &mut *self.0.borrow_mut();
        if ends.full {
            return Err(ErrorKind::WouldBlock.into());
        }
        ends.outbound.write(&bytes[..bytes.len().min(ends.piece.unwrap_or(usize::MAX))])
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Stream for Pipe {}

pub struct OneStream {
    waiting: Option<Pipe>,
    token: Option<Token>,
}

impl OneStream {
    pub fn new(pipe: Pipe) -> Self {
        Self { waiting: Some(pipe), token: None }
    }
}

impl Network for OneStream {
    type Stream = Pipe;
    type Address = String;

    fn dial(&mut self, _address: &String) -> io::Result<Pipe> {
        Err(ErrorKind::ConnectionRefused.into())
    }

    fn accept(&mut self) -> io::Result<Pipe> {
        self.waiting.take().ok_or(ErrorKind::WouldBlock.into())
    }

    fn watch(&mut self, _stream: &Pipe, token: Token, _write: bool) -> io::Result<()> {
        self.token = Some(token);
        Ok(())
    }

    fn ready(&mut self, tokens: &mut Vec<Token>) {
        tokens.push(self.token.unwrap_or(Token::LISTENER));
    }

    fn now(&self) -> Duration {
        Duration::ZERO
    }
}

pub struct Window(pub Vec<u8>);

impl Memory for Window {
    fn source(&self, span: Span) -> Option<&[u8]> {
        self.0.get(usize::try_from(span.address).ok()?..)?.get(..span.len)
    }

    fn target(&mut self, span: Span) -> Option<&mut [u8]> {
        self.0.get_mut(usize::try_from(span.address).ok()?..)?.get_mut(..span.len)
    }
}
