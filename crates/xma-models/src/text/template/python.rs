//! The places where Jinja, being Python, differs from MiniJinja and its `pycompat`.

use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use minijinja::value::{Kwargs, Rest, ValueKind};
use minijinja::{Environment, Error, State, Value};

use super::{refusal, strings};

pub(super) fn install(environment: &mut Environment<'_>) {
    let is_collection = |value: &Value| {
        use ValueKind::*;
        matches!(value.kind(), Undefined | String | Seq | Iterable | Map)
    };
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_test("callable", |value: &Value| {
        let is_macro = value.as_object().is_some_and(|object| object.type_name().ends_with("::Macro"));
        is_macro || matches!(value.kind(), ValueKind::Plain | ValueKind::Undefined)
    });
    environment.add_filter("string", text);
    environment.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    environment.add_function("joiner", minijinja_contrib::globals::joiner);
    environment.add_function("strftime_now", strftime_now);
    environment.set_formatter(|out, _, value| Ok(out.write_str(&text(value))?));
    environment.set_unknown_method_callback(method);
    strings::install(environment);
}

fn method(state: &mut State, value: &Value, name: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let (ValueKind::Seq | ValueKind::Iterable, "index", [wanted]) = (value.kind(), name, arguments) {
        let index = value.try_iter()?.position(|item| item == *wanted);
        return index.map(Value::from).ok_or_else(|| refusal("that item is not in the list"));
    }
    let own = value.as_str().map(|text| strings::method(state, text, name, arguments)).transpose()?.flatten();
    own.map_or_else(|| minijinja_contrib::pycompat::unknown_method_callback(state, value, name, arguments), Ok)
}

/// An argument that may come by position or by name. `None` counts as absent.
pub(super) fn argument(positional: Option<Value>, kwargs: &Kwargs, name: &str) -> Result<Option<Value>, Error> {
    Ok(kwargs.get::<Option<Value>>(name)?.or(positional).filter(|value| !value.is_none()))
}

/// Rust's `Debug` turns to exponents at the same sizes as Python, but writes them without a sign or a leading zero.
pub(super) fn float_text(number: f64) -> String {
    let text = format!("{number:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

/// Python's `str`.
pub(super) fn text(value: &Value) -> String {
    // Rust escapes the same characters, apart from combining marks at the start of a string.
    let is_printable = |letter: char| letter.is_ascii() || String::from_iter(['a', letter]).escape_debug().count() == 2;
    let shown = |letter: char| match u32::from(letter) {
        _ if is_printable(letter) => letter.into(),
        code @ ..0x100 => format!("\\x{code:02x}"),
        code @ ..0x10000 => format!("\\u{code:04x}"),
        code => format!("\\U{code:08x}"),
    };
    match value.kind() {
        ValueKind::Number if !value.is_integer() => f64::try_from(value.clone()).map(float_text).unwrap_or_default(),
        ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => value.to_string().chars().map(shown).collect(),
        _ => value.to_string(),
    }
}

/// `%`: a remainder with the sign of the divisor, or a string's formatting.
pub(super) fn modulo(state: &mut State, left: Value, right: Value) -> Result<Value, Error> {
    if left.as_str().is_some() {
        let values = if right.is_tuple() { right.try_iter()?.collect() } else { vec![right] };
        return state.apply_filter("format", &[vec![left], values].concat());
    }
    if left.is_integer() && right.is_integer() {
        let (left, right) = (i128::try_from(left)?, i128::try_from(right)?);
        let rest = left.checked_rem(right).ok_or_else(|| refusal("modulo by zero"))?;
        return Ok(Value::from(if rest != 0 && (rest < 0) != (right < 0) { rest + right } else { rest }));
    }
    // The engine's own is slow to reach, so it costs more.
    state.consume_fuel(100)?;
    state.env().compile_expression("left % right")?.eval(Value::from_pairs([("left", left), ("right", right)]))
}

/// The local time. Python's has no zone here, and always gives microseconds.
fn strftime_now(state: &State, format: &str) -> Result<String, Error> {
    state.consume_fuel(100 + format.len() as u64)?;
    let parts = format.split("%%").map(|part| part.replace("%f", "%6f").replace("%z", "").replace("%Z", ""));
    BrokenDownTime::from(jiff::ZonedDateTime::now().datetime())
        .to_string_with_config(&Config::new().custom(PosixCustom::new()), Vec::from_iter(parts).join("%%"))
        .map_err(|cause| refusal(format!("strftime_now({format:?}): {cause}")))
}
