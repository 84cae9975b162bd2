//! Stands in for `libnvidia-ml.so.1`, with three GPUs whose minors run against their indexes.
//!
//! Files in the directory `$STAND_IN` steer it: with `hang` every call hangs, with `lost` the last
//! GPU is lost, and each line of `processes` is a pid, its MiB and its percent on the first GPU.
#![allow(non_snake_case)]

use std::ffi::c_char;
use std::path::PathBuf;

const SUCCESS: u32 = 0;
const TOO_SMALL: u32 = 7;
const GPU_IS_LOST: u32 = 15;
const GPUS: u32 = 3;

#[repr(C)]
pub struct Pci([c_char; 16], [u32; 5], [c_char; 32]);
/// Its version, then total, reserved, free and used.
#[repr(C)]
pub struct Memory(u32, [u64; 4]);
#[repr(C)]
pub struct Process(u32, u64, [u32; 2]);
#[repr(C)]
pub struct Sample(u32, u64, [u32; 4]);

fn file(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("STAND_IN").unwrap_or_default()).join(name)
}

/// A handle is the index and one.
fn answer(handle: usize, fill: impl FnOnce(u32)) -> u32 {
    while file("hang").exists() {
        std::thread::sleep(std::time::Duration::from_millis(20));
    }
    if handle == GPUS as usize && file("lost").exists() {
        return GPU_IS_LOST;
    }
    fill(handle as u32 - 1);
    SUCCESS
}

/// Every buffer that NVML is given has room for 32.
fn put(buffer: &mut [c_char; 32], text: &str) {
    buffer.iter_mut().zip(text.bytes().chain([0])).for_each(|(slot, byte)| *slot = byte as c_char);
}

fn processes(handle: usize) -> Vec<[u32; 3]> {
    let text = std::fs::read_to_string(file("processes")).unwrap_or_default();
    let numbers =
        |line: &str| line.split(' ').map(|it| it.parse().ok()).collect::<Option<Vec<_>>>()?.try_into().ok();
    text.lines().filter(|_| handle == 1).filter_map(numbers).collect()
}

fn list<T>(items: Vec<T>, count: &mut u32, to: Option<&mut T>) -> u32 {
    let has_room = std::mem::replace(count, items.len() as u32) >= items.len() as u32;
    match to {
        Some(first) if has_room => {
            let first = std::ptr::from_mut(first);
            // SAFETY: the caller has said that it has room for so many.
            items.into_iter().enumerate().for_each(|(at, item)| unsafe { first.add(at).write(item) });
            SUCCESS
        }
        _ if items.is_empty() => SUCCESS,
        _ => TOO_SMALL,
    }
}

macro_rules! export {
    ($($name:ident($($argument:ident: $kind:ty),*) $body:block)*) => {
        $(#[unsafe(no_mangle)] pub extern "C" fn $name($($argument: $kind),*) -> u32 $body)*
    };
}

export! {
    nvmlInit_v2() { answer(1, drop) }
    nvmlInitWithFlags(_flags: u32) { answer(1, drop) }
    nvmlShutdown() { SUCCESS }
    nvmlSystemGetDriverVersion(text: &mut [c_char; 32], _size: u32) { answer(1, |_| put(text, "580.1")) }
    nvmlDeviceGetCount_v2(count: &mut u32) { answer(1, |_| *count = GPUS) }
    nvmlDeviceGetHandleByIndex_v2(index: u32, handle: &mut usize) {
        answer(index as usize + 1, |_| *handle = index as usize + 1)
    }
    nvmlDeviceGetUUID(gpu: usize, text: &mut [c_char; 32], _size: u32) {
        answer(gpu, |index| put(text, &format!("GPU-{}-{index}", std::env::var("STAND_IN_NAME").unwrap_or_default())))
    }
    nvmlDeviceGetName(gpu: usize, text: &mut [c_char; 32], _size: u32) { answer(gpu, |_| put(text, "NVIDIA H100 80GB HBM3")) }
    nvmlDeviceGetMinorNumber(gpu: usize, minor: &mut u32) { answer(gpu, |index| *minor = GPUS - 1 - index) }
    nvmlDeviceGetPciInfo_v3(gpu: usize, pci: &mut Pci) {
        answer(gpu, |index| put(&mut pci.2, &format!("0000FFFF:{:02X}:00.0", 0x1a + index)))
    }
    nvmlDeviceGetMemoryInfo_v2(gpu: usize, memory: &mut Memory) {
        let used: u64 = processes(gpu).iter().map(|it| u64::from(it[1])).sum();
        answer(gpu, |_| memory.1 = [80_500, 500, 80_000 - used, used].map(|mib| mib << 20))
    }
    nvmlDeviceGetCudaComputeCapability(gpu: usize, major: &mut i32, minor: &mut i32) {
        answer(gpu, |_| (*major, *minor) = (9, 0))
    }
    nvmlDeviceGetUtilizationRates(gpu: usize, rates: &mut [u32; 2]) {
        answer(gpu, |_| *rates = [processes(gpu).iter().map(|it| it[2]).sum(), 0])
    }
    nvmlDeviceGetMigMode(gpu: usize, current: &mut u32, pending: &mut u32) { answer(gpu, |_| (*current, *pending) = (0, 0)) }
    nvmlDeviceGetP2PStatus(from: usize, to: usize, _capability: u32, status: &mut u32) {
        answer(from, |_| *status = if from + to == 5 { 0 } else { 5 })
    }
    nvmlDeviceGetTopologyCommonAncestor(from: usize, _to: usize, level: &mut u32) { answer(from, |_| *level = 50) }
    nvmlDeviceGetComputeRunningProcesses_v3(gpu: usize, count: &mut u32, to: Option<&mut Process>) {
        list(processes(gpu).iter().map(|it| Process(it[0], u64::from(it[1]) << 20, [u32::MAX; 2])).collect(), count, to)
    }
    nvmlDeviceGetProcessUtilization(gpu: usize, to: Option<&mut Sample>, count: &mut u32, since: u64) {
        list(processes(gpu).iter().map(|it| Sample(it[0], since + 1, [it[2], 0, 0, 0])).collect(), count, to)
    }
}
