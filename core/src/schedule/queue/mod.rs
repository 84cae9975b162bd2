//! The order in which pending jobs are tried: priority, then fair share with decay, with ageing.

pub mod agenda;
pub mod families;
pub mod group;
pub mod order;
pub mod own_order;
pub mod pending;
pub mod ranked;
