//! The first program of a Linux primary: it loads the drivers, and relays through a packet socket.

mod login;

use secmpi_relay::primary::{self, Ethernet};
use secmpi_stream::frame::{ETHER_TYPE, MAX_ETHERNET};
use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd};

const CARD: &[u8] = b"eth0";
const TICK_MILLISECONDS: i32 = 10;

struct Linux(File);

fn check<T: Default + PartialOrd>(what: &str, result: T) -> io::Result<T> {
    if result < T::default() {
        let error = io::Error::last_os_error();
        return Err(io::Error::new(error.kind(), format!("cannot {what}: {error}")));
    }
    Ok(result)
}

fn load_drivers() -> io::Result<()> {
    for (kind, place) in [(c"devtmpfs", c"/dev"), (c"proc", c"/proc")] {
        // SAFETY: the strings are terminated, and the file system takes no data.
        check("mount", unsafe { libc::mount(kind.as_ptr(), place.as_ptr(), kind.as_ptr(), 0, std::ptr::null()) })?;
    }
    let mut modules = std::fs::read_dir("/modules")?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for path in modules {
        let module = File::open(&path)?;
        // SAFETY: the descriptor is open, and the parameters are a terminated string.
        let loaded = unsafe { libc::syscall(libc::SYS_finit_module, module.as_raw_fd(), c"".as_ptr(), 0) };
        check(&format!("load {}", path.display()), loaded)?;
    }
    Ok(())
}

impl Linux {
    fn open() -> io::Result<Self> {
        // SAFETY: the call takes no pointer.
        let socket = unsafe { libc::socket(libc::AF_PACKET, libc::SOCK_RAW | libc::SOCK_NONBLOCK, 0) };
        // SAFETY: the descriptor is new, and so ours alone.
        let card = Self(unsafe { File::from_raw_fd(check("open a packet socket", socket)?) });
        card.request(libc::SIOCSIFMTU, |value| value.ifru_mtu = MAX_ETHERNET as i32)?;
        card.request(libc::SIOCSIFFLAGS, |value| value.ifru_flags = libc::IFF_UP as i16)?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: u16::from_ne_bytes(ETHER_TYPE),
            // SAFETY: this request fills that field.
            sll_ifindex: unsafe { card.request(libc::SIOCGIFINDEX, |_| {})?.ifru_ifindex },
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        // SAFETY: the address has the length that is given.
        let bound = unsafe { libc::bind(socket, (&raw const address).cast(), size_of_val(&address) as u32) };
        check("bind to the card", bound).map(|_| card)
    }

    fn request(&self, number: libc::c_ulong, fill: impl FnOnce(&mut Value)) -> io::Result<Value> {
        // SAFETY: all zeros are a valid request.
        let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
        request.ifr_name.iter_mut().zip(CARD).for_each(|(place, &letter)| *place = letter as libc::c_char);
        fill(&mut request.ifr_ifru);
        // SAFETY: every request that comes here takes an `ifreq`.
        check("set up the card", unsafe { libc::ioctl(self.0.as_raw_fd(), number, &raw mut request) })?;
        Ok(request.ifr_ifru)
    }
}

type Value = libc::__c_anonymous_ifr_ifru;

impl Ethernet for Linux {
    fn mac(&self) -> io::Result<[u8; 6]> {
        // SAFETY: this request fills that field.
        let address = unsafe { self.request(libc::SIOCGIFHWADDR, |_| {})?.ifru_hwaddr };
        Ok(std::array::from_fn(|index| address.sa_data[index].to_ne_bytes()[0]))
    }

    fn send(&self, frame: &[u8]) -> io::Result<()> {
        match (&self.0).write(frame) {
            Err(error) if !matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOBUFS)) => Err(error),
            _ => Ok(()),
        }
    }

    fn receive(&self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        match (&self.0).read(frame) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(None),
            other => other.map(Some),
        }
    }

    fn wait(&self) -> io::Result<()> {
        let mut card = libc::pollfd { fd: self.0.as_raw_fd(), events: libc::POLLIN, revents: 0 };
        // SAFETY: there is one entry.
        check("wait for the card", unsafe { libc::poll(&raw mut card, 1, TICK_MILLISECONDS) }).map(drop)
    }
}

fn main() -> std::process::ExitCode {
    // Anywhere else, the rest would change a machine that is not ours.
    if std::process::id() != 1 {
        return login::command();
    }
    let mut login = login::Login::default();
    primary::main(load_drivers().and_then(|()| Linux::open()), |obey| login.attend(obey))
}
