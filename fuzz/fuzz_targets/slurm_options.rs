#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    gpulease_simulation::fuzz::slurm_options(bytes);
});
