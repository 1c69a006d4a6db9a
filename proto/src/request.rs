//! What all requests have in common. Each opens a stream of its own, and is answered there by one [`Reply`].
//!
//! Streams simply end with their session, so whatever must show truncation has a last message of its own.

use secmpi_wire::JobId;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// A request, which fixes the type of its reply.
pub trait Call: Sized {
    type Reply: Serialize + DeserializeOwned;
    /// The enum of all requests that its receiver takes.
    type Message: Serialize + From<Self>;
}

pub type Reply<T> = Result<T, Refusal>;

/// Why a request was not carried out.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Refusal {
    #[error("the node is busy with job {0:.8}: wait for it, or end it with `secmpi stop`")]
    Busy(JobId),
    #[error("the node is busy with a job of another owner")]
    BusyForAnotherOwner,
    /// The agent has changed its key since this session began.
    #[error("the node was busy with another job: try again")]
    KeyRetired,
    #[error("this agent is already in the job under another name: list each node once")]
    AlreadyClaimed,
    #[error("this session has no job")]
    NoJob,
    #[error("the node has no roster yet")]
    NoRoster,
    #[error("the node already has a roster")]
    AlreadyJoined,
    #[error("the job already has its program")]
    AlreadyStarted,
    #[error("the job's program has not started yet")]
    NotStarted,
    /// With the job's failure, if it has one.
    #[error("{}", .0.as_deref().unwrap_or("the job is over"))]
    Over(Option<String>),
    /// This kind of node cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),
    /// The node tried, and this went wrong.
    #[error("{0}")]
    Failed(String),
}

impl Refusal {
    /// The refusal for an error of the node's own, with all of its causes.
    pub fn failed(error: impl std::fmt::Display) -> Self {
        Self::Failed(format!("{error:#}"))
    }
}

/// Declares the enum of the requests that one receiver takes, and the type of each one's reply.
macro_rules! requests {
    ($(#[$doc:meta])* $message:ident { $($request:ident => $reply:ty,)* }) => {
        $(#[$doc])*
        #[derive(Debug, serde::Serialize, serde::Deserialize)]
        pub enum $message {
            $($request($request),)*
        }

        impl $message {
            /// The kind of request, without anything that it carries.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$request(_) => stringify!($request),)*
                }
            }
        }

        $(
            impl $crate::request::Call for $request {
                type Reply = $reply;
                type Message = $message;
            }

            impl From<$request> for $message {
                fn from(request: $request) -> Self {
                    Self::$request(request)
                }
            }
        )*
    };
}
pub(crate) use requests;
