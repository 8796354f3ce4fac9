//! Paths of the checkout, and running other programs in it.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use crate::Result;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is a folder of the workspace")
}

pub fn target() -> PathBuf {
    root().join(std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    // `cargo run` set these for xtask itself, and build scripts that watch them would run again.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_")) {
            command.env_remove(name);
        }
    }
    command.current_dir(root());
    command
}

pub fn cargo(arguments: &[&str]) -> Command {
    let mut cargo = command(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(arguments);
    cargo
}

pub fn add_library_folder(command: &mut Command, folder: PathBuf) -> &mut Command {
    let others = std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let folders = std::env::split_paths(&others).filter(|folder| folder.is_absolute()).chain([folder]);
    command.env("LD_LIBRARY_PATH", std::env::join_paths(folders).unwrap_or_default())
}

thread_local! {
    static LOG: RefCell<Option<File>> = const { RefCell::new(None) };
}

/// From now on, what this thread says and what the programs that it runs print go to `log`.
pub fn log_to(log: File) {
    LOG.set(Some(log));
}

fn log() -> Option<File> {
    LOG.with_borrow(|log| log.as_ref()?.try_clone().ok())
}

pub fn say(text: &str) {
    log().map_or_else(|| println!("{text}"), |mut log| _ = writeln!(log, "{text}"));
}

pub trait Run {
    /// Fails unless the program succeeds.
    fn run(&mut self) -> Result;
    /// The same, and returns what it printed.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result {
        if let Some(log) = log() {
            self.stdout(log.try_clone()?).stderr(log);
        }
        let status =
            self.status().map_err(|error| format!("cannot start {}: {error}", self.get_program().display()))?;
        if status.success() { Ok(()) } else { Err(format!("`{}` ended with {status}", line(self)).into()) }
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.map_err(|error| format!("cannot start {}: {error}", self.get_program().display()))?;
        if !output.status.success() {
            return Err(format!("`{}` ended with {}", line(self), output.status).into());
        }
        Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
    }
}

fn line(command: &Command) -> String {
    let words = [command.get_program()].into_iter().chain(command.get_args());
    words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
}

/// Runs a cargo command that builds, and returns the executable of the target called `name`.
pub fn build_executable(cargo: &mut Command, name: &str) -> Result<PathBuf> {
    let messages = cargo.arg("--message-format=json-render-diagnostics").read()?;
    let mut artifacts = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let found = artifacts.find_map(|artifact| {
        artifact["executable"].as_str().filter(|_| artifact["target"]["name"] == name).map(PathBuf::from)
    });
    Ok(found.ok_or(format!("cargo built no executable called {name}"))?)
}

/// Copies an executable to `target/bin/`, where it keeps one name, and prints that path.
pub fn publish(executable: &Path, name: &str) -> Result {
    let path = target().join("bin").join(name).with_extension(std::env::consts::EXE_EXTENSION);
    std::fs::create_dir_all(target().join("bin"))?;
    std::fs::copy(executable, &path)?;
    println!("{}", path.display());
    Ok(())
}

/// The umbrella's feature for a device such as `cuda:1`.
pub fn backend_feature(device: &str) -> String {
    format!("xma/{}", device.split_once(':').map_or(device, |(backend, _)| backend))
}
