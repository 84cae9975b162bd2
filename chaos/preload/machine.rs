//! The disk and the wall clock as the harness has set them.

use std::ffi::{c_int, c_void};
use std::fs::{self, File, Metadata};
use std::io::{self, Seek};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use crate::journal::Journal;
use crate::shared::{CONTROL_COUNT, CONTROLS, Control, DATA_VARIABLE, JOURNAL, STATE_VARIABLE};

unsafe extern "C" {
    fn mmap(
        at: *mut c_void,
        bytes: usize,
        access: c_int,
        flags: c_int,
        fd: c_int,
        offset: i64,
    ) -> *mut c_void;
    safe fn raise(signal: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
}
const PROT_READ: c_int = 1;
const MAP_SHARED: c_int = 1;
const SIGKILL: c_int = 9;
const F_GETFL: c_int = 3;
const O_APPEND: c_int = 0o2000;

pub struct Machine {
    data: PathBuf,
    controls: &'static [AtomicI64; CONTROL_COUNT],
    journal: Mutex<Journal>,
    /// How far the last snapshot has come, as [`Control::DieAtStep`] counts.
    step: AtomicI64,
}

/// An open file or directory on the faulty disk.
pub struct Target {
    file: ManuallyDrop<File>,
    link: PathBuf,
    path: PathBuf,
    metadata: Metadata,
}

impl Machine {
    /// `None` in a process that the harness has not set up.
    pub fn get() -> Option<&'static Machine> {
        static MACHINE: OnceLock<Option<Machine>> = OnceLock::new();
        MACHINE.get_or_init(Machine::open).as_ref()
    }

    fn open() -> Option<Machine> {
        let state = PathBuf::from(std::env::var_os(STATE_VARIABLE)?);
        let file = File::open(state.join(CONTROLS)).expect("the harness has written the controls");
        // SAFETY: the file holds this many words, is never shortened, and stays mapped for good.
        let controls = unsafe {
            let mapped =
                mmap(std::ptr::null_mut(), 8 * CONTROL_COUNT, PROT_READ, MAP_SHARED, file.as_raw_fd(), 0);
            assert!(mapped as isize != -1, "cannot map the controls");
            &*mapped.cast()
        };
        let (data, journal) = (std::env::var_os(DATA_VARIABLE)?.into(), Journal(state.join(JOURNAL)));
        Some(Machine { data, controls, journal: Mutex::new(journal), step: AtomicI64::new(0) })
    }

    pub fn control(&self, control: Control) -> i64 {
        self.controls[control as usize].load(Relaxed)
    }

    pub fn target(&self, fd: c_int) -> Option<Target> {
        // SAFETY: the caller keeps `fd` open during its call, and it is never closed here.
        let file = (fd >= 0).then(|| ManuallyDrop::new(unsafe { File::from_raw_fd(fd) }))?;
        let metadata = file.metadata().ok().filter(|metadata| metadata.is_file() || metadata.is_dir())?;
        let link = PathBuf::from(format!("/proc/self/fd/{fd}"));
        let path = fs::read_link(&link).ok().filter(|path| path.starts_with(&self.data))?;
        Some(Target { file, link, path, metadata })
    }

    /// Writes `length` bytes by calling `write`, at `offset` or else where the file stands.
    pub fn write(
        &self,
        target: &Target,
        offset: Option<u64>,
        length: usize,
        write: impl FnOnce() -> isize,
    ) -> io::Result<isize> {
        self.fail_if(Control::WriteError)?;
        // Held across the write, so that no sync can come between it and its undo record.
        let journal = self.journal.lock().expect("a panic aborts");
        let offset = offset.map_or_else(|| target.position(), Ok)?;
        journal.before_write(&target.link, offset, length as u64).expect("the journal takes a write");
        let written = write();
        self.take_step(target, false);
        Ok(written)
    }

    /// All that comes before the real sync.
    pub fn sync(&self, target: &Target) -> io::Result<()> {
        let start = Instant::now();
        while (start.elapsed().as_millis() as i64) < self.control(Control::SyncDelayMs) {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.fail_if(Control::SyncError)?;
        let journal = self.journal.lock().expect("a panic aborts");
        self.take_step(target, true);
        let noted = match target.metadata.is_dir() {
            true => journal.directory_synced(&target.path, target.metadata.ino()),
            false => journal.file_synced(target.metadata.ino()),
        };
        noted.expect("the journal takes a sync");
        Ok(())
    }

    fn fail_if(&self, control: Control) -> io::Result<()> {
        match self.control(control) {
            0 => Ok(()),
            errno => Err(io::Error::from_raw_os_error(errno as i32)),
        }
    }

    fn take_step(&self, target: &Target, is_sync: bool) {
        let (fatal, last) = (self.control(Control::DieAtStep), self.step.load(Relaxed));
        let name = target.path.file_name().unwrap_or_default().as_encoded_bytes();
        let step = match last {
            _ if fatal == 0 => 0,
            _ if name.starts_with(b"snapshot") => 1 + i64::from(is_sync),
            2 if target.path == self.data => 3,
            3.. if name.starts_with(b"journal") => last + 1,
            _ => return,
        };
        self.step.store(step, Relaxed);
        if step == fatal && fatal != 0 {
            raise(SIGKILL);
        }
    }
}

impl Target {
    fn position(&self) -> io::Result<u64> {
        // SAFETY: F_GETFL takes no argument and changes nothing.
        match unsafe { fcntl(self.file.as_raw_fd(), F_GETFL) } & O_APPEND {
            0 => (&*self.file).stream_position(),
            _ => Ok(self.file.metadata()?.len()),
        }
    }
}
