//! Jinja as transformers sets it up, on MiniJinja, within limits on time and memory.

mod json;
mod limits;
mod python;
mod strings;

use std::collections::BTreeMap;

use limits::Limits;
use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Token};
use minijinja::syntax::SyntaxConfig;
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

const NAME: &str = "template";
/// Filters that only the rewritten instructions call.
const MODULO: &str = "%";
const JOIN: &str = "~";
const WEIGH: &str = "weigh!";
/// A variable that is 1.
const ONE: &str = "__one__";
/// The index that tells the engine to look a filter up each time.
const UNCACHED: u8 = !0;
/// The engine recurses on the stack, and a caller's thread may have little.
const STACK_BYTES: usize = 64 << 20;

fn refusal(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// The limits grow with `message_bytes`, the length of the messages among the variables.
pub(super) fn render(source: &str, variables: Value, message_bytes: usize) -> Result<String, String> {
    let limits = Limits::new(message_bytes);
    let work = || run(source, variables, limits).map_err(|error| limits.explain(&error));
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread.map_err(|cause| cause.to_string())?.join().unwrap_or_else(|_| Err("the engine panicked".into()))
    })
}

fn run(source: &str, variables: Value, limits: Limits) -> Result<String, Error> {
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?;
    // Jinja reads every kind of line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    limits::check_length(&source)?;
    let source = with_plain_spaces(&source, &syntax)?;
    limits::check_tags(&source, &syntax)?;
    let source = respell(&source, &syntax)?;
    let mut compiler = CodeGenerator::new(NAME, &source);
    compiler.compile_stmt(&machinery::parse(&source, NAME, syntax)?);
    let instructions = rewrite(&compiler.finish().0);

    let mut environment = Environment::new();
    python::install(&mut environment);
    environment.add_filter("tojson", json::tojson);
    environment.add_filter(MODULO, python::modulo);
    environment.add_filter(JOIN, |left: &Value, right: &Value| python::text(left) + &python::text(right));
    environment.add_global(ONE, 1);
    environment.add_filter(WEIGH, move |state: &minijinja::State, value: Value| limits.weigh(state, value));
    environment.add_function("raise_exception", |message: Value| Err::<(), _>(refusal(message.to_string())));
    environment.set_fuel(Some(limits.steps));
    let (mut text, blocks) = (String::new(), BTreeMap::new());
    let output = &mut machinery::make_string_output(&mut text);
    machinery::eval(&environment, &instructions, variables, &blocks, output, AutoEscape::None)?;
    limits.check_bytes(text.len()).map(|()| text)
}

/// Within a tag Jinja takes any space, such as the no-break one that comes with text from a web page.
fn with_plain_spaces(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let is_unusual = |letter: char| letter.is_whitespace() && !letter.is_ascii();
    let plain = |letter: char| if is_unusual(letter) { " ".repeat(letter.len_utf8()) } else { letter.into() };
    if !source.contains(is_unusual) {
        return Ok(source.into());
    }
    // Each token has the same place in both. Only what lies between tokens is taken from the copy.
    let (copy, mut changed) = (String::from_iter(source.chars().map(plain)), String::new());
    for token in machinery::tokenize(&copy, false, syntax.clone()) {
        let (start, end) = token.map(|(_, span)| (span.start_offset as usize, span.end_offset as usize))?;
        changed.extend([&copy[changed.len()..start], &source[start..end]]);
    }
    Ok(changed.clone() + &copy[changed.len()..])
}

/// Two changes to the source, which keep its lines:
///
/// - `{% generation %}` marks the assistant's words for training. Here it is only a scope, as `{% with %}` is.
/// - A product gains a variable factor. Otherwise the compiler would work with `[0] * 90000000`, where no limit holds.
fn respell(source: &str, syntax: &SyntaxConfig) -> Result<String, Error> {
    let (mut changed, mut copied, mut previous) = (String::new(), 0, Token::BlockEnd);
    for token in machinery::tokenize(source, false, syntax.clone()) {
        let (token, span) = token?;
        let spelling = match (&previous, &token) {
            (Token::BlockStart, Token::Ident("generation")) => Some("with".into()),
            (Token::BlockStart, Token::Ident("endgeneration")) => Some("endwith".into()),
            // This one spreads a list over arguments.
            (Token::ParenOpen | Token::Comma, Token::Mul) => None,
            (_, Token::Mul) => Some(format!("* {ONE} *")),
            _ => None,
        };
        if let Some(spelling) = spelling {
            changed.extend([&source[copied..span.start_offset as usize], &spelling]);
            copied = span.end_offset as usize;
        }
        previous = token;
    }
    Ok(changed + &source[copied..])
}

/// MiniJinja has no hooks for operators or values. So `%` and `~` become filters that do as Python does, and each
/// instruction that can give a larger value than it took is followed by one that weighs it.
fn rewrite<'a>(original: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;
    let all = || (0..).map_while(|index| original.get(index));
    let is_weighed = |instruction: &Instruction<'_>| {
        matches!(instruction, Lookup(_) | Add | Mul | Rem | StringConcat | ApplyFilter(..))
            || matches!(instruction, BuildList(_) | BuildTuple(_) | BuildMap(_))
            || matches!(instruction, CallFunction(..) | CallMethod(..) | CallObject(_))
    };
    let mut places = vec![0];
    for instruction in all() {
        places.push(places[places.len() - 1] + 1 + u32::from(is_weighed(instruction)));
    }
    let mut rewritten = Instructions::new(original.name(), original.source());
    for (index, instruction) in (0..).zip(all()) {
        let mut moved = match instruction {
            Rem => ApplyFilter(MODULO, Some(2), UNCACHED),
            StringConcat => ApplyFilter(JOIN, Some(2), UNCACHED),
            other => other.clone(),
        };
        if let Iterate(to)
        | Jump(to)
        | JumpIfFalse(to)
        | JumpIfFalseOrPop(to)
        | JumpIfTrueOrPop(to)
        | BuildMacro(_, to, _) = &mut moved
        {
            *to = places[*to as usize];
        }
        let line = original.get_line(index).unwrap_or(1) as u16;
        rewritten.add_with_line(moved, line);
        if is_weighed(instruction) {
            rewritten.add_with_line(ApplyFilter(WEIGH, Some(1), UNCACHED), line);
        }
    }
    rewritten
}
