//! Turns the shaders' `for i in 0..N { ... }` into WGSL, which has no way to ask for a loop to be unrolled.
//!
//! An array stays in registers only if every index is a constant. `N` is a number or a constant of the launch, and the
//! body has no `break` or `continue`.

use crate::generators::until_closed;

/// Gives each iteration its own copy of the body.
pub(crate) fn unroll(source: &str, constants: &[(&str, usize)]) -> String {
    let Some(Loop { before, name, count, body, after }) = first_loop(source, constants) else { return source.into() };
    let body = unroll(body, constants);
    let copies: String = (0..count).map(|copy| format!("{{ const {name} = {copy}u;{body}}} ")).collect();
    format!("{before}{copies}{}", unroll(after, constants))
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
    let (body, after) = until_closed(rest)?;
    Some(Loop { before, name, count, body, after })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_iteration_gets_a_copy() {
        let nested = "for (;;) { for i in 0..N { for j in 0..1 { if c { f(i, j); } } } }";
        let copy = |i| format!("{{ const i = {i}u; {{ const j = 0u; if c {{ f(i, j); }} }}  }} ");
        assert_eq!(unroll(nested, &[("N", 2)]), format!("for (;;) {{ {}{} }}", copy(0), copy(1)));
    }
}
