//! Builds and runs the last release's documented programs against today's code.

use std::fs;
use std::path::Path;

use crate::shell::{Run, cargo, command, root, target};
use crate::steps::{Outcome, Steps};
use crate::test::{install_wheel, installed_wheel, on_device};
use crate::{Result, tools};

const RELEASE: &str = "63f8af3";
/// The examples that are written for users.
const EXAMPLES: [&str; 4] =
    ["crates/xma/examples", "crates/xma-models/examples", "crates/xma-candle/examples", "examples"];
const SETUPS: &str = include_str!("semver_setups.md");

struct Block {
    /// The page and the block's place among its Rust and Python blocks, as in `docs/layers.md 2`.
    name: String,
    /// What follows the opening fence, as in `rust,no_run`.
    tag: String,
    code: String,
}

pub fn run() -> Result {
    let folder = target().join("semver");
    _ = fs::remove_dir_all(&folder);
    let (rust, python): (Vec<_>, Vec<_>) = blocks()?.into_iter().partition(|block| block.tag.starts_with("rust"));
    write_package(&folder, &rust)?;

    let mut steps = Steps::default();
    let mut in_package = |name, arguments| {
        steps.step(name, || cargo(arguments).current_dir(&folder).env("CARGO_TARGET_DIR", target()).run().into())
    };
    in_package("the Rust examples build", &["build", "--examples"]);
    // One of these saves a layer that a Python block loads.
    in_package("the Rust blocks", &["test", "--doc"]);

    let interpreter = tools::python()?;
    install_wheel(&interpreter, &tools::maturin()?)?;
    let run_python = |arguments: &[&str]| -> Outcome {
        let mut python = command(&interpreter);
        python.env("GLOO_SOCKET_IFNAME", if cfg!(target_os = "linux") { "lo" } else { "lo0" });
        on_device(python.args(arguments).current_dir(&folder).env("PYTHONPATH", installed_wheel()))
    };
    for block in &python {
        steps.step(&block.name, || run_python(&["-c", &block.code]));
    }
    for engine in ["ddp", "fsdp2"] {
        let line = format!(
            "-m torch.distributed.run --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 \
             --local-addr=127.0.0.1 examples/train_distributed.py --device cpu --steps 2 --engine {engine}"
        );
        steps.step(&format!("train_distributed.py, {engine}"), || run_python(&line.split(' ').collect::<Vec<_>>()));
    }
    steps.conclude(true)
}

/// The paths and texts of the release's files in `place`.
fn released(place: &str) -> Result<Vec<(String, String)>> {
    let paths = command("git").args(["ls-tree", "-r", "--name-only", RELEASE, place]).read()?;
    let read = |path: &str| Ok((path.into(), command("git").args(["show", &format!("{RELEASE}:{path}")]).read()?));
    paths.lines().map(read).collect()
}

/// The tag and the code of each Rust or Python block.
fn fenced(page: &str) -> impl Iterator<Item = (&str, &str)> {
    let blocks = page.split("\n```").skip(1).step_by(2).filter_map(|block| block.split_once('\n'));
    blocks.filter(|(tag, _)| tag.starts_with("rust") || tag.starts_with("python"))
}

/// The blocks of the user docs, each after its setup.
fn blocks() -> Result<Vec<Block>> {
    let mut blocks = Vec::new();
    for (path, page) in [released("README.md")?, released("docs")?].concat() {
        // That page is about changing XMA itself.
        if path == "docs/adding-an-op.md" {
            continue;
        }
        for (place, (tag, code)) in fenced(&page).enumerate() {
            let name = format!("{path} {}", place + 1);
            let setup = SETUPS.split_once(&format!("## {name}\n")).and_then(|(_, rest)| fenced(rest).next());
            let (tag, setup) = setup.unwrap_or((tag, ""));
            blocks.push(Block { name, tag: tag.into(), code: format!("{setup}\n{code}") });
        }
    }
    Ok(blocks)
}

/// A package outside the workspace, with the release's examples, and its Rust blocks as doctests.
fn write_package(folder: &Path, blocks: &[Block]) -> Result {
    let write = |path: &str, text: &str| -> Result {
        let path = folder.join(path);
        path.parent().map(fs::create_dir_all).transpose()?;
        Ok(fs::write(path, text)?)
    };
    for place in EXAMPLES {
        for (path, text) in released(place)? {
            write(&path.replacen(place, "examples", 1), &text)?;
        }
    }

    let mut library = String::new();
    for Block { name, tag, code } in blocks {
        let ending = if code.contains("fn main") { "" } else { "Ok::<(), Box<dyn std::error::Error>>(())" };
        let module = name.replace(|letter: char| !letter.is_alphanumeric(), "_").to_lowercase();
        library += &format!("#[doc = r####\"\n```{tag}\n{code}\n{ending}\n```\n\"####]\nmod {module} {{}}\n");
    }
    write("src/lib.rs", &library)?;

    let mut manifest = "[workspace]\n[package]\nname = \"release\"\nedition = \"2024\"\n[dependencies]\n".to_owned();
    // A program names these versions itself, so they are the release's.
    manifest += "candle-core = { version = \"0.11.1\", default-features = false }\nserde_json = \"1\"\n";
    for name in ["xma", "xma-candle", "xma-core", "xma-models", "xma-testkit", "xma-wgpu"] {
        manifest += &format!("{name}.path = {:?}\n", root().join("crates").join(name));
    }
    write("Cargo.toml", &manifest)?;
    write("Cargo.lock", &fs::read_to_string(root().join("Cargo.lock"))?)
}
