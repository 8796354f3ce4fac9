//! From the few forms of C++ declaration that kernels share with the host, to Rust.

/// The Rust for the struct, constant or enumerator `name`.
pub fn item(source: &str, name: &str) -> Result<String, String> {
    let tokens = tokens(source);
    let mut found = Vec::new();
    for start in 0..tokens.len() {
        let (before, rest) = tokens.split_at(start);
        match rest {
            ["struct", given, "{", body @ ..] if *given == name => found.push(structure(name, before, "1", body)?),
            ["struct", "alignas", "(", alignment, ")", given, "{", body @ ..] if *given == name => {
                found.push(structure(name, before, alignment, body)?);
            }
            ["constexpr", "int", given, "=", value @ ..] if *given == name => {
                found.push(constant(name, &until(";", value).concat()));
            }
            ["enum", rest @ ..] => {
                let list = until("}", rest).split(|&token| token == "{").nth(1).unwrap_or_default();
                let Some(value) = list.split(|&token| token == ",").position(|entry| entry.first() == Some(&name))
                else {
                    continue;
                };
                if list.contains(&"=") {
                    return Err("its enum must count from 0, with no `=`".into());
                }
                found.push(constant(name, &value.to_string()));
            }
            _ => {}
        }
    }
    match found.len() {
        1 => Ok(found.remove(0)),
        count => Err(format!("expected one struct, `constexpr int` or enumerator of this name, and found {count}")),
    }
}

/// Words and single punctuation marks, without the comments.
fn tokens(source: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    for line in source.lines() {
        let mut rest = line.split_once("//").map_or(line, |(code, _)| code).trim();
        while let Some(first) = rest.chars().next() {
            let word = rest.find(|letter: char| !letter.is_alphanumeric() && letter != '_').unwrap_or(rest.len());
            let (token, after) = rest.split_at(word.max(first.len_utf8()));
            tokens.push(token);
            rest = after.trim_start();
        }
    }
    tokens
}

fn until<'t>(end: &str, tokens: &'t [&'t str]) -> &'t [&'t str] {
    tokens.split(|&token| token == end).next().unwrap_or_default()
}

fn constant(name: &str, value: &str) -> String {
    format!("pub const {name}: usize = {value};")
}

/// `before` ends where the struct starts, and `body` starts after its opening brace.
fn structure(name: &str, before: &[&str], alignment: &str, body: &[&str]) -> Result<String, String> {
    let generics = match before {
        [.., "template", "<", "class", parameter, ">"] => format!("<{parameter}>"),
        _ => String::new(),
    };
    let mut fields = String::new();
    for member in members(body) {
        if !member.contains(&"DEVICE") && !matches!(member, ["static" | "using", ..] | ["enum", .., "}"] | []) {
            fields += &fields_of(member).ok_or_else(|| format!("cannot translate `{}`", member.join(" ")))?;
        }
    }
    Ok(format!(
        "#[derive(Clone, Copy, Default)] #[repr(C, align({alignment}))] pub struct {name}{generics} {{ {fields}}}
         impl{generics} ::xma_gpu::KernelStruct for {name}{generics} {{ const NAME: &'static str = {name:?}; }}"
    ))
}

/// The declarations up to the struct's closing brace. Each ends at a semicolon, or with the body of a method.
fn members<'t>(body: &'t [&'t str]) -> Vec<&'t [&'t str]> {
    let (mut members, mut start, mut depth) = (Vec::new(), 0, 0);
    for (place, &token) in body.iter().enumerate() {
        match token {
            "{" => depth += 1,
            "}" if depth == 0 => break,
            "}" => depth -= 1,
            _ => {}
        }
        let member = &body[start..place];
        if depth == 0 && (token == ";" || (token == "}" && member.contains(&"DEVICE"))) {
            members.push(member);
            start = place + 1;
        }
    }
    members
}

/// One declaration, such as `const float *a, *b[2]`, as Rust's fields.
fn fields_of(declaration: &[&str]) -> Option<String> {
    let is_name = |token: &str| token.starts_with(char::is_alphabetic);
    let (element, declarators) = match declaration {
        ["const" | "volatile", rest @ ..] => return fields_of(rest),
        [name, "<", parameter, ">", rest @ ..] => (format!("{name}<{}>", rust_type(parameter)), rest),
        [name, rest @ ..] => (rust_type(name).to_owned(), rest),
        [] => return None,
    };
    let field = |declarator: &[&str]| {
        let (element, declarator) =
            declarator.strip_prefix(&["*"]).map_or((&*element, declarator), |rest| ("u64", rest));
        match declarator {
            [name] if is_name(name) => Some(format!("pub {name}: {element}, ")),
            [name, "[", length, "]"] if is_name(name) => Some(format!("pub {name}: [{element}; {length}], ")),
            _ => None,
        }
    };
    declarators.split(|&token| token == ",").map(field).collect()
}

fn rust_type(name: &str) -> &str {
    match name {
        "i64" => "usize",
        "signed64" => "i64",
        "int" => "i32",
        "float" => "f32",
        "double" => "f64",
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::item;

    const SOURCE: &str = "
        constexpr int MANY = 2 * 16;
        enum : i64 { PLAIN, GATED };
        enum { FIRST = 1, SECOND };
        // struct Sample { int in_a_comment; };
        template <class Entry> struct alignas(64) Sample {
            static constexpr int GRAIN = 16;
            enum { NESTED };
            const float *x, *y[2];  // Two; or three.
            template <class T> DEVICE T get(int i) const { if (i) { return {}; } return x[i]; }
            i64 count, sizes[MANY];
            signed64 offset;
            List<Entry> entries;
        };";

    #[test]
    fn a_struct_keeps_its_fields_in_order_and_nothing_else() {
        let expected = "#[repr(C, align(64))] pub struct Sample<Entry> { pub x: u64, pub y: [u64; 2], pub count: usize, \
                        pub sizes: [usize; MANY], pub offset: i64, pub entries: List<Entry>, }";
        let code = item(SOURCE, "Sample").unwrap();
        assert!(code.contains(expected), "{code}");
    }

    #[test]
    fn constants_and_enumerators_keep_their_values() {
        assert_eq!(item(SOURCE, "MANY").unwrap(), "pub const MANY: usize = 2*16;");
        assert_eq!(item(SOURCE, "GATED").unwrap(), "pub const GATED: usize = 1;");
        assert!(item(SOURCE, "SECOND").unwrap_err().contains("count from 0"));
    }

    #[test]
    fn what_could_change_the_layout_unseen_is_refused() {
        for field in ["int bits : 3", "alignas(16) int x", "unsigned int x", "int x = 1", "int x[2][2]", "enum { A } x"]
        {
            let message = item(&format!("struct S {{ {field}; }};"), "S").unwrap_err();
            assert!(message.contains("cannot translate"), "{field}: {message}");
        }
        assert!(item("struct S : Base { int x; };", "S").unwrap_err().contains("found 0"));
        assert!(item("struct S { int x; }; struct S { int y; };", "S").unwrap_err().contains("found 2"));
    }
}
