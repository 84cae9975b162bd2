//! What a call has besides its message: its status and headers, and a codec that leaves messages as they are.

pub mod errors;
pub mod headers;
pub mod verbatim;
