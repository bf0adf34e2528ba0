//! What the three derives share: the library's path, and fields with their marks.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Span, TokenStream, TokenTree};
use quote::{format_ident, quote};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Expr, Generics, Ident, Member, Type};

/// The library, under whatever name the user's manifest gives it.
pub fn library() -> TokenStream {
    let name = match crate_name("candle-data-parallel") {
        Ok(FoundCrate::Name(name)) => format_ident!("{name}"),
        _ => format_ident!("candle_data_parallel"),
    };
    quote!(::#name)
}

pub enum Mark {
    None,
    Dim(Expr),
    Word(String),
    /// A buffer, with the variant of `BufferMerge` that merges it.
    MergedBuffer(Ident),
}

pub struct Field<'a> {
    pub member: Member,
    /// Its part of a path, such as `layers`.
    pub name: String,
    /// A local variable for it.
    pub binding: Ident,
    pub ty: &'a Type,
    pub mark: Mark,
}

impl Field<'_> {
    pub fn is(&self, word: &str) -> bool {
        matches!(&self.mark, Mark::Word(mark) if mark == word)
    }

    /// Gives all of `tokens` the place of the field's type, so that compile errors point there.
    pub fn located(&self, tokens: TokenStream) -> TokenStream {
        fn relocate(tokens: TokenStream, place: Span) -> TokenStream {
            let moved = |mut token: TokenTree| {
                if let TokenTree::Group(group) = &token {
                    token = proc_macro2::Group::new(group.delimiter(), relocate(group.stream(), place)).into();
                }
                token.set_span(token.span().located_at(place));
                token
            };
            tokens.into_iter().map(moved).collect()
        }
        relocate(tokens, self.ty.span())
    }
}

fn buffer_merge(name: &syn::LitStr) -> syn::Result<Ident> {
    match ["Mean", "Sum", "Max", "Min"].into_iter().find(|variant| variant.to_lowercase() == name.value()) {
        Some(variant) => Ok(format_ident!("{variant}")),
        None => Err(syn::Error::new(name.span(), r#"a buffer merges by "mean", "sum", "max" or "min""#)),
    }
}

/// Reads each field's `#[attribute(..)]`, which may hold one of `marks`.
pub fn read<'a>(fields: &'a syn::Fields, attribute: &str, marks: &[&str]) -> syn::Result<Vec<Field<'a>>> {
    let read_one = |(index, (field, member)): (usize, (&'a syn::Field, Member))| {
        let mut mark = Mark::None;
        for attr in field.attrs.iter().filter(|attr| attr.path().is_ident(attribute)) {
            attr.parse_nested_meta(|meta| {
                let word = meta.path.require_ident()?.to_string();
                if !marks.contains(&word.as_str()) {
                    return Err(meta.error(format!("unknown `{attribute}` mark: use `{}`", marks.join("` or `"))));
                }
                if !matches!(mark, Mark::None) {
                    return Err(meta.error(format!("a field takes one `{attribute}` mark")));
                }
                mark = match word.as_str() {
                    "dim" => Mark::Dim(meta.value()?.parse()?),
                    "buffer" if meta.input.peek(syn::Token![=]) => {
                        Mark::MergedBuffer(buffer_merge(&meta.value()?.parse()?)?)
                    }
                    _ => Mark::Word(word),
                };
                Ok(())
            })?;
        }
        let name = field.ident.as_ref().map_or(index.to_string(), |ident| ident.unraw().to_string());
        Ok(Field { member, name, binding: format_ident!("field_{index}"), ty: &field.ty, mark })
    };
    fields.iter().zip(fields.members()).enumerate().map(read_one).collect()
}

/// A mark on the type itself would otherwise be ignored in silence.
pub fn refuse_marks(attrs: &[syn::Attribute], attribute: &str) -> syn::Result<()> {
    match attrs.iter().find(|attr| attr.path().is_ident(attribute)) {
        Some(attr) => Err(syn::Error::new_spanned(attr, format!("`#[{attribute}(..)]` goes on a field"))),
        None => Ok(()),
    }
}

pub fn of_struct<'a>(input: &'a DeriveInput, attribute: &str, marks: &[&str]) -> syn::Result<Vec<Field<'a>>> {
    refuse_marks(&input.attrs, attribute)?;
    match &input.data {
        Data::Struct(data) => read(&data.fields, attribute, marks),
        _ => Err(syn::Error::new(input.ident.span(), format!("only a struct can derive the `{attribute}` trait"))),
    }
}

/// The type's generics, with `bound(parameter)` on each type parameter.
pub fn bounded(input: &DeriveInput, bound: impl Fn(&Ident) -> TokenStream) -> Generics {
    let mut generics = input.generics.clone();
    for name in input.generics.type_params().map(|parameter| &parameter.ident) {
        let bound = bound(name);
        generics.make_where_clause().predicates.push(syn::parse_quote!(#name: #bound));
    }
    generics
}

pub fn mentions(ty: &Type, name: &Ident) -> bool {
    fn search(tokens: TokenStream, name: &Ident) -> bool {
        tokens.into_iter().any(|token| match token {
            TokenTree::Ident(ident) => ident == *name,
            TokenTree::Group(group) => search(group.stream(), name),
            _ => false,
        })
    }
    search(quote!(#ty), name)
}
