//! End to end: the real program, on real sockets and disks.

mod access;
mod agents;
mod api;
mod bad_input;
mod commands;
mod containers;
mod devices;
mod failover;
mod foreground;
mod grace;
mod harness;
mod hold;
mod isolation;
mod jobs;
mod library;
mod openb;
mod placement;
mod raft;
mod replay;
mod sharing;
mod up;
