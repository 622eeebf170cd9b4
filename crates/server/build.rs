//! Bundles the console's script and styles with npm. Without npm the build goes on, and the console says what it lacks.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs, io};

fn copy(from: &Path, to: &Path) -> io::Result<()> {
    if from.is_file() {
        return fs::copy(from, to).map(drop);
    }
    fs::create_dir_all(to)?;
    let mut names = fs::read_dir(from)?.map(|entry| entry.map(|entry| entry.file_name()));
    names.try_for_each(|name| {
        name.and_then(|name| if name == "node_modules" { Ok(()) } else { copy(&from.join(&name), &to.join(name)) })
    })
}

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed=console");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default());
    let (folder, outdir) = (out.join("console"), format!("--outdir={}", out.display()));
    copy(Path::new("console"), &folder)?;
    for arguments in [&["ci", "--ignore-scripts", "--no-audit", "--no-fund"][..], &["run", "build", "--", &outdir]] {
        match Command::new("npm").args(arguments).current_dir(&folder).status() {
            Ok(status) if status.success() => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                println!("cargo::warning=npm is not installed, so the web console is left out");
                println!("cargo::rerun-if-env-changed=PATH");
                return ["console.js", "console.css"].iter().try_for_each(|name| fs::write(out.join(name), ""));
            }
            failed => return Err(io::Error::other(format!("npm {} has failed: {failed:?}", arguments[0]))),
        }
    }
    Ok(())
}
