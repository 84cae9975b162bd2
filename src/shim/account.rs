//! The Unix account that a job runs as.

use std::ffi::CString;
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Once;

use nix::unistd::{Gid, Uid, User, getgrouplist, initgroups, setgid, setuid};
use serde::{Deserialize, Serialize};

use super::Variable;
use super::record::{Blame, Ending};

pub(super) const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Account {
    pub name: String,
    pub uid: u32,
    pub gid: u32,
    pub home: PathBuf,
}

impl Account {
    /// One without an entry in the user database is named by its number.
    pub fn own() -> Account {
        let (uid, gid) = (Uid::effective(), Gid::effective());
        let nameless =
            || Account { name: uid.to_string(), uid: uid.as_raw(), gid: gid.as_raw(), home: "/".into() };
        User::from_uid(uid).ok().flatten().map_or_else(nameless, Account::from)
    }

    pub fn find(name: &str) -> io::Result<Option<Account>> {
        match Uid::effective().is_root() {
            true => Ok(User::from_name(name)?.map(Account::from)),
            false => Ok(Some(Account::own()).filter(|own| own.name == name)),
        }
    }

    /// `no_root` is why the job may not run as root.
    pub fn for_job(name: &str, no_root: Option<&str>) -> Result<Account, Ending> {
        let account = Account::find(name).map_err(Ending::node_fault)?;
        let account =
            account.ok_or_else(|| Ending::new(Blame::Job, format!("there is no user {name} on the node")))?;
        match no_root.filter(|_| account.uid == 0) {
            Some(why) => Err(Ending::new(Blame::Job, format!("it may not run as root: {why}"))),
            None => Ok(account),
        }
    }

    pub(super) fn variables(&self) -> Vec<Variable> {
        let all = [
            ("HOME", &*self.home.to_string_lossy()),
            ("USER", &self.name),
            ("LOGNAME", &self.name),
            ("PATH", PATH),
        ];
        all.map(|(name, value)| (name.into(), value.into())).into()
    }

    /// All its groups, the primary one among them.
    pub(super) fn groups(&self) -> Vec<Gid> {
        let listed =
            CString::new(&*self.name).ok().and_then(|name| getgrouplist(&name, self.gid.into()).ok());
        listed.unwrap_or_else(|| vec![self.gid.into()])
    }

    /// Loads the libraries that find an account's groups. Otherwise each job's process loads them anew in
    /// [`Account::assume`], which takes as long as a short job does.
    pub(super) fn load_group_libraries() {
        static LOADED: Once = Once::new();
        if Uid::effective().is_root() {
            LOADED.call_once(|| drop(Account::own().groups()));
        }
    }

    pub(super) fn make_private_dir(&self, path: &Path) -> io::Result<()> {
        let made = std::fs::DirBuilder::new().mode(0o700).create(path);
        made.and_then(|()| std::os::unix::fs::chown(path, Some(self.uid), Some(self.gid)))
            .map_err(crate::config::files::at(path))
    }

    /// Makes this process the account's, for good.
    pub(super) fn assume(&self) -> io::Result<()> {
        if Uid::effective().is_root() && self.uid != 0 {
            initgroups(&CString::new(&*self.name)?, self.gid.into())?;
            setgid(self.gid.into())?;
            setuid(self.uid.into())?;
        }
        Ok(())
    }
}

impl From<User> for Account {
    fn from(user: User) -> Account {
        Account { name: user.name, uid: user.uid.as_raw(), gid: user.gid.as_raw(), home: user.dir }
    }
}
