//! The host's network behind the face of `secmpi_link::tcp::Tcp`.

use secmpi_link::{Network, Stream, Token};
use std::any::Any;
use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::time::Duration;

trait AnyStream: Stream + Any {}
impl<T: Stream + Any> AnyStream for T {}

pub struct Boxed(Box<dyn AnyStream>);

/// A network whose streams are boxed.
struct Boxing<N>(N);

/// Any network on which one port listens.
pub struct Tcp {
    port: u16,
    network: Box<dyn Network<Stream = Boxed, Address = SocketAddr>>,
}

impl Tcp {
    pub fn new(port: u16, network: impl Network<Address = SocketAddr, Stream: 'static> + 'static) -> Self {
        Self { port, network: Box::new(Boxing(network)) }
    }

    pub(crate) fn port(&self) -> u16 {
        self.port
    }
}

/// Passes each call on to `$inner`. `$out` and `$back` turn its streams into ours, and ours into its.
macro_rules! pass_on {
    ($inner:tt, $out:expr, $back:expr) => {
        type Stream = Boxed;
        type Address = SocketAddr;

        fn dial(&mut self, address: &SocketAddr) -> io::Result<Boxed> {
            self.$inner.dial(address).map($out)
        }

        fn accept(&mut self) -> io::Result<Boxed> {
            self.$inner.accept().map($out)
        }

        fn watch(&mut self, stream: &Boxed, token: Token, write: bool) -> io::Result<()> {
            self.$inner.watch($back(stream), token, write)
        }

        fn ready(&mut self, tokens: &mut Vec<Token>) {
            self.$inner.ready(tokens);
        }

        fn now(&self) -> Duration {
            self.$inner.now()
        }
    };
}

impl Network for Tcp {
    pass_on!(network, std::convert::identity, std::convert::identity);
}

impl<N: Network<Address = SocketAddr, Stream: 'static>> Network for Boxing<N> {
    pass_on!(0, |stream| Boxed(Box::new(stream)), Boxed::inner);
}

impl Boxed {
    fn inner<S: Any>(&self) -> &S {
        (&*self.0 as &dyn Any).downcast_ref().expect("a stream stays with the network that made it")
    }
}

impl Stream for Boxed {}

impl Read for Boxed {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for Boxed {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
