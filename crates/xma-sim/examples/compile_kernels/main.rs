//! Compiles every kernel for real targets, with no GPU, and reports registers and spills. `cargo xtask kernels` runs it.
//!
//! Arguments are targets (`sm_80`, `gfx942`), `--only PART` for the kernels whose names contain it, and `--save DIR` to
//! keep the machine code for a disassembler. `--one-each` takes only the first specialisation of each kernel, and
//! `--hopper-only` only the kernels that need sm_90a. `--plans` compiles nothing, and checks the plans of all widths.

mod plans;
mod workload;

use std::collections::HashSet;
use std::error::Error;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::atomic::{AtomicUsize, Ordering};

use xma_core::Stream;
use xma_cuda::hopper;
use xma_gpu::overrides::{Gpu, Overrides};
use xma_gpu::{Compiled, Kernel, Limits, Platform, SOURCES, shared_bytes_of};
use xma_sim::{Simulator, shared_bytes_on};
use xma_testkit::{Size, Suite};

type Compile = Box<dyn Fn(&Kernel) -> xma_core::Result<Compiled> + Sync>;

/// Kernels that are launched only on targets with this much shared memory.
const LEAST_SHARED_BYTES: [(&str, usize); 3] =
    [("m2rnn_helped_backward", 200 << 10), ("gated_group_gates", 128 << 10), ("gated_group_tiles", 128 << 10)];

fn limits_of(target: &str) -> xma_core::Result<Limits> {
    Ok(Limits {
        platform: if target.starts_with("sm_") { Platform::Nvidia } else { xma_rocm::platform_of(target)? },
        processors: 108,
        shared_bytes: shared_bytes_on(target),
        cluster_blocks: if target == "sm_90a" { 8 } else { 1 },
        blocks: Limits::MOST_BLOCKS,
    })
}

fn compiler_for(target: &str) -> xma_core::Result<Compile> {
    if target.starts_with("sm_") {
        let compiler = xma_cuda::Compiler::new(target, None)?;
        return Ok(Box::new(move |kernel| compiler.compile(kernel)));
    }
    let compiler = xma_rocm::Compiler::new(target, 0)?;
    Ok(Box::new(move |kernel| compiler.compile(kernel)))
}

/// The number that follows `before` or precedes `after` in a compiler's report.
fn number_between(log: &str, before: &str, after: &str) -> Option<usize> {
    let is_digit = |letter: char| letter.is_ascii_digit();
    match before {
        "" => log.split_once(after)?.0.rsplit(|letter| !is_digit(letter)).next()?.parse().ok(),
        _ => log.split_once(before)?.1.split(|letter| !is_digit(letter)).next()?.parse().ok(),
    }
}

/// Registers, and bytes of a lane's spills and other local memory.
fn resources(log: &str) -> Option<(usize, usize)> {
    let nvidia = || Some((number_between(log, "Used ", "")?, number_between(log, "", " bytes stack frame")?));
    let amd = || Some((number_between(log, " VGPRs: ", "")?, number_between(log, "ScratchSize [bytes/lane]: ", "")?));
    nvidia().or_else(amd)
}

/// The names of the functions that are marked `KERNEL`.
fn kernel_names<'s>(sources: &[(&str, &'s str)]) -> impl Iterator<Item = &'s str> {
    let lines = sources.iter().flat_map(|(_, text)| text.lines()).filter(|line| !line.starts_with("//"));
    lines.filter_map(|line| Some(line.split_once("KERNEL void ")?.1.split_once('(')?.0))
}

/// The specialisations to compile of the kernels in `sources`: all that the workload launches, and for each kernel that
/// it does not reach, the first that the conformance suite launches. Fails if neither reaches a kernel.
fn specialisations(
    limits: Limits,
    overrides: Option<fn(Gpu) -> Box<dyn Overrides>>,
    workload: fn(&Stream) -> xma_core::Result<()>,
    sources: &[(&str, &str)],
) -> Result<Vec<Kernel>, Box<dyn Error>> {
    let mut kernels = Simulator::kernels_of(limits, overrides, workload)?;
    kernels.retain(|kernel| sources.iter().any(|(file, _)| *file == kernel.file()));
    // The plain cases are few, and the others are tried only for a kernel that needs some option.
    let mut suites = ["dense", ""].into_iter().map(|case| Suite::new().size(Size::Small).case(case).threads(1));
    let mut of_suite: Vec<Kernel> = Vec::new();
    let fits = |name: &&str| LEAST_SHARED_BYTES.iter().all(|(of, least)| of != name || *least <= limits.shared_bytes);
    for name in kernel_names(sources).filter(fits) {
        while !kernels.iter().any(|kernel| kernel.name() == name) {
            if let Some(&kernel) = of_suite.iter().find(|kernel| kernel.name() == name) {
                kernels.push(kernel);
                continue;
            }
            let suite = suites.next().ok_or_else(|| format!("no small conformance case launches {name}"))?;
            // Each case fails when it reads its results, by which time it has made its launches.
            of_suite = Simulator::kernels_of(limits, overrides, |stream| suite.run(|| Ok(stream.clone())).map(drop))?;
        }
    }
    Ok(kernels)
}

/// The numbers of kernels that compiled and that did not.
fn compile_all(
    target: &str,
    only: &str,
    one_each: bool,
    hopper_only: bool,
    save: Option<&PathBuf>,
) -> Result<(usize, usize), Box<dyn Error>> {
    let (limits, compile) = (limits_of(target)?, compiler_for(target)?);
    let mut kernels = specialisations(limits, None, workload::run, &SOURCES)?;
    if target == "sm_90a" {
        kernels.retain(|_| !hopper_only);
        kernels.extend(specialisations(limits, Some(hopper::plans_only), workload::run_on_hopper, &hopper::SOURCES)?);
    }
    let mut names = HashSet::new();
    kernels.retain(|kernel| kernel.to_string().contains(only) && (names.insert(kernel.name()) || !one_each));
    let report = |place: usize, kernel: &Kernel| -> Result<(), Box<dyn Error>> {
        let Compiled { code, log } = compile(kernel)?;
        let (registers, spilled) = resources(&log).ok_or_else(|| format!("no resource report for {kernel}:\n{log}"))?;
        if let Some(warning) = log.lines().find(|line| line.contains("Potential Performance Loss")) {
            return Err(format!("{kernel}: {warning}").into());
        }
        let shared = shared_bytes_of(&code)?;
        if shared > limits.shared_bytes {
            return Err(format!("{kernel} needs {shared} bytes of shared memory, past {}", limits.shared_bytes).into());
        }
        println!("{target:8} {registers:3} registers {spilled:4} bytes spilled {shared:6} bytes shared  {kernel}");
        Ok(save.map_or(Ok(()), |folder| {
            std::fs::write(folder.join(format!("{target}-{}-{place}.bin", kernel.name())), code)
        })?)
    };
    let (next, failed) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let work = || {
        for (place, kernel) in std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed))
            .map_while(|place| Some((place, kernels.get(place)?)))
        {
            if let Err(error) = report(place, kernel) {
                eprintln!("{target}: {error}");
                failed.fetch_add(1, Ordering::Relaxed);
            }
        }
    };
    std::thread::scope(|scope| {
        (0..std::thread::available_parallelism().map_or(1, usize::from)).for_each(|_| drop(scope.spawn(work)))
    });
    Ok((kernels.len() - failed.load(Ordering::Relaxed), failed.into_inner()))
}

/// The same numbers, of plans.
fn check_plans(target: &str) -> Result<(usize, usize), Box<dyn Error>> {
    let limits = limits_of(target)?;
    let count = plans::check(limits)?;
    println!("{target:8} the plans of {count} kernels fit {} KiB", limits.shared_bytes >> 10);
    Ok((count, 0))
}

fn main() -> ExitCode {
    let (mut arguments, mut targets, mut only, mut save) = (std::env::args().skip(1), Vec::new(), String::new(), None);
    let mut one_each = false;
    let mut hopper_only = false;
    let mut plans = false;
    while let Some(argument) = arguments.next() {
        match &*argument {
            "--only" => only = arguments.next().unwrap_or_default(),
            "--one-each" => one_each = true,
            "--hopper-only" => hopper_only = true,
            "--plans" => plans = true,
            "--save" => save = arguments.next().map(PathBuf::from),
            _ => targets.push(argument),
        }
    }
    let (mut passed, mut failed) = (0, 0);
    for target in targets {
        let counts = if plans {
            check_plans(&target)
        } else {
            compile_all(&target, &only, one_each, hopper_only, save.as_ref())
        };
        let counts = counts.unwrap_or_else(|error| {
            eprintln!("{target}: {error}");
            (0, 1)
        });
        (passed, failed) = (passed + counts.0, failed + counts.1);
    }
    println!("kernels: {passed} passed, {failed} failed");
    if failed == 0 && passed > 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
