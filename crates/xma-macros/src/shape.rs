//! Shapes and dtypes, from Rust's expression syntax to constants.

use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{BinOp, Error, Expr, Local, Pat, Result, Stmt, parse_quote};

pub fn name_of(expr: &Expr) -> Option<String> {
    let Expr::Path(path) = expr else { return None };
    Some(path.path.get_ident()?.to_string())
}

fn required_name(expr: &Expr) -> Result<String> {
    name_of(expr).ok_or_else(|| Error::new_spanned(expr, "expected a name"))
}

/// `[axes]`, or `if option { shape } else { shape }`.
pub fn shape(expr: &Expr) -> Result<TokenStream> {
    match expr {
        Expr::Array(array) => {
            let axes = array.elems.iter().map(axis).collect::<Result<Vec<_>>>()?;
            let text = shape_text(expr).unwrap_or_default();
            Ok(quote!(Shape::Axes(&[#(#axes),*], #text)))
        }
        Expr::If(choice) => match (&choice.then_branch.stmts[..], &choice.else_branch) {
            ([Stmt::Expr(then, None)], Some((_, otherwise))) => {
                let (condition, then, otherwise) = (formula(&choice.cond)?, shape(then)?, shape(otherwise)?);
                Ok(quote!(Shape::If(#condition, &#then, &#otherwise)))
            }
            _ => Err(Error::new_spanned(expr, "expected one shape in each branch")),
        },
        Expr::Block(block) if block.block.stmts.len() == 1 => {
            shape(&syn::parse2(block.block.stmts[0].to_token_stream())?)
        }
        _ => Err(Error::new_spanned(expr, "expected a shape, such as [.., width]")),
    }
}

/// A shape as the docs and the errors show it. One that depends on an option has none.
pub fn shape_text(expr: &Expr) -> Option<String> {
    let Expr::Array(array) = expr else { return None };
    let text = |axis: &Expr| match axis {
        Expr::Range(_) => "...".to_owned(),
        Expr::Try(size) => size.expr.to_token_stream().to_string(),
        Expr::Call(shared) => shared.args.to_token_stream().to_string(),
        other => other.to_token_stream().to_string().replace(" :: ", "::"),
    };
    Some(format!("[{}]", array.elems.iter().map(text).collect::<Vec<_>>().join(", ")))
}

fn axis(expr: &Expr) -> Result<TokenStream> {
    Ok(match expr {
        Expr::Range(group) => {
            let name = group.end.as_deref().map_or(Ok("tokens".into()), required_name)?;
            quote!(Axis::Group(#name))
        }
        Expr::Try(size) => {
            let name = required_name(&size.expr)?;
            quote!(Axis::Named { name: #name, may_be_empty: true })
        }
        Expr::Call(call) if name_of(&call.func).as_deref() == Some("shared") && call.args.len() == 1 => {
            let name = required_name(&call.args[0])?;
            quote!(Axis::Shared(#name))
        }
        _ => match name_of(expr) {
            Some(name) => quote!(Axis::Named { name: #name, may_be_empty: false }),
            None => {
                let formula = formula(expr)?;
                quote!(Axis::Formula(#formula))
            }
        },
    })
}

fn formula(expr: &Expr) -> Result<TokenStream> {
    if let Some(name) = name_of(expr) {
        return Ok(quote!(Formula::Name(#name)));
    }
    match expr {
        Expr::Lit(number) => Ok(quote!(Formula::Constant(#number))),
        Expr::Path(constant) => Ok(quote!(Formula::Constant(#constant as usize))),
        Expr::Paren(inner) => formula(&inner.expr),
        Expr::Block(block) => with_bindings(&block.block.stmts, expr),
        Expr::MethodCall(call) if call.method == "is_some" => {
            let name = required_name(&call.receiver)?;
            Ok(quote!(Formula::IsGiven(#name)))
        }
        Expr::MethodCall(call) if call.method == "is_16_bit" => {
            let name = required_name(&call.receiver)?;
            Ok(quote!(Formula::Is16Bit(#name)))
        }
        Expr::MethodCall(call) if call.args.len() == 1 => {
            let (a, b) = (&call.receiver, &call.args[0]);
            match call.method.to_string().as_str() {
                "div_ceil" => formula(&parse_quote!((#a + #b - 1) / #b)),
                "next_multiple_of" => formula(&parse_quote!(#a.div_ceil(#b) * #b)),
                "max" => {
                    let (a, b) = (formula(a)?, formula(b)?);
                    Ok(quote!(Formula::Binary(Operator::Max, &#a, &#b)))
                }
                _ => Err(Error::new_spanned(&call.method, "expected div_ceil, next_multiple_of or max")),
            }
        }
        Expr::Binary(binary) => {
            let operator = match binary.op {
                BinOp::Add(_) => quote!(Add),
                BinOp::Sub(_) => quote!(Subtract),
                BinOp::Mul(_) => quote!(Multiply),
                BinOp::Div(_) => quote!(Divide),
                BinOp::Eq(_) => quote!(Equal),
                other => return Err(Error::new_spanned(other, "expected +, -, *, / or ==")),
            };
            let (left, right) = (formula(&binary.left)?, formula(&binary.right)?);
            Ok(quote!(Formula::Binary(Operator::#operator, &#left, &#right)))
        }
        _ => Err(Error::new_spanned(expr, "expected arithmetic on sizes and options")),
    }
}

/// `{ let name = formula; …; formula }`.
fn with_bindings(statements: &[Stmt], whole: &Expr) -> Result<TokenStream> {
    match statements {
        [Stmt::Expr(result, None)] => formula(result),
        [Stmt::Local(Local { pat: Pat::Ident(name), init: Some(value), .. }), rest @ ..] => {
            let (name, value, rest) = (name.ident.to_string(), formula(&value.expr)?, with_bindings(rest, whole)?);
            Ok(quote!(Formula::Let(#name, &#value, &#rest)))
        }
        _ => Err(Error::new_spanned(whole, "expected `let` statements and then a formula")),
    }
}

/// The alternatives of `a | b | c`: each one's rule, and its words for the docs.
pub fn dtypes(expr: &Expr, field: &str) -> Result<Vec<(TokenStream, String)>> {
    let rule = match expr {
        Expr::Binary(either) => return Ok([dtypes(&either.left, field)?, dtypes(&either.right, field)?].concat()),
        Expr::Call(wider) if wider.args.len() == 2 => {
            let (a, b) = (required_name(&wider.args[0])?, required_name(&wider.args[1])?);
            (quote!(DTypeRule::Wider(#a, #b)), format!("the wider dtype of `{a}` and `{b}`"))
        }
        _ => match required_name(expr)?.as_str() {
            "any" => (quote!(DTypeRule::Any), "any dtype".into()),
            "float" => (quote!(DTypeRule::Float), "any float dtype".into()),
            "index" => (quote!(DTypeRule::Index), "i32 or i64".into()),
            exact @ ("f32" | "f16" | "bf16" | "i32" | "u8" | "f8e4m3") => {
                let variant = quote::format_ident!("{}", exact.to_uppercase());
                (quote!(DTypeRule::Exactly(DType::#variant)), exact.into())
            }
            own if own == field => (quote!(DTypeRule::SameAs(#own)), "any float dtype".into()),
            other => (quote!(DTypeRule::SameAs(#other)), format!("the dtype of `{other}`")),
        },
    };
    Ok(vec![rule])
}
