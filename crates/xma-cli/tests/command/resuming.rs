//! Runs of `xma train` that are stopped, replaced and taken up again.

use super::*;

#[test]
fn resume_finds_the_last_run_that_was_saved_or_fails() {
    let folder = Folder::new();
    fails_with(&mut folder.train("--data text --resume"), "no run to resume");
    assert!(!folder.path("runs").exists());
    let real = succeeds(&mut folder.train("--data text --steps 3"));
    succeeds(&mut folder.train("--data text --steps 2 --seed 1 --no-save"));
    assert_eq!(succeeds(&mut folder.train("--data text --resume")), real);
    for out in ["rums/1", "runs", "runs/2"] {
        fails_with(&mut folder.train(&format!("--data text --resume --out {out}")), "no run to resume");
    }
    assert!(!folder.path("rums").exists() && !folder.path("runs/.lock").exists() && !folder.path("runs/3").exists());
}

/// A run on another build's built-in text, and what it prints.
fn older_run(folder: &Folder) -> String {
    let printed = succeeds(&mut folder.train("--data text --steps 3 --eval-every 1 --out run"));
    fs::copy(folder.path("text"), folder.path("run/built-in-text.txt")).unwrap();
    printed
}

fn listing(folder: &Folder) -> Vec<(PathBuf, Vec<u8>)> {
    let paths = fs::read_dir(folder.path("run")).unwrap().map(|entry| entry.unwrap().path());
    let mut files = Vec::from_iter(paths.map(|path| (path.clone(), fs::read(path).unwrap())));
    files.sort();
    files
}

#[cfg(target_os = "linux")]
#[test]
fn an_overwrite_on_a_full_disk_leaves_the_old_run_whole() {
    let folder = Folder::new();
    let (printed, before) = (older_run(&folder), listing(&folder));
    // In blocks of 512 bytes: the first has no room for the text, and the second none for the checkpoint.
    for (blocks, file) in [(8, "built-in-text"), (1400, "checkpoint")] {
        let script = format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$0\" \"$@\"");
        let mut limited = Command::new("sh");
        limited.args(["-c", &script, env!("CARGO_BIN_EXE_xma")]).current_dir(folder.path(""));
        fails_with(
            limited.args("train --device cpu --steps 1 --out run --overwrite".split(' ')),
            &format!("cannot write run/{file}"),
        );
        assert!(listing(&folder) == before);
    }
    assert_eq!(succeeds(&mut folder.train("--out run --resume")), printed);
}

#[test]
fn an_overwrite_that_is_killed_leaves_a_run_with_its_text() {
    let folder = Folder::new();
    let (printed, before) = (older_run(&folder), listing(&folder));
    // Killed before the checkpoint was replaced, and then after.
    folder.write("run/built-in-text.next.txt", "the text of a run that was never saved");
    assert_eq!(succeeds(&mut folder.train("--out run --resume")), printed);
    assert!(listing(&folder) == before);
    fs::rename(folder.path("run/built-in-text.txt"), folder.path("run/built-in-text.next.txt")).unwrap();
    folder.write("run/built-in-text.txt", "the text of the run that was replaced");
    assert_eq!(succeeds(&mut folder.train("--out run --resume")), printed);
    assert!(listing(&folder) == before);

    succeeds(&mut folder.train("--data text --steps 3 --out run --overwrite"));
    assert_eq!(fs::read_to_string(folder.path("run/loss.svg")).unwrap().matches("<circle").count(), 1);
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader};
    use std::os::unix::process::ExitStatusExt;

    use signal_hook::consts::{SIGINT, SIGKILL, SIGTERM};

    use super::*;

    /// Sends the signal, twice as `timeout` does, once a line starts with `cue`. Returns what was printed after that.
    fn stop(command: &mut Command, cue: &str, signal: i32) -> String {
        let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.starts_with(cue)), "no line starts with {cue}");
        let script = format!("kill -{signal} {0}; kill -{signal} {0}", child.id());
        Command::new("sh").args(["-c", &script]).output().unwrap();
        let rest = String::from_iter(lines);
        assert_eq!(child.wait().unwrap().signal(), Some(signal), "{rest}");
        rest
    }

    #[test]
    fn a_stopped_run_is_saved_and_ends_with_the_same_bits_and_curve() {
        let (folder, flags) = (Folder::new(), "--data text --steps 600 --eval-every 20");
        let unbroken = succeeds(&mut folder.train(&format!("{flags} --out whole")));
        let resume = || folder.command("train --device cpu --data text --out broken --resume");
        for (mut command, signal) in [(folder.train(&format!("{flags} --out broken")), SIGINT), (resume(), SIGTERM)] {
            let notes = stop(&mut command, "step ", signal);
            let saved = xma_models::Checkpoint::read(&folder.path("broken/checkpoint.safetensors")).unwrap().step();
            assert!((20..600).contains(&saved) && notes.contains(&format!("stopped at step {saved},")), "{notes}");
        }
        // This one measures a point past its checkpoint.
        stop(&mut resume(), "step ", SIGKILL);
        assert_eq!(succeeds(&mut resume()), unbroken);
        assert!(folder.checkpoint("broken") == folder.checkpoint("whole"));
        let [whole, broken] =
            ["whole", "broken"].map(|run| fs::read_to_string(folder.path(run).join("loss.svg")).unwrap());
        assert_eq!(whole.matches("<circle").count(), 30);
        assert_eq!(broken, whole);
    }

    #[test]
    fn scoring_a_long_text_shows_progress_and_can_be_stopped() {
        let folder = Folder::new();
        folder.write("text", vec![b'a'; 100 << 20]);
        stop(&mut folder.train("--data text --steps 2 --out run"), "scoring the held-out text: ", SIGINT);
    }
}
