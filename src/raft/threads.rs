//! Raft and its connections have threads of their own. On the callers' threads, a flood of calls would
//! hold up the heartbeats, and the election that followed would bring a greater flood.

use std::io;

use tokio::runtime::{Builder, Handle, Runtime};

/// A runtime that can be dropped inside another.
pub struct Threads {
    pub handle: Handle,
    runtime: Option<Runtime>,
}

impl Threads {
    pub fn for_raft() -> io::Result<Threads> {
        Builder::new_multi_thread()
            .worker_threads(2)
            .thread_name("raft")
            .enable_all()
            .build()
            .map(Threads::from)
    }
}

impl From<Runtime> for Threads {
    fn from(runtime: Runtime) -> Threads {
        Threads { handle: runtime.handle().clone(), runtime: Some(runtime) }
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.runtime.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
