//! An attempt's record. Its space is taken before the job starts, so that a full disk cannot keep
//! its ending from being written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use serde::{Deserialize, Serialize};

use super::Footprint;

pub const FILE: &str = "record";
/// Of records and of the agent's other files.
pub const FORMAT: u32 = 1;
const BYTES: usize = 8 << 10;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub format: u32,
    /// Of the machine when the attempt was made.
    pub boot: String,
    /// Written before any of it exists. Without it, nothing has run.
    pub footprint: Option<Footprint>,
    pub ending: Option<Ending>,
    /// Its processes have all been killed, so they run no more, and some have yet to die.
    #[serde(default)]
    pub is_killed: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub blame: Blame,
    pub code: Option<u8>,
    pub message: Option<String>,
    pub was_noticed: bool,
    pub checkpoints: u64,
    /// From the shim's start until the last process was gone. Absent if no shim saw both.
    #[serde(default)]
    pub ran_ms: Option<u64>,
    #[serde(default)]
    pub used: super::meter::HostUse,
    /// A signal ended its command.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_killed: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub was_out_of_memory: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Blame {
    /// It ran, and its code says how it went.
    #[default]
    Nobody,
    /// It names something that cannot be used.
    Job,
    /// It was cut off: fenced, given up, or its machine restarted.
    Loss,
    /// The node could not start it, and may fail the next one too.
    Node,
    /// It used more GPU memory than it had leased.
    Excess,
}

impl Ending {
    pub fn node_fault(error: io::Error) -> Ending {
        Ending::new(Blame::Node, format!("a job cannot be started: {error}"))
    }

    pub fn new(blame: Blame, message: impl ToString) -> Ending {
        Ending {
            blame,
            message: Some(crate::model::Text::clip(&message.to_string()).to_string()),
            ..Ending::default()
        }
    }
}

pub fn boot_id() -> String {
    std::fs::read_to_string(crate::config::machine::BOOT_ID_FILE).unwrap_or_default().trim().into()
}

impl Record {
    pub fn blank() -> Record {
        Record { format: FORMAT, boot: boot_id(), footprint: None, ending: None, is_killed: false }
    }

    pub fn read(file: &File) -> io::Result<Record> {
        let mut bytes = vec![0; BYTES];
        file.read_exact_at(&mut bytes, 0)?;
        Ok(serde_json::from_slice(&bytes)?)
    }

    pub fn write(&self, file: &File) -> io::Result<()> {
        let mut bytes = serde_json::to_vec(self)?;
        if bytes.len() > BYTES {
            return Err(io::Error::other("the paths of the agent's directory and cgroup are too long"));
        }
        bytes.resize(BYTES, b' ');
        file.write_all_at(&bytes, 0)
    }
}
