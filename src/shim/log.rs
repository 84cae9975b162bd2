//! A process's output, in files of which the last two are kept, and the beginning of the first.
//!
//! A file is named `out-PROCESS-OFFSET`, and holds whole [`frames`].

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::config::files;
use crate::model::frames::{self, Stream};

pub const FRAME_BYTES: usize = frames::DATA_BYTES;
/// The beginning that is kept is a sixteenth of the log, and at most this.
const HEAD_BYTES: u64 = 1 << 20;
/// Output is dropped once the disk has less than this free, or a twentieth of a small one.
const RESERVE: u64 = 256 << 20;
const LOOK_EVERY: u64 = 1 << 20;

fn name(process: u64, start: u64) -> String {
    format!("out-{process}-{start}")
}

pub struct Writer {
    dir: PathBuf,
    process: u64,
    file: Option<File>,
    /// Of the file before this one, and of this one.
    starts: (u64, u64),
    pub end: u64,
    look_at: u64,
    pub file_bytes: u64,
    /// The beginning that is kept has the frames that start before `head_bytes`. They end at `head_end`.
    pub head_bytes: u64,
    head_end: u64,
    /// For want of room on the disk.
    pub dropped: u64,
    unmentioned: u64,
}

impl Writer {
    pub fn new(dir: &Path, process: u64, log_bytes: u64) -> Writer {
        let (file, starts, end, look_at, head_end, dropped, unmentioned) = Default::default();
        let head_bytes = HEAD_BYTES.min(log_bytes / 16);
        Writer {
            dir: dir.into(),
            process,
            file,
            starts,
            end,
            look_at,
            file_bytes: (log_bytes - head_bytes) / 2,
            head_bytes,
            head_end,
            dropped,
            unmentioned,
        }
    }

    /// If the next write would delete output, the offset up to which it would.
    pub fn would_drop_to(&self) -> Option<u64> {
        (self.end - self.starts.1 >= self.file_bytes).then_some(self.starts.1)
    }

    pub fn rotate(&mut self) {
        let older = self.dir.join(name(self.process, self.starts.0));
        let _absent = match self.starts {
            (0, 0) => Ok(()),
            (0, _) => File::options().write(true).open(older).and_then(|first| first.set_len(self.head_end)),
            _ => fs::remove_file(older),
        };
        (self.file, self.starts) = (None, (self.starts.1, self.end));
    }

    /// Never fails: a full disk costs the job its output, and not its work.
    pub fn write(&mut self, stream: Stream, data: &[u8]) {
        let gap =
            format!("\ngpulease: {} bytes of output were dropped: the disk was full\n", self.unmentioned);
        if self.unmentioned > 0 && self.append(Stream::Stderr, gap.as_bytes()).is_ok() {
            self.unmentioned = 0;
        }
        if self.unmentioned > 0 || self.append(stream, data).is_err() {
            self.unmentioned += data.len() as u64;
            self.dropped += if stream == Stream::File { 0 } else { data.len() as u64 };
        }
    }

    fn append(&mut self, stream: Stream, data: &[u8]) -> io::Result<()> {
        if self.end >= self.look_at {
            let (free, reserve) = room(&self.dir)?;
            self.look_at =
                self.end + free.checked_sub(reserve).ok_or(io::ErrorKind::StorageFull)?.min(LOOK_EVERY);
        }
        let file = match &mut self.file {
            Some(file) => file,
            none => none.insert(files::private().open(self.dir.join(name(self.process, self.starts.1)))?),
        };
        let (frame, at) = (frames::encode(stream, data), self.end - self.starts.1);
        file.write_all_at(&frame, at).inspect_err(|_| drop(file.set_len(at)))?;
        self.end += frame.len() as u64;
        if self.head_end < self.head_bytes {
            self.head_end = self.end;
        }
        Ok(())
    }

    pub fn delete(&self) {
        for start in [0, self.starts.0, self.starts.1] {
            let _absent = fs::remove_file(self.dir.join(name(self.process, start)));
        }
    }
}

/// What the disk has free, and how much of that logs leave alone.
pub fn room(dir: &Path) -> io::Result<(u64, u64)> {
    let disk = nix::sys::statvfs::statvfs(dir)?;
    Ok((
        disk.blocks_available() * disk.fragment_size(),
        RESERVE.min(disk.blocks() * disk.fragment_size() / 20),
    ))
}

/// Whole frames that follow each other in a log.
#[derive(Debug, Default)]
pub struct Chunk {
    pub start: u64,
    pub frames: Vec<u8>,
}

impl Chunk {
    pub fn end(&self) -> u64 {
        self.start + self.frames.len() as u64
    }
}

/// The offsets at which the log's files start, in order.
fn starts(dir: &Path, process: u64) -> io::Result<Vec<u64>> {
    let prefix = format!("out-{process}-");
    let start_of = |item: fs::DirEntry| item.file_name().to_str()?.strip_prefix(&prefix)?.parse().ok();
    let mut starts: Vec<u64> = fs::read_dir(dir)?.flatten().filter_map(start_of).collect();
    starts.sort_unstable();
    Ok(starts)
}

/// Up to about `most` bytes from `offset` on, or from the next that are kept.
pub fn read(dir: &Path, process: u64, mut offset: u64, most: usize) -> io::Result<Chunk> {
    loop {
        let starts = starts(dir, process)?;
        let (earlier, later) = starts.split_at(starts.partition_point(|&start| start <= offset));
        let mut frames = Vec::new();
        if let Some(&start) = earlier.last() {
            let file = match File::open(dir.join(name(process, start))) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            let there = file.metadata()?.len().saturating_sub(offset - start);
            frames.resize(there.min(most.max(frames::HEADER_BYTES + FRAME_BYTES) as u64) as usize, 0);
            let length = if frames.is_empty() { 0 } else { file.read_at(&mut frames, offset - start)? };
            frames.truncate(frames::ends(&frames[..length]).last().unwrap_or(0));
        }
        match later.first().filter(|_| frames.is_empty()) {
            Some(&next) => offset = next,
            None => return Ok(Chunk { start: offset, frames }),
        }
    }
}

/// The frames from `offset` on that lie within the log's last `most` bytes.
pub fn read_end(dir: &Path, process: u64, offset: u64, most: usize) -> io::Result<Chunk> {
    let starts = starts(dir, process)?;
    let last = starts.last().copied().unwrap_or(0);
    let end = last + fs::metadata(dir.join(name(process, last))).map_or(0, |file| file.len());
    let from = end.saturating_sub(most as u64);
    // Frames can be found only from the front of a file.
    let front = starts.into_iter().rfind(|&start| start <= from).unwrap_or(0);
    let mut found = Chunk { start: offset.max(front), frames: Vec::new() };
    while found.end() < end {
        let next = read(dir, process, found.end(), LOOK_EVERY as usize)?;
        if next.frames.is_empty() {
            break;
        }
        if next.start > found.end() {
            found = Chunk { start: next.start, frames: Vec::new() };
        }
        found.frames.extend(next.frames);
        let excess = found.frames.len().saturating_sub(most);
        let cut = [0].into_iter().chain(frames::ends(&found.frames)).find(|&end| end >= excess).unwrap_or(0);
        found.frames.drain(..cut);
        found.start += cut as u64;
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lines(chunk: &Chunk) -> Vec<u32> {
        frames::decode(&chunk.frames)
            .map(|(_, data)| str::from_utf8(data).unwrap().parse().unwrap())
            .collect()
    }

    #[test]
    fn a_long_log_keeps_both_ends_and_its_end_is_found_across_files() {
        let dir = tempfile::tempdir().unwrap();
        // Each frame has 10 bytes, so the beginning has 10 frames and each file 75.
        let mut log = Writer::new(dir.path(), 0, 1_600);
        for line in 0..380 {
            if log.would_drop_to().is_some() {
                log.rotate();
            }
            log.write(Stream::Stdout, format!("{line:06}").as_bytes());
        }
        let head = read(dir.path(), 0, 0, 1 << 20).unwrap();
        assert_eq!(lines(&head), Vec::from_iter(0..10));
        assert_eq!(lines(&read(dir.path(), 0, head.end(), 1 << 20).unwrap()), Vec::from_iter(300..375));
        let end = |offset, most| lines(&read_end(dir.path(), 0, offset, most).unwrap());
        assert_eq!(end(0, 105), Vec::from_iter(370..380));
        assert_eq!(end(0, 3_750), Vec::from_iter(300..380));
        assert_eq!((end(3_780, 105), end(3_800, 105)), (vec![378, 379], vec![]));
    }
}
