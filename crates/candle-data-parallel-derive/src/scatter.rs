use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

use crate::fields::{self, Field, Mark};

pub fn derive(input: &DeriveInput) -> syn::Result<TokenStream> {
    let library = fields::library();
    let fields = fields::of_struct(input, "scatter", &["dim", "whole"])?;
    let values = fields.iter().map(|field| {
        let Field { member, name, .. } = field;
        let value = match &field.mark {
            Mark::None => quote!(self.#member),
            Mark::Dim(dim) => quote!(#library::Along(#dim, &self.#member)),
            _ => quote!(#library::Whole(&self.#member)),
        };
        field.located(quote!(#member: cutter.field(#name, &#value)?))
    });
    let generics =
        fields::bounded(input, |parameter| quote!(#library::Scatter<Shard = #parameter> + ::core::marker::Send));
    let name = &input.ident;
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        impl #parameters #library::Scatter for #name #arguments #bounds {
            type Shard = Self;

            #[allow(unused_variables)]
            fn shard(&self, cutter: &mut #library::Cutter<'_>) -> #library::Result<Self> {
                ::core::result::Result::Ok(Self { #(#values),* })
            }
        }
    })
}
