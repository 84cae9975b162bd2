//! Backups: all that it takes to make a cluster again, in one file.

mod encryption;
mod file;
mod restore;

use std::io::{self, Write};

pub use encryption::{Identities, Recipients};
pub use file::{Contents, Header, read};
pub use restore::{fill, find_quorum, revived};

use crate::config::files::Draft;
use crate::history::Kind;
use crate::raft::Member;

/// Writes the member's state as it is now. It takes as long as that is large.
pub fn write(member: &Member, header: &Header, out: impl Write) -> io::Result<()> {
    let (applied, mut writer) = (member.replica.applied(), file::Writer::start(out, header)?);
    writer.snapshot(&member.encode(&applied))?;
    member.history.export(0, |rows| {
        // One that has ended since would end a second time after a restore.
        let is_live = |id| applied.ledger.lease(id).is_some_and(|lease| lease.outcome().is_none());
        rows.iter()
            .filter(|row| row.kind != Kind::Job || !is_live(row.key.1))
            .filter(|row| !row.is_usage_after((applied.ledger.generation(), applied.index())))
            .try_for_each(|row| writer.row(row))
    })?;
    writer.finish()
}

/// Gives a backup its name, once it has been read back whole.
pub fn publish(draft: Draft, identities: &Identities) -> io::Result<Contents> {
    let contents = read(draft.path(), identities, |_| Ok(()))?;
    draft.publish().map(|()| contents)
}
