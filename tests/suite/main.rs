//! Tests of the public API. Each has one body, and runs on GPUs if the build and the machine have
//! them, and otherwise on CPU replicas. `TEST_DEVICES=cuda:0,cuda:0` picks the devices.
#![allow(clippy::single_range_in_vec_init)]

mod backward;
mod batch_norm;
mod buffers;
mod checkpoints;
mod collectives;
mod concurrency;
mod decoders;
mod diloco;
mod dropout;
mod equivalence;
mod examples;
mod exports;
mod faults;
mod fully_sharded;
mod gpus;
mod gradient_check;
mod gradients;
mod groups;
mod half_precision;
mod ignored_targets;
mod layers;
mod limits;
mod loader;
mod machines;
mod models;
mod offload;
mod pretrained;
mod random_models;
mod recompute;
mod resnet;
mod rules;
mod soak;
mod staleness;
mod steps;
mod stock_models;
mod support;
mod text;
mod trainer;
mod traps;
mod trees;
mod verify;
