//! What a job's owner asks to be told, and the messages that wait to be sent.

use minicbor::{Decode, Encode};

use crate::model::{LeaseId, Name, Outcome, Span, Text};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum NotifyOn {
    #[n(0)]
    Start,
    #[n(1)]
    End,
    /// It has ended without success, and its owner did not cancel it.
    #[n(2)]
    Fail,
    #[n(3)]
    Preempt,
}

impl NotifyOn {
    pub const ALL: [NotifyOn; 4] = [NotifyOn::Start, NotifyOn::End, NotifyOn::Fail, NotifyOn::Preempt];

    pub fn as_str(self) -> &'static str {
        match self {
            NotifyOn::Start => "start",
            NotifyOn::End => "end",
            NotifyOn::Fail => "fail",
            NotifyOn::Preempt => "preempt",
        }
    }
}

/// A chat is named here, and its address is only in the coordinators' configs.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub enum Recipient {
    #[n(0)]
    Mail(#[n(0)] Name),
    #[n(1)]
    Chat(#[n(0)] Name),
}

impl std::fmt::Display for Recipient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Recipient::Mail(address) => address.fmt(f),
            Recipient::Chat(name) => write!(f, "chat:{name}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Notify {
    #[n(0)]
    pub on: Vec<NotifyOn>,
    #[n(1)]
    pub to: Vec<Recipient>,
}

/// A member of an array that has failed.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct FailedMember {
    #[n(0)]
    pub index: u32,
    #[n(1)]
    pub outcome: Outcome,
    #[n(2)]
    pub exit_code: Option<u8>,
}

/// What has become of an array so far. The ledger may forget its first members before the last one ends.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct ArrayReport {
    #[n(0)]
    pub has_started: bool,
    #[n(1)]
    pub was_preempted: bool,
    #[n(2)]
    pub succeeded: u32,
    #[n(3)]
    pub cancelled: u32,
    #[n(4)]
    pub failed: u32,
    /// Those with the lowest indexes, up to [`crate::model::limits::NAMED_FAILURES`].
    #[n(5)]
    pub failures: Vec<FailedMember>,
}

#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub enum News {
    #[n(0)]
    Started,
    /// It is requeued.
    #[n(1)]
    Preempted,
    #[n(2)]
    Ended {
        #[n(0)]
        outcome: Outcome,
        #[n(1)]
        exit_code: Option<u8>,
        #[n(2)]
        ran: Option<Span>,
    },
    #[n(3)]
    ArrayEnded(#[n(0)] ArrayReport),
    /// It has made no progress for so long, and runs on.
    #[n(4)]
    Quiet(#[n(0)] Span),
    /// It was stopped, and starts again.
    #[n(5)]
    Hung,
}

/// One piece of news for one recipient.
#[derive(Clone, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Notification {
    #[n(0)]
    pub to: Recipient,
    #[n(1)]
    pub unix_ms: u64,
    /// The job, or the first of the array.
    #[n(2)]
    pub id: LeaseId,
    #[n(3)]
    pub array_size: Option<u32>,
    #[n(4)]
    pub name: Option<Name>,
    #[n(5)]
    pub news: News,
    /// It may name the owner's files, so it goes to no chat.
    #[n(6)]
    pub reason: Option<Text>,
    /// How many later ones were dropped, since their user had too many waiting.
    #[n(7)]
    pub dropped_after: u32,
}
