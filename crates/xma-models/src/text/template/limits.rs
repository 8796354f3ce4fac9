//! What a template may use.
//!
//! MiniJinja's fuel pays for instructions and for the bytes that they make. It does not see that a list may hold one
//! large value many times over, or hold itself, which makes printing or comparing it endless. So values are also
//! weighed whole.

use minijinja::machinery::{self, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Error, ErrorKind, State, Value};

use super::refusal;

/// Of a template, and of what it makes from empty messages.
const MOST_BYTES: usize = 1 << 20;
const MOST_STEPS: u64 = 1_000_000;
/// A chain of operators is compiled by recursion, in quadratic time.
const MOST_TOKENS_IN_A_TAG: usize = 2000;
/// So is a chain of `elif`, with no limit of the engine's own.
const MOST_ELIFS: usize = 1000;
const DEEPEST_VALUE: usize = 100;
/// What an item of a list or a map weighs, besides its own contents.
const ITEM_BYTES: usize = 8;
const STEPS_FOR_AN_ITEM: u64 = 4;
/// Reading a string is quicker than making one.
const BYTES_READ_IN_A_STEP: usize = 1024;

pub(super) fn check_length(source: &str) -> Result<(), Error> {
    if source.len() > MOST_BYTES {
        return Err(refusal(format!("it is longer than the limit of {MOST_BYTES} bytes")));
    }
    Ok(())
}

pub(super) fn check_tags(source: &str, syntax: &SyntaxConfig) -> Result<(), Error> {
    let (mut count, mut elifs) = (0, 0);
    for token in machinery::tokenize(source, false, syntax.clone()) {
        let (token, _) = token?;
        elifs += usize::from(matches!(token, Token::Ident("elif")));
        if elifs > MOST_ELIFS {
            return Err(refusal(format!("it is past the limit of {MOST_ELIFS} `elif` tags")));
        }
        count = if matches!(token, Token::BlockStart | Token::VariableStart) { 0 } else { count + 1 };
        if count > MOST_TOKENS_IN_A_TAG {
            return Err(refusal(format!("one tag is past the limit of {MOST_TOKENS_IN_A_TAG} words and signs")));
        }
    }
    Ok(())
}

/// Pays for a string before it is made, at the engine's own rate.
pub(super) fn pay_for_bytes(state: &State, bytes: usize) -> Result<(), Error> {
    state.consume_fuel(bytes as u64 / 64)
}

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub steps: u64,
    /// Of the output, and of any one value.
    bytes: usize,
}

impl Limits {
    pub fn new(message_bytes: usize) -> Self {
        Self { steps: MOST_STEPS + 16 * message_bytes as u64, bytes: MOST_BYTES + 16 * message_bytes }
    }

    pub fn explain(self, error: &Error) -> String {
        let mut causes = std::iter::successors(Some(error), |&error| std::error::Error::source(error)?.downcast_ref());
        match causes.any(|cause| cause.kind() == ErrorKind::OutOfFuel) {
            true => format!("it went past the limit of {} steps, of which making 64 bytes is one", self.steps),
            false => error.to_string(),
        }
    }

    pub fn check_bytes(self, bytes: usize) -> Result<(), Error> {
        if bytes > self.bytes {
            return Err(refusal(format!("it made a text or a list past the limit of {} bytes", self.bytes)));
        }
        Ok(())
    }

    /// Returns the value if it is within the limits, and pays for reading it.
    pub fn weigh(self, state: &State, value: Value) -> Result<Value, Error> {
        let mut bytes = 0;
        self.add_weight(state, &value, 0, &mut bytes)?;
        state.consume_fuel((bytes / BYTES_READ_IN_A_STEP) as u64).map(|()| value)
    }

    fn add_weight(self, state: &State, value: &Value, depth: usize, bytes: &mut usize) -> Result<(), Error> {
        *bytes += ITEM_BYTES + value.as_str().map_or(0, str::len);
        self.check_bytes(*bytes)?;
        let kind = value.kind();
        if !matches!(kind, ValueKind::Seq | ValueKind::Iterable | ValueKind::Map) {
            return Ok(());
        }
        if depth == DEEPEST_VALUE {
            return Err(refusal(format!("it nested a value past the limit of {DEEPEST_VALUE} levels")));
        }
        for item in value.try_iter().into_iter().flatten() {
            state.consume_fuel(STEPS_FOR_AN_ITEM)?;
            self.add_weight(state, &item, depth + 1, bytes)?;
            if kind == ValueKind::Map {
                self.add_weight(state, &value.get_item(&item)?, depth + 1, bytes)?;
            }
        }
        Ok(())
    }
}
