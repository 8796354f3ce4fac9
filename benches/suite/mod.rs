//! Times each workload on the device, under Criterion, and ends with a table of rates.

mod workloads;

use std::process::ExitCode;
use std::time::Duration;

use criterion::{Criterion, SamplingMode, Throughput};
use xma::Stream;

use workloads::{Step, Work, Workload};

const SAMPLES: usize = 10;

pub fn main(backend: &str) -> ExitCode {
    let stream = match xma::open(backend) {
        Ok(stream) => stream,
        Err(error) => {
            eprintln!("error: {error}");
            return ExitCode::FAILURE;
        }
    };
    let mut criterion = (Criterion::default().sample_size(SAMPLES).nresamples(2000))
        .warm_up_time(Duration::from_millis(150))
        .measurement_time(Duration::from_millis(if backend == "cpu" { 2000 } else { 500 }))
        .configure_from_args();
    let device = stream.device();
    let mut table = format!("\n{device}: {} ({})\n\n", device.name, device.driver);
    table += "| benchmark | ms | rate | share of the copy rate |\n| --- | ---: | ---: | ---: |\n";
    let (mut copy_rate, mut rows, mut code) = (None, String::new(), ExitCode::SUCCESS);
    for workload in workloads::all(backend != "cpu", 1) {
        match measure(&mut criterion, &stream, &workload) {
            Ok(Some(seconds)) => rows += &row(&workload, seconds, &mut copy_rate),
            Ok(None) => {}
            Err(error) => {
                rows += &format!("| {} | failed: {error} | | |\n", workload.name);
                code = ExitCode::FAILURE;
            }
        }
    }
    if !rows.is_empty() {
        println!("{table}{rows}");
    }
    code
}

/// The median seconds of one step, or `None` if Criterion left the workload out or only tried it.
fn measure(criterion: &mut Criterion, stream: &Stream, workload: &Workload) -> xma::Result<Option<f64>> {
    let mut group = criterion.benchmark_group(stream.device().backend);
    group.sampling_mode(SamplingMode::Flat).throughput(match workload.work {
        Work::Bytes(bytes) => Throughput::BytesDecimal(bytes as u64),
        Work::Flops(flops) => Throughput::Elements(flops as u64),
    });
    let (mut step, mut samples, mut failure) = (None, Vec::new(), None);
    group.bench_function(&workload.name, |bencher| {
        // Made on first use, so that a workload that is filtered out takes no memory. Within `iter_custom`, compiling
        // would use up the warm-up, and leave each sample a single step.
        if step.is_none() && failure.is_none() {
            step = prepared(workload, stream).map_err(|error| failure = Some(error)).ok();
        }
        bencher.iter_custom(|steps| {
            let timed = step.as_mut().map(|step| stream.time(|| (0..steps).try_for_each(|_| step())));
            let elapsed = timed.and_then(|timed| timed.map_err(|error| failure = Some(error)).ok());
            // Criterion cannot be stopped, so after a failure it is given long times, which end it soon.
            let elapsed = elapsed.unwrap_or_else(|| Duration::from_secs(steps + samples.len() as u64));
            samples.push(elapsed.as_secs_f64() / steps as f64);
            elapsed
        });
    });
    if let Some(error) = failure {
        return Err(error);
    }
    let Some(warm_up) = samples.len().checked_sub(SAMPLES) else { return Ok(None) };
    samples[warm_up..].sort_by(f64::total_cmp);
    Ok(Some(samples[warm_up + SAMPLES / 2]))
}

/// With its kernels compiled, by a first step.
fn prepared(workload: &Workload, stream: &Stream) -> xma::Result<Step> {
    let mut step = (workload.prepare)(stream)?;
    step()?;
    stream.synchronize().map(|()| step)
}

fn row(workload: &Workload, seconds: f64, copy_rate: &mut Option<f64>) -> String {
    let (rate, share) = match workload.work {
        Work::Flops(flops) => (format!("{:.3} TFLOP/s", flops as f64 / seconds / 1e12), None),
        Work::Bytes(bytes) => {
            let rate = bytes as f64 / seconds;
            if workload.name.starts_with("copy") {
                *copy_rate = Some(rate);
            }
            (format!("{:.1} GB/s", rate / 1e9), copy_rate.map(|copy_rate| format!("{:.0}%", 100.0 * rate / copy_rate)))
        }
    };
    format!("| {} | {:.3} | {rate} | {} |\n", workload.name, seconds * 1e3, share.unwrap_or_default())
}
