//! Each level of isolation, for root and for an ordinary user, on nodes that the tests make.

mod files;
mod job;
mod node;
mod processes;
mod sockets;

/// The crate starts this program again, and the test harness would take the verb for a filter.
extern "C" fn serve_as_keeper() {
    if std::env::args().nth(1).as_deref() == Some(secmpi_sandbox::INIT_VERB) {
        std::process::exit(i32::from(secmpi_sandbox::init() != std::process::ExitCode::SUCCESS));
    }
}

#[used]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = serve_as_keeper;
