//! Compiles `proto/` with protox, so that building needs no protoc.

use std::path::PathBuf;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=proto");
    let out = PathBuf::from(std::env::var("OUT_DIR")?);

    // With their comments, from which the OpenAPI description is made.
    let public = protox::compile(
        ["broker", "agent", "cluster"].map(|name| format!("gpulease/v1/{name}.proto")),
        ["proto"],
    )?;
    std::fs::write(out.join("broker.descriptor"), prost::Message::encode_to_vec(&public))?;
    // Not exhaustive, so that a new field or value breaks no program that uses the library.
    tonic_prost_build::configure()
        .btree_map(".")
        .type_attribute(".", "#[non_exhaustive]")
        .boxed(".gpulease.v1.Job.recovery")
        .boxed(".gpulease.v1.StepErrand.action.start")
        .compile_fds(public)?;

    let peer = protox::compile(["gpulease/peer/v1/peer.proto"], ["proto"])?;
    tonic_prost_build::configure().bytes(".").btree_map(".").compile_fds(peer)?;
    Ok(())
}
