//! A declared struct: its definition, its description, and for a pass its `run`.

use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Error, Expr, Ident, ItemStruct, Result};

use crate::builder;
use crate::field::{Class, Field, keyed, list, type_name};
use crate::shape::name_of;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Op,
    Forward,
    Backward,
}

/// What the attribute on the struct says.
#[derive(Default)]
struct Options {
    name: Option<Expr>,
    /// An optional input, and the op's name when it is given.
    alias: Option<(String, Expr)>,
    /// A `Backend` accessor, or `accessor.method`.
    kernel: Option<Expr>,
    is_composite: bool,
    has_rules: bool,
    has_own_output_shape: bool,
    /// Inputs that backward does not read, and what stands in for each.
    unread: Vec<(Ident, Expr)>,
}

impl Options {
    fn parse(kind: Kind, tokens: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        for argument in list(tokens)? {
            let (key, value) = keyed(&argument);
            match (key.as_deref(), value.cloned()) {
                (None, None) => options.name = Some(argument),
                (Some("composite"), None) => options.is_composite = true,
                (Some("rules"), None) => options.has_rules = true,
                (Some("own_output_shape"), None) => options.has_own_output_shape = true,
                (Some("kernel"), kernel) => options.kernel = kernel,
                (Some(input), Some(name)) if kind == Kind::Op => options.alias = Some((input.into(), name)),
                (Some(input), Some(other)) => options.unread.push((format_ident!("{input}"), other)),
                _ => return Err(Error::new_spanned(argument, "not an option of this attribute")),
            }
        }
        Ok(options)
    }
}

pub fn expand(kind: Kind, arguments: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let (options, item) = (Options::parse(kind, arguments)?, syn::parse2::<ItemStruct>(item)?);
    let op = item.fields.iter().find(|field| field.ident.as_ref().is_some_and(|name| name == "op"));
    let op = op.and_then(|field| Some(type_name(&field.ty)?.0));
    if op.is_none() != (kind == Kind::Op) {
        return Err(Error::new_spanned(&item.ident, "a pass has a field `op`, and nothing else does"));
    }
    let mut fields = Vec::new();
    for field in &item.fields {
        fields.extend(Field::parse(field.clone(), op)?);
    }
    let method = format_ident!("{}", if kind == Kind::Backward { "backward" } else { "forward" });
    let is_written = fields.iter().any(|field| field.class == Class::Output);
    let is_pass = op.is_some() || (is_written && options.name.is_some());

    let ItemStruct { attrs, vis, ident, generics, .. } = &item;
    let doc =
        op.map(|op| format!(" [`{op}`] with its {}.", if kind == Kind::Forward { "outputs" } else { "gradients" }));
    let doc = doc.iter();
    let copy = (!is_pass && !is_written).then(|| quote!(#[derive(Clone, Copy)]));
    let definitions = fields.iter().map(|Field { name, ty, docs, .. }| quote!(#(#docs)* pub #name: #ty));
    let methods = builder::methods(&item, &fields, op.map(|op| (op, method.clone())));
    let exported = copy.is_some().then(|| builder::exported_fields(&item, &fields));
    let declared = declared(&item, &fields, &options, op);
    let pass = is_pass.then(|| pass(&item, &options, op.unwrap_or(ident), &method));
    let outputs = op.filter(|_| kind == Kind::Forward).map(|op| outputs(op, ident, &options));
    Ok(quote! {
        #(#[doc = #doc])*
        #(#attrs)*
        #copy
        #[derive(Debug)]
        #[non_exhaustive]
        #[must_use]
        #vis struct #ident #generics { #(#definitions),* }

        #methods
        #exported
        const _: () = {
            #[allow(unused_imports, reason = "a declaration uses only some")]
            use crate::signature::*;
            #declared
            #pass
            #outputs
        };
    })
}

/// What an op can say of the outputs of its `forward` pass.
fn outputs(op: &Ident, forward: &Ident, options: &Options) -> TokenStream {
    let output_shape = (!options.has_own_output_shape).then(|| {
        quote! {
            /// Validates the inputs and returns the shape of the first output.
            pub fn output_shape(&self) -> Result<Vec<usize>> {
                Ok(self.sizes()?.shape(&#forward::FIELDS[0]).to_vec())
            }
        }
    });
    quote! {
        #[allow(dead_code, reason = "adapters allocate from the declaration itself")]
        impl #op<'_> {
            #output_shape

            /// Validates the inputs, and allocates the first `N` outputs.
            #[doc(hidden)]
            pub fn allocate<const N: usize>(&self, stream: &Stream) -> Result<[Tensor; N]> {
                self.sizes()?.allocate(stream, #forward::FIELDS)
            }
        }
    }
}

/// The impls that take each field in turn.
fn declared(item: &ItemStruct, fields: &[Field], options: &Options, op: Option<&Ident>) -> TokenStream {
    let (ident, generics) = (&item.ident, &item.generics);
    let [mut constants, mut described, mut visited, mut taken, mut listed, mut checked] = [const { Vec::new() }; 6];
    for Field { name, ty, class, write, constant, .. } in fields {
        let index = constants.len();
        let field = quote!(&Self::FIELDS[#index]);
        constants.extend(constant.clone());
        match class {
            Class::Opaque => taken.push(quote!(#name: opaque(stringify!(#name))?)),
            Class::Nested => {
                described.push(quote!(self.#name.describe(sizes);));
                visited.push(quote!(self.#name.operands(visit)?;));
                taken.push(quote!(#name: Declared::take(source)?));
                listed.push(quote!(<#ty as Declared<'a>>::list(fields);));
                checked.push(quote!(self.#name.check(sizes)?;));
            }
            _ => {
                described.push(quote!(sizes.push(#field, Given::of(&self.#name));));
                taken.push(quote!(#name: take(#field, source)?));
                listed.push(quote!(fields.push(#field);));
                let write = write.as_ref().map_or(quote!(Write::Set), |write| quote!(self.#write));
                match class {
                    Class::Input => visited.push(quote!(visit.input(#field, &mut self.#name)?;)),
                    Class::Output => visited.push(quote!(visit.output(#field, &mut self.#name, #write)?;)),
                    _ => {}
                }
            }
        }
    }
    let rules = if options.has_rules { quote!(self.rules(sizes)) } else { quote!(Ok(())) };
    let alias = options.alias.as_ref().map_or(quote!(None), |(input, name)| quote!(Some((#input, #name))));
    let name = match (op, &options.name) {
        (Some(op), _) => quote!(#op::NAME),
        (None, Some(name)) => quote!(Name { usual: #name, alias: #alias }),
        (None, None) => quote!(Name { usual: stringify!(#ident), alias: None }),
    };
    let unread = options.unread.iter().map(|(input, other)| match name_of(other).filter(|other| other != "None") {
        Some(other) => quote!((stringify!(#input), Some(#other))),
        None => quote!((stringify!(#input), None)),
    });
    quote! {
        #[allow(unused_variables, reason = "there may be no tensors")]
        impl<'a> Operands<'a> for #ident #generics {
            const UNREAD: &'static [Unread] = &[#(#unread),*];

            fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
                #(#visited)*
                Ok(())
            }
        }

        #[allow(unused_variables, reason = "there may be no rules")]
        impl<'a> Declared<'a> for #ident #generics {
            const NAME: Name = #name;
            const FIELDS: &'static [Field] = &[#(#constants),*];

            fn list(fields: &mut Vec<&'static Field>) {
                #(#listed)*
            }

            fn describe<'s>(&'s self, sizes: &mut Sizes<'s>) {
                #(#described)*
            }

            fn check(&self, sizes: &Sizes<'_>) -> Result<()> {
                #(#checked)*
                #rules
            }

            fn take(source: &mut Source<'_, 'a>) -> Result<Self> {
                Ok(Self { #(#taken),* })
            }
        }
    }
}

/// The pass as adapters see it, and `run` unless that is written by hand.
fn pass(item: &ItemStruct, options: &Options, op: &Ident, method: &Ident) -> TokenStream {
    let ident = &item.ident;
    let stand_ins = options.unread.iter().map(|(input, other)| match name_of(other).as_deref() {
        Some("None") => quote!(call.0.op.#input = None;),
        _ => quote!(call.0.op.#input = call.0.#other;),
    });
    let body = match &options.kernel {
        Some(kernel) => {
            let (accessor, method) = match kernel {
                Expr::Field(named) => (&*named.base, named.member.clone()),
                accessor => (accessor, method.clone().into()),
            };
            Some(quote! {
                self.run_kernel(stream, &StandIns::default(), |stream, #[allow(unused_mut)] mut call| {
                    #(#stand_ins)*
                    stream.kernels(Backend::#accessor)?.#method(stream, call)
                })
            })
        }
        None if options.is_composite => Some(quote! {
            let mut call = self;
            let stream = &call.begin(stream)?;
            call.dispatch(stream, &StandIns::default(), |call| call.0.queue(stream))
        }),
        None => None,
    };
    let run = body.map(|body| {
        quote! {
            /// Validates the arguments and queues the work.
            pub fn run(self, stream: &Stream) -> Result<()> {
                #body
            }
        }
    });
    quote! {
        impl #ident<'_> {
            #run

            #[doc(hidden)]
            pub const PASS: Pass = Pass {
                name: #ident::NAME,
                unread: #ident::UNREAD,
                list: #ident::list,
                outputs: |source| Ok(#op::take(source)?.sizes()?.outputs(#ident::FIELDS).collect()),
                run: |stream, source| #ident::take(source)?.run(stream).map(drop),
            };
        }
    }
}
