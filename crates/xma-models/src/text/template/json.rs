//! transformers' `tojson`, which is Python's `json.dumps`: keys keep their order, and nothing is escaped for HTML.

use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Error, State, Value};

use super::limits::pay_for_bytes;
use super::python::{argument, float_text};
use super::refusal;
use super::strings::margin;

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    ensure_ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    /// What follows an item, and what follows a key.
    separators: [String; 2],
    text: String,
}

pub(super) fn tojson(state: &State, value: &Value, arguments: Rest<ValueOrKwargs>) -> Result<String, Error> {
    let arguments = arguments.into_values();
    let (ensure_ascii, indent, separators, sort_keys, kwargs): (_, _, _, _, Kwargs) = from_args(&arguments)?;
    let indent = argument(indent, &kwargs, "indent")?.map(|width| margin(state, width)).transpose()?;
    let separators = match argument(separators, &kwargs, "separators")? {
        Some(pair) => Vec::from_iter(pair.try_iter()?.map(|separator| separator.to_string()))
            .try_into()
            .map_err(|_| refusal("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }.into(), ": ".into()],
    };
    let ensure_ascii = argument(ensure_ascii, &kwargs, "ensure_ascii")?.is_some_and(|flag| flag.is_true());
    let sort_keys = argument(sort_keys, &kwargs, "sort_keys")?.is_some_and(|flag| flag.is_true());
    kwargs.assert_all_used()?;
    let mut writer = Writer { state, ensure_ascii, sort_keys, indent, separators, text: String::new() };
    writer.value(value, 0).map(|()| writer.text)
}

fn scalar(value: &Value) -> Result<String, Error> {
    Ok(match value.kind() {
        ValueKind::None => "null".into(),
        ValueKind::Bool => value.is_true().to_string(),
        ValueKind::Number if value.is_integer() => value.to_string(),
        ValueKind::Number => float_text(f64::try_from(value.clone())?).replace("inf", "Infinity").replace("nan", "NaN"),
        other => return Err(refusal(format!("a value that is {other} cannot be written as JSON"))),
    })
}

impl Writer<'_, '_, '_> {
    fn string(&mut self, text: &str) {
        for letter in serde_json::Value::from(text).to_string().chars() {
            if self.ensure_ascii && letter > '~' {
                self.text.extend(letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
            } else {
                self.text.push(letter);
            }
        }
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        if let Some(indent) = &self.indent {
            pay_for_bytes(self.state, indent.len() * depth)?;
            self.text.extend(["\n", &indent.repeat(depth)]);
        }
        Ok(())
    }

    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        // Escaping takes longer than copying.
        pay_for_bytes(self.state, 64 + 4 * value.as_str().map_or(0, str::len) + self.separators.concat().len())?;
        match value.kind() {
            ValueKind::String => self.string(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => self.collection(value, depth)?,
            _ => self.text += &scalar(value)?,
        }
        Ok(())
    }

    fn collection(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        let is_map = value.kind() == ValueKind::Map;
        let mut items = Vec::from_iter(value.try_iter()?);
        if is_map && self.sort_keys {
            items.sort();
        }
        self.text.push(if is_map { '{' } else { '[' });
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                self.text += &self.separators[0];
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.string(&item.as_str().map_or_else(|| scalar(item), |key| Ok(key.into()))?);
                self.text += &self.separators[1];
            }
            self.value(&if is_map { value.get_item(item)? } else { item.clone() }, depth + 1)?;
        }
        if !items.is_empty() {
            self.new_line(depth)?;
        }
        self.text.push(if is_map { '}' } else { ']' });
        Ok(())
    }
}
