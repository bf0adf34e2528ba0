use proc_macro2::TokenStream;
use quote::quote;
use syn::DeriveInput;

use crate::fields::{self, Field, Mark};

pub fn derive(input: &DeriveInput) -> syn::Result<TokenStream> {
    let library = fields::library();
    let fields = fields::of_struct(input, "gather", &["dim", "mean", "sum"])?;
    let bindings = fields.iter().map(|field| &field.binding);
    let visits = fields
        .iter()
        .map(|field @ Field { member, .. }| field.located(quote!(#library::Gather::visit(&mut self.#member, visit);)));
    let pushes = fields.iter().map(|field @ Field { member, binding, .. }| match &field.mark {
        Mark::None => quote!(#binding.push(part.#member);),
        Mark::Dim(dim) => quote!(#binding.push(#library::Along(#dim, part.#member));),
        Mark::Word(_) if field.is("mean") => quote!(#binding.push(#library::Mean(part.#member));),
        _ => quote!(#binding.push(#library::Sum(part.#member));),
    });
    let values = fields.iter().map(|field @ Field { member, name, binding, .. }| {
        field.located(quote!(#member: joiner.field(#name, #binding)?))
    });
    let generics = fields::bounded(input, |parameter| quote!(#library::Gather<Output = #parameter>));
    let name = &input.ident;
    let (parameters, arguments, bounds) = generics.split_for_impl();
    Ok(quote! {
        #[automatically_derived]
        #[allow(unused_variables)]
        impl #parameters #library::Gather for #name #arguments #bounds {
            type Output = Self;

            fn visit(&mut self, visit: &mut dyn ::core::ops::FnMut(&mut #library::__Tensor)) {
                #(#visits)*
            }

            fn join(parts: ::std::vec::Vec<Self>, joiner: &mut #library::Joiner<'_>) -> #library::Result<Self> {
                #(let mut #bindings = ::std::vec::Vec::new();)*
                for part in parts {
                    #(#pushes)*
                }
                ::core::result::Result::Ok(Self { #(#values),* })
            }
        }
    })
}
