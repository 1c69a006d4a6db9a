//! The standard input of a command whose caller is on another machine.

use secmpi_proto::stdio::Input;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;

/// It holds the pipe until either side closes it.
pub(super) struct Stdin(Option<Sender>);

impl Stdin {
    pub fn new(pipe: Sender) -> Self {
        Self(Some(pipe))
    }

    /// A command may close its input and go on. The rest of the input is then dropped, as in a pipeline.
    pub async fn take(&mut self, input: Input) {
        let stays_open = match (input, &mut self.0) {
            (Input::Data(data), Some(pipe)) => pipe.write_all(&data.0).await.is_ok(),
            _ => false,
        };
        if !stays_open {
            self.0 = None;
        }
    }
}
