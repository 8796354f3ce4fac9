//! A checkpoint's chat template, rendered as transformers renders it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use minijinja::{Environment, ErrorKind};
use serde_json::{Value, json};

use crate::hub::json::{Object, read_text};
use crate::{Error, Result};

/// One user's message, ready for the model's answer.
pub(super) fn render(folder: &Path, system: Option<&str>, prompt: &str) -> Result<String> {
    let (own_file, config_file) = (folder.join("chat_template.jinja"), folder.join("tokenizer_config.json"));
    let config = Object::read_optional(&config_file)?;
    let (template, path) = match own_file.exists() {
        true => (read_text(&own_file)?, own_file),
        false => (default_template(&config)?.to_owned(), config_file),
    };
    let message = |role, content| json!({ "role": role, "content": content });
    let messages =
        Vec::from_iter(system.map(|system| message("system", system)).into_iter().chain([message("user", prompt)]));
    let mut variables = BTreeMap::from([
        ("messages", json!(messages)),
        ("add_generation_prompt", json!(true)),
        ("tools", Value::Null),
        ("documents", Value::Null),
    ]);
    for key in config.keys().filter(|key| key.ends_with("_token")) {
        variables.extend(config.get(key).map(|token| (key, token.get("content").unwrap_or(token).clone())));
    }
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_function("raise_exception", |message: String| Err::<(), _>(refusal(message)));
    environment.add_function("strftime_now", |format: &str| {
        format_date(format, SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs() / 86400))
    });
    // Jinja reads every kind of line ending as a line feed.
    let rendered = environment.render_str(&template.replace("\r\n", "\n"), variables);
    rendered.map_err(|cause| Error::model(&path, format!("has a chat template that failed: {cause}")))
}

fn default_template(config: &Object) -> Result<&str> {
    let template = match config.get("chat_template") {
        Some(Value::Array(named)) => {
            named.iter().find(|entry| entry["name"] == "default").map(|entry| &entry["template"])
        }
        single => single,
    };
    template.and_then(Value::as_str).ok_or_else(|| config.refuse("chat_template", "a chat needs the model's template"))
}

fn refusal(message: String) -> minijinja::Error {
    minijinja::Error::new(ErrorKind::InvalidOperation, message)
}

/// The parts of `strftime` with which templates give today's date, for a day in UTC counted from 1970.
fn format_date(format: &str, mut day: u64) -> Result<String, minijinja::Error> {
    const MONTHS: &str = "January February March April May June July August September October November December";
    let (mut year, mut month) = (1970u64, 0);
    loop {
        let is_leap = year.is_multiple_of(4) && (!year.is_multiple_of(100) || year.is_multiple_of(400));
        let days = [31, 28 + u64::from(is_leap), 31, 30, 31, 30, 31, 31, 30, 31, 30, 31][month];
        let Some(later) = day.checked_sub(days) else { break };
        (day, year, month) = (later, year + u64::from(month == 11), (month + 1) % 12);
    }
    let name = MONTHS.split(' ').nth(month).unwrap_or_default();
    let text = format.replace("%d", &format!("{:02}", day + 1)).replace("%m", &format!("{:02}", month + 1));
    let text = text.replace("%Y", &year.to_string()).replace("%B", name).replace("%b", &name[..3]);
    if text.contains('%') { Err(refusal(format!("the date format {format:?} is not implemented"))) } else { Ok(text) }
}

#[cfg(test)]
mod tests {
    #[test]
    fn dates() {
        assert_eq!(super::format_date("%d %b %Y", 19930).unwrap(), "26 Jul 2024");
        assert_eq!(super::format_date("%B %Y-%m-%d", 11016).unwrap(), "February 2000-02-29");
        assert!(super::format_date("%H", 0).is_err());
    }
}
