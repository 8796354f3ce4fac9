//! Turns the shaders' `for i in 0..N { ... }` into WGSL, which has no way to ask for a loop to be unrolled.
//!
//! An array stays in registers only if every index is a constant. `N` is a number or a constant of the launch, and the
//! body has no `break` or `continue`.

/// Gives each turn its own copy of the body.
pub(crate) fn unroll(source: &str, constants: &[(&str, usize)]) -> String {
    let Some(Loop { before, name, count, body, after }) = first_loop(source, constants) else { return source.into() };
    let body = unroll(body, constants);
    let turns: String = (0..count).map(|turn| format!("{{ const {name} = {turn}u;{body}}} ")).collect();
    format!("{before}{turns}{}", unroll(after, constants))
}

struct Loop<'a> {
    before: &'a str,
    name: &'a str,
    count: usize,
    body: &'a str,
    after: &'a str,
}

/// A malformed one is left for the compiler to report.
fn first_loop<'a>(source: &'a str, constants: &[(&str, usize)]) -> Option<Loop<'a>> {
    let (head, rest) = source.split_once(" in 0..")?;
    let ((before, name), (count, rest)) = (head.rsplit_once("for ")?, rest.split_once(" {")?);
    let count = count.parse().ok().or_else(|| Some(constants.iter().find(|(name, _)| *name == count)?.1))?;
    let mut depth = 1;
    let end = rest.find(|character| {
        depth += i32::from(character == '{') - i32::from(character == '}');
        depth == 0
    })?;
    Some(Loop { before, name, count, body: &rest[..end], after: &rest[end + 1..] })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_turn_gets_a_copy() {
        let nested = "for (;;) { for i in 0..N { for j in 0..1 { if c { f(i, j); } } } }";
        let turn = |i| format!("{{ const i = {i}u; {{ const j = 0u; if c {{ f(i, j); }} }}  }} ");
        assert_eq!(unroll(nested, &[("N", 2)]), format!("for (;;) {{ {}{} }}", turn(0), turn(1)));
    }
}
