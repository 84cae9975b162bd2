//! The keys that `ssh` insists on. The token is what lets a user in, so these are made unasked and open nothing alone.
//!
//! The host key is made here too, and sent to the server of each connection. So `ssh` knows it beforehand, and
//! checks it strictly with no prompt, whichever node the job is on.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::cli::failure::Failure;
use crate::config::files::{self, at};
use crate::wire::api::{StreamTarget, stream_target};

/// The name under which every job's host key is known.
pub const HOST_ALIAS: &str = "gpulease-job";
pub const IDENTITY: &str = "identity";
pub const KNOWN_HOSTS: &str = "known_hosts";
const HOST_KEY: &str = "host_key";

pub struct Keys {
    pub dir: PathBuf,
}

pub fn missing_program(name: &str, error: std::io::Error) -> Failure {
    Failure::new(format!("{name} cannot be run: {error}; install openssh-client, or use `gpulease exec`"))
}

/// As "TYPE BASE64".
fn public_key(dir: &Path, name: &str) -> std::io::Result<String> {
    let path = dir.join(name).with_extension("pub");
    let text = fs::read_to_string(&path).map_err(at(&path))?;
    Ok(text.split_whitespace().take(2).collect::<Vec<_>>().join(" "))
}

impl Keys {
    /// Makes them if `dir` does not exist. By default it is beside the config that `login` writes.
    pub fn open(dir: Option<PathBuf>) -> Result<Keys, Failure> {
        let dir = dir.or_else(|| Some(crate::config::login_file()?.with_file_name("ssh")));
        let dir = std::path::absolute(dir.ok_or_else(|| Failure::new("ssh's keys need a home; set HOME"))?)?;
        if dir.exists() {
            return Ok(Keys { dir });
        }
        let parent = files::parent(&dir);
        if !parent.exists() {
            files::create_dir(parent)?;
        }
        let draft = tempfile::tempdir_in(parent).map_err(at(parent))?;
        for name in [IDENTITY, HOST_KEY] {
            let mut keygen = Command::new("ssh-keygen");
            keygen
                .args(["-q", "-t", "ed25519", "-N", "", "-C", "gpulease", "-f"])
                .arg(draft.path().join(name));
            let made = keygen.output().map_err(|error| missing_program("ssh-keygen", error))?;
            if !made.status.success() {
                return Err(Failure::new(format!(
                    "ssh-keygen failed: {}",
                    String::from_utf8_lossy(&made.stderr)
                )));
            }
        }
        fs::write(
            draft.path().join(KNOWN_HOSTS),
            format!("{HOST_ALIAS} {}\n", public_key(draft.path(), HOST_KEY)?),
        )?;
        // Of several commands that start at once, the first to get here makes the keys of all.
        match fs::rename(draft.path(), &dir) {
            Err(error) if !dir.exists() => Err(at(&dir)(error).into()),
            _ => Ok(Keys { dir }),
        }
    }

    /// A server that has the host key, and lets the identity in.
    pub fn server(&self) -> Result<StreamTarget, Failure> {
        let read = || {
            let path = self.dir.join(HOST_KEY);
            let host_key = fs::read_to_string(&path).map_err(at(&path))?;
            std::io::Result::Ok(stream_target::Ssh {
                host_key,
                authorized_key: public_key(&self.dir, IDENTITY)?,
            })
        };
        let advice = format!("delete {}, and new keys are made", self.dir.display());
        let ssh = read().map_err(|error| Failure::new(error).with_advice(&advice))?;
        Ok(StreamTarget { kind: Some(stream_target::Kind::Ssh(ssh)) })
    }
}
