use std::fs;
use std::path::Path;

use xma::layers::{Module, Random};
use xma::{DType, Stream, Tensor};

use crate::dropout::Dropout;
use crate::model::State;
use crate::text::Window;
use crate::*;

fn cpu() -> Stream {
    xma::open("cpu").unwrap()
}

fn text() -> Text {
    Text::new("verse", "one fish, two fish, red fish, blue fish; ".repeat(12).into_bytes()).unwrap()
}

fn settings() -> Settings {
    let model = ModelSize { layers: 2, width: 20, heads: 4, key_heads: 2, key_size: 5, value_size: 6, mlp_width: 24 };
    let preset = Preset::Tiny.settings(cpu().device());
    Settings { model, batch: 3, context: 36, steps: 12, lr: 0.02, dropout: 0.1, input_noise: 0.05, ..preset }
}

fn trained(settings: Settings, steps: usize) -> Trainer {
    let mut trainer = Trainer::new(&cpu(), text(), settings).unwrap();
    (0..steps).for_each(|_| trainer.step().unwrap());
    trainer
}

fn saved(trainer: &mut Trainer, path: &Path) -> Vec<u8> {
    trainer.save(path).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn every_gradient_matches_finite_differences() {
    let (stream, settings, text) = (cpu(), settings(), text());
    let mut model = Model::new(&stream, settings.model, DType::F32, 1).unwrap();
    let dropout = Dropout::new(&stream, &settings, Random::new(2)).unwrap();
    let one = Tensor::full(&stream, DType::F32, &[], 1.0).unwrap();
    let loss = |model: &mut Model| {
        let window = text.training_window(&stream, &settings, 0, &Random::new(3), Random::new(4)).unwrap();
        let state = || Tensor::full(&stream, DType::F32, &[3, 4, 5, 6], 0.3).unwrap();
        let loss = model.learn(window, &mut vec![state(), state()], &dropout.masks(Random::new(5)), one.view());
        loss.unwrap().to_vec::<f32>().unwrap()[0]
    };
    // Away from the initial weights, where some gradients are too small to measure in f32.
    let mut random = Random::new(6);
    for (_, parameter) in model.parameters_mut() {
        let values = parameter.master().to_vec::<f32>().unwrap();
        let values: Vec<_> = values.iter().map(|value| value + 0.4 * (random.uniform() - 0.5)).collect();
        parameter.set(Tensor::from_slice(&stream, parameter.master().shape(), &values).unwrap().view()).unwrap();
    }
    // Two passes, so that the second has to add to the first.
    loss(&mut model);
    loss(&mut model);
    let read = |view: xma::View<'_>| view.to_vec::<f32>().unwrap();
    let parameters: Vec<_> = (model.parameters().into_iter())
        .map(|(name, p)| (name, p.master().shape().to_vec(), read(p.master()), read(p.gradient().unwrap())))
        .collect();
    for (index, (name, shape, values, doubled)) in parameters.into_iter().enumerate() {
        let norm = doubled.iter().map(|gradient| gradient * gradient).sum::<f32>().sqrt();
        let mut loss_at = |distance: f32| {
            let moved: Vec<_> = values.iter().zip(&doubled).map(|(x, dx)| x + distance * dx / norm).collect();
            model.parameters_mut()[index].1.set(Tensor::from_slice(&stream, &shape, &moved).unwrap().view()).unwrap();
            loss(&mut model)
        };
        let slope = (loss_at(0.02) - loss_at(-0.02)) / 0.04;
        loss_at(0.0);
        assert!((slope / (norm / 2.0) - 1.0).abs() < 0.01, "{name}: slope {slope}, gradient {}", norm / 2.0);
    }
}

#[test]
fn the_loss_falls_in_every_dtype() {
    for dtype in [DType::F32, DType::BF16, DType::F16] {
        let mut trainer = trained(Settings { dtype, steps: 60, ..settings() }, 60);
        let (first, last) = (trainer.losses().unwrap()[0], trainer.validation_loss().unwrap());
        assert!((first - 256f32.ln()).abs() < 0.3 && last < 0.5, "{dtype}: from {first} to {last}");
        assert_eq!(trainer.model().sample(b"one fish, two fish, r", 7, 0.01, 0).unwrap(), b"ed fish", "{dtype}");
    }
}

#[test]
fn validation_scores_each_held_out_byte_once_after_the_byte_before_it() {
    let stream = cpu();
    for (len, batch, context) in [(10usize, 4, 8), (11, 1, 1), (777, 3, 50), (9_001, 3, 64), (20_003, 64, 100)] {
        let mut random = Random::new(len as u64);
        let bytes: Vec<_> = (0..len).map(|_| random.below(256) as u8).collect();
        let text = Text::new("noise", bytes.clone()).unwrap();
        let mut stretches: Vec<Vec<(i32, i32)>> = vec![Vec::new(); batch];
        for window in text.validation_windows(&stream, &Settings { batch, context, ..settings() }) {
            let Window { ids, labels } = window.unwrap();
            let pairs = ids.to_vec().unwrap().into_iter().zip(labels.to_vec().unwrap()).enumerate();
            pairs.filter(|(_, (_, label))| *label >= 0).for_each(|(at, pair)| stretches[at / context].push(pair));
        }
        let expected = bytes[len - len.div_ceil(10) - 1..].windows(2).map(|pair| (pair[0].into(), pair[1].into()));
        assert_eq!(stretches.concat(), expected.collect::<Vec<_>>(), "{len} bytes");
    }
}

#[test]
fn training_never_reads_the_held_out_bytes() {
    let (stream, settings) = (cpu(), Settings { input_noise: 0.5, ..settings() });
    let text = Text::new("halves", (0..=255).collect()).unwrap();
    let mut seen = std::collections::BTreeSet::new();
    for step in 0..text.steps_per_pass(&settings) {
        let window = text.training_window(&stream, &settings, step, &Random::new(0), Random::new(1)).unwrap();
        assert!(window.ids.to_vec::<i32>().unwrap().iter().all(|&id| id < 230));
        seen.extend(window.labels.to_vec::<i32>().unwrap());
    }
    assert_eq!(seen, (0..230).collect());
}

#[test]
fn the_state_carries_from_window_to_window() {
    let (trainer, bytes) = (trained(settings(), 12), b"one fish, two fish, red");
    let model = trainer.model();
    let whole = model.next_logits(bytes, &mut State::new()).unwrap();
    let mut state = State::new();
    model.next_logits(&bytes[..21], &mut state).unwrap();
    let in_parts = model.next_logits(&bytes[21..], &mut state).unwrap();
    assert!(whole.iter().zip(in_parts).all(|(a, b)| (a - b).abs() < 1e-4));
}

#[test]
fn a_run_resumed_at_any_step_gives_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("run.safetensors");
    for dtype in [DType::F32, DType::BF16] {
        let settings = Settings { dtype, lr: 0.1 + 0.2 - 0.29, steps: 7, ..settings() };
        let unbroken = saved(&mut trained(settings, 7), path);
        let mut trainer = trained(settings, 0);
        while !trainer.is_finished() {
            trainer.save(path).unwrap();
            let checkpoint = Checkpoint::read(path).unwrap();
            trainer = Trainer::resume(&cpu(), text(), *checkpoint.settings(), &checkpoint).unwrap();
            trainer.validation_loss().unwrap();
            trainer.step().unwrap();
        }
        assert!(saved(&mut trainer, path) == unbroken, "{dtype}");
    }
}

#[test]
fn a_damaged_checkpoint_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("run.safetensors");
    let good = saved(&mut trained(settings(), 2), path);
    let refusal = |bytes: &[u8]| {
        fs::write(path, bytes).unwrap();
        let message = Checkpoint::read(path).unwrap_err().to_string();
        assert!(message.contains("run.safetensors"), "{message}");
        message
    };
    for len in [0, 5, 100, good.len() / 2, good.len() - 1] {
        assert!(refusal(&good[..len]).contains("damaged"));
    }
    for at in (0..700).step_by(23).chain((700..good.len()).step_by(good.len() / 7)).chain([good.len() - 1]) {
        let mut flipped = good.clone();
        flipped[at] ^= 1;
        refusal(&flipped);
    }
    let (mut newer, key) = (good.clone(), br#"\"version\":"#);
    newer[good.windows(key.len()).position(|bytes| bytes == key).unwrap() + key.len()] = b'7';
    assert!(refusal(&newer).contains("format version 7; this build reads version 1"));
}

#[test]
fn a_resume_names_what_changed() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("run.safetensors");
    trained(settings(), 1).save(path).unwrap();
    let checkpoint = Checkpoint::read(path).unwrap();
    let refusal = |text, settings| Trainer::resume(&cpu(), text, settings, &checkpoint).unwrap_err().to_string();

    let mut edited = [text().training(), text().held_out()].concat();
    edited[7] ^= 1;
    let message = refusal(Text::new("edited", edited).unwrap(), settings());
    assert!(message.contains("another text") && message.contains("edited"), "{message}");
    let mut other = Settings { dropout: 0.3, ..settings() };
    other.model.width = 8;
    let message = refusal(text(), other);
    assert!(message.ends_with("`dropout` was 0.1, not 0.3; `width` was 20, not 8"), "{message}");
}

#[test]
fn a_diverged_run_is_an_error_and_keeps_the_old_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    let path = &folder.path().join("run.safetensors");
    let good = saved(&mut trained(settings(), 1), path);
    let mut trainer = trained(Settings { lr: 1e30, weight_decay: 0.0, ..settings() }, 4);
    assert!(matches!(trainer.save(path), Err(Error::Diverged { .. })));
    assert!(matches!(trainer.validation_loss(), Err(Error::Diverged { .. })));
    assert!(fs::read(path).unwrap() == good);
}

#[test]
fn a_long_run_logs_every_loss() {
    let model = ModelSize { layers: 1, width: 1, heads: 1, key_heads: 1, key_size: 1, value_size: 1, mlp_width: 1 };
    let settings = Settings { model, batch: 1, context: 1, steps: 300, dropout: 0.0, ..settings() };
    let mut watched = trained(settings, 0);
    let mut one_by_one = Vec::new();
    while !watched.is_finished() {
        watched.step().unwrap();
        one_by_one.push(*watched.losses().unwrap().last().unwrap());
    }
    assert_eq!(trained(settings, 301).losses().unwrap(), one_by_one);
}

#[test]
fn a_step_that_fails_partway_is_never_built_on_or_saved() {
    let (stream, folder) = (cpu(), tempfile::tempdir().unwrap());
    let mut trainer = Trainer::new(&stream, text(), settings()).unwrap();
    // A bad id is reported by the stream's next op, which is in the step.
    let table = Tensor::zeros(&stream, DType::F32, &[1, 1]).unwrap();
    let ids = Tensor::from_slice(&stream, &[1], &[5]).unwrap();
    xma::embedding(&stream, xma::ops::Embedding::new(table.view(), ids.view())).unwrap();
    assert!(matches!(trainer.step(), Err(Error::Kernel(_))));
    assert!(matches!(trainer.step(), Err(Error::UnfinishedStep)));
    assert!(matches!(trainer.save(&folder.path().join("run")), Err(Error::UnfinishedStep)));
}
