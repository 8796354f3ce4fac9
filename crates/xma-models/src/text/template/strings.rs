//! Python's methods of strings, and Jinja's filters on them, where MiniJinja's are missing or differ.

use std::collections::BTreeSet;

use minijinja::value::{Kwargs, Rest, Tuple, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, State, Value};

use super::limits::pay_for_bytes;
use super::python::{argument, text};
use super::refusal;

pub(super) fn install(environment: &mut Environment<'_>) {
    environment.add_filter("trim", |value: &Value, letters: Option<&str>| strip(&text(value), "strip", letters));
    environment.add_filter("title", |value: &Value| {
        title(&text(value), |letter| !is_space(letter) && !"-({[<".contains(letter))
    });
    environment.add_filter("wordcount", |value: &Value| {
        let is_gap = |letter: char| !letter.is_alphanumeric() && letter != '_';
        text(value).split(is_gap).filter(|word| !word.is_empty()).count()
    });
    environment.add_filter(
        "replace",
        |state: &mut State, value: &Value, old: &Value, new: &Value, most: Option<i32>| {
            let arguments = [text(old).into(), text(new).into(), most.unwrap_or(-1).into()];
            Value::from(text(value)).call_method(state, "replace", &arguments)
        },
    );
    environment.add_filter("center", center);
    environment.add_filter("indent", indent);
    environment.add_filter("truncate", truncate);
    environment.add_filter("escape", escape);
    environment.add_filter("e", escape);
}

/// The library's takes its options only by name.
fn truncate(state: &mut State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<Value, Error> {
    let arguments = arguments.into_values();
    let (length, killwords, end, leeway, kwargs): (_, _, _, _, Kwargs) = from_args(&arguments)?;
    let mut options = Vec::new();
    for (name, given) in [("length", length), ("killwords", killwords), ("end", end), ("leeway", leeway)] {
        options.extend(argument(given, &kwargs, name)?.map(|option| (name, option)));
    }
    kwargs.assert_all_used()?;
    minijinja_contrib::filters::truncate(state, value, options.into_iter().collect())
}

fn center(state: &State, value: &Value, width: Option<usize>) -> Result<String, Error> {
    let (text, width) = (text(value), width.unwrap_or(80));
    pay_for_bytes(state, width)?;
    let margin = width.saturating_sub(text.chars().count());
    // An odd space goes on the left only if the width is odd.
    let left = margin / 2 + (margin & width & 1);
    Ok([" ".repeat(left), text, " ".repeat(margin - left)].concat())
}

fn indent(state: &State, text: &str, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (width, first, blank, kwargs): (_, _, _, Kwargs) = from_args(&arguments)?;
    let margin = margin(state, argument(width, &kwargs, "width")?.unwrap_or(4.into()))?;
    let is_on = |given, name| argument(given, &kwargs, name).map(|flag| flag.is_some_and(|flag| flag.is_true()));
    let (first, blank) = (is_on(first, "first")?, is_on(blank, "blank")?);
    kwargs.assert_all_used()?;
    let (ended, mut lines) = (format!("{text}\n"), Vec::new());
    for (index, line) in split_lines(&ended, false).into_iter().enumerate() {
        pay_for_bytes(state, 64 + margin.len())?;
        let is_indented = if index == 0 { first } else { blank || !line.is_empty() };
        lines.push([if is_indented { &margin } else { "" }, line].concat());
    }
    Ok(lines.join("\n"))
}

/// An indent that is given as a string, or as a number of spaces.
pub(super) fn margin(state: &State, width: Value) -> Result<String, Error> {
    if let Some(text) = width.as_str() {
        return Ok(text.into());
    }
    let width = usize::try_from(i64::try_from(width)?).unwrap_or(0);
    pay_for_bytes(state, width).map(|()| " ".repeat(width))
}

fn escape(value: &Value) -> Value {
    if value.is_safe() {
        return value.clone();
    }
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('\'', "&#39;"), ('"', "&#34;")];
    Value::from_safe_string(entities.iter().fold(text(value), |text, (sign, entity)| text.replace(*sign, entity)))
}

/// Python counts four control characters that Unicode does not.
fn is_space(letter: char) -> bool {
    letter.is_whitespace() || ('\x1c'..='\x1f').contains(&letter)
}

fn strip(text: &str, method: &str, letters: Option<&str>) -> String {
    let letters = letters.map(|letters| BTreeSet::from_iter(letters.chars()));
    let is_stripped = |letter| letters.as_ref().map_or(is_space(letter), |letters| letters.contains(&letter));
    let text = if method == "rstrip" { text } else { text.trim_start_matches(is_stripped) };
    if method == "lstrip" { text } else { text.trim_end_matches(is_stripped) }.into()
}

fn split(state: &State, text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let (separator, most, kwargs): (Option<Value>, Option<Value>, Kwargs) = from_args(arguments)?;
    let separator = argument(separator, &kwargs, "sep")?;
    let most = argument(most, &kwargs, "maxsplit")?.and_then(|most| most.as_usize()).unwrap_or(usize::MAX);
    kwargs.assert_all_used()?;
    let mut parts = Vec::new();
    match separator.as_ref().map(|separator| separator.as_str().filter(|separator| !separator.is_empty())) {
        Some(None) => return Err(refusal("a separator must be a string that is not empty")),
        Some(Some(separator)) if from_end => parts.extend(text.rsplitn(most.saturating_add(1), separator)),
        Some(Some(separator)) => parts.extend(text.splitn(most.saturating_add(1), separator)),
        None => {
            let mut rest = text;
            loop {
                rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
                let cut =
                    if from_end { rest.rsplit_once(is_space).map(|(a, b)| (b, a)) } else { rest.split_once(is_space) };
                let Some((word, after)) = cut.filter(|_| parts.len() < most) else { break };
                parts.push(word);
                rest = after;
            }
            parts.extend(Some(rest).filter(|rest| !rest.is_empty()));
        }
    }
    if from_end {
        parts.reverse();
    }
    pay_for_bytes(state, 64 * parts.len())?;
    Ok(parts.into_iter().map(Value::from).collect())
}

fn split_lines(text: &str, keeps_ends: bool) -> Vec<&str> {
    let is_end = |letter| matches!(letter, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}');
    let (mut lines, mut rest) = (Vec::new(), text);
    while !rest.is_empty() {
        let (line, after) = rest.split_at(rest.find(is_end).unwrap_or(rest.len()));
        let end = if after.starts_with("\r\n") { 2 } else { after.chars().next().map_or(0, char::len_utf8) };
        lines.push(if keeps_ends { &rest[..line.len() + end] } else { line });
        rest = &after[end..];
    }
    lines
}

/// A word goes on after each letter that `continues` it.
fn title(text: &str, continues: fn(char) -> bool) -> String {
    let (mut titled, mut in_word) = (String::new(), false);
    for letter in text.chars() {
        if in_word {
            titled.extend(letter.to_lowercase())
        } else {
            titled.extend(letter.to_uppercase())
        }
        in_word = continues(letter);
    }
    titled
}

/// `None` leaves the method to `pycompat`.
pub(super) fn method(state: &State, text: &str, method: &str, arguments: &[Value]) -> Result<Option<Value>, Error> {
    let part = || from_args::<(&str,)>(arguments).map(|(part,)| part);
    let triple = |parts: [&str; 3]| Value::from(Tuple::from(parts.map(Value::from)));
    Ok(Some(match method {
        "strip" | "lstrip" | "rstrip" => strip(text, method, from_args::<(Option<&str>,)>(arguments)?.0).into(),
        "split" | "rsplit" => split(state, text, method == "rsplit", arguments)?,
        "splitlines" => split_lines(text, from_args::<(Option<bool>,)>(arguments)?.0.unwrap_or(false))
            .into_iter()
            .map(Value::from)
            .collect(),
        "title" => title(text, |letter| letter.is_lowercase() || letter.is_uppercase()).into(),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "partition" => {
            let part = part()?;
            triple(text.split_once(part).map_or([text, "", ""], |(before, after)| [before, part, after]))
        }
        "rpartition" => {
            let part = part()?;
            triple(text.rsplit_once(part).map_or(["", "", text], |(before, after)| [before, part, after]))
        }
        "index" | "rindex" => {
            let found = if method == "index" { text.find(part()?) } else { text.rfind(part()?) };
            text[..found.ok_or_else(|| refusal("substring not found"))?].chars().count().into()
        }
        "format" => {
            // `pycompat` would make the result before paying for it. Each field may have any argument, at any width.
            let longest = arguments.iter().map(|argument| argument.to_string().len()).max().unwrap_or(0);
            for field in text.split('{').skip(1).filter_map(|rest| rest.split('}').next()) {
                let widths = field.split(|letter: char| !letter.is_ascii_digit()).filter(|digits| !digits.is_empty());
                let widest = widths.map(|digits| digits.parse().unwrap_or(usize::MAX)).max().unwrap_or(0);
                pay_for_bytes(state, widest.saturating_add(longest))?;
            }
            return Ok(None);
        }
        _ => return Ok(None),
    }))
}
