//! The commands that submit, follow and stop jobs.

mod arrays;
pub mod change;
pub mod control;
pub mod follow;
pub mod history;
pub mod job_flags;
pub mod list;
pub mod news;
mod recovery;
pub mod run;
pub mod select;
pub mod show;
pub mod single_pass;
pub mod step;
pub mod steps;
pub mod submit;
pub mod terminal;
pub mod why;
