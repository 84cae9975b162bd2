//! `$GPULEASE_PROGRESS_FILE`, through which a job reports its steps and saves.
//!
//! It is a named pipe. So it never grows, `>` works as well as `>>`, and each line is timed as it is written. The shim
//! opens it before the job starts, in a directory where the job can replace nothing.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

use nix::libc;
use nix::sys::stat::Mode;

use crate::model::{Span, Time};

/// The rest of a longer line is ignored.
const LINE_BYTES: usize = 256;
/// What a pipe holds.
const READ_BYTES: usize = 64 << 10;
/// Text that nothing has followed for this long is a line, as from `printf 5`.
const LINE_WAIT: Span = Span::millis(50);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Line {
    pub kind: Kind,
    pub rank: Option<u32>,
    pub number: Option<u64>,
    /// How long the rank worked on the step, without its waits for other ranks.
    pub work: Option<Span>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Kind {
    #[default]
    Step,
    Saving,
    Saved,
}

impl Line {
    /// Unknown words are ignored, so any line is at least a step without a number.
    pub fn parse(text: &str) -> Line {
        let seconds = |text: &str| Duration::try_from_secs_f64(text.parse().ok()?).ok().map(Span::from);
        let mut line = Line::default();
        for word in text.split_whitespace() {
            match word.split_once('=').unwrap_or(("step", word)) {
                ("rank", rank) => line.rank = rank.parse().ok(),
                ("work", work) => line.work = seconds(work),
                ("step", "saving") => line.kind = Kind::Saving,
                ("step", "saved") => line.kind = Kind::Saved,
                ("step", number) => line.number = line.number.or(number.parse().ok()),
                _ => {}
            }
        }
        line
    }
}

pub struct ProgressPipe {
    pipe: File,
    unfinished: Vec<u8>,
    read_at: Time,
    /// The file's access time, which only `touch` changes. Every write changes its modification time.
    accessed: (i64, i64),
}

fn access_time(file: &File) -> io::Result<(i64, i64)> {
    file.metadata().map(|file| (file.atime(), file.atime_nsec()))
}

impl ProgressPipe {
    pub fn create(path: &Path, owner: u32) -> io::Result<ProgressPipe> {
        nix::unistd::mkfifo(path, Mode::S_IRUSR | Mode::S_IWUSR)?;
        // For writing too, so that the pipe never comes to its end.
        let flags = libc::O_NONBLOCK | libc::O_NOATIME | libc::O_NOFOLLOW;
        let pipe = File::options().read(true).write(true).custom_flags(flags).open(path)?;
        // Or a `touch` within the kernel's present tick would change nothing.
        pipe.set_times(std::fs::FileTimes::new().set_accessed(std::time::UNIX_EPOCH))?;
        std::os::unix::fs::fchown(&pipe, Some(owner), None)?;
        Ok(ProgressPipe { accessed: access_time(&pipe)?, pipe, unfinished: Vec::new(), read_at: Time(0) })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.pipe.as_fd()
    }

    /// The new lines, and how many bytes were read. It never waits.
    pub fn read(&mut self, now: Time) -> (Vec<Line>, usize) {
        let (mut bytes, mut lines) = (Vec::new(), Vec::new());
        let _all_that_there_is = (&self.pipe).take(READ_BYTES as u64).read_to_end(&mut bytes);
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            self.unfinished.extend(piece.iter().take(LINE_BYTES - self.unfinished.len()));
            if piece.ends_with(b"\n") {
                lines.push(self.finish_line());
            }
        }
        if !bytes.is_empty() {
            self.read_at = now;
        }
        let is_full = self.unfinished.len() == LINE_BYTES;
        if is_full || (!self.unfinished.is_empty() && now >= self.read_at + LINE_WAIT) {
            lines.push(self.finish_line());
        }
        let accessed = access_time(&self.pipe).unwrap_or(self.accessed);
        if std::mem::replace(&mut self.accessed, accessed) != accessed {
            lines.push(Line::default());
        }
        (lines, bytes.len())
    }

    fn finish_line(&mut self) -> Line {
        Line::parse(&String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_usual_way_to_write_the_file_is_a_step() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("progress");
        let mut pipe = ProgressPipe::create(&path, nix::unistd::Uid::effective().as_raw()).unwrap();
        let mut after = |script: &str| {
            assert!(
                std::process::Command::new("sh").args(["-c", script]).arg(&path).status().unwrap().success()
            );
            [pipe.read(Time(0)).0, pipe.read(Time(LINE_WAIT.0)).0].concat()
        };
        let step = |number| Line { number: Some(number), ..Line::default() };
        assert_eq!(after("echo 5 > $0; echo step 6 of 9 >> $0; printf step=7 > $0"), [5, 6, 7].map(step));
        assert_eq!(after("touch $0"), [Line::default()]);
        assert_eq!(after("true"), []);
        let detailed = Line { rank: Some(3), work: Some(Span::millis(250)), ..step(8) };
        assert_eq!(after("echo rank=3 8 work=0.25 loss=2 > $0"), [detailed]);
        assert_eq!(after("echo 9 work=-1 rank=x > $0; echo 10 work=nan > $0"), [9, 10].map(step));
        assert_eq!(after("echo saving > $0")[0].kind, Kind::Saving);
        assert_eq!(after("head -c 9999 /dev/zero > $0"), [Line::default()]);
    }
}
