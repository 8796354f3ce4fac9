//! Tests of the references and of the suite itself.

use std::collections::BTreeSet;

use xma_core::DType;

use crate::Size;
use crate::case::{Accuracy, Case, Demand, Role, Values};
use crate::compare::compare;
use crate::given::Given;
use crate::ops::{Op, cases};
use crate::random::Random;

#[test]
fn references_give_the_golden_and_the_known_results() {
    let mut compared = 0;
    for (op, case) in cases(0).iter().filter(|(_, case)| case.operands.iter().any(|operand| operand.expected.is_some()))
    {
        let results = (op.reference)(&Given::draw(case, 0));
        for (operand, expected) in
            case.operands.iter().filter_map(|operand| Some((operand, operand.expected.as_ref()?)))
        {
            let outcome = compare(operand, &results[&operand.name], expected, 2e-7);
            assert_eq!(outcome, Ok(()), "{}: {}", case.op, case.name);
            compared += 1;
        }
    }
    assert!(compared > 300, "only {compared} results were compared");
}

/// `Σ result · incoming gradient`, whose gradients are what backward computes.
fn objective(op: &Op, given: &Given<'_>) -> f64 {
    let results = (op.reference)(given);
    if given.case.enabled("one_pass") {
        return results["loss"].iter().sum::<f64>() * given.case.number("gradient_scale").unwrap_or(1.0);
    }
    let seeded =
        results.iter().filter(|(name, _)| given.case.operand(name).is_some_and(|result| result.role != Role::Input));
    let terms = seeded.filter_map(|(name, values)| Some(values.iter().zip(given.optional(&format!("d{name}"))?)));
    terms.flatten().map(|(value, gradient)| value * gradient).sum()
}

/// Differences cannot see clipping, kinks or values at the edge of the range.
fn is_smooth(case: &Case) -> bool {
    let is_ordinary = |values: &Values| match values {
        Values::Bell(mean, deviation) => *mean == 0.0 && (0.01..10.0).contains(deviation),
        Values::Uniform(..) => true,
        _ => false,
    };
    let mut floats = case.operands.iter().filter(|operand| operand.dtype.is_float());
    matches!(case.demand, Demand::Results)
        && !case.enabled("gradient_clipping")
        && floats.all(|operand| is_ordinary(&operand.values) && operand.len() < 5000)
}

#[test]
fn reference_gradients_match_finite_differences() {
    const STEP: f64 = 1e-6;
    let mut covered = BTreeSet::new();
    for (op, case) in cases(0).iter().filter(|(_, case)| case.size <= Size::Medium && is_smooth(case)) {
        let given = Given::draw(case, 0);
        let results = (op.reference)(&given);
        for input in case.operands.iter().filter(|operand| operand.role == Role::Input) {
            let name = format!("d{}", input.name);
            let Some(gradient) = results.get(&name).filter(|_| case.operand(&name).is_some()) else { continue };
            let random = &mut Random::new(1, &case.name);
            let direction: Vec<_> = gradient.iter().map(|_| random.bell()).collect();
            let moved = |step: f64| {
                let mut moved = given.clone();
                let values = moved.arrays.get_mut(&input.name).expect("an input has values");
                values.iter_mut().zip(&direction).for_each(|(value, along)| *value += step * along);
                objective(op, &moved)
            };
            let measured = (moved(STEP) - moved(-STEP)) / (2.0 * STEP);
            let claimed: f64 = gradient.iter().zip(&direction).map(|(gradient, along)| gradient * along).sum();
            let size = gradient.iter().map(|gradient| gradient * gradient).sum::<f64>().sqrt();
            assert!(
                (measured - claimed).abs() <= 1e-6 * (size + 1.0),
                "{}: {}: {name}: {measured} {claimed}",
                case.op,
                case.name
            );
            covered.insert((case.op, name));
        }
    }
    let all = cases(0);
    let gradients = all.iter().flat_map(|(_, case)| case.operands.iter().map(|operand| (case.op, operand)));
    for (op, gradient) in gradients.filter(|(_, operand)| operand.role != Role::Input && operand.name.starts_with('d'))
    {
        assert!(covered.contains(&(op, gradient.name.clone())), "no smooth case has {op}'s {}", gradient.name);
    }
}

#[test]
fn case_names_are_unique_within_an_op() {
    let mut seen = BTreeSet::new();
    let repeated: Vec<_> =
        cases(0).into_iter().map(|(_, case)| (case.op, case.name)).filter(|key| !seen.insert(key.clone())).collect();
    assert_eq!(repeated, []);
}

#[test]
fn one_bad_row_cannot_hide_in_a_large_tensor() {
    let case = Case::new("test", DType::BF16, Accuracy::OfResult).output("y", &[10_000, 4]);
    let reference = vec![1.0; 40_000];
    let with = |value: f64| {
        let mut result = reference.clone();
        result[20_000..20_004].fill(value);
        compare(&case.operands[0], &result, &reference, 2e-2)
    };
    assert_eq!(with(1.01), Ok(()));
    assert!(with(1.2).unwrap_err().contains("the row of `y` at [5000, 0]"));
    assert!(with(f64::NAN).unwrap_err().contains("[5000, 0] is NaN"));
}
