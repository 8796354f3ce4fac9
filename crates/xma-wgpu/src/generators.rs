//! Expands the shaders' generators, which let kernels share a loop. WGSL has no closures.
//!
//! ```text
//! generator halves(END) {                        for n in halves(8u) { f(n); }
//!     for (var i = END; i > 0u; i /= 2u) {
//!         yield i;                               becomes
//!     }
//! }                                              for (var n = 8u; n > 0u; n /= 2u) { f(n); }
//! ```
//!
//! Arguments are put in as text, so one may be a statement, and may name the loop's variables. Several variables are
//! written `for (a, b) in`. A generator yields in one place, and may use another.

use crate::link::is_in_name;

pub(crate) const KEYWORD: &str = "generator ";

/// Replaces each loop over one of the declared `generators`.
pub(crate) fn expand(source: &str, generators: &[&str]) -> String {
    let mut source = source.to_owned();
    while let Some(expanded) = generators.iter().find_map(|generator| expand_first(&source, generator)) {
        source = expanded;
    }
    source
}

/// A malformed loop is left for the compiler to report.
fn expand_first(source: &str, generator: &str) -> Option<String> {
    let (name, rest) = generator.strip_prefix(KEYWORD)?.split_once('(')?;
    let (parameters, rest) = until_closed(rest)?;
    let (template, _) = until_closed(rest.strip_prefix(" {")?)?;
    let (opening, rest) = template.split_once("yield ")?;
    let (yielded, closing) = rest.split_once(';')?;

    let (head, rest) = source.split_once(&format!(" in {name}("))?;
    let (before, variables) = head.rsplit_once("for ")?;
    let (arguments, rest) = until_closed(rest)?;
    let (body, after) = until_closed(rest.strip_prefix(" {")?)?;

    let variables = list(yielded).zip(list(variables.trim_matches(['(', ')'])));
    let names: Vec<_> = list(parameters).zip(list(arguments)).chain(variables).collect();
    Some([before, substitute(opening, &names).trim_start(), body, &substitute(closing, &names), after].concat())
}

fn nesting(character: char) -> i32 {
    i32::from("({".contains(character)) - i32::from(")}".contains(character))
}

/// What comes before and after the bracket that closes one already open.
pub(crate) fn until_closed(text: &str) -> Option<(&str, &str)> {
    let mut depth = 1;
    text.split_once(|character| {
        depth += nesting(character);
        depth == 0
    })
}

/// Splits at the commas that are outside brackets.
fn list(text: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let is_separator = move |character| {
        depth += nesting(character);
        character == ',' && depth == 0
    };
    text.split(is_separator).map(str::trim)
}

fn substitute(text: &str, names: &[(&str, &str)]) -> String {
    let pieces = text.split_inclusive(|character| !is_in_name(character)).flat_map(|piece| {
        let (word, rest) = piece.split_at(piece.trim_end_matches(|character| !is_in_name(character)).len());
        [names.iter().find(|&&(name, _)| name == word).map_or(word, |&(_, given)| given), rest]
    });
    pieces.collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn arguments_and_variables_are_put_in() {
        let generators = [
            "generator upto(END, LOAD) { for (var i = 0u; i < END; i++) { LOAD; let j = i_max - i; yield i, j; } }",
            "generator all(LOAD) { for (a, b) in upto(min(n, 4u), LOAD) { yield a; } }",
        ];
        let expanded = expand("f(); for k in all(get(x, k)) { if c { put(k, i); } } g();", &generators);
        assert_eq!(
            expanded.split_whitespace().collect::<Vec<_>>().join(" "),
            "f(); for (var k = 0u; k < min(n, 4u); k++) { get(x, k); let b = i_max - k; if c { put(k, i); } } g();"
        );
    }
}
