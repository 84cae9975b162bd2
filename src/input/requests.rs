//! Traces: one request a row.

use super::table::{self, CPUS, Column, GPU_MEMORY, GPUS, MEMORY, Row};
use super::{FileError, Source, amounts};
use crate::model::{Invalid, limits};
use crate::wire::{self, api};

pub(super) const GPU_MILLI: Column = &["gpu_milli"];
const NAME: Column = &["name"];
const MODELS: Column = &["model", "models", "gpu_spec"];
const MIG: Column = &["mig", "mig_profile"];
const PRIORITY: Column = &["priority"];
pub(super) const QUEUE: Column = &["queue"];
pub(super) const CLASS: Column = &["class"];
const PROJECT: Column = &["project"];

/// The columns of a request beside `gpus`.
pub(super) const OPTIONAL: [Column; 8] = [NAME, GPU_MILLI, GPU_MEMORY, MIG, CPUS, MEMORY, MODELS, PRIORITY];

/// Reads and checks a whole trace.
pub fn parse_requests(source: &Source) -> Result<Vec<api::Request>, FileError> {
    table::read(source, &[GPUS], &[&OPTIONAL[..], &[QUEUE, CLASS, PROJECT]].concat(), |row| {
        let (queue, class) = (row.text(QUEUE).map(Into::into), row.text(CLASS).map(Into::into));
        let request =
            api::Request { queue, class, project: row.text(PROJECT).map(Into::into), ..request_in(row)? };
        wire::request_from(&request).map(|_| request)
    })
}

pub(super) fn request_in(row: &Row<'_>) -> Result<api::Request, Invalid> {
    let priority = row.parse(PRIORITY, amounts::whole)?.unwrap_or(0);
    Ok(api::Request {
        name: row.text(NAME).map(Into::into),
        gpus: gpus_in(row)?,
        gpu_memory_mib: row.size(GPU_MEMORY)?.map(|size| size.0),
        mig: row.text(MIG).map(Into::into),
        cpu_milli: row.cpus()?.map(|cpus| cpus.0).filter(|&milli| milli > 0),
        memory_mib: row.size(MEMORY)?.map(|size| size.0).filter(|&mib| mib > 0),
        models: row.text(MODELS).map(table::list).unwrap_or_default(),
        priority: wire::within("priority", priority, 0, limits::PRIORITY.into())? as u32,
        ..api::Request::default()
    })
}

/// `gpu_milli` is the share of each GPU in thousandths.
fn gpus_in(row: &Row<'_>) -> Result<Option<f64>, Invalid> {
    let number = |name: &str, cell: &str| {
        table::with_point(cell).parse::<f64>().map_err(|_| Invalid::value(name, cell, "is not a number"))
    };
    match (row.parse(GPUS, number)?, row.parse(GPU_MILLI, amounts::whole)?) {
        (None, _) if row.get(GPU_MEMORY).or(row.get(MIG)).is_none() => {
            Err(Invalid::new("gpus", "is empty; write 0 for a request without any"))
        }
        (gpus, None | Some(1_000)) | (gpus @ Some(0.0), _) => Ok(gpus),
        (Some(1.0), Some(milli @ 1..1_000)) => Ok(Some(milli as f64 / 1e3)),
        (_, Some(milli)) => Err(Invalid::new(
            "gpu_milli",
            format!("is {milli}; it must be 1000, or 1 to 999 of a single GPU"),
        )),
    }
}
