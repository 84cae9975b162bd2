//! Denies devices on cgroup v2, where that takes an eBPF program.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use nix::libc;

// From linux/bpf.h.
const PROG_LOAD: libc::c_int = 5;
const PROG_ATTACH: libc::c_int = 8;
const PROG_TYPE_CGROUP_DEVICE: u32 = 15;
const ATTACH_CGROUP_DEVICE: u32 = 6;
/// The filters of the cgroups above go on applying.
const ALLOW_MULTI: u32 = 2;
const CHARACTER_DEVICE: i32 = 2;

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SET: u8 = 0xb7;
const SKIP_UNLESS_EQUAL: u8 = 0x55;
const EXIT: u8 = 0x95;

#[repr(C)]
struct Instruction {
    code: u8,
    registers: u8,
    offset: i16,
    value: i32,
}

#[repr(C)]
struct Load {
    kind: u32,
    count: u32,
    instructions: u64,
    licence: u64,
}

#[repr(C)]
struct Attach {
    cgroup: i32,
    program: i32,
    kind: u32,
    flags: u32,
}

fn op(code: u8, target: u8, source: u8, offset: i16, value: i32) -> Instruction {
    let registers = if cfg!(target_endian = "little") { source << 4 | target } else { target << 4 | source };
    Instruction { code, registers, offset, value }
}

/// Register 1 points to the kind of device and access, the major and the minor. Zero denies.
fn program(denied: &[(u32, u32)]) -> Vec<Instruction> {
    let mut program = vec![
        op(LOAD_WORD, 2, 1, 0, 0),
        op(AND, 2, 0, 0, 0xffff),
        op(LOAD_WORD, 3, 1, 4, 0),
        op(LOAD_WORD, 4, 1, 8, 0),
    ];
    for &(major, minor) in denied {
        program.extend([
            op(SKIP_UNLESS_EQUAL, 2, 0, 4, CHARACTER_DEVICE),
            op(SKIP_UNLESS_EQUAL, 3, 0, 3, major as i32),
            op(SKIP_UNLESS_EQUAL, 4, 0, 2, minor as i32),
            op(SET, 0, 0, 0, 0),
            op(EXIT, 0, 0, 0, 0),
        ]);
    }
    program.extend([op(SET, 0, 0, 0, 1), op(EXIT, 0, 0, 0, 0)]);
    program
}

fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    // SAFETY: the kernel only reads `size_of::<T>()` bytes, and what the pointers in them point to.
    match unsafe { libc::syscall(libc::SYS_bpf, command, std::ptr::from_ref(attributes), size_of::<T>()) } {
        -1 => Err(io::Error::last_os_error()),
        result => Ok(result as i32),
    }
}

/// The filter lasts as long as the cgroup.
pub fn attach(cgroup: &Path, denied: &[(u32, u32)]) -> io::Result<()> {
    let (code, cgroup) = (program(denied), File::open(cgroup)?);
    let (instructions, licence) = (code.as_ptr() as u64, c"MIT".as_ptr() as u64);
    let loaded = bpf(
        PROG_LOAD,
        &Load { kind: PROG_TYPE_CGROUP_DEVICE, count: code.len() as u32, instructions, licence },
    )?;
    // SAFETY: the call has just made this descriptor, and nothing else owns it.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded) };
    let (cgroup, program) = (cgroup.as_raw_fd(), loaded.as_raw_fd());
    bpf(PROG_ATTACH, &Attach { cgroup, program, kind: ATTACH_CGROUP_DEVICE, flags: ALLOW_MULTI }).map(drop)
}
