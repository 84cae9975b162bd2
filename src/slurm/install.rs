//! `slurm install`: links with the names of Slurm's commands.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use super::COMMANDS;
use crate::config::files::at;

/// Links each of Slurm's commands in `dir` to `program`. It replaces only links to a gpulease, and changes
/// nothing if anything else has one of the names.
pub fn install(dir: &Path, program: &Path) -> io::Result<()> {
    let links = COMMANDS.map(|name| dir.join(name));
    let is_ours = |link: &Path| {
        fs::read_link(link).is_ok_and(|target| target == program || target.ends_with("gpulease"))
    };
    if let Some(taken) = links.iter().find(|link| link.symlink_metadata().is_ok() && !is_ours(link)) {
        let problem = format!(
            "{} exists and is no link to gpulease, so nothing was linked; choose another directory, or remove it",
            taken.display()
        );
        return Err(io::Error::new(ErrorKind::AlreadyExists, problem));
    }
    fs::create_dir_all(dir).map_err(at(dir))?;
    for link in links.iter().filter(|link| !fs::read_link(link).is_ok_and(|target| target == program)) {
        // A rename leaves no moment at which the command is missing.
        let draft = link.with_added_extension(std::process::id().to_string());
        std::os::unix::fs::symlink(program, &draft)
            .and_then(|()| fs::rename(&draft, link))
            .map_err(at(link))?;
    }
    Ok(())
}
