//! What bills are made of. The `#[n(..)]` tags are a format, in the history and in backups.

use minicbor::{Decode, Encode};

use crate::model::{Name, Ppm, Span, UserName};

/// GPUs of one model that a job's attempt, or a client's lease, has held for a stretch of time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct UsageRecord {
    #[n(0)]
    pub user: UserName,
    /// From the top of the tree down to the queue, as the tree was then.
    #[n(1)]
    pub queues: Vec<Name>,
    #[n(2)]
    pub project: Option<Name>,
    #[n(3)]
    pub class: Option<Name>,
    /// Absent if the node no longer reports the GPU.
    #[n(4)]
    pub model: Option<Name>,
    #[n(5)]
    pub gpus: Ppm,
    #[n(6)]
    pub began_unix_ms: u64,
    #[n(7)]
    pub span: Span,
    /// It is subtracted. A client's lease is recorded whole at its end, in the queue that it is in then.
    /// So when a policy moves it, its use so far is recorded in the old queue and credited to the new one.
    #[n(8)]
    pub is_credit: bool,
}
