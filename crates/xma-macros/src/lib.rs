//! The attributes with which `xma-core` declares an op. docs/adding-an-op.md lists what they take.
//!
//! They emit a struct's constructor and setters, and a constant description of its fields. Validating, allocating and
//! saving are ordinary functions over that description, in `xma-core`'s `signature` module.

mod builder;
mod field;
mod item;
mod shape;

use item::Kind;
use proc_macro::TokenStream;

/// An op's inputs and options. Without a name, a group of arguments that several ops take.
#[proc_macro_attribute]
pub fn op(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Kind::Op, arguments, item)
}

/// An op with its outputs.
#[proc_macro_attribute]
pub fn forward(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Kind::Forward, arguments, item)
}

/// An op with its gradients.
#[proc_macro_attribute]
pub fn backward(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Kind::Backward, arguments, item)
}

fn expand(kind: Kind, arguments: TokenStream, item: TokenStream) -> TokenStream {
    item::expand(kind, arguments.into(), item.into()).unwrap_or_else(syn::Error::into_compile_error).into()
}
