//! The command, run as a user would run it.

#[cfg(all(feature = "hub", unix))]
mod documented;
#[cfg(feature = "hub")]
#[path = "../../../xma-models/src/gguf/tests/file.rs"]
mod gguf_file;
#[cfg(feature = "hub")]
mod hub;
#[cfg(feature = "hub")]
mod mock_hub;
mod resuming;

use std::fs;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};
use std::time::{Duration, Instant};

const SMALL_MODEL: &str = "--device cpu --layers 1 --width 16 --heads 2 --mlp-width 16 --batch 2 --context 16";

const TINY_LLAMA: &str = r#"{"model_type": "llama", "vocab_size": 8, "hidden_size": 8, "intermediate_size": 8,
    "num_hidden_layers": 1, "num_attention_heads": 1}"#;

/// A working directory with a text in it.
struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("text", "to be, or not to be, that is the question. ".repeat(10));
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    fn checkpoint(&self, run: &str) -> Vec<u8> {
        fs::read(self.path(run).join("checkpoint.safetensors")).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_xma"));
        command.current_dir(self.0.path()).args(arguments.split_whitespace());
        command
    }

    fn train(&self, flags: &str) -> Command {
        self.command(&format!("train {SMALL_MODEL} {flags}"))
    }
}

/// Standard output.
fn succeeds(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

fn fails_with(command: &mut Command, expected: &str) {
    let Output { status, stderr, .. } = command.output().unwrap();
    let message = String::from_utf8_lossy(&stderr);
    assert!(matches!(status.code(), Some(1 | 2)) && message.contains(expected), "{status}: {message}");
}

fn validation_loss(stdout: &str) -> f64 {
    let line = stdout.lines().last().unwrap();
    line.strip_prefix("validation loss ").unwrap().strip_suffix(" nats/byte").unwrap().parse().unwrap()
}

#[test]
fn the_built_in_text_trains_into_a_numbered_folder() {
    let folder = Folder::new();
    let stdout =
        succeeds(&mut folder.command("train --device cpu --layers 1 --width 16 --heads 1 --steps 20 --lr 0.03"));
    assert!(stdout.starts_with("sample:\n") && validation_loss(&stdout) < 4.0, "{stdout}");
    let curve = fs::read_to_string(folder.path("runs/1/loss.svg")).unwrap();
    assert!(curve.starts_with("<svg") && curve.ends_with("</svg>\n") && !curve.contains("NaN"));
    assert!(curve.contains(&format!("held out: {:.4}", validation_loss(&stdout))));
}

#[test]
fn a_run_on_the_built_in_text_of_another_build_resumes() {
    let folder = Folder::new();
    let expected = succeeds(&mut folder.train("--data text --steps 3 --out run"));
    fails_with(&mut folder.command("train --device cpu --out run --resume"), "another text");
    fs::copy(folder.path("text"), folder.path("run/built-in-text.txt")).unwrap();
    assert_eq!(succeeds(&mut folder.command("train --device cpu --out run --resume")), expected);

    succeeds(&mut folder.train("--steps 1 --out new"));
    succeeds(&mut folder.command("train --device cpu --out new --resume --data new/built-in-text.txt"));
}

#[test]
fn every_mixer_trains_and_resumes_with_and_without_experts() {
    let folder = Folder::new();
    let gated = [("gated-delta", 0), ("kda", 2), ("mamba2", 0)];
    let others = [("rnn", 0), ("gru", 1), ("m2rnn", 4), ("linear-attention", 0), ("attention", 0)];
    for (mixer, experts) in others.into_iter().chain(gated) {
        let flags = format!("--data text --out {mixer} --mixer {mixer} --experts {experts} --steps 60 --lr 0.03");
        let stdout = succeeds(&mut folder.train(&flags));
        assert!(validation_loss(&stdout) < 1.0, "{mixer}: {stdout}");
        assert_eq!(
            succeeds(&mut folder.command(&format!("train --device cpu --data text --out {mixer} --resume"))),
            stdout
        );
    }
    fails_with(&mut folder.train("--data text --out gru --resume --mixer rnn"), "`mixer` was \"gru\", not \"rnn\"");
}

#[test]
fn a_hybrid_has_a_block_for_each_mixer() {
    let folder = Folder::new();
    let sizes = "--width 16 --heads 2 --mlp-width 16 --batch 2 --context 16 --steps 60 --lr 0.03";
    let stdout =
        succeeds(&mut folder.command(&format!("train --device cpu --data text --mixer m2rnn,m2rnn,attention {sizes}")));
    assert!(validation_loss(&stdout) < 1.0, "{stdout}");
    let saved = String::from_utf8_lossy(&folder.checkpoint("runs/1")).into_owned();
    assert!(saved.contains("blocks.1.mixer.state_weight") && saved.contains("blocks.2.mixer.input_projection.weight"));
    assert!(!saved.contains("blocks.2.mixer.state_weight"));
    fails_with(&mut folder.train("--mixer m2rnn,attention"), "`layers` is 1; expected at least 2");
    fails_with(&mut folder.train("--mixer m2rnn,,attention"), "`mixer` is \"\"; expected one of");
}

#[test]
fn a_timed_run_reports_its_rate_and_memory_and_saves_nothing() {
    let folder = Folder::new();
    let output = folder.train("--data text --preset 410m --steps 2 --no-save").output().unwrap();
    let notes = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && notes.contains(" tokens/s"), "{notes}");
    assert_eq!(notes.contains("peak memory: "), cfg!(target_os = "linux"), "{notes}");
    assert!(folder.path("runs/1/loss.svg").exists() && !folder.path("runs/1/checkpoint.safetensors").exists());
}

#[test]
fn a_run_killed_again_and_again_ends_with_the_same_bits() {
    let folder = Folder::new();
    let flags = "--data text --steps 150 --dropout 0.1 --input-noise 0.1";
    let unbroken = succeeds(&mut folder.train(&format!("{flags} --out whole")));
    let mut resumed = folder.train(&format!("{flags} --out broken --resume --save-every 1"));
    // What a run leaves if it is killed before its first save.
    fs::create_dir(folder.path("broken")).unwrap();
    folder.write("broken/.lock", "");
    let read = || fs::read(folder.path("broken/checkpoint.safetensors")).ok();
    for round in 0..5 {
        let (before, start) = (read(), Instant::now());
        let mut child = resumed.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        // The first is killed before it can save anything.
        while round > 0 && read() == before && child.try_wait().unwrap().is_none() {
            assert!(start.elapsed() < Duration::from_secs(60));
            std::thread::sleep(Duration::from_micros(700 * round));
        }
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(folder.checkpoint("broken") != folder.checkpoint("whole"), "the run ended before it was killed");
    assert_eq!(succeeds(&mut folder.command("train --device cpu --data text --out broken --resume")), unbroken);
    assert!(folder.checkpoint("broken") == folder.checkpoint("whole"));
}

#[test]
fn the_number_of_threads_changes_no_bit() {
    let folder = Folder::new();
    for threads in ["1", "5"] {
        let arguments = format!("train --device cpu --data text --layers 1 --steps 2 --out {threads}");
        succeeds(folder.command(&arguments).env("RAYON_NUM_THREADS", threads));
    }
    assert!(folder.checkpoint("1") == folder.checkpoint("5"));
}

#[test]
fn a_finished_run_is_not_overwritten_unasked() {
    let folder = Folder::new();
    let first = succeeds(&mut folder.train("--data text --steps 3"));
    let finished = folder.checkpoint("runs/1");
    fails_with(&mut folder.train("--data text --steps 3 --seed 1 --out runs/1"), "already holds a run");
    fails_with(&mut folder.train("--data text --steps 9 --resume"), "`steps` was 3, not 9");
    fails_with(&mut folder.train("--resume"), "another text");
    fails_with(&mut folder.train("--data text --lr 0 --out runs/1 --overwrite"), "`lr` is 0");
    assert_eq!(succeeds(&mut folder.train("--data text --resume")), first);
    succeeds(&mut folder.train("--data text --steps 3 --seed 1"));
    assert!(folder.checkpoint("runs/1") == finished && folder.checkpoint("runs/2") != finished);
    succeeds(&mut folder.train("--data text --steps 3 --seed 1 --out runs/1 --overwrite"));
    assert!(folder.checkpoint("runs/1") == folder.checkpoint("runs/2"));
}

#[test]
fn a_damaged_checkpoint_is_refused_and_kept() {
    let folder = Folder::new();
    succeeds(&mut folder.train("--data text --steps 1 --out run"));
    let truncated = folder.checkpoint("run")[..9000].to_vec();
    folder.write("run/checkpoint.safetensors", &truncated);
    fails_with(&mut folder.train("--data text --out run --resume"), "checkpoint.safetensors is damaged");
    assert!(folder.checkpoint("run") == truncated);
}

#[test]
fn a_folder_in_use_is_refused() {
    let folder = Folder::new();
    let lock = fs::File::create(folder.path(".lock")).unwrap();
    lock.lock().unwrap();
    fails_with(&mut folder.train("--data text --out . --overwrite"), "another run is using");
}

#[test]
fn any_bytes_train() {
    let folder = Folder::new();
    let utf16: Vec<_> = "\u{feff}größe\r\n".repeat(9).encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [b"ten bytes!".to_vec(), b"caf\xe9 cr\xe8me br\xfbl\xe9e".to_vec(), utf16, (0..=255).collect()] {
        folder.write("odd", bytes);
        let stdout = succeeds(&mut folder.train("--data odd --steps 2"));
        assert!(validation_loss(&stdout).is_finite());
        assert!(!stdout.contains(|c: char| c.is_control() && !matches!(c, '\n' | '\t')));
    }
}

#[test]
fn bad_input_is_named_and_leaves_nothing_behind() {
    let folder = Folder::new();
    folder.write("empty", "");
    folder.write("short", "123456789");
    for (flags, expected) in [
        ("--data empty", "empty is empty"),
        ("--data short", "short is too short"),
        ("--data missing", "cannot read missing"),
        ("--data .", "cannot read ."),
        ("--data text --out text", "cannot use text as the output folder"),
        ("--data text --steps 0", "`steps` is 0"),
        ("--data text --batch 0", "`batch` is 0"),
        ("--data text --width 18446744073709551615", "`width` is 18446744073709551615"),
        ("--data text --key-heads 3", "a divisor of `heads`"),
        ("--data text --dropout 1", "`dropout` is 1"),
        ("--data text --lr nan", "`lr` is NaN"),
        ("--data text --lr 1000", "`lr` is 1000; expected at most 10,"),
        ("--data text --weight-decay 1000", "`weight_decay` is 1000; expected at most 166.66"),
        ("--data text --weight-decay -1", "`weight_decay` is -1"),
        ("--data text --dtype i32", "`dtype` is i32"),
        ("--data text --preset huge", "one of tiny, small, 410m"),
        ("--data text --mixer lstm", "one of rnn, gru, m2rnn, linear-attention"),
        ("--data text --experts 2 --top-k 3", "`top_k` is 3"),
        ("--data text --save-every 0", "--save-every"),
        ("--data text --heads 65536 --value-size 65536 --width 8192", "out of memory"),
    ] {
        fails_with(&mut folder.command(&format!("train --device cpu {flags}")), expected);
    }
    fails_with(&mut folder.command("train --device abacus"), "\"abacus\"");
    fails_with(folder.train("").env("XMA_CPU_SIMD", "mmx"), "XMA_CPU_SIMD is \"mmx\"");
    fails_with(folder.train("").env("RUST_MIN_STACK", (1u64 << 60).to_string()), "cannot start threads");
    assert!(!folder.path("runs").exists());
}

#[test]
fn devices_has_a_line_for_each_backend() {
    let stdout = succeeds(&mut Folder::new().command("devices"));
    assert!(stdout.lines().any(|line| line.starts_with("cpu:0")), "{stdout}");
    assert!(stdout.lines().any(|line| line.starts_with("cuda:0") || line.starts_with("cuda is unavailable: ")));
}

#[test]
fn a_launch_is_read_from_the_environment() {
    let folder = Folder::new();
    let launched = |ranks: &str| {
        let mut command = folder.train("--data text --steps 1 --timeout 1");
        command.envs([("WORLD_SIZE", ranks), ("RANK", "0"), ("MASTER_ADDR", "127.0.0.1")]);
        command
    };
    fails_with(&mut launched("2"), "work across processes, which needs CUDA or ROCm");
    fails_with(&mut launched("many"), "`WORLD_SIZE` has value \"many\"");
    assert!(!folder.path("runs").exists());
    succeeds(&mut launched("1"));
}

#[test]
fn a_trained_model_continues_its_text() {
    let folder = Folder::new();
    folder.write("text", "abcdé".repeat(90));
    succeeds(&mut folder.train("--data text --steps 60 --lr 0.02 --out run"));
    let generate = |flags: &str| folder.command(&format!("generate --device cpu --max-tokens 6 {flags}"));
    let Output { stdout, stderr, .. } = generate("--model run --prompt abc").output().unwrap();
    assert_eq!(String::from_utf8(stdout).unwrap(), "déabc");
    assert!(String::from_utf8(stderr).unwrap().contains("decode: 5 tokens"));
    let both = succeeds(&mut generate("--model run/checkpoint.safetensors --prompt abc --prompt cdéa"));
    assert_eq!(both, "déabc\nbcdéa\n");
    assert!(succeeds(&mut generate("--model run --prompt abc --json")).contains(r#""tokens":[100,195,169,97,98,99]"#));
    fails_with(&mut generate("--prompt a --model run --chat"), "chat template");
    fails_with(&mut generate("--prompt a --model runs/2"), "does not exist");
    fails_with(&mut generate("--prompt a --model run --revision v1"), "only a model on the Hub has a revision");
    fails_with(&mut generate("--prompt a --model text"), "damaged");
}

#[test]
fn the_decoding_benchmark_times_both_parts() {
    let folder = Folder::new();
    folder.write("config.json", TINY_LLAMA);
    let flags = "--device cpu --config config.json --context 16 --batch 2 --prompt-tokens 3 --steps 2";
    let printed = succeeds(&mut folder.command(&format!("bench decode {flags}")));
    assert!(["copy: ", "f8e4m3", "TFLOP/s", "graph", "plain"].iter().all(|part| printed.contains(part)), "{printed}");
}

/// The texts are those of transformers in f32, with which benches/decode/check_smollm.py compares afresh.
#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads 270 MB"]
fn smollm2_answers_as_in_transformers() {
    let folder = Folder::new();
    let mut command = folder.command("generate --device cpu --chat --model HuggingFaceTB/SmolLM2-135M-Instruct");
    command.args(["--prompt", "What is the capital of France?", "--prompt", "Say hello in Chinese."]);
    assert_eq!(succeeds(&mut command), "The capital of France is Paris.\n景谷英語！Hello, I'm here in Chinese.\n");
}
