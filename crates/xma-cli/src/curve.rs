//! The loss curve, as SVG.

const SIZE: (f64, f64) = (720.0, 400.0);
/// The left, top, right and bottom edges of the plot.
const PLOT: [f64; 4] = [56.0, 40.0, 690.0, 352.0];
/// A longer run is averaged down to this many points.
const MOST_POINTS: usize = 400;
const FONT: &str = r#"font-family="sans-serif" font-size="13""#;
const TRAINING_COLOUR: &str = "#2563eb";
const HELD_OUT_COLOUR: &str = "#c2410c";

/// Round values from 0 on, the last of which is at least `most`.
fn ticks(most: f64) -> Vec<f64> {
    let unit = 10f64.powf((most / 8.0).log10().floor());
    let gap = [1.0, 2.0, 5.0].into_iter().find(|factor| most / (factor * unit) <= 8.0).unwrap_or(10.0) * unit;
    let gap = gap.max(1.0);
    (0..=(most / gap).ceil() as usize).map(|index| index as f64 * gap).collect()
}

fn label(x: f64, y: f64, anchor: &str, colour: &str, text: impl std::fmt::Display) -> String {
    format!(r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}" fill="{colour}">{text}</text>"#)
}

/// `training` has every step's loss, and `held_out` the steps at which that was measured. All are finite.
pub fn svg(training: &[f32], held_out: &[(usize, f64)]) -> String {
    let group = training.len().div_ceil(MOST_POINTS).max(1);
    let mean = |losses: &[f32]| losses.iter().copied().map(f64::from).sum::<f64>() / losses.len() as f64;
    let averaged = |(index, losses): (usize, &[f32])| (index * group + losses.len(), mean(losses));
    let points: Vec<_> = training.chunks(group).enumerate().map(averaged).collect();
    let highest = points.iter().chain(held_out).fold(1.0, |highest, &(_, loss)| loss.max(highest));
    let (step_ticks, loss_ticks) = (ticks(training.len().max(1) as f64), ticks(highest));

    let ([left, top, right, bottom], (width, height)) = (PLOT, SIZE);
    let x = |step: f64| left + (right - left) * step / step_ticks[step_ticks.len() - 1];
    let y = |loss: f64| bottom - (bottom - top) * loss / loss_ticks[loss_ticks.len() - 1];
    let mut lines = vec![
        format!(r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" {FONT}>"#),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        label(left, top - 16.0, "start", "black", "loss in nats per byte"),
        label((left + right) / 2.0, height - 10.0, "middle", "black", "step"),
        label(right - 130.0, top - 16.0, "end", TRAINING_COLOUR, "training"),
    ];
    lines.extend(
        held_out
            .last()
            .map(|(_, loss)| label(right, top - 16.0, "end", HELD_OUT_COLOUR, format!("held out: {loss:.4}"))),
    );
    for &loss in &loss_ticks {
        lines.push(format!(r#"<path d="M{left} {:.1}H{right}" stroke="gainsboro"/>"#, y(loss)));
        lines.push(label(left - 8.0, y(loss) + 4.0, "end", "black", loss));
    }
    lines.extend(step_ticks.iter().map(|&step| label(x(step), bottom + 18.0, "middle", "black", step)));
    let path: Vec<_> = points.iter().map(|&(step, loss)| format!("{:.1},{:.1}", x(step as f64), y(loss))).collect();
    lines.push(format!(
        r#"<polyline points="{}" fill="none" stroke="{TRAINING_COLOUR}" stroke-width="1.5"/>"#,
        path.join(" ")
    ));
    for &(step, loss) in held_out {
        lines.push(format!(
            r#"<circle cx="{:.1}" cy="{:.1}" r="4" fill="{HELD_OUT_COLOUR}"/>"#,
            x(step as f64),
            y(loss)
        ));
    }
    lines.join("\n") + "\n</svg>\n"
}
