//! An SSH server for one connection: the node's `sshd -i`, run as the job's account in the job's cgroup.
//!
//! It listens on no port, and reads none of the node's SSH settings. PAM is off, since logind would move the session
//! out of the job's cgroup. sshd clears the environment, so every session is forced through a script that
//! gives it the job's variables and directory, and enters the job's container. An image thus needs no sshd.

use std::ffi::CString;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::unistd::{Group, User};

use crate::config::{files, random_hex};
use crate::input::shell_quoted;
use crate::shim::account::{self, Account};
use crate::shim::enter::Entry;
use crate::shim::{Plan, start};

const SETTINGS: &str = "\
AuthenticationMethods publickey
PermitRootLogin yes
StrictModes no
UseDNS no
PrintMotd no
PrintLastLog no
LogLevel ERROR
MaxSessions 64
AcceptEnv LANG LC_*
Subsystem sftp gpulease-sftp
";

/// The end of the script, after `in_job` has been defined. Its variables must not replace the job's.
const SESSION: &str = r#"
gpulease_find_sftp='for dir in lib/openssh libexec/openssh lib/ssh libexec/ssh libexec; do
    [ -x /usr/$dir/sftp-server ] && echo /usr/$dir/sftp-server && exit
done; exit 1'
gpulease_shell='"$(command -v "$SHELL" || command -v bash || echo sh)"'
case ${SSH_ORIGINAL_COMMAND-} in
'') in_job /bin/sh -c "exec $gpulease_shell";;
gpulease-sftp | 'gpulease-sftp ')
    gpulease_server=$(in_job /bin/sh -c "$gpulease_find_sftp" < /dev/null) && in_job "$gpulease_server"
    gpulease_server=$(/bin/sh -c "$gpulease_find_sftp") && exec "$gpulease_server"
    echo "gpulease: the job's node has no sftp-server; use scp -O or rsync" >&2
    exit 127;;
*) in_job /bin/sh -c "exec $gpulease_shell -c \"\$0\"" "$SSH_ORIGINAL_COMMAND";;
esac
"#;

/// The keys, settings and script of one server, which are deleted with it. The directory stays the shim's, so that
/// the job can put no link in it.
pub struct Files(PathBuf);

impl Drop for Files {
    fn drop(&mut self) {
        let _gone_with_the_attempt = fs::remove_dir_all(&self.0);
    }
}

impl Files {
    fn write(dir: &Path, account: &Account, contents: [(&str, &str); 4]) -> io::Result<Files> {
        fs::create_dir(dir)?;
        let written = Files(dir.into());
        fs::set_permissions(dir, fs::Permissions::from_mode(0o711))?;
        for (name, text) in contents {
            let mut file = files::private().create_new(true).open(dir.join(name))?;
            std::os::unix::fs::fchown(&file, Some(account.uid), None)?;
            file.write_all(text.as_bytes())?;
        }
        Ok(written)
    }
}

pub fn prepare(
    plan: &Plan,
    account: &Account,
    host_key: &str,
    authorized_key: &str,
) -> Result<(Entry, Files), String> {
    let sshd = which::which_in("sshd", Some(account::PATH), "/").map_err(|_| {
        "the job's node has no sshd; use `gpulease exec`, or ask an admin to install openssh-server, whose service \
         need not run"
    })?;
    check_login_shell(account)?;
    if account.uid == 0 {
        // As root, sshd insists on the directory that its service would have made.
        let _sshd_will_say = fs::create_dir("/run/sshd");
    }
    let [piped, on_terminal] =
        [false, true].map(|terminal| start::entry(plan, account, Vec::new(), terminal, true));
    let (piped, on_terminal) = (piped?, on_terminal?);

    let dir = plan.footprint.files.join(format!("ssh-{}", random_hex(8)));
    let path = |name: &str| dir.join(name).to_string_lossy().into_owned();
    let config = format!(
        "{SETTINGS}HostKey \"{}\"\nAuthorizedKeysFile \"{}\"\nForceCommand exec /bin/sh {}\n",
        path("host_key"),
        path("authorized_keys").replace('%', "%%"),
        shell_quoted(&path("session")),
    );
    let session = session_script(&piped, &on_terminal);
    let contents = [
        ("host_key", host_key),
        ("authorized_keys", authorized_key),
        ("config", &config),
        ("session", &session),
    ];
    let files = Files::write(&dir, account, contents).map_err(|error| files::at(&dir)(error).to_string())?;

    let command = vec![sshd.to_string_lossy().into(), "-i".into(), "-e".into(), "-f".into(), path("config")];
    // Not the job's variables: with its LD_LIBRARY_PATH, sshd might load another OpenSSL.
    let variables = [account.variables(), vec![plan.footprint.mark()]].concat();
    Ok((Entry { command, variables, is_sshd: true, ..piped }, files))
}

/// sshd gives up if a new terminal is not the group `tty`'s, and only root could change that. So on a machine whose
/// `/dev/pts` does not see to it, the calling process gets a `/dev/pts` of its own that does.
pub fn provide_terminals() -> io::Result<()> {
    let Some(group) = Group::from_name("tty")? else { return Ok(()) };
    let (option, mounts) = (format!("gid={}", group.gid), fs::read_to_string("/proc/self/mounts")?);
    let on_top = mounts.lines().rfind(|line| line.split(' ').nth(1) == Some("/dev/pts"));
    if on_top.is_some_and(|line| line.split([' ', ',']).any(|word| word == option)) {
        return Ok(());
    }
    let (kind, options) =
        (c"devpts".as_ptr(), CString::new(format!("newinstance,ptmxmode=666,mode=600,{option}"))?);
    unshare(CloneFlags::CLONE_NEWNS)?;
    // SAFETY: each pointer is null, or to a string that outlives the call.
    unsafe {
        // The machine's later mounts still appear here, and this one does not appear there.
        Errno::result(libc::mount(null(), c"/".as_ptr(), null(), libc::MS_REC | libc::MS_SLAVE, null()))?;
        let flags = libc::MS_NOSUID | libc::MS_NOEXEC;
        Errno::result(libc::mount(kind, c"/dev/pts".as_ptr(), kind, flags, options.as_ptr().cast()))?;
    }
    Ok(())
}

/// sshd starts every session through the account's login shell.
fn check_login_shell(account: &Account) -> Result<(), String> {
    match User::from_uid(account.uid.into()).ok().flatten().map(|user| user.shell) {
        Some(shell) if !shell.ends_with("nologin") && !shell.ends_with("false") => Ok(()),
        _ => Err(format!(
            "the account {} has no login shell on the job's node, which sshd needs; use `gpulease exec`",
            account.name
        )),
    }
}

/// The entries are those of an exec with no command. So their commands are empty, or enter the container.
fn session_script(piped: &Entry, on_terminal: &Entry) -> String {
    let is_the_sessions = |name: &str| name.starts_with("SSH_") || ["TERM", "DISPLAY"].contains(&name);
    let mut script = String::new();
    for (name, value) in piped.variables.iter().filter(|(name, _)| !is_the_sessions(name)) {
        // With `command`, the shell goes on after a name that it cannot set.
        script += &format!("command export {} 2> /dev/null\n", shell_quoted(&format!("{name}={value}")));
    }
    let [piped_prefix, terminal_prefix] = [piped, on_terminal]
        .map(|entry| entry.command.iter().map(|word| shell_quoted(word) + " ").collect::<String>());
    script += &format!("cd {} || exit\n", shell_quoted(&piped.directory.to_string_lossy()));
    script += &format!("in_job() {{ [ -t 0 ] && exec {terminal_prefix}\"$@\"; exec {piped_prefix}\"$@\"; }}");
    script + SESSION
}
