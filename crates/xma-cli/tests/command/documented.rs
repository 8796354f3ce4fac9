//! The commands that the README and the users' pages show.

use std::path::Path;
use std::process::Command;

use crate::{Folder, SMALL_MODEL, succeeds};

const PAGES: [&str; 5] =
    ["README.md", "docs/training.md", "docs/decoding.md", "docs/gguf.md", "docs/quantized-checkpoints.md"];
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

fn read(path: &str) -> String {
    std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)).unwrap()
}

fn commands_in(page: &str) -> Vec<String> {
    let text = read(page);
    let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
    let lines = blocks.flat_map(str::lines).filter_map(|line| line.split(" # ").next());
    lines.filter(|line| line.starts_with("xma ") || line.contains("| xma ")).map(String::from).collect()
}

/// SmolLM2 stands in for a reader's own models, and the work is cut short. A benchmark's flags are only read.
fn shortened(line: &str) -> String {
    let is_a_readers = |word: &str| word.starts_with("models/") || word.starts_with("owner/");
    let words: Vec<_> = line.split_whitespace().map(|word| if is_a_readers(word) { MODEL } else { word }).collect();
    let more = match words[1] {
        "train" => &format!("{} --steps 2", SMALL_MODEL.replace("--layers 1", "--layers 3")),
        "generate" if !words.contains(&"--max-tokens") => "--max-tokens 2",
        "bench" => "--help",
        _ => "",
    };
    format!("{} {more}", words.join(" "))
}

/// `cargo xtask test` runs the example where the Hub is in reach.
#[test]
fn the_program_that_downloads_is_an_example() {
    let example = read("crates/xma-models/examples/generate.rs");
    assert!(read("docs/decoding.md").contains(example.split_once("\n\n").unwrap().1));
}

#[test]
#[ignore = "downloads 270 MB"]
fn they_run() {
    let folder = Folder::new();
    for name in ["book.txt", "input.txt"] {
        folder.write(name, "to be, or not to be, that is the question. ".repeat(100));
    }
    for page in PAGES {
        let commands = commands_in(page);
        assert!(!commands.is_empty(), "{page} has no commands");
        for line in commands {
            println!("{page}: {line}");
            let script = format!("xma() {{ \"$0\" \"$@\"; }}; {}", shortened(&line));
            succeeds(Command::new("sh").current_dir(folder.path("")).args(["-c", &script, env!("CARGO_BIN_EXE_xma")]));
        }
    }
}
