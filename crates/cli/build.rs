//! Gives the command a digest of the engine's source. The processes of a cluster send each other plans, in a form that
//! only the same source can read, and the version's number does not change with every commit.

use std::io;
use std::path::Path;

fn add(path: &Path, digest: &mut u64) -> io::Result<()> {
    if path.is_dir() {
        let mut entries = std::fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
        entries.sort();
        return entries.iter().try_for_each(|entry| add(entry, digest));
    }
    if path.extension().is_some_and(|extension| extension == "rs") {
        // The hash is FNV-1a.
        *digest = std::fs::read(path)?
            .into_iter()
            .fold(*digest, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3));
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let mut digest = 0xcbf2_9ce4_8422_2325;
    let mut sources =
        std::fs::read_dir("..")?.map(|entry| Ok(entry?.path().join("src"))).collect::<io::Result<Vec<_>>>()?;
    sources.sort();
    for source in sources.iter().filter(|source| source.is_dir()) {
        println!("cargo::rerun-if-changed={}", source.display());
        add(source, &mut digest)?;
    }
    println!("cargo::rustc-env=TAILRACE_SOURCE={digest:016x}");
    Ok(())
}
