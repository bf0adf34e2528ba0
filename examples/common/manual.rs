//! Compiles and runs the Rust in the README and the manual.

macro_rules! pages {
    ($($name:ident $path:literal)*) => {$(
        #[doc = include_str!(concat!("../../", $path))]
        mod $name {}
    )*};
}
pages! {
    readme "README.md"
    batches "docs/batches.md"
    models "docs/models.md"
    layers "docs/layers.md"
    decoders "docs/decoders.md"
    large_models "docs/large-models.md"
    images "docs/images.md"
    training "docs/training.md"
    from_pytorch "docs/from-pytorch.md"
    troubleshooting "docs/troubleshooting.md"
    performance "docs/performance.md"
    checkpoints "docs/checkpoints.md"
    architecture "docs/architecture.md"
    examples "docs/examples.md"
}
